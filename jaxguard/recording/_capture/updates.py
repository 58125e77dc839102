"""How far each parameter moves, relative to its size, estimated from a sample of its entries.

Inside the step this would keep the old parameters alive beside the new, and add kernels for each
leaf. So every few calls a small program takes the samples, and the host compares them.
"""

import contextvars
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxguard.recording._store.records import Column, Role, Statistic

_ENTRIES = 256
_SHORTEST_PERIOD, _LONGEST_PERIOD, _LEAVES_PER_CALL = 8, 64, 16
_CALLS_TO_LEARN = 3


class FedBack:
    """Tells which of a call's results come back as the next call's arguments."""

    def __init__(self, results: Sequence[Any] = ()) -> None:
        # An `id` alone could by now be that of another array.
        self._results = {id(x): (weakref.ref(x), place) for place, x in enumerate(results)}

    def place(self, x: Any) -> int | None:
        known = self._results.get(id(x))
        return known[1] if known and known[0]() is x else None


class Sample(NamedTuple):
    """Entries of all parameters, one after another. The device may still be taking them."""

    meter: "UpdateMeter"
    entries: jax.Array


def _stride(size: int) -> int:
    return (size // _ENTRIES) | 1  # An even one would stay in the same few columns.


@jax.jit
def _sampled(arrays: list[jax.Array]) -> jax.Array:
    taken = [jax.lax.slice(x.ravel(), [0], [x.size], [_stride(x.size)]) for x in arrays]
    return jnp.concatenate([x.astype(jnp.float32) for x in taken])


class UpdateMeter:
    """Follows the parameters of one step: the state that its gradients depend on."""

    def __init__(self) -> None:
        self.columns: tuple[Column, ...] = ()
        self._calls = 0
        self._fed_back = FedBack()
        self._places: list[int] = []
        self._sizes: list[int] = []
        self._period = _SHORTEST_PERIOD
        self._latest: tuple[int, Any] | None = None

    def after_call(
        self, inputs: Sequence[Any], results: Sequence[Any], candidates: Sequence[tuple[int, str]]
    ) -> Sample | None:
        """A sample of the results, if one is due. `candidates` are inputs, with their paths."""
        self._calls += 1
        if candidates and not self._places and self._calls <= _CALLS_TO_LEARN:
            self._learn(inputs, results, candidates)
        elif self._calls % self._period:
            return None
        if not self._places:
            return None
        arrays = [_local(results[place]) for place in self._places]
        if [x.size for x in arrays] != self._sizes:
            return None
        # In a context of its own, its compilation is not taken for the step's.
        with jax.set_mesh(None):
            entries = contextvars.Context().run(_sampled, arrays)
        entries.copy_to_host_async()
        return Sample(self, entries)

    def _learn(
        self, inputs: Sequence[Any], results: Sequence[Any], candidates: Sequence[tuple[int, str]]
    ) -> None:
        places = {path: self._fed_back.place(inputs[position]) for position, path in candidates}
        found = {path: at for path, at in places.items() if at is not None and at < len(results)}
        arrays = {path: _local(results[place]) for path, place in found.items()}
        self._fed_back = FedBack(results)
        for path, x in arrays.items():
            if x.sharding == next(iter(arrays.values())).sharding:  # One program reads them all.
                self._places.append(found[path])
                self._sizes.append(x.size)
                self.columns += (Column(path, Role.UPDATE),)
        period = len(self._places) // _LEAVES_PER_CALL
        self._period = min(max(period, _SHORTEST_PERIOD), _LONGEST_PERIOD)

    def rows(self, step: int, sample: Sample) -> Any:
        """Each parameter's relative change by step since the last sample. `None` for the first."""
        entries = np.asarray(sample.entries, np.float64)
        latest, self._latest = self._latest, (step, entries)
        if latest is None:
            return None
        starts = np.cumsum([0, *(-(-size // _stride(size)) for size in self._sizes[:-1])])
        with np.errstate(all="ignore"):
            change, before, after = (
                np.sqrt(np.add.reduceat(np.square(x), starts))
                for x in (entries - latest[1], latest[1], entries)
            )
            ratios = np.where(change == 0, 0, change / np.maximum(before, after)) / (
                step - latest[0]
            )
        rows = np.zeros((len(ratios), len(Statistic)), "<f4")
        rows[:, : Statistic.NORM + 1] = np.nan_to_num(ratios)[:, None]
        rows[:, Statistic.NONFINITE] = rows[:, Statistic.NAN] = np.isnan(ratios)
        rows[:, Statistic.ZERO], rows[:, Statistic.SIZE] = ratios == 0, 1
        return rows


def _local(x: Any) -> Any:
    """The part of an array on its first device here, so that no device waits for another."""
    return x if x.sharding.num_devices == 1 else x.addressable_data(0)
