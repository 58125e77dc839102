"""For each family of primitives, how the axes of the operands become those of one result."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from jaxguard._core.meta import Size
from jaxguard._ir.links import (
    Axis,
    Indexed,
    Kept,
    Link,
    Mixed,
    New,
    Prefixed,
    Reduced,
    Regrouped,
    Shifted,
    Windowed,
)

Shape: TypeAlias = tuple[Size, ...]
Links: TypeAlias = Iterator[Link]


class Application(NamedTuple):
    """A primitive's parameters, the shapes around it, and which of its results is asked about."""

    params: Mapping[str, Any]
    operands: Sequence[Shape]
    shape: Shape
    result: int = 0

    @property
    def rank(self) -> int:
        return len(self.shape)


AxisRule: TypeAlias = Callable[[Application], Iterable[Link]]


def _others(rank: int, dropped: Iterable[Axis]) -> list[int]:
    dropped = set(dropped)
    return [axis for axis in range(rank) if axis not in dropped]


def _kept(operand: int, sources: Iterable[int], targets: Iterable[int] | None = None) -> Links:
    """`sources` become `targets`, or else the result's axes from the first on."""
    for source, target in zip(sources, itertools.count() if targets is None else targets):  # noqa: B905
        yield Kept(operand, source, target)


def _in_place(operand: int, rank: int, *exceptions: Axis) -> Links:
    axes = _others(rank, exceptions)
    return _kept(operand, axes, axes)


def unknown(app: Application) -> Links:
    """Every position of the result can read every position of every operand."""
    for operand, shape in enumerate(app.operands):
        for source in range(len(shape)):
            for target in range(app.rank) or [None]:
                yield Mixed(operand, source, target)
    if not any(app.operands):
        yield from generated(app)


def generated(app: Application) -> Links:
    return (New(axis, varies=True) for axis in range(app.rank))


def iota(app: Application) -> Links:
    return (New(axis, varies=axis == app.params["dimension"]) for axis in range(app.rank))


def identity(app: Application) -> Links:
    """Each result is the operand at its place."""
    return _in_place(app.result, app.rank)


def elementwise(app: Application) -> Links:
    for operand, shape in enumerate(app.operands):
        for axis, size in enumerate(shape):
            if size == app.shape[axis]:  # Or it is 1, and broadcast.
                yield Kept(operand, axis, axis)


def leading(app: Application) -> Links:
    """The axes that both have are kept. The rest hold one entry's parts: its bits, or its keys."""
    for operand, shape in enumerate(app.operands):
        shared = min(len(shape), app.rank)
        yield from (Kept(operand, i, i) for i in range(shared) if shape[i] == app.shape[i])
        yield from (Reduced(operand, axis, None) for axis in range(shared, len(shape)))
    for axis in range(max(map(len, app.operands)), app.rank):
        yield New(axis, varies=True)


def broadcast(app: Application) -> Links:
    sources = {target: axis for axis, target in enumerate(app.params["broadcast_dimensions"])}
    for target, size in enumerate(app.shape):
        if target in sources and app.operands[0][sources[target]] == size:
            yield Kept(0, sources[target], target)
        else:
            yield New(target)


def transpose(app: Application) -> Links:
    return _kept(0, app.params["permutation"])


def squeeze(app: Application) -> Links:
    return _kept(0, _others(len(app.operands[0]), app.params["dimensions"]))


def reshape(app: Application) -> Links:
    old = app.operands[0]
    order = app.params["dimensions"] or range(len(old))
    for places, targets in runs([old[axis] for axis in order], app.shape):
        sources = tuple(order[place] for place in places)
        if len(sources) == len(targets) == 1:
            yield Kept(0, sources[0], targets[0])
        else:
            yield Regrouped(0, sources, tuple(targets))
    yield from (New(axis) for axis, size in enumerate(app.shape) if size == 1)


