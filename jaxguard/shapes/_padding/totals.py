"""Sums over padding, and the uses that make a mean, a softmax or a norm of them."""

import collections
import dataclasses
import itertools
import linecache
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxguard._core.findings import Severity, Source
from jaxguard._core.kinds import ShapeGuardKind
from jaxguard._core.versions import is_jax_function
from jaxguard._ir.links import Reduced, is_array_axis
from jaxguard._ir.nodes import Operation
from jaxguard.shapes._findings import PaddingFinding
from jaxguard.shapes._padding.constants import Reciprocal, divisor_of, is_known, is_reciprocal
from jaxguard.shapes._padding.facts import AxisFact, Fill, Pad, PaddingFact, Total
from jaxguard.shapes._padding.padded_axes import multiplied

_CARRIES_TOTAL = frozenset(
    {"add", "sub", "mul", "div", "max", "neg", "abs", "real", "convert_element_type"}
    | {"broadcast_in_dim", "reshape", "squeeze", "transpose", "select_n"}
)
_MASK_THE_SUM = "sum `jnp.where(mask, x, 0)` and divide by the length, or pass `where=mask`"
_MASK_THE_LOGITS = "pass `where=mask`, or use `jnp.where(mask, x, -jnp.inf)`"
_MASK_THE_NORM = "take it of `jnp.where(mask, x, 0)`"
_FILL_WITH_NAN = "take the `nan` form of it, of `jnp.where(mask, x, jnp.nan)`"
# Every median, percentile and `nan` statistic of JAX comes down to one of these.
_STATISTICS = {
    "quantile": "a median or quantile",
    "nanquantile": "a median or quantile",
    "nanmean": "a mean",
}
_NUMBER = re.compile(r"(?<![\w.])(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?")


@dataclasses.dataclass(frozen=True)
class Misuse:
    """What was computed from a total, in words, and what to do instead."""

    total: Total
    result: str
    help: str
    normalises: bool = False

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


def total_after(operation: Operation, operands: Sequence[PaddingFact]) -> Total | None:
    """The sum over padding that the result of `operation` is, apart from constants and layout."""
    name = operation.name
    if name in ("reduce_sum", "dot_general"):
        return reduced(operation, operands)
    cases = operands[1:] if name == "select_n" else operands
    totals = [operand.total for operand in cases if not is_known(operand.constant)]
    if name in _CARRIES_TOTAL and totals and all(totals):
        return totals[0] if len(totals) == 1 or name in ("add", "sub") else None
    return None


def reduced(operation: Operation, operands: Sequence[PaddingFact]) -> Total | None:
    """The total that a reduction or a matmul gives."""
    groups: dict[int, list[AxisFact]] = collections.defaultdict(list)
    sizes = {}
    for link in operation.links():
        if isinstance(link, Reduced) and is_array_axis(link.source):
            groups[link.group].append(operands[link.operand].axes[link.source])
            sizes[link.group] = operation.inputs[link.operand].shape[link.source]
    axes = [group[0] if len(group) == 1 else multiplied(group) for group in groups.values()]
    total, earlier = _total(axes, list(sizes.values())), operands[0].total
    if total is None and earlier and len(operands) == 1:
        return dataclasses.replace(earlier, others=(*earlier.others, *sizes.values()))
    return total


def _total(axes: Sequence[AxisFact], sizes: Sequence[Any]) -> Total | None:
    pads = {index: axis for index, axis in enumerate(axes) if isinstance(axis, Pad)}
    if all(pad.is_mask for pad in pads.values()) or any(p.fill > Fill.RAW for p in pads.values()):
        return None
    index = max(pads, key=lambda index: pads[index].fill in (Fill.RAW, Fill.LOW))
    return Total(pads[index], sizes[index], (*sizes[:index], *sizes[index + 1 :]))


def misuse(
    operation: Operation, operands: Sequence[PaddingFact], source: Source | None
) -> Misuse | None:
    name = operation.name
    for total, factor, divisor in _scalings(operation, operands):
        if not total.divided_at and (found := _as_mean(total, name, factor, divisor, source)):
            return found
    normaliser = _normaliser(operation, operands)
    if normaliser and _is_unmasked(normaliser):
        result = "a log-softmax or log-sum-exp" if name == "log" else "a softmax or normalisation"
        return Misuse(normaliser, result, _MASK_THE_LOGITS, normalises=True)
    return as_norm(operands[0].total) if name in ("sqrt", "rsqrt", "pow") else None


