"""Which operand of a matmul is a layer's weights, and what that tells of the dimensions."""

from collections.abc import Collection, Sequence

from jaxguard._ir.links import Kept, Link, Reduced, Windowed
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops
from jaxguard.checks._analyses.geometry.factors import Order, dimensions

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
        elif isinstance(link, Kept | Windowed) and targets.count(link.target) < 2:
            free[link.operand].append(layouts[link.operand][link.source])  # type: ignore[call-overload]

    weights = _weights(product, free, summed, trained)
    if weights is None:
        return None
    note_weights([*free[weights], *summed[weights]])
    for order in free[1 - weights]:
        for dimension in dimensions(order.factors):
            dimension.note_mapped_over()
    for order in summed[1 - weights]:
        for factor in order.factors:
            if factor.dimension and factor.is_whole:
                factor.dimension.note_projected()
    return product.inputs[weights]


def note_weights(layout: Sequence[Order]) -> None:
    for order in layout:
        for dimension in dimensions(order.factors):
            dimension.note_learned()


def is_embedding(lookup: Value, trained: Collection[Value]) -> bool:
    """Whether it takes rows of a stored matrix: a trained one, or else for given indices."""
    table = _stored(lookup.inputs[0])
    if table is None or len(lookup.inputs[0].shape) != 2 or not ops.is_float(table.dtype):
        return False
    return table in trained or len(lookup.shape) > 2


def _weights(
    product: Value,
    free: Sequence[list[Order]],
    summed: Sequence[list[Order]],
    trained: Collection[Value],
) -> int | None:
    if product.op != "dot_general":
        return 1
    has_rows = [_has_rows([*free[side], *summed[side]]) for side in (0, 1)]
    stored = [_stored(operand) for operand in product.inputs]
    (_, contracted), (batched, _) = product.params["dimension_numbers"]

    def can_be(side: int) -> bool:
        if has_rows[side]:
            return False
        if batched:  # Experts or an ensemble, unless it is attention.
            return stored[side] in trained or (has_rows[1 - side] and stored[side] is not None)
        return stored[side] is not None or has_rows[1 - side]

    # `x @ w` is the usual order. A mapped `w @ x` sums over the last axis of its second operand.
    is_mapped_vector = product.is_mapped and 0 not in contracted

    def likelihood(side: int) -> tuple[int, ...]:
        is_regrouped = any(order.made_by for order in free[side])
        is_usual = side == (0 if is_mapped_vector else 1)
        is_stored = stored[side] is not None
        return stored[side] in trained, is_stored, not is_regrouped, -len(free[side]), is_usual

    return max(filter(can_be, (0, 1)), key=likelihood, default=None)


def _has_rows(orders: Sequence[Order]) -> bool:
    return any(each.is_rows for order in orders for each in dimensions(order.factors))


def _stored(value: Value) -> Value | None:
    """The argument or the constant that `value` is, or is a part of."""
    while value.op in _HANDED_ON:
        value = value.inputs[0]
    return value if value.op in ("input", "constant") and value.shape else None
