"""Comparing the arrays of different calls, without keeping them or waiting for them."""

import collections
import dataclasses
import weakref
import zlib
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxguard._core import versions

_MOST_PENDING = 512


@dataclasses.dataclass(slots=True, eq=False)
class LeafReading:
    """What one leaf held.

    Attributes:
        digest: Equal for equal leaves. `None` until the device has computed the leaf.
        total: A checksum that adds up over batches to the same in any order of their rows.
        is_varied: Whether it is known to have entries that differ.
        anchor: What the digest is the `id` of, for a leaf that was not read.
    """

    digest: Hashable = None
    total: int = 0
    is_varied: bool = False
    anchor: object = None

    def fill(self, array: Any) -> None:
        host = np.asarray(array)
        if host.size <= 2:  # A key or a count, which is read far more often than the rest.
            self.digest = host.tobytes()
            return
        raw = np.ascontiguousarray(host).reshape(-1).view(np.uint8)
        self.digest = host.shape, zlib.crc32(raw.data)
        # One entry further on, a constant array is itself.
        self.is_varied = not np.array_equal(raw[host.itemsize :], raw[: -host.itemsize])
        self.total = int(raw.sum(dtype=np.uint64))


Portrait: TypeAlias = Sequence[LeafReading]


def identity(leaf: Any) -> LeafReading:
    """Equal only for the very same array.

    Python hands out one weak reference to an object for as long as somebody holds that.
    """
    anchor = weakref.ref(leaf) if isinstance(leaf, jax.Array | np.ndarray) else object()
    return LeafReading(id(anchor), anchor=anchor)


def digests(portrait: Portrait) -> tuple[Hashable, ...]:
    return tuple([reading.digest for reading in portrait])


def is_complete(portrait: Portrait) -> bool:
    return None not in digests(portrait)


class LeafReader:
    """Reads an array that is ready at once, and any other later on, from a copy.

    The copy is the device's own work and compiles nothing. It lets the step donate the original.
    """

    def __init__(self) -> None:
        self._pending: collections.deque[tuple[LeafReading, Any]] = collections.deque()

    def read(self, leaves: Iterable[Any], most_bytes: int, *, wait: bool = False) -> Portrait:
        """A leaf that would exceed `most_bytes`, with those before it, is known by identity."""
        portrait = []
        for leaf in leaves:
            if isinstance(leaf, int | float | complex):
                portrait.append(LeafReading((leaf,)))
                continue
            array = on_one_device(leaf)
            if array is None or array.nbytes > most_bytes or len(self._pending) >= _MOST_PENDING:
                portrait.append(identity(leaf))
                continue
            most_bytes -= array.nbytes
            portrait.append(self._read(array, wait))
        return portrait

    def read_key(self, leaves: Iterable[Any], most_bytes: int) -> Portrait:
        """The same for a key that the step does not donate. It is so small that we may hold it."""
        portrait: list[LeafReading] = []
        for leaf in leaves:
            array = versions.stored_array(leaf)
            is_held = array is not None and array.size <= 4 and not array.is_deleted()
            if is_held and len(self._pending) < _MOST_PENDING:
                portrait.append(LeafReading())
                self._pending.append((portrait[-1], array.addressable_data(0)))
            else:
                portrait += self.read([leaf], most_bytes)
        self.catch_up()
        return portrait

    def catch_up(self, *, wait: bool = False) -> None:
        """Read the copies that are ready, in the order in which the device makes them."""
        while self._pending and (wait or _is_settled(self._pending[0][1])):
            reading, copy = self._pending.popleft()
            _fill(reading, copy)

    def _read(self, array: Any, wait: bool) -> LeafReading:
        reading = LeafReading()
        if isinstance(array, np.ndarray | np.generic):
            reading.fill(array)
        elif wait or array.is_ready():
            _fill(reading, array)
        else:
            with jax.transfer_guard("allow"):
                self._pending.append((reading, jax.device_put(array, may_alias=False)))
        return reading


def _is_settled(array: Any) -> bool:
    return bool(array.is_deleted() or array.is_ready())


def _fill(reading: LeafReading, array: jax.Array) -> None:
    try:
        with jax.transfer_guard_device_to_host("allow"):
            reading.fill(array)
    except (RuntimeError, ValueError):  # It was deleted, or the step that computes it has failed.
        reading.digest = object()


def on_one_device(leaf: Any) -> Any:
    """The array, or its first shard. `None` for what cannot be read."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf
    array = versions.stored_array(leaf)
    if array is None or array.is_deleted():
        return None
    # This is an object of our own, so the user's caches no copy on the host.
    return array.addressable_data(0)


class Sameness:
    """Whether something is the same on each of many occasions, of which ever fewer are read.

    Attributes:
        first: The first portrait.
        equal: How many portraits were found equal to it, itself included.
        differs: Whether one was not. Nothing is read after that.
    """

    _ALL_READ = 8

    def __init__(self) -> None:
        self.first: Portrait = ()
        self.equal = self.occasions = 0
        self.differs = False
        self._due = 0.0
        self._unsettled: collections.deque[Portrait] = collections.deque()

    def is_due(self, *, is_special: bool = False) -> bool:
        """Count an occasion, and say whether to `add` its portrait."""
        self.occasions += 1
        if self.differs or (self.occasions < self._due and not is_special):
            return False
        self.settle()
        # Each portrait that is not settled holds copies on the device.
        return not self.differs and len(self._unsettled) < 3

    def add(self, portrait: Portrait) -> None:
        self._unsettled.append(portrait)
        if self.occasions >= self._ALL_READ:
            self._due = 1.25 * self.occasions
        self.settle()

    def settle(self) -> None:
        while self._unsettled and is_complete(self._unsettled[0]):
            portrait = self._unsettled.popleft()
            if not self.equal:
                self.first = portrait
            if digests(portrait) == digests(self.first):
                self.equal += 1
            else:
                self.differs = True

    def is_constant(self, least: int) -> bool:
        self.settle()
        return not self.differs and self.equal >= least
