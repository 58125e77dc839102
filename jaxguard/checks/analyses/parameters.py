"""Which leaves of the state are parameters: the loss reads them, and a gradient moves them."""

from collections.abc import Iterator

from jaxguard._ir import primitives
from jaxguard._ir.nodes import Phase, Value
from jaxguard._ir.primitives import Kind
from jaxguard.checks.analyses import ops, search
from jaxguard.checks.analyses.lineage import Slot

_HANDING_ON = ops.COPIES | ops.PICKS | {"carry"}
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


def _update_operands(value: Value) -> Iterator[Value]:
    """An optimizer keeps a gradient's size, where a model that acts on an environment does not."""
    if value.phase is not Phase.PLAIN or value.op == "carry":
        return
    size = ops.size(value.shape)
    gathers = value.op in ops.JOINS or value.op in ("unshard", "scan_out")
    for operand in (each for each in value.inputs if ops.is_float(each.dtype)):
        own = ops.size(operand.shape)
        if own == size or gathers or (own > size and value.op in _REARRANGING):
            yield operand
