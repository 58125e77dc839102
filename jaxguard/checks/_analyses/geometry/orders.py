"""The order of the factors in each axis of each value, and the places where two orders meet.

One pass in program order does it. A loop's body is read as in its first turn, which is a turn that
really runs, and backward passes only mirror what the forward pass did. Whatever is not followed
gives new dimensions, of which nothing is known, so ignorance never makes two orders disagree.
"""

import collections
import math
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple, TypeAlias

from jaxguard._ir import primitives
from jaxguard._ir.graph import Graph
from jaxguard._ir.links import (
    Indexed,
    Kept,
    Link,
    New,
    Prefixed,
    Reduced,
    Regrouped,
    Shifted,
    Windowed,
    is_array_axis,
)
from jaxguard._ir.nodes import Operation, Scope, Value
from jaxguard._ir.primitives import Kind
from jaxguard.checks._analyses import ops
from jaxguard.checks._analyses.geometry import indices, layers, regrouping
from jaxguard.checks._analyses.geometry.factors import (
    Order,
    Origin,
    dimensions,
    factors_of,
    sizes_of,
)
from jaxguard.checks._analyses.geometry.regrouping import (
    blended,
    copies,
    fresh,
    is_unmistakable,
    unrelated,
)

Layout: TypeAlias = tuple[Order, ...]

_ORIGINS = {"input": Origin.DATA, "iota": Origin.TABLE, "constant": Origin.TABLE}
_SAME_AXES = primitives.ELEMENTWISE | {"stop_gradient"}
_UNFOLLOWED = frozenset({Kind.CONTROL, Kind.EFFECT, Kind.FOREIGN, Kind.REFERENCE, Kind.UNKNOWN})
_POOLINGS = frozenset({"reduce_sum", "reduce_max", "reduce_min", "argmax", "argmin"})
_WIRES = frozenset({"scan_in", "scan_out", "shard", "unshard"})


class Side(NamedTuple):
    """One axis of an operand."""

    value: Value
    order: Order


class Meeting(NamedTuple):
    """Two axes that `at` takes position by position. At least one of them was regrouped."""

    at: Value
    first: Side
    second: Side


class SummedAxis(NamedTuple):
    """A regrouped axis that `at` sums over or reduces otherwise, perhaps `with_weights`."""

    at: Value
    order: Order
    with_weights: bool