def as_norm(total: Total | None) -> Misuse | None:
    return Misuse(total, "a norm", _MASK_THE_NORM) if total and _is_unmasked(total) else None


def as_statistic(
    operation: Operation, operands: Sequence[PaddingFact], results: Sequence[PaddingFact]
) -> Misuse | None:
    """A call of JAX's that no fill but NaN keeps the padding out of, along a padded axis."""
    eqn = operation.eqn
    if operation.params.get("name") not in _STATISTICS or not eqn or not is_jax_function(eqn):
        return None
    pads = [pad for pad in operands[0].pads.values() if pad.fill in (Fill.ZERO, Fill.LOW, Fill.RAW)]
    if len(pads) <= len(results[0].pads) or all(pad.is_mask for pad in pads):
        return None
    pad = pads[0].holding(Fill.RAW)
    if any(pad.size in other.shape for other in operation.inputs[1:]):  # It was given a mask.
        return None
    return Misuse(Total(pad, pad.size, ()), _STATISTICS[operation.params["name"]], _FILL_WITH_NAN)


def rescaled(operation: Operation, operands: Sequence[PaddingFact]) -> Iterator[Source | None]:
    """The divisions by a bound that `operation` may undo, as in `mean(x * mask) / mean(mask)`."""
    if operation.name in ("mul", "div"):
        for scaled, factor in (operands, operands[::-1]):
            total = scaled.total
            if total and (not is_known(factor.constant) or factor.constant in _counts(total)):
                yield from total.divided_at


def renormalised(
    operation: Operation, operands: Sequence[PaddingFact]
) -> tuple[Source | None, ...]:
    """The softmaxes over padding that it makes good, as in `p * mask / (p * mask).sum()`."""
    normaliser = _normaliser(operation, operands)
    return normaliser.pad.normalised_at if normaliser and normaliser.is_masked else ()


def _normaliser(operation: Operation, operands: Sequence[PaddingFact]) -> Total | None:
    normalises = operation.name in ("div", "log") or is_reciprocal(operation)
    return operands[-1].total if normalises else None


def _is_unmasked(total: Total) -> bool:
    """What follows from a softmax that took the padding in is not another fault."""
    return not (total.is_masked or total.pad.normalised_at)


def _scalings(
    operation: Operation, operands: Sequence[PaddingFact]
) -> Iterator[tuple[Total, Any, Any]]:
    """Each total that it scales, the constant that does it, and the size that it divides by."""
    name = operation.name
    dtype = operation.results[0].dtype
    for scaled, factor in {"div": [operands], "mul": [operands, operands[::-1]]}.get(name, []):
        if scaled.total:
            divisor = divisor_of(factor.constant, dtype, is_factor=name == "mul")
            yield scaled.total, factor.constant, divisor


def _as_mean(
    total: Total, name: str, factor: Any, divisor: Any, source: Source | None
) -> Misuse | None:
    counts = _counts(total)
    is_count = divisor is not None and divisor in counts
    if _is_unmasked(total):
        by_unknown = factor is None if name == "div" else factor == Reciprocal(None)
        by_length = by_unknown or (divisor is not None and divisor == total.pad.length)
        return Misuse(total, "a mean", _MASK_THE_SUM) if is_count or by_length else None
    # A weight, as in `0.5 * total`, can be near the bound by chance. Then its line spells it out.
    is_plain = name == "div" and divisor in _counts(total, short_by=(0,))
    if total.is_masked and is_count and (is_plain or not _is_spelled(factor, source)):
        return Misuse(total, "a mean", "divide by the length, or pass `where=mask`")
    return None


def _counts(total: Total, short_by: Sequence[int] = (0, 1)) -> list[Any]:
    """The sizes that count the padded axis, and not just others of that sum, or one entry less."""
    others = [1]
    for size in total.others:
        others += [other * size for other in others if other * size not in others]
    counts = [
        count
        for other, less in itertools.product(others, short_by)
        for count in (total.bound * other - less, (total.bound - less) * other)
    ]
    return [count for count in counts if count not in others]


def _is_spelled(constant: Any, source: Source | None) -> bool:
    numbers = _NUMBER.findall(linecache.getline(source.file, source.line)) if source else []
    return isinstance(constant, int | float) and any(
        math.isclose(float(number), constant, rel_tol=1e-2) for number in numbers
    )