def runs(old: Sequence[Size], new: Sequence[Size]) -> Iterator[tuple[list[int], list[int]]]:
    """The runs of axes that hold the same entries before and after a reshape, less those of 1."""

    def ends(shape: Sequence[Size]) -> list[tuple[int, Size]]:
        products = itertools.accumulate(shape, operator.mul)
        return [(axis, end) for axis, end in enumerate(products) if shape[axis] != 1]

    sources: list[int] = []
    remaining = ends(new)
    for axis, end in ends(old):
        sources.append(axis)
        # Symbolic sizes have no order, so a run ends where two products are equal.
        count = next((i + 1 for i, (_, other) in enumerate(remaining) if other == end), 0)
        if count:
            yield sources, [target for target, _ in remaining[:count]]
            sources, remaining = [], remaining[count:]
    if sources and remaining:
        yield sources, [target for target, _ in remaining]


def _shifted(app: Application, operand: int, axis: int, **shift: Any) -> Link:
    link = Shifted(operand, axis, axis, **shift)
    is_whole = app.operands[operand][axis] == app.shape[axis]
    if is_whole and (link.start, link.step, link.dilation) == (0, 1, 1):
        return Kept(operand, axis, axis)
    return link


def slice_(app: Application) -> Links:
    strides = app.params["strides"] or (1,) * app.rank
    for axis, start in enumerate(app.params["start_indices"]):
        yield _shifted(app, 0, axis, start=start, step=strides[axis])


def reverse(app: Application) -> Links:
    yield from _in_place(0, app.rank, *app.params["dimensions"])
    for axis in app.params["dimensions"]:
        yield Shifted(0, axis, axis, start=app.shape[axis] - 1, step=-1)


def pad(app: Application) -> Links:
    for axis, (low, _, interior) in enumerate(app.params["padding_config"]):
        yield _shifted(app, 0, axis, start=-low, dilation=interior + 1)


def tile(app: Application) -> Links:
    return (_shifted(app, 0, axis, wraps=True) for axis in range(app.rank))


def concatenate(app: Application) -> Links:
    axis, offset = app.params["dimension"], 0
    for operand, shape in enumerate(app.operands):
        yield from _in_place(operand, app.rank, axis)
        yield _shifted(app, operand, axis, start=-offset)
        offset += shape[axis]


def split(app: Application) -> Links:
    axis = app.params["axis"]
    yield from _in_place(0, app.rank, axis)
    yield _shifted(app, 0, axis, start=sum(app.params["sizes"][: app.result]))


def stack(app: Application) -> Links:
    axis = app.params["axis"]
    for operand in range(len(app.operands)):
        yield from _kept(operand, range(app.rank - 1), _others(app.rank, [axis]))
        yield Shifted(operand, None, axis, start=-operand)


def unstack(app: Application) -> Links:
    axis = app.params["axis"]
    yield from _kept(0, _others(app.rank + 1, [axis]))
    yield Shifted(0, axis, None, start=app.result)


def reduction(app: Application) -> Links:
    """That of a collective also names axes of the mesh."""
    axes = app.params["axes"] if "axes" in app.params else app.params["dimensions"]
    for operand, shape in enumerate(app.operands):
        if operand and not shape:  # The initial value of a `reduce`.
            continue
        yield from _kept(operand, _others(len(shape), axes))
        yield from (Reduced(operand, axis, None, group) for group, axis in enumerate(axes))


def cumulative(app: Application) -> Links:
    axis = app.params["axis"]
    yield from _in_place(0, app.rank, axis)
    yield Prefixed(0, axis, axis, app.params["reverse"])


def window(app: Application) -> Links:
    params = app.params
    for operand, shape in enumerate(app.operands):
        for axis, size in enumerate(shape):
            link = Windowed(
                operand,
                axis,
                axis,
                width=params["window_dimensions"][axis],
                start=-params["padding"][axis][0],
                step=params["window_strides"][axis],
                spacing=params["window_dilation"][axis],
                dilation=params["base_dilation"][axis],
            )
            is_plain = (link.width, link.start, link.step, link.dilation) == (1, 0, 1, 1)
            yield Kept(operand, axis, axis) if is_plain and size == app.shape[axis] else link


