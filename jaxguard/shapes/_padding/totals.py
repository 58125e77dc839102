"""Sums over padding, and the uses that make a mean, a softmax or a norm of them."""

import collections
import dataclasses
import itertools
import linecache
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxguard._core.findings import Severity, Source
from jaxguard._core.kinds import ShapeGuardKind
from jaxguard._core.meta import Size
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
    """The total that `operation` makes or hands on. Constants and changes of layout keep one."""
    name = operation.name
    if name in ("reduce_sum", "dot_general"):
        return reduced(operation, operands)
    cases = operands[1:] if name == "select_n" else operands
    totals = [operand.total for operand in cases if not is_known(operand.constant)]
    if name not in _CARRIES_TOTAL or not totals or not all(totals):
        return None
    # Two totals add up to another. Their product or quotient is no sum over the padding.
    if len(totals) == 1 or name in ("add", "sub"):
        return totals[0]
    return None


def reduced(operation: Operation, operands: Sequence[PaddingFact]) -> Total | None:
    """The total that a reduction or a matmul gives."""
    # A group holds the axes that are summed together: one, or in a matmul one of each operand.
    groups: dict[int, list[AxisFact]] = collections.defaultdict(list)
    sizes = {}
    for link in operation.links():
        if isinstance(link, Reduced) and is_array_axis(link.source):
            groups[link.group].append(operands[link.operand].axes[link.source])
            sizes[link.group] = operation.inputs[link.operand].shape[link.source]
    axes = [group[0] if len(group) == 1 else multiplied(group) for group in groups.values()]
    if total := _total(axes, list(sizes.values())):
        return total
    earlier = operands[0].total
    if earlier and len(operands) == 1:  # A total is summed further, over other axes.
        return dataclasses.replace(earlier, others=(*earlier.others, *sizes.values()))
    return None


def _total(axes: Sequence[AxisFact], sizes: Sequence[Any]) -> Total | None:
    """A sum over these axes. Of several padded ones it is about the first that is unmasked."""
    pads = {index: axis for index, axis in enumerate(axes) if isinstance(axis, Pad)}
    if all(pad.is_mask for pad in pads.values()):
        return None
    if not all(pad.fill.is_judged for pad in pads.values()):
        return None
    index = max(pads, key=lambda index: pads[index].fill in (Fill.RAW, Fill.LOW))
    return Total(pads[index], sizes[index], others=(*sizes[:index], *sizes[index + 1 :]))


def misuse(
    operation: Operation, operands: Sequence[PaddingFact], source: Source | None
) -> Misuse | None:
    """The faulty mean, softmax or norm that `operation` makes of a total, if it makes one."""
    for scaling in _scalings(operation, operands):
        if found := _as_mean(scaling, source):
            return found
    name, normaliser = operation.name, _normaliser(operation, operands)
    if normaliser and _is_unmasked(normaliser):
        result = "a log-softmax or log-sum-exp" if name == "log" else "a softmax or normalisation"
        return Misuse(normaliser, result, _MASK_THE_LOGITS, normalises=True)
    if name in ("sqrt", "rsqrt", "pow"):
        return as_norm(operands[0].total)
    return None


def as_norm(total: Total | None) -> Misuse | None:
    if total and _is_unmasked(total):
        return Misuse(total, "a norm", _MASK_THE_NORM)
    return None


def as_statistic(
    operation: Operation, operands: Sequence[PaddingFact], results: Sequence[PaddingFact]
) -> Misuse | None:
    """A median, quantile or `nanmean` along a padded axis. Only NaN keeps padding out of those."""
    if operation.params.get("name") not in _STATISTICS:
        return None
    if not operation.eqn or not is_jax_function(operation.eqn):
        return None
    # `CHOSEN` padding may be NaN.
    pads = [pad for pad in operands[0].pads.values() if pad.fill in (Fill.ZERO, Fill.LOW, Fill.RAW)]
    reduces_padding = len(pads) > len(results[0].pads)
    if not reduces_padding or all(pad.is_mask for pad in pads):
        return None
    pad = pads[0].holding(Fill.RAW)
    if any(pad.size in other.shape for other in operation.inputs[1:]):  # It was given a mask.
        return None
    return Misuse(Total(pad, pad.size, ()), _STATISTICS[operation.params["name"]], _FILL_WITH_NAN)


