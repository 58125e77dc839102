"""Where one operand may undo the other, so that a path through either proves nothing."""

from collections.abc import Iterable, Mapping, Sequence

from jaxguard._ir.links import Axis
from jaxguard._ir.nodes import Value
from jaxguard._ir.primitives import Kind
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.dependence import regions
from jaxguard.checks._analyses.dependence.regions import Reach

_INTO_EXP = frozenset({"select_n", "sub", "exp"})
_TOTALS = frozenset({"reduce_sum", "cumsum", "dot_general"})
_SCALINGS = frozenset({"mul", "select_n", "div", ops.CAST}) | ops.RESHAPES


def summarised_axes(total: Value) -> frozenset[Axis] | None:
    """The axes along which one term is a summary of the other, as a mean is, and cannot undo it.

    It is `None` if the terms cannot undo each other at all.
    """
    # `x + stop_gradient(y - x)` is `y`.
    undoing = ("neg", "stop_gradient")
    if total.op != "sub" and not any(term.op in undoing for term in total.inputs):
        return None
    for whole, summary in (total.inputs, total.inputs[::-1]):
        if axes := _summarises(summary, whole):
            return axes
    return frozenset()


def is_softmax_shift(difference: Value) -> bool:
    """Whether it takes a summary off logits, such as their maximum, which the softmax undoes."""
    if difference.op != "sub":
        return False
    whole, term = difference.inputs
    if not _spanned_axes(whole) - _spanned_axes(term):
        return False
    if not any(value.op == "exp" for value in search.downstream(difference, _INTO_EXP)):
        return False
    return search.is_maximum(term) or bool(_summarises(term, whole))


def _summarises(summary: Value, whole: Value) -> frozenset[Axis]:
    axes = _spanned_axes(whole) - _spanned_axes(summary)
    steps = list(search.chain(summary)) if axes else []
    if ops.original(whole) not in steps:
        return frozenset()
    between = steps[: steps.index(ops.original(whole))]
    return axes if any(step.kind is Kind.REDUCTION for step in between) else frozenset()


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


def is_normalised_again(quotient: Value) -> bool:
    """Whether it is masked and then divided by its own sum, which removes its first divisor."""
    if ops.original(quotient.inputs[1]).op != "reduce_sum":
        return False
    for scaled in search.downstream(quotient, _SCALINGS):
        for total in scaled.users:
            if total.op not in _TOTALS or total.is_backward:
                continue
            for divisor in search.downstream(total, ops.COPIES | {"add", "max"}):
                if any(x.op == "div" and x.inputs[1] is divisor for x in divisor.users):
                    return True
    return False