def spread_windows(app: Application) -> Links:
    """The gradient of a pooling: each window's value goes back to one of its positions."""
    for operand, shape in enumerate(app.operands):
        for axis, size in enumerate(shape):
            is_plain = app.params["window_dimensions"][axis] == 1 and size == app.shape[axis]
            yield Kept(operand, axis, axis) if is_plain else Mixed(operand, axis, axis)


def mixing(parameter: str) -> AxisRule:
    """A sort or a search along the axis that `parameter` names."""

    def rule(app: Application) -> Links:
        axis = app.params[parameter] % app.rank
        for operand in range(len(app.operands)):
            yield from _in_place(operand, app.rank, axis)
            yield Mixed(operand, axis, axis)

    return rule


def _batched(app: Application, batch: int) -> Links:
    """The first `batch` axes are kept, and all others mix."""
    for operand, shape in enumerate(app.operands):
        yield from _kept(operand, range(min(batch, len(shape))))
        for source in range(batch, len(shape)):
            for target in range(batch, app.rank) or [None]:
                yield Mixed(operand, source, target)


def trailing(count: int) -> AxisRule:
    """Linear algebra, on the last `count` axes of the first operand."""
    return lambda app: _batched(app, len(app.operands[0]) - count)


def fourier(app: Application) -> Links:
    return _batched(app, app.rank - len(app.params["fft_lengths"]))


def dot(app: Application) -> Links:
    contracted, batched = app.params["dimension_numbers"]
    targets = itertools.count(len(batched[0]))
    for operand in (0, 1):
        yield from _kept(operand, batched[operand])
        free = _others(len(app.operands[operand]), [*contracted[operand], *batched[operand]])
        yield from _kept(operand, free, targets)
        for group, axis in enumerate(contracted[operand]):
            yield Reduced(operand, axis, None, group)


def convolution(app: Application) -> Links:
    params = app.params
    image, kernel, result = params["dimension_numbers"]
    if params["batch_group_count"] == 1:
        yield Kept(0, image[0], result[0])
    else:
        yield from (Mixed(0, image[0], target) for target in result[:2])
    if params["feature_group_count"] == 1:
        yield Reduced(0, image[1], None)
    else:
        yield Mixed(0, image[1], result[1])
    yield Kept(1, kernel[0], result[1])
    yield Reduced(1, kernel[1], None)
    for place, (source, taps, target) in enumerate(zip(image[2:], kernel[2:], result[2:])):  # noqa: B905
        yield Reduced(1, taps, None, group=place + 1)
        yield Windowed(
            0,
            source,
            target,
            width=app.operands[1][taps],
            start=-params["padding"][place][0],
            step=params["window_strides"][place],
            spacing=params["rhs_dilation"][place],
            dilation=params["lhs_dilation"][place],
        )


def _placed(app: Application, operand: int, first_index: int) -> Links:
    """A window whose start along each axis is an operand. It is clamped, so a whole axis stays."""
    for axis, size in enumerate(app.operands[operand]):
        if size == app.shape[axis]:
            yield Kept(operand, axis, axis)
        else:
            yield Indexed(operand, axis, axis, by=first_index + axis)


def dynamic_slice(app: Application) -> Links:
    return _placed(app, 0, first_index=1)


def dynamic_update_slice(app: Application) -> Links:
    yield from _in_place(0, app.rank)
    yield from _placed(app, 1, first_index=2)


def gather(app: Application) -> Links:
    numbers, (table, indices) = app.params["dimension_numbers"], app.operands
    batch = _others(app.rank, numbers.offset_dims)
    yield from _kept(1, range(len(indices) - 1), batch)
    yield Reduced(1, len(indices) - 1, None)
    shared = numbers.operand_batching_dims
    yield from _kept(0, shared, [batch[axis] for axis in numbers.start_indices_batching_dims])
    sliced = _others(len(table), [*numbers.collapsed_slice_dims, *shared])
    targets = dict(zip(sliced, numbers.offset_dims, strict=True))
    for axis in _others(len(table), shared):
        target = targets.get(axis)
        if target is not None and table[axis] == app.shape[target]:
            yield Kept(0, axis, target)
        elif axis in numbers.start_index_map:
            yield Indexed(0, axis, target, by=1, column=numbers.start_index_map.index(axis))
        else:
            yield Shifted(0, axis, target)


