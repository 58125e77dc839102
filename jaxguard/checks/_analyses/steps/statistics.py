"""Whether a running statistic, such as a batch norm's, belongs to a network that is trained."""

from collections.abc import Iterator

from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.steps.training import Training, leaf_of

_NORMALISING = ops.ENTRYWISE | ops.SHARD_SUMS | ops.PICKS | {"reduce_sum"}


def is_trained(average: Value, training: Training) -> bool:
    """Whether `average` follows a mean of activations, with trained weights on both their sides.

    One side is not enough: a frozen network may follow a trained one, or lead into one.
    """
    earlier = search.upstream(average, _NORMALISING)
    mean = next((x for x in earlier if x.op == "reduce_sum" and x.is_live), None)
    if mean is None or not mean.is_forward:
        return False
    before = _nearest_weights(search.upstream(mean, _NORMALISING))
    after = _nearest_weights(search.reach([mean], _normalised_users))
    if not any(map(training.is_trained, after)):
        return False
    # A norm of the network's input has no weights before it.
    return not before or any(map(training.is_trained, before))


def _normalised_users(value: Value) -> Iterator[Value]:
    """The next steps from a mean towards the following layer, at which the way ends."""
    if value.op in ops.MATMULS:
        return
    for user in value.users:
        if (user.op in _NORMALISING or user.op in ops.MATMULS) and not user.is_backward:
            yield user


def _nearest_weights(values: Iterator[Value]) -> list[Value]:
    """The arrays that the first matmul or product among `values` takes from outside."""
    for value in values:
        if value.op in ops.MATMULS or (value.op == "mul" and value.is_live):
            weights = [_stored(operand) for operand in value.inputs]
            if any(weights):
                return list(filter(None, weights))
    return []


def _stored(operand: Value) -> Value | None:
    """The array of weights that `operand` is: a constant, an argument or a carry."""
    origin = ops.original(operand)
    if origin.op == "constant":
        return origin if origin.shape else None
    leaf = leaf_of(operand)
    if leaf is None or not leaf.shape:
        return None
    return leaf if ops.is_float(leaf.dtype) else None
