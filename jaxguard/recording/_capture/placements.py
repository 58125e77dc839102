"""From JAX's shardings to placements, which compare across steps, processes and runs."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from jaxguard._core.meta import TensorMeta
from jaxguard.recording._store.records import Placement


def placement_of(meta: TensorMeta) -> Placement | None:
    sharding = meta.sharding
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        # Of its Auto axes a tracer knows nothing, and along Manual ones it is only a part.
        return _abstract(sharding) if sharding.mesh.are_all_axes_explicit else None
    return None if sharding is None else _concrete(sharding, meta.ndim)


def _abstract(sharding: NamedSharding) -> Placement:
    sizes = sharding.mesh.shape
    parts = [math.prod(sizes[name] for name in jax.tree.leaves(axis)) for axis in sharding.spec]
    return Placement(_splits(parts), None)


@functools.lru_cache(maxsize=256)
def _concrete(sharding: Sharding, ndim: int) -> Placement:
    # Any number of parts divides the number of devices, so this shape fits every sharding.
    slices = sharding.devices_indices_map((len(sharding.device_set),) * ndim)
    starts: dict[Any, list[int]] = {
        device: [part.start or 0 for part in index] for device, index in slices.items()
    }
    parts = [len(set(axis)) for axis in zip(*starts.values(), strict=True)]
    devices = sorted(starts, key=lambda device: (starts[device], device.id))
    return Placement(_splits(parts), _device_names(sharding, devices))


def _splits(parts: Sequence[int]) -> tuple[tuple[int, int], ...]:
    return tuple((axis, count) for axis, count in enumerate(parts) if count > 1)


def _device_names(sharding: Sharding, devices: Sequence[Any]) -> str:
    """As in `gpu:0-3,6`. An array within one process counts that process's devices from 0."""
    first = devices[0]
    local = sharding.is_fully_addressable
    among = first.client.local_devices() if local else first.client.devices()
    numbers = {device: number for number, device in enumerate(among)}
    names = f"{first.platform}:{_ranges([numbers[device] for device in devices])}"
    if not local:
        names += " of all processes"
    if sharding.memory_kind not in (None, first.default_memory().kind):
        names += f" in {sharding.memory_kind}"
    return names


def _ranges(numbers: Sequence[int]) -> str:
    """
    >>> _ranges([0, 1, 2, 3, 6, 5])
    '0-3,6,5'
    """
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in group] for _, group in groups]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
