"""Which leaves of the state are parameters: the loss reads them, and a gradient moves them."""

from collections.abc import Iterator

from jaxguard._ir import primitives
from jaxguard._ir.nodes import Phase, Value
from jaxguard._ir.primitives import Kind
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.steps.lineage import Slot

_HANDING_ON = ops.COPIES | ops.PICKS | {"carry"}
_GATHERING = ops.JOINS | {"unshard", "scan_out"}
_REARRANGING = ops.ENTRYWISE | ops.CHOICES | ops.PICKS | ops.JOINS | {"reduce_sum"}
_REARRANGING |= primitives.of_kind(Kind.COLLECTIVE)


def readers(value: Value) -> Iterator[Value]:
    """What a differentiated function computes from `value`, or from a copy or a part of it."""
    for copy in search.downstream(value, _HANDING_ON):
        for user in copy.users:
            if user.op not in _HANDING_ON and user.is_forward:
                yield user


def is_parameter(slot: Slot) -> bool:
    if not ops.is_float(slot.old.dtype) or not any(readers(slot.old)):
        return False
    return any(value.is_backward for value in search.reach([slot.new], _update_operands))


def _update_operands(value: Value) -> list[Value]:
    """The operands through which an optimizer may have made `value` from a gradient."""
    if value.phase is not Phase.PLAIN or value.op == "carry":
        return []
    return [x for x in value.inputs if ops.is_float(x.dtype) and _may_be_a_gradient(x, value)]


def _may_be_a_gradient(operand: Value, result: Value) -> bool:
    """Whether the shapes fit an optimizer, which keeps a gradient's size.

    A model that acts on an environment leads from gradients to new state too, but changes sizes.
    """
    if operand.shape == result.shape or result.op in _GATHERING:
        return True
    size, own = ops.size(result.shape), ops.size(operand.shape)
    if not operand.shape:
        return size == 1
    if own >= size:
        return own == size or result.op in _REARRANGING
    # A smaller operand counts only where the members of a `vmap` share a `pmean` of gradients.
    if result.op not in ops.ENTRYWISE or not result.is_mapped:
        return False
    return any(source.op in ops.SHARD_SUMS for source in search.upstream(operand, ops.ENTRYWISE))
