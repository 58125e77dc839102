"""Which operand of a matmul is a layer's weights, and what that tells of the dimensions."""

from collections.abc import Collection, Sequence

from jaxguard._ir.links import Kept, Link, Reduced, Windowed
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops
from jaxguard.checks._analyses.geometry.factors import Order, dimensions, factors_of

_HANDED_ON = ops.COPIES | {"slice", "dynamic_slice", "split", "unstack", "carry"}


def note_layer(
    product: Value,
    links: Sequence[Link],
    layouts: Sequence[Sequence[Order]],
    trained: Collection[Value],
) -> Value | None:
    """If `product` is a layer, note its rows and its features, and return its weights."""
    free: tuple[list[Order], list[Order]] = ([], [])
    summed: tuple[list[Order], list[Order]] = ([], [])
    targets = [link.target for link in links if isinstance(link, Kept)]
    for link in links:
        if isinstance(link, Reduced):
            summed[link.operand].append(layouts[link.operand][link.source])  # type: ignore[call-overload]
        # An axis that both operands keep is a batch axis, which says nothing of either.
        elif isinstance(link, Kept | Windowed) and targets.count(link.target) < 2:
            free[link.operand].append(layouts[link.operand][link.source])  # type: ignore[call-overload]

    weights = _weights(product, free, summed, trained)
    if weights is None:
        return None
    note_weights([*free[weights], *summed[weights]])
    for dimension in dimensions(factors_of(free[1 - weights])):
        dimension.note_mapped_over()
    for factor in factors_of(summed[1 - weights]):
        if factor.dimension and factor.is_whole:
            factor.dimension.note_projected()
    return product.inputs[weights]


def note_weights(layout: Sequence[Order]) -> None:
    for dimension in dimensions(factors_of(layout)):
        dimension.note_learned()


def is_embedding(lookup: Value, trained: Collection[Value]) -> bool:
    """Whether a gather takes rows of a matrix of weights."""
    table = _stored(lookup.inputs[0])
    if table is None or len(lookup.inputs[0].shape) != 2 or not ops.is_float(table.dtype):
        return False
    # An untrained matrix with a vector of indices may as well be data that is shuffled.
    return table in trained or len(lookup.shape) > 2


def _weights(
    product: Value,
    free: Sequence[list[Order]],
    summed: Sequence[list[Order]],
    trained: Collection[Value],
) -> int | None:
    """The place of the operand that is the weights, or `None` if both are activations.

    `free` and `summed` have, for each operand, the axes that the product keeps and contracts.
    """
    if product.op != "dot_general":
        return 1  # A convolution's second operand is its kernel.
    has_rows = [_has_rows([*free[side], *summed[side]]) for side in (0, 1)]
    stored = [_stored(operand) for operand in product.inputs]
    (_, contracted), (batched, _) = product.params["dimension_numbers"]

    def can_be(side: int) -> bool:
        if has_rows[side]:
            return False
        is_stored, meets_rows = stored[side] is not None, has_rows[1 - side]
        if not batched:
            return is_stored or meets_rows
        # Attention has batch axes too, so experts or an ensemble need more evidence.
        return stored[side] in trained or (is_stored and meets_rows)

    # `x @ w` is the usual order. A mapped `w @ x` sums over the last axis of its second operand.
    is_mapped_vector = product.is_mapped and 0 not in contracted

    def likelihood(side: int) -> tuple[int, ...]:
        is_regrouped = any(order.made_by for order in free[side])
        is_usual = side == (0 if is_mapped_vector else 1)
        is_stored = stored[side] is not None
        return stored[side] in trained, is_stored, not is_regrouped, -len(free[side]), is_usual

    return max(filter(can_be, (0, 1)), key=likelihood, default=None)


def _has_rows(orders: Sequence[Order]) -> bool:
    return any(dimension.is_rows for dimension in dimensions(factors_of(orders)))


def _stored(value: Value) -> Value | None:
    """The argument or the constant that `value` is, or is a part of."""
    while value.op in _HANDED_ON:
        value = value.inputs[0]
    return value if value.op in ("input", "constant") and value.shape else None
