"""Following numbers and sizes through arithmetic, to know a bound when a sum is divided by it."""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import export

from jaxguard._core.meta import Size
from jaxguard._ir.nodes import Operation, Value
from jaxguard.shapes._padding.facts import PaddingFact, plain_axes

_EPSILON = 1e-3
_LARGEST_SAFEGUARD = {"max": 1, "add": _EPSILON}
_KEEP = frozenset({"convert_element_type", "broadcast_in_dim", "reshape", "squeeze"})
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "max": max,
}


@dataclasses.dataclass(frozen=True)
class Reciprocal:
    """One over a symbolic size, or over a value that is not known."""

    size: Size | None


def is_known(constant: Any) -> bool:
    if isinstance(constant, Reciprocal):
        return constant.size is not None
    return constant is not None


def is_reciprocal(operation: Operation) -> bool:
    return operation.name == "integer_pow" and operation.params["y"] == -1


def number(value: Any) -> int | float | None:
    """A NaN counts as unknown: it is not equal to itself, so no loop would reach a fixed point."""
    value = float(value)
    if math.isnan(value):
        return None
    return int(value) if value.is_integer() else value


def constant_fact(value: Value) -> PaddingFact:
    is_number = isinstance(value.data, int | float | np.generic | np.ndarray) and not value.shape
    if not is_number or value.dtype.kind == "c" or value.dtype.itemsize == 0:
        return PaddingFact(plain_axes(value.aval))
    return PaddingFact((), number(value.data))


def constant_after(operation: Operation, constants: Sequence[Any]) -> Any:
    """The constant in all entries of the result, from those of the operands. `None` is unknown."""
    name = operation.name
    if name == "dim_as_value":
        return operation.params["dim"]
    if name in _KEEP:
        return constants[0]
    if any(isinstance(constant, Reciprocal) for constant in constants):
        return None
    if name == "div":
        return _quotient(constants[0], constants[1], operation.results[0].dtype)
    if is_reciprocal(operation):
        return _quotient(1, constants[0], operation.results[0].dtype)
    if name == "reduce_sum":
        count = math.prod(operation.inputs[0].shape[axis] for axis in operation.params["axes"])
        name, constants = "mul", [*constants, count]
    if name not in _ARITHMETIC or any(constant is None for constant in constants):
        return None
    if any(map(export.is_symbolic_dim, constants)):
        return _symbolic_result(name, constants)
    return number(_ARITHMETIC[name](*map(float, constants)))


def _symbolic_result(name: str, constants: Sequence[Any]) -> Size | None:
    kept = [constant for constant in constants if not _is_safeguard(name, constant)]
    if len(kept) < len(constants):
        return kept[0]
    if name == "max" or float in map(type, kept):
        return None
    return _ARITHMETIC[name](*kept)


def _is_safeguard(name: str, constant: Any) -> bool:
    """Whether it only keeps a division safe, as in `n + 1e-6` and `maximum(n, 1)`."""
    if name not in _LARGEST_SAFEGUARD or not isinstance(constant, int | float):
        return False
    return 0 <= constant <= _LARGEST_SAFEGUARD[name]


def _quotient(numerator: Any, denominator: Any, dtype: Any) -> Any:
    if not jnp.issubdtype(dtype, jnp.floating) or not isinstance(numerator, int | float):
        return None
    if not isinstance(denominator, int | float):
        return Reciprocal(denominator) if numerator == 1 else None
    return number(numerator / denominator) if denominator else None


def divisor_of(constant: Any, dtype: Any, *, is_factor: bool) -> Size | None:
    """The whole size that `x / constant` divides by, or with `is_factor`, `x * constant`."""
    if isinstance(constant, Reciprocal):
        return constant.size if is_factor else None
    if not isinstance(constant, int | float):  # It is a symbolic size, or unknown.
        return None if is_factor else constant
    if constant == 0:
        return None
    divisor = 1 / constant if is_factor else constant
    if not 1 <= divisor < math.inf:
        return None
    rounding = float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.inexact) else 0  # type: ignore[no-untyped-call]
    is_whole = math.isclose(divisor, round(divisor), rel_tol=rounding, abs_tol=_EPSILON)
    return round(divisor) if is_whole else None
