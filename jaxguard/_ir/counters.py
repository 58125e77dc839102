"""Carries that count, and how often a loop runs."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxguard._ir import primitives
from jaxguard._ir.control import Scan

if TYPE_CHECKING:
    from jaxguard._ir.nodes import Scope, Value

_SAME_NUMBERS = primitives.IDENTITIES | {primitives.CAST, "broadcast_in_dim", "reshape", "squeeze"}


class Increment(NamedTuple):
    """Each turn adds `sign * term` to a carry."""

    term: Value
    sign: int


def increment(carry: Value) -> Increment | None:
    following = _plain(carry.inputs[1])
    if following.op not in primitives.SUMS:
        return None
    first, second = following.inputs
    if _plain(first) is carry:
        return Increment(second, -1 if following.op == "sub" else 1)
    if _plain(second) is carry and following.op != "sub":
        return Increment(first, 1)
    return None


def literal(value: Value) -> float | None:
    """The real number that `value` is, or was filled with, if the program spells it out."""
    value = _plain(value)
    if value.op != "constant" or value.shape or getattr(value.dtype, "kind", "O") not in "biufV":
        return None
    number: float = np.asarray(value.data).item()
    return number if isinstance(number, int | float) and not math.isnan(number) else None


def trips(loop: Scope) -> int | None:
    """The length of a scan, or the turns of a while that counts from one number to another."""
    if isinstance(loop.control, Scan):
        return loop.control.length if isinstance(loop.control.length, int) else None
    test = loop.condition
    if test is None or test.op not in ("lt", "le", "gt", "ge"):
        return None
    counter, limit = map(_plain, test.inputs)
    if counter.op != "carry" or counter.scope is not loop or not (step := increment(counter)):
        return None
    start, stride, end = literal(counter.inputs[0]), literal(step.term), literal(limit)
    if start is None or end is None or not stride or not math.isfinite(end - start):
        return None
    stride *= step.sign
    if (stride > 0) != (test.op in ("lt", "le")):
        return None
    steps = (end - start) / stride
    return max(math.ceil(steps) if test.op in ("lt", "gt") else math.floor(steps) + 1, 0)


def _plain(value: Value) -> Value:
    while value.op in _SAME_NUMBERS and len(value.inputs) == 1:
        value = value.inputs[0]
    return value