def rescaled(operation: Operation, operands: Sequence[PaddingFact]) -> Iterator[Source | None]:
    """The divisions by a bound that `operation` may undo, as in `mean(x * mask) / mean(mask)`."""
    if operation.name not in ("mul", "div"):
        return
    for scaled, factor in (operands, operands[::-1]):
        if scaled.total is None:
            continue
        if not is_known(factor.constant) or factor.constant in _counts(scaled.total):
            yield from scaled.total.divided_at


def renormalised(
    operation: Operation, operands: Sequence[PaddingFact]
) -> tuple[Source | None, ...]:
    """The lines of the softmaxes that `operation` repairs, as in `p * mask / (p * mask).sum()`."""
    normaliser = _normaliser(operation, operands)
    if normaliser and normaliser.is_masked:
        return normaliser.pad.normalised_at
    return ()


def _normaliser(operation: Operation, operands: Sequence[PaddingFact]) -> Total | None:
    """The total that `operation` divides by, or takes the log of."""
    if operation.name in ("div", "log") or is_reciprocal(operation):
        return operands[-1].total
    return None


def _is_unmasked(total: Total) -> bool:
    """Padding that a softmax took in counts as masked, so that one fault gives one warning."""
    return not (total.is_masked or total.pad.normalised_at)


class _Scaling(NamedTuple):
    """A total that is multiplied or divided by `constant`, and so divided by the size `divisor`."""

    total: Total
    is_division: bool
    constant: Any
    divisor: Size | None

    @property
    def may_divide_by_length(self) -> bool:
        """A divisor that is not known while tracing may be the number of real entries."""
        if self.divisor is not None:
            return bool(self.divisor == self.total.pad.length)
        if self.is_division:
            return self.constant is None
        return bool(self.constant == Reciprocal(None))


def _scalings(operation: Operation, operands: Sequence[PaddingFact]) -> Iterator[_Scaling]:
    """The totals that `operation` scales, apart from those already divided by their bound."""
    if operation.name not in ("div", "mul"):
        return
    is_division, dtype = operation.name == "div", operation.results[0].dtype
    orders = [operands] if is_division else [operands, operands[::-1]]
    for scaled, factor in orders:
        if scaled.total and not scaled.total.divided_at:
            divisor = divisor_of(factor.constant, dtype, is_factor=not is_division)
            yield _Scaling(scaled.total, is_division, factor.constant, divisor)


def _as_mean(scaling: _Scaling, source: Source | None) -> Misuse | None:
    """A mean is wrong if its sum took padding in, or if it divides a masked sum by the bound."""
    total, divisor = scaling.total, scaling.divisor
    divides_by_bound = divisor is not None and divisor in _counts(total)
    if _is_unmasked(total):
        is_mean = divides_by_bound or scaling.may_divide_by_length
        return Misuse(total, "a mean", _MASK_THE_SUM) if is_mean else None
    if not total.is_masked or not divides_by_bound:
        return None
    # A weight, as in `0.5 * total`, can be near the bound by chance. Then its line spells it out.
    is_plain_mean = scaling.is_division and divisor in _counts(total, short_by=(0,))
    if not is_plain_mean and _is_spelled(scaling.constant, source):
        return None
    return Misuse(total, "a mean", "divide by the length, or pass `where=mask`")


def _counts(total: Total, short_by: Sequence[int] = (0, 1)) -> list[Any]:
    """The divisors that would count the padding in: the bound, times any other summed sizes.

    A variance divides by one less, hence `short_by`. A divisor that the other axes alone also give
    is left out.
    """
    products = [1]
    for size in total.others:
        products += [each * size for each in products if each * size not in products]
    counts = []
    for product, less in itertools.product(products, short_by):
        counts += [total.bound * product - less, (total.bound - less) * product]
    return [count for count in counts if count not in products]


def _is_spelled(constant: Any, source: Source | None) -> bool:
    """Whether that line of the user's has this number written in it."""
    if source is None or not isinstance(constant, int | float):
        return False
    numbers = _NUMBER.findall(linecache.getline(source.file, source.line))
    return any(math.isclose(float(number), constant, rel_tol=1e-2) for number in numbers)
