"""The parts of a program that each device runs by itself: a `shard_map`, or a `pmap`."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any

import jax
import numpy as np

from jaxguard._core import versions
from jaxguard._ir import primitives
from jaxguard._ir.axes import mesh_axes
from jaxguard._ir.control import ShardMap
from jaxguard._ir.graph import Graph
from jaxguard._ir.links import Axis
from jaxguard._ir.nodes import Scope, Value
from jaxguard._ir.primitives import Kind
from jaxguard.checks._analyses import ops
from jaxguard.checks._program import Program

COLLECTIVES = primitives.of_kind(Kind.COLLECTIVE)
_EQUALIZING = ops.SHARD_SUMS | {"pmax", "pmin", "pxor", "pbroadcast"}
_EQUALIZING |= {"all_gather", "all_gather_invariant", "all_gather_reduced"}


class Copies(Enum):
    """How the devices' parts of an argument compare in the call that is checked."""

    UNKNOWN = auto()
    FILLED = auto()
    """They hold one number, as new biases and dummy batches do whatever they are meant to be."""
    EQUAL = auto()
    DIFFERENT = auto()


@dataclasses.dataclass
class DeviceMap:
    """One axis of a `shard_map` or of a `pmap`, along which there are several devices.

    Attributes:
        is_checked: Whether JAX checks by types which values differ between the devices.
        entries: Each value that enters the map, with the dimension that the axis splits, if any.
        exits: The same for each value that leaves the map.
    """

    axis: Axis
    size: int
    is_pmap: bool
    is_checked: bool
    entries: dict[Value, int | None]
    exits: dict[Value, int | None]

    def is_split(self, value: Value) -> bool:
        return self.entries.get(value) is not None

    def communicates(self, value: Value) -> bool:
        """Whether `value` comes from a collective along the axis."""
        if value.op not in COLLECTIVES or value.op == "axis_index":
            return False
        return self.axis in axes_of(value)

    def equalizes(self, value: Value) -> bool:
        """Whether every device along the axis gets the same `value`, whatever its operands."""
        if value.op not in _EQUALIZING or value.params.get("axis_index_groups"):
            return False
        return self.axis in axes_of(value)

    def sources(self, value: Value) -> Sequence[Value]:
        """The operands from which `value` may have its differences between the devices."""
        if value in self.entries:
            return []
        # Every value of the map is asked about, so the common case calls and copies nothing.
        if value.op in _EQUALIZING and self.equalizes(value):
            return []
        return [*value.inputs, *value.implicit] if value.implicit else value.inputs


def axes_of(collective: Value) -> tuple[Axis, ...]:
    params = collective.params
    return mesh_axes(params.get("axes", params.get("axis_name")))


def device_maps(program: Program) -> list[DeviceMap]:
    """One map for each mesh axis of each `shard_map` and `pmap` that has several devices."""
    maps = []
    if program.pmap:
        maps.append(_of_whole_program(program, program.pmap))
    if "shard" in program.graph.ops:
        for scope in program.graph.scopes:
            if isinstance(scope.control, ShardMap):
                maps += _of_shard_map(program.graph, scope, scope.control)
    return [each for each in maps if each.size > 1]


def _of_shard_map(graph: Graph, scope: Scope, control: ShardMap) -> Iterator[DeviceMap]:
    entering = [shard for shard in graph.values("shard") if shard.scope is scope]
    # A jaxpr that is called twice has the same equation in two scopes.
    outside = [whole for whole in graph.values("unshard") if whole.scope is scope.parent]
    leaving = [whole for whole in outside if whole.eqn is scope.eqn]
    is_pmap = versions.is_pmap_body(control.body.jaxpr)
    for axis in control.axes:
        entries = {value: _dimension(value.params["spec"], axis) for value in entering}
        exits = {value: _dimension(value.params["spec"], axis) for value in leaving}
        yield DeviceMap(axis, control.mesh.shape[axis], is_pmap, control.is_checked, entries, exits)


def _of_whole_program(program: Program, pmap: versions.PmapCall) -> DeviceMap:
    ((axis, size),) = pmap.axes.items()
    pairs = zip(program.graph.inputs, pmap.in_specs, strict=True)
    entries = {value: _dimension(spec, axis) for value, spec in pairs}
    specs, exits = jax.tree.leaves_with_path(pmap.out_specs), {}
    for value, keys in zip(program.graph.outputs, program.output_keys, strict=True):
        # One entry of `out_axes` may stand for a whole subtree of the result.
        covering = (spec for path, spec in specs if keys[1 : len(path) + 1] == path)
        exits[value] = _dimension(next(covering, (axis,)), axis)
    return DeviceMap(axis, size, is_pmap=True, is_checked=False, entries=entries, exits=exits)


@functools.lru_cache(maxsize=256)  # Most leaves have one of a few specs.
def _dimension(spec: Any, axis: Axis) -> int | None:
    """The dimension of an array that the partition `spec` splits along the mesh's `axis`."""
    entries = getattr(spec, "partitions", spec)
    return next((i for i, names in enumerate(entries) if axis in mesh_axes(names)), None)


class Examples:
    """Compares the devices' parts of a `pmap`'s arguments.

    No type tells replicas from the members of an ensemble. Reading an array may fetch it from its
    devices, so ask only once there is a suspect.
    """

    def __init__(self, program: Program, devices: DeviceMap) -> None:
        self._leaves: Mapping[Value, Any] = dict(
            zip(program.graph.inputs, program.examples, strict=False)
        )
        self._devices = devices
        self._known: dict[Value, Copies] = {}

    def __getitem__(self, entry: Value) -> Copies:
        if entry not in self._known:
            self._known[entry] = self._compared(entry)
        return self._known[entry]

    def _compared(self, entry: Value) -> Copies:
        dimension = self._devices.entries[entry]
        if dimension is None:
            return Copies.EQUAL
        leaf: Any = self._leaves.get(entry.inputs[0] if entry.op == "shard" else entry)
        if not _is_readable(leaf):
            return Copies.UNKNOWN
        if ops.is_key(entry.dtype):
            leaf = jax.random.key_data(leaf)
        first, *others = np.moveaxis(np.asarray(leaf), dimension, 0)
        if any(first.tobytes() != other.tobytes() for other in others):
            return Copies.DIFFERENT
        return Copies.FILLED if (first == np.ravel(first)[:1]).all() else Copies.EQUAL


def is_key(value: Value) -> bool:
    """Whether `value` has the dtype of a random key, typed or raw."""
    return ops.is_key(value.dtype) or value.dtype == np.uint32


def _is_readable(leaf: Any) -> bool:
    """Whether `leaf` has entries, and this process can fetch them."""
    if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array | np.ndarray):
        return False
    if not leaf.size:
        return False
    if isinstance(leaf, np.ndarray):
        return True
    return not leaf.is_deleted() and leaf.is_fully_addressable
