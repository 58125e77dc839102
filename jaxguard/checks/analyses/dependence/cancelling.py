"""Where one operand may undo the other, so that a path through either proves nothing."""

from collections.abc import Iterable, Mapping, Sequence

from jaxguard._ir.links import Axis
from jaxguard._ir.nodes import Value
from jaxguard.checks.analyses import ops, search
from jaxguard.checks.analyses.dependence import regions
from jaxguard.checks.analyses.dependence.regions import Reach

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
        if _is_softmax_shift(total, summary):
            return None
        axes = _spanned_axes(whole) - _spanned_axes(summary)
        if axes and ops.original(whole) in search.chain(summary):
            return axes
    return frozenset()


def _is_softmax_shift(difference: Value, term: Value) -> bool:
    if term.shape == difference.shape and term.op != "broadcast_in_dim":
        return False
    later = search.downstream(difference, {"select_n", "exp"})
    return any(value.op == "exp" for value in later) and search.is_maximum(term)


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
            if total.op != "reduce_sum" or total.is_backward:
                continue
            for divisor in search.downstream(total, ops.COPIES | {"add", "max"}):
                if any(x.op == "div" and x.inputs[1] is divisor for x in divisor.users):
                    return True
    return False
