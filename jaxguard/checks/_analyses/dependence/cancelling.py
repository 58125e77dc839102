"""Where one operand may undo the other, so that a path through either proves nothing.

A softmax of `x - max(x)` has a path from every entry to every other through the maximum, and yet
the maximum has no effect on it.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jaxguard._ir.links import Axis
from jaxguard._ir.nodes import Value
from jaxguard._ir.primitives import Kind
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.dependence import regions
from jaxguard.checks._analyses.dependence.regions import Reach

_INTO_EXP = frozenset({"select_n", "sub", "exp"})
_TOTALS = frozenset({"reduce_sum", "cumsum", "dot_general"})
_SCALINGS = frozenset({"mul", "select_n", "div", ops.CAST}) | ops.RESHAPES


class Cancellation(NamedTuple):
    """How the two operands of a sum or of a quotient may undo each other.

    Attributes:
        is_undone_later: Whether a later normalisation removes the second operand's effect.
        summarised: If the terms of a sum may cancel, the axes along which one is a summary of the
            other. A mean is one, and cannot undo a single entry.
    """

    is_undone_later: bool = False
    summarised: frozenset[Axis] | None = None


NONE = Cancellation()


def of_sum(total: Value) -> Cancellation:
    """The cancellation of a sum or a difference, both of whose terms read a chosen entry."""
    if _is_softmax_shift(total):
        return Cancellation(is_undone_later=True)
    # `x + stop_gradient(y - x)` is `y`.
    has_negative = any(term.op in ("neg", "stop_gradient") for term in total.inputs)
    if total.op != "sub" and not has_negative:
        return NONE
    for whole, summary in (total.inputs, total.inputs[::-1]):
        if axes := _summarised_axes(summary, whole):
            return Cancellation(summarised=axes)
    return Cancellation(summarised=frozenset())


def of_quotient(quotient: Value) -> Cancellation:
    """The cancellation of a quotient whose divisor reads a chosen entry."""
    return Cancellation(is_undone_later=_is_normalised_again(quotient))


def _is_softmax_shift(difference: Value) -> bool:
    """Whether it takes a summary off logits, such as their maximum, which the softmax undoes."""
    if difference.op != "sub":
        return False
    whole, term = difference.inputs
    if not _spanned_axes(whole) - _spanned_axes(term):
        return False
    if not any(value.op == "exp" for value in search.downstream(difference, _INTO_EXP)):
        return False
    return search.is_maximum(term) or bool(_summarised_axes(term, whole))


def _summarised_axes(summary: Value, whole: Value) -> frozenset[Axis]:
    """The axes along which `summary` is a reduction of `whole`, if there are any."""
    axes = _spanned_axes(whole) - _spanned_axes(summary)
    if not axes:
        return axes
    is_reduced = False
    for step in search.chain(summary):
        if step is ops.original(whole):
            return axes if is_reduced else frozenset()
        is_reduced |= step.kind is Kind.REDUCTION
    return frozenset()


def _spanned_axes(value: Value) -> frozenset[Axis]:
    """The axes along which it is no mere broadcast."""
    while value.op in (ops.CAST, "stop_gradient"):
        value = value.inputs[0]
    sizes: Iterable[tuple[int, int]] = enumerate(value.shape)
    if value.op == "broadcast_in_dim":
        sizes = zip(value.params["broadcast_dimensions"], value.inputs[0].shape, strict=True)
    return frozenset(axis for axis, size in sizes if size != 1)


def apart(
    reaches: Sequence[Reach], summarised: frozenset[Axis], sizes: Mapping[Axis, int]
) -> list[Reach]:
    """The two operands of a difference, neither sure where the other may cancel it."""

    def rest(reach: Reach, other: Reach) -> Reach:
        overlap = regions.meet(reach.sure, other.may)
        doubtful = frozenset(box for box in overlap if summarised <= dict(box).keys())
        return regions.bounded(reach.may, regions.without(reach.sure, doubtful, sizes))

    first, second = reaches
    return [rest(first, second), rest(second, first)]


def _is_normalised_again(quotient: Value) -> bool:
    """Whether it is masked and then divided by its own sum, which removes its first divisor."""
    if ops.original(quotient.inputs[1]).op != "reduce_sum":
        return False
    for scaled in search.downstream(quotient, _SCALINGS):
        for total in scaled.users:
            if total.op not in _TOTALS or total.is_backward:
                continue
            if any(map(ops.is_divisor, search.downstream(total, ops.COPIES | {"add", "max"}))):
                return True
    return False
