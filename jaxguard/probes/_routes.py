"""Following an input's axis, of examples or of time, through a program."""

import dataclasses
from collections.abc import Iterator

from jaxguard._ir import links
from jaxguard._ir.nodes import Value

_TURNS = -1  # In a scan over the axis, the examples are the turns.
_STATISTICS = frozenset({"reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "sort"})


@dataclasses.dataclass
class Route:
    """Where an axis goes, and the operations that work across it.

    Attributes:
        axes: Each value that has the axis, with the places where it may stand.
        statistics: The reductions over it.
        layers: The matmuls, prefix sums and loops that run along it, each with its length there.
            Where it is merged with another axis, so are convolutions, shifts and lookups.
        neighbourhoods: Those three along the axis by itself, and its products with a weight.
        scrambles: The reshapes that neither merge it with others nor split it.
    """

    axes: dict[Value, set[int]] = dataclasses.field(default_factory=dict)
    statistics: set[Value] = dataclasses.field(default_factory=set)
    layers: dict[Value, int] = dataclasses.field(default_factory=dict)
    neighbourhoods: set[Value] = dataclasses.field(default_factory=set)
    scrambles: set[Value] = dataclasses.field(default_factory=set)

    @property
    def crossings(self) -> set[Value]:
        return self.statistics | set(self.layers) | self.neighbourhoods


def follow(start: Value, axis: int, within: set[Value]) -> Route:
    """The route of one axis of `start` through the values `within`."""
    route, size = Route({start: {axis}}), start.shape[axis]
    pending = [(start, axis)]
    for value, place in pending:
        for user in filter(within.__contains__, value.users):
            for target in _targets(route, value, place, user, size):
                if target not in route.axes.setdefault(user, set()):
                    route.axes[user].add(target)
                    pending.append((user, target))
    # An operand on the other side of a product is not followed, so both sides are known only now.
    for layer in [each for each in route.layers if each.op == "dot_general"]:
        if not all(operand in route.axes for operand in layer.inputs):
            del route.layers[layer]
            route.neighbourhoods.add(layer)
    return route


def _targets(route: Route, value: Value, axis: int, user: Value, size: int) -> Iterator[int]:
    if axis == _TURNS:
        if user.op == "carry" and value.order > user.order:
            route.layers[user] = user.scope.trips or size
        if user.op != "exit":
            yield 0 if user.op == "scan_out" else _TURNS
        return
    if user.op == "scan_in" and axis == 0:
        yield _TURNS
        return
    for link in user.links():
        if isinstance(link, links.New) or user.inputs[link.operand] is not value:
            continue
        if isinstance(link, links.Regrouped):
            if axis in link.sources:
                yield from _regrouped(route, link, user, size)
        elif link.source == axis:
            _note_crossing(route, link, user, value.shape[axis], size)
            if links.is_array_axis(link.target):
                yield int(link.target)


def _regrouped(route: Route, link: links.Regrouped, user: Value, size: int) -> list[int]:
    targets = [int(axis) for axis in link.targets if links.is_array_axis(axis)]
    if len(link.sources) > 1 and len(targets) > 1:
        route.scrambles.add(user)
    # What was merged is split again, and the examples are the first factor of their size.
    return [axis for axis in targets if user.shape[axis] == size][:1] or targets


def _note_crossing(route: Route, link: links.Move, user: Value, length: int, size: int) -> None:
    # A batch that is repeated, cut into parts or joined with another still has its examples apart.
    if isinstance(link, links.Kept) or user.op in ("concatenate", "split", "tile"):
        return
    if user.op in _STATISTICS:
        route.statistics.add(user)
        return
    is_layer = user.op == "dot_general" or isinstance(link, links.Prefixed)
    is_merged = length > size and length % size == 0
    if is_layer or (is_merged and not isinstance(link, links.Reduced)):
        route.layers[user] = length
    else:
        route.neighbourhoods.add(user)