class Orders:
    """The layouts of a graph's values, given those of its inputs that are `trained`.

    Attributes:
        pooled: The pieced-together axes that a reduction takes apart from their sibling axes.
        layers: For each matmul or convolution that is a layer, the operand that is its weights.
    """

    def __init__(self, graph: Graph, trained: Collection[Value]) -> None:
        self.meetings: list[Meeting] = []
        self.uses: list[SummedAxis] = []
        self.pooled: list[SummedAxis] = []
        self.layers: dict[Value, Value] = {}
        self._trained = trained
        self._layouts: dict[Value, Layout] = {}
        self._met: set[tuple[Order, Order]] = set()
        self._named: dict[Hashable, Side] = {}  # The axes of loops and meshes.
        self._indexed: dict[tuple[Value, int], Side] = {}
        self._slices = regrouping.Slices()
        self._follow(graph)

    def _follow(self, graph: Graph) -> None:
        has_gradients = False
        for operation in graph.operations:
            if not operation.inputs:
                continue
            # Most of a step is its optimizer, which computes on gradients and arguments alone.
            may_be_optimizer = has_gradients and operation.name in _SAME_AXES
            if may_be_optimizer and not self._reads_a_followed_value(operation):
                continue
            for value in operation.results:
                if value.is_backward:
                    has_gradients = True
                # These two make axes meet even when their result is a scalar.
                elif value.shape or value.op in ("scan_in", "dot_general"):
                    self._layouts[value] = self._layout(value)

    def _reads_a_followed_value(self, operation: Operation) -> bool:
        for operand in operation.inputs:  # noqa: SIM110 - `any` is slower, and this is hot.
            if operand in self._layouts and operand.inputs:
                return True
        return False

    def __getitem__(self, value: Value) -> Layout:
        if value not in self._layouts:
            self._layouts[value] = self._unknown(value)
        return self._layouts[value]

    def _unknown(self, value: Value) -> Layout:
        """A new dimension for each axis of a value that is not followed back any further."""
        origin = _ORIGINS.get(value.op, Origin.DERIVED)
        if value.kind is Kind.RANDOM or ops.is_key(value.dtype):
            origin = Origin.RANDOM
        layout = []
        for axis in range(len(value.shape)):
            if value.op == "iota" and axis != value.params["dimension"]:
                layout.append(copies(value, axis))
            else:
                layout.append(fresh(value, axis, origin))
        return tuple(layout)

    def _layout(self, value: Value) -> Layout:
        name = value.op
        if name in _SAME_AXES:
            return self._entrywise(value)
        if name == "carry":
            return self[value.inputs[0]]
        if name == "exit":
            return self._after_loop(value)
        if name == "merge":
            cases = zip(*(self[case] for case in value.inputs[1:]), strict=True)
            return tuple(regrouping.common(value, axis, each) for axis, each in enumerate(cases))
        if name in ops.JOINS:
            return self._joined(value)
        if value.kind in _UNFOLLOWED and name not in _WIRES:
            return self._unknown(value)
        if not all(ops.is_static(each.shape) for each in (value, *value.inputs)):
            return self._unknown(value)
        return self._linked(value)

    def _entrywise(self, value: Value) -> Layout:
        arrays = [operand for operand in value.inputs if operand.shape]
        if not arrays:
            return self._unknown(value)
        layout = self[arrays[0]]
        if all(self[operand] is layout for operand in arrays):  # Most arithmetic ends here.
            return layout
        # A bias takes its order from what it is added to, so the fuller operand leads.
        arrays.sort(key=self._rank, reverse=True)
        return tuple(
            self._meet(value, [Side(operand, self[operand][axis]) for operand in arrays])
            for axis in range(len(value.shape))
        )

    def _rank(self, value: Value) -> int:
        """Along how many axes `value` varies."""
        return sum(1 for order in self[value] if order.factors and order.factors[-1].dimension)

    def _meet(self, at: Value, sides: Sequence[Side]) -> Order:
        """Record that these axes go in step, and return the order of the result."""
        first = sides[0]
        for second in sides[1:]:
            if first.order == second.order or regrouping.is_blank(second.order):
                continue
            if regrouping.is_blank(first.order):
                first = second
                continue
            if regrouping.are_regrouped_apart(first.order, second.order):
                self._record(Meeting(at, first, second))
            else:
                regrouping.identify(first.order, second.order)
            first = Side(first.value, blended(at, first.order, second.order))
        return first.order

    def _record(self, meeting: Meeting) -> None:
        _, first, second = meeting
        # A regrouped axis may be the wrong one, so as a rule its meetings prove nothing.
        if all(is_unmistakable(side.order, side.value.shape) for side in (first, second)):
            regrouping.identify(first.order, second.order)
        if (first.order, second.order) not in self._met:
            self._met.add((first.order, second.order))
            self.meetings.append(meeting)

    def _after_loop(self, leaving: Value) -> Layout:
        """The layout that the first turn gave a carry, for each axis that later turns keep so."""
        following, loop = leaving.inputs[0], leaving.params["loop"]
        carries = [user for user in following.users if user.op == "carry" and user.scope is loop]
        layout = []
        for axis, after in enumerate(self[following]):
            is_stable = all(regrouping.stays(self[carry][axis], after) for carry in carries)
            layout.append(after if is_stable else fresh(leaving, axis))
        return tuple(layout)

    def _joined(self, value: Value) -> Layout:
        is_stack = value.op == "stack"
        along = value.params["axis" if is_stack else "dimension"]
        layouts = [list(self[piece]) for piece in value.inputs]
        pieces = [Order(()) if is_stack else layout.pop(along) for layout in layouts]
        others = [axis for axis in range(len(value.shape)) if axis != along]
        layout = []
        for axis, orders in zip(others, zip(*layouts, strict=True), strict=True):
            # Columns side by side describe the same rows. Arrays one after another need not.
            if along == len(value.shape) - 1:
                layout.append(self._meet(value, list(map(Side, value.inputs, orders))))
            else:
                layout.append(regrouping.common(value, axis, orders))
        if rolled := regrouping.rolled(value):
            layout.insert(along, self[rolled][along])
        else:
            layout.insert(along, regrouping.joined(value, along, pieces))
        return tuple(layout)

    def _linked(self, value: Value) -> Layout:
        """The layout of any other operation, from how its operands' axes become its own."""
        links = value.links()
        if value.op in ops.MATMULS:
            self._contract(value, links)
        elif value.op in _POOLINGS:
            self._pool(value)
        # Each axis of the result keeps the axes in `sides`, which meet, or else is `made` anew.
        sides: dict[Hashable, list[Side]] = collections.defaultdict(list)
        made: dict[Hashable, Order] = {}
        for link in links:
            if isinstance(link, Regrouped):
                made.update(zip(link.targets, self._regroup(value, link), strict=True))
            elif isinstance(link, New):
                if is_array_axis(link.target) and not link.varies:
                    made[link.target] = copies(value, link.target)
            elif link.source is None or isinstance(link, Reduced):
                continue
            elif _keeps_positions(value, link):
                sides[link.target].append(self._side(value, link.operand, link.source))
            elif isinstance(link, Shifted) and is_array_axis(link.target):
                made[link.target] = self._shift(value, link)
            elif isinstance(link, Indexed):
                self._index(value, link, sides)
        if value.op == "scan_in":
            self._enter_loop(value, sides[value.params["loop"]][0])
        if value.op in ops.SCATTERS:
            self._scatter(value, links, sides)

        layout = []
        for axis in range(len(value.shape)):
            if sides[axis]:
                layout.append(self._meet(value, sides[axis]))
            elif axis in made:
                layout.append(made[axis])
            else:
                origin = Origin.RANDOM if value.kind is Kind.RANDOM else Origin.DERIVED
                layout.append(fresh(value, axis, origin))
        if value.op == "reshape":
            return regrouping.after_reshape(value, self[value.inputs[0]], layout)
        if value.op == "scan_out":
            return regrouping.after_scan(value, layout)
        if value.op in ("slice", "dynamic_slice"):
            return regrouping.after_slice(value, self[value.inputs[0]], layout)
        return tuple(layout)

    def _side(self, value: Value, operand: int, axis: Hashable) -> Side:
        """An axis of one of the operands of `value`. It may be that of a loop or of a mesh."""
        source = value.inputs[operand]
        if is_array_axis(axis):
            return Side(source, self[source][axis])
        if axis not in self._named:
            size = value.shape[0] if isinstance(axis, Scope) else _mesh_size(value, axis)
            order = unrelated(value, size, Origin.DATA) if size > 1 else Order(())
            self._named[axis] = Side(value, order)
        return self._named[axis]

    def _enter_loop(self, part: Value, side: Side) -> None:
        """Record that the leading axes of all the arrays that a scan slices go in step."""
        loop = part.params["loop"]
        if earlier := self._named.get(loop):
            side = Side(earlier.value, self._meet(part, [earlier, side]))
        # What the turns return differs, even if they are given the same.
        if not regrouping.is_blank(side.order):
            self._named[loop] = side

    def _regroup(self, value: Value, link: Regrouped) -> list[Order]:
        orders = [self._side(value, link.operand, axis).order for axis in link.sources]
        sizes = [
            value.shape[axis] if is_array_axis(axis) else _mesh_size(value, axis)
            for axis in link.targets
        ]
        held = math.prod(sizes_of(factors_of(orders)))
        if held != math.prod(sizes):  # A collective among some of the devices.
            return [unrelated(value, size, Origin.DERIVED) for size in sizes]
        return regrouping.regrouped(value, orders, sizes, self[value.inputs[link.operand]])

    def _shift(self, value: Value, link: Shifted) -> Order:
        axis: int = link.target  # type: ignore[assignment]
        order = self._side(value, link.operand, link.source).order
        if link.wraps:
            return regrouping.tiled(value, axis, order)
        if value.op in ("slice", "split"):
            return self._slices.of(value, axis, order, link)
        return fresh(value, axis)

    def _index(self, value: Value, link: Indexed, sides: dict[Hashable, list[Side]]) -> None:
        """Record what a lookup says of the axis that it indexes. This may add to `sides`."""
        if value.op not in ("gather", "dynamic_slice"):
            return
        table, index = self._side(value, 0, link.source), value.inputs[link.by]
        column = indices.column(index, link.column)
        source = indices.written(column)
        size = table.value.shape[link.source]  # type: ignore[call-overload]

        # In `x[arange(n), labels]` the rows of `x` go in step with the labels.
        if source.op == "iota" and value.op == "gather" and link.target is None:
            offsets = value.params["dimension_numbers"].offset_dims
            batch = [axis for axis in range(len(value.shape)) if axis not in offsets]
            for axis, order in zip(batch, self[column], strict=False):
                counts = [(each.source, each.size) for each in dimensions(order.factors)]
                if counts == [(source, size)] and value.shape[axis] == size:
                    sides[axis].append(table)
            return

        # Arrays that one shuffle indexes must list their rows in one order.
        if table.order.made_by and source.op != "constant":
            self._meet(value, [self._indexed.setdefault((source, size), table), table])
        elif value.op == "gather" and layers.is_embedding(value, self._trained):
            layers.note_weights(self[table.value])

    def _scatter(self, value: Value, links: list[Link], sides: dict[Hashable, list[Side]]) -> None:
        """Record that the indices and the updates of a scatter list the same writes."""
        windows = value.params["dimension_numbers"].update_window_dims
        writes = [axis for axis in range(len(value.inputs[2].shape)) if axis not in windows]
        for place, axis in enumerate(writes):
            self._meet(value, [self._side(value, 2, axis), self._side(value, 1, place)])
        # A target that was only broadcast, as zeros are, varies once it has been written to.
        for link in links:
            if isinstance(link, Indexed):
                varied = [each for each in sides[link.target] if dimensions(each.order.factors)]
                sides[link.target] = varied

    def _pool(self, value: Value) -> None:
        """Record it if a reduction takes some axes of a regrouping, and leaves others."""
        layout, reduced = self[value.inputs[0]], value.params["axes"]
        left = [order.made_by for axis, order in enumerate(layout) if axis not in reduced]
        for order in (layout[axis] for axis in reduced):
            if order.is_pieced_together and order.made_by in left:
                self.pooled.append(SummedAxis(value, order, with_weights=False))

    def _contract(self, value: Value, links: list[Link]) -> None:
        """Record what a matmul or a convolution sums over, and whether it is a layer."""
        groups: dict[int, list[Side]] = collections.defaultdict(list)
        for link in links:
            if isinstance(link, Reduced):
                groups[link.group].append(self._side(value, link.operand, link.source))
        layouts = [self[operand] for operand in value.inputs[:2]]
        weights = layers.note_layer(value, links, layouts, self._trained)
        if weights:
            self.layers[value] = weights
        for sides in groups.values():
            self._meet(value, sides)
            for side in sides:
                if side.order.made_by and side.value is not weights:
                    self.uses.append(
                        SummedAxis(value, side.order, with_weights=weights is not None)
                    )


def _keeps_positions(value: Value, link: Link) -> bool:
    """Whether each position of the target still stands for that of the source, or its mirror."""
    if isinstance(link, Kept | Prefixed):
        return True
    if isinstance(link, Windowed) and link.step == link.dilation == 1:
        return bool(value.inputs[link.operand].shape[link.source] == value.shape[link.target])  # type: ignore[call-overload]
    return value.op == "rev"


def _mesh_size(value: Value, name: Hashable) -> int:
    # What leaves a shard_map lies outside it, and its operand inside.
    sizes = {**value.inputs[0].scope.mesh_axes, **value.scope.mesh_axes}
    return sizes.get(name, 1)