def scatter(app: Application) -> Links:
    numbers, (_, indices, updates) = app.params["dimension_numbers"], app.operands
    indexed = numbers.scatter_dims_to_operand_dims
    yield from _in_place(0, app.rank)
    yield Reduced(1, len(indices) - 1, None)
    shared = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    # The indices and the updates list the same writes, along these axes of each.
    for place, axis in enumerate(_others(len(updates), numbers.update_window_dims)):
        for operand, source in ((1, place), (2, axis)):
            if place in shared:
                yield Kept(operand, source, shared[place])
                continue
            for column, target in enumerate(indexed or [None]):
                yield Indexed(operand, source, target, by=1, column=column)
    windows = _others(app.rank, [*numbers.inserted_window_dims, *shared.values()])
    for source, target in zip(numbers.update_window_dims, windows, strict=True):
        if target in indexed:
            yield Indexed(2, source, target, by=1, column=indexed.index(target))
        elif updates[source] == app.shape[target]:
            yield Kept(2, source, target)
        else:
            yield Shifted(2, source, target)


def mesh_axes(names: Any) -> tuple[Axis, ...]:
    """An `axis_name`, or an entry of a `PartitionSpec`, as a tuple."""
    if names is None:
        return ()
    return names if isinstance(names, tuple) else (names,)


def axis_index(app: Application) -> Links:
    return (New(name, varies=True) for name in mesh_axes(app.params["axis_name"]))


def permute_shards(app: Application) -> Links:
    yield from _in_place(0, app.rank)
    yield from (Mixed(0, name, name) for name in mesh_axes(app.params["axis_name"]))


def all_gather(app: Application) -> Links:
    axis, names = app.params["all_gather_dimension"], mesh_axes(app.params["axis_name"])
    if app.params["tiled"]:
        yield from _in_place(0, app.rank, axis)
        yield Regrouped(0, (*names, axis), (axis,))
    else:
        yield from _kept(0, range(app.rank - 1), _others(app.rank, [axis]))
        yield Regrouped(0, names, (axis,))


def reduce_scatter(app: Application) -> Links:
    axis, names = app.params["scatter_dimension"], mesh_axes(app.params["axis_name"])
    yield from (Reduced(0, name, None, group) for group, name in enumerate(names))
    if app.params["tiled"]:
        yield from _in_place(0, app.rank, axis)
        yield Regrouped(0, (axis,), (*names, axis))
    else:
        yield from _kept(0, _others(app.rank + 1, [axis]))
        yield Regrouped(0, (axis,), names)


def all_to_all(app: Application) -> Links:
    cut, joined = app.params["split_axis"], app.params["concat_axis"]
    names = mesh_axes(app.params["axis_name"])
    yield from _in_place(0, app.rank, cut, joined)
    if cut == joined:
        for source, target in itertools.product((*names, cut), repeat=2):
            yield Mixed(0, source, target)
    else:
        yield Regrouped(0, (cut,), (*names, cut))
        yield Regrouped(0, (*names, joined), (joined,))


def across_shards(app: Application) -> Links:
    """Each axis that the `spec` splits is a mesh's axes times a shard's, as it enters or leaves."""
    entries = [*app.params["spec"], *[None] * app.rank]
    for axis in range(app.rank):
        names = mesh_axes(entries[axis])
        if not names:
            yield Kept(0, axis, axis)
        elif app.params["enters"]:
            yield Regrouped(0, (axis,), (*names, axis))
        else:
            yield Regrouped(0, (*names, axis), (axis,))


def scan_in(app: Application) -> Links:
    """The loop is an axis too: it goes by the name of its scope."""
    yield Kept(0, 0, app.params["loop"])
    yield from _kept(0, range(1, app.rank + 1))


def scan_out(app: Application) -> Links:
    yield Kept(0, app.params["loop"], 0)
    yield from _kept(0, range(app.rank - 1), range(1, app.rank))
