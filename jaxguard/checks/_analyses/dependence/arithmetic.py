"""The elementwise operations that masks are made of, on floats in which NaN means "not known"."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops
from jaxguard.checks._analyses.dependence.moves import Numbers


def _strictly(test: Callable[..., Any]) -> Callable[..., Numbers]:
    """A test whose result is not known if an operand is not."""

    def tested(*operands: Numbers) -> Numbers:
        is_unknown = functools.reduce(np.logical_or, map(np.isnan, operands))
        return np.asarray(np.where(is_unknown, np.nan, test(*operands)))

    return tested


def _product(first: Numbers, second: Numbers) -> Numbers:
    """Zero times anything is zero, even if the other factor is not known."""
    return np.where((first == 0) | (second == 0), 0.0, first * second)


def _either(first: Numbers, second: Numbers) -> Numbers:
    return 1 - _product(1 - first, 1 - second)


def _choose(which: Numbers, *cases: Numbers) -> Numbers:
    # If the choice is not known, the result is known where all cases agree.
    result = cases[0]
    for case in cases[1:]:
        result = np.where(case == result, result, np.nan)
    for place, case in enumerate(cases):
        result = np.where(which == place, case, result)
    return result


_ON_FLAGS: Mapping[str, Callable[..., Numbers]] = {
    "and": _product,
    "min": _product,
    "or": _either,
    "max": _either,
    "xor": _strictly(np.not_equal),
    "not": lambda flags: 1 - flags,
}
_ON_NUMBERS: Mapping[str, Callable[..., Numbers]] = {
    "add": np.add,
    "add_any": np.add,
    "sub": np.subtract,
    "mul": _product,
    "div": np.divide,
    "rem": np.fmod,
    "pow": np.power,
    "max": np.maximum,
    "min": np.minimum,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "floor": np.floor,
    "ceil": np.ceil,
    "square": np.square,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "log1p": np.log1p,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "eq": _strictly(np.equal),
    "ne": _strictly(np.not_equal),
    "lt": _strictly(np.less),
    "le": _strictly(np.less_equal),
    "gt": _strictly(np.greater),
    "ge": _strictly(np.greater_equal),
    "select_n": _choose,
    "merge": _choose,
    **dict.fromkeys(ops.PLACEMENTS | {"stop_gradient", ops.CAST}, np.asarray),
}


def knows(value: Value) -> bool:
    """Whether `apply` can compute `value`."""
    if value.dtype == bool and value.op in _ON_FLAGS:
        return True
    return ops.is_number(value.dtype) and (value.op in _ON_NUMBERS or value.op == "integer_pow")


def apply(value: Value, operands: Sequence[Numbers]) -> Numbers:
    """The result of an operation that this module `knows`."""
    with np.errstate(all="ignore"):
        if value.op == "integer_pow":
            return np.asarray(operands[0] ** value.params["y"])
        if value.dtype == bool and value.op in _ON_FLAGS:
            return np.asarray(_ON_FLAGS[value.op](*operands))
        result = np.asarray(_ON_NUMBERS[value.op](*operands))
        if value.dtype == bool:  # This gives 0 or 1, and keeps a NaN where `!= 0` would not.
            return np.asarray(np.abs(np.sign(result)))
        return np.trunc(result) if ops.is_integer(value.dtype) else result
