"""Sums over padding, and the uses that make a mean, a softmax or a norm of them."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jaxguard._core.findings import Severity, Source
from jaxguard._core.kinds import ShapeGuardKind
from jaxguard.shapes.axis_rules import paired_axes, shape_of
from jaxguard.shapes.findings import PaddingFinding
from jaxguard.shapes.padding import AxisFact, Fact, Fill, Pad, Total

_CARRIES_TOTAL = frozenset(
    {"add", "sub", "mul", "div", "max", "neg", "abs", "real", "convert_element_type"}
    | {"broadcast_in_dim", "reshape", "squeeze", "transpose"}
)
_MASK_THE_SUM = "sum `jnp.where(mask, x, 0)` and divide by the length, or pass `where=mask`"
_MASK_THE_LOGITS = "pass `where=mask`, or use `jnp.where(mask, x, -jnp.inf)`"
_MASK_THE_NORM = "take it of `jnp.where(mask, x, 0)`"


@dataclasses.dataclass(frozen=True)
class Misuse:
    """What was computed from a total, in words, and what to do instead."""

    total: Total
    result: str
    help: str

    def finding(self, source: Source | None) -> PaddingFinding:
        pad, bound = self.total.pad, self.total.bound
        message = f"{self.result} over an axis of <={bound} takes in padding that was not masked"
        if self.total.is_masked:
            message = f"a sum over an axis of <={bound} is divided by that bound, not the length"
        return PaddingFinding(
            kind=ShapeGuardKind.NON_EXACT_SHAPE,
            severity=Severity.WARNING,
            message=message,
            source=source,
            notes=(f"the axis is bounded at {pad.origin or 'its spec'}",),
            help=self.help,
            bound_at=(pad.origin,) if pad.origin else (),
            derivative_rule=None,
        )


def total_after(eqn: JaxprEqn, operands: Sequence[Fact]) -> Total | None:
    """The sum over padding that the result of `eqn` is, apart from constants and layout."""
    name = eqn.primitive.name
    if name == "reduce_sum":
        return reduced(eqn, operands[0])
    if name == "dot_general":
        contracted, _ = eqn.params["dimension_numbers"]
        sizes = [shape_of(eqn.invars[0])[index] for index in contracted[0]]
        return _total(paired_axes(operands, contracted), sizes)
    totals = [operand.total for operand in operands if operand.constant is None]
    if name in _CARRIES_TOTAL and totals and all(totals):
        return totals[0] if len(totals) == 1 or name in ("add", "sub") else None
    return None


def reduced(eqn: JaxprEqn, operand: Fact) -> Total | None:
    shape, indices = shape_of(eqn.invars[0]), eqn.params["axes"]
    sizes = [shape[index] for index in indices]
    total = _total([operand.axes[index] for index in indices], sizes)
    if total is None and operand.total:
        return dataclasses.replace(operand.total, others=operand.total.others * math.prod(sizes))
    return total


def _total(axes: Sequence[AxisFact], sizes: Sequence[Any]) -> Total | None:
    pads = {index: axis for index, axis in enumerate(axes) if isinstance(axis, Pad)}
    if all(pad.is_mask for pad in pads.values()) or any(p.fill > Fill.RAW for p in pads.values()):
        return None
    index = max(pads, key=lambda index: pads[index].fill in (Fill.RAW, Fill.LOW))
    return Total(pads[index], sizes[index], math.prod([*sizes[:index], *sizes[index + 1 :]]))


def misuse(eqn: JaxprEqn, operands: Sequence[Fact]) -> Misuse | None:
    name, total = eqn.primitive.name, operands[0].total if operands else None
    if name == "div":
        return _in_division(*operands)
    if name == "mul":
        return _in_scaling(*operands) or _in_scaling(*reversed(operands))
    if total is None or total.is_masked:
        return None
    if name == "log":
        return Misuse(total, "a log-softmax or log-sum-exp", _MASK_THE_LOGITS)
    return as_norm(total) if name in ("sqrt", "rsqrt", "pow") else None


def as_norm(total: Total | None) -> Misuse | None:
    return None if total is None or total.is_masked else Misuse(total, "a norm", _MASK_THE_NORM)


def makes_good(eqn: JaxprEqn, operands: Sequence[Fact]) -> Iterator[Source | None]:
    """The divisions by a bound that `eqn` may undo, as in `mean(x * mask) / mean(mask)`."""
    if eqn.primitive.name in ("mul", "div"):
        for scaled, factor in (operands, operands[::-1]):
            total = scaled.total
            if total and (factor.constant is None or _counts(factor, total)):
                yield from total.divided_at


def _in_division(numerator: Fact, denominator: Fact) -> Misuse | None:
    total = numerator.total
    if total and not total.divided_at:
        if total.is_masked and _counts(denominator, total):
            return Misuse(total, "a mean", "divide by the length, or pass `where=mask`")
        lengths = (None, total.pad.length)
        if not total.is_masked and (denominator.constant in lengths or _counts(denominator, total)):
            return Misuse(total, "a mean", _MASK_THE_SUM)
    if denominator.total and not denominator.total.is_masked:
        return Misuse(denominator.total, "a softmax or normalisation", _MASK_THE_LOGITS)
    return None


def _in_scaling(scaled: Fact, factor: Fact) -> Misuse | None:
    # A masked sum is spared: its weight in a loss may be the bound's reciprocal by chance.
    total = scaled.total
    if not total or total.is_masked or not isinstance(factor.constant, float):
        return None
    count = total.bound * total.others
    if isinstance(count, int) and math.isclose(factor.constant * count, 1, rel_tol=1e-6):
        return Misuse(total, "a mean", _MASK_THE_SUM)
    return None


def _counts(factor: Fact, total: Total) -> bool:
    """Whether `factor` counts the padded axis, and not just the others of that sum."""
    counts = (total.bound, total.bound * total.others)
    return factor.constant in counts and factor.constant != total.others
