"""Reading one field of many FlatBuffers tables at once, from a file that cannot be trusted.

`flatbuffers` works out each distinct layout of a table, and NumPy applies it to all the tables
that share it. Unlike the library's own accessors, every read is checked against the file's end.
"""

import itertools
import mmap
import struct
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from jaxguard._core.extras import import_extra
from jaxguard.tosa._findings import EnvelopeError

Item = TypeVar("Item")
Bytes: TypeAlias = bytes | mmap.mmap
Positions: TypeAlias = NDArray[np.int64]

_OUTSIDE = "the file is cut short or damaged: an offset points outside it"
_MAX_SHARING = 4


class Buffer:
    """The bytes of a file, and how many more of them may be unpacked.

    Tables can share their contents, so a small file can describe a huge graph. No more is
    unpacked than a few times the file's size.
    """

    def __init__(self, data: Bytes) -> None:
        self.data = data
        self.flatbuffers = import_extra("flatbuffers", "tosa")
        self._allowance = _MAX_SHARING * len(data)

    def root(self) -> "Tables":
        return Tables(self, self.read(np.zeros(1, np.int64), "<u4").astype(np.int64))

    def read(self, positions: Positions, dtype: str) -> NDArray[Any]:
        """The number at each of these byte positions, aligned or not."""
        width = np.dtype(dtype).itemsize
        self.check_bounds(positions, positions + width)
        count = max(len(self.data) - width + 1, 0)
        return np.asarray(np.ndarray(count, dtype, self.data, strides=1)[positions])

    def follow(self, positions: Positions) -> Positions:
        return positions + self.read(positions, "<u4").astype(np.int64)

    def spans(self, vectors: Positions, width: int) -> tuple[Positions, Positions]:
        """Where each vector's entries start, and how many it has. Position 0 is an absent one."""
        counts = np.where(vectors > 0, self.read(vectors, "<u4"), 0).astype(np.int64)
        self.claim(vectors + 4, counts * width)
        return vectors + 4, counts

    def strings(self, positions: Positions, limit: int | None = None) -> list[str]:
        distinct, which = np.unique(positions, return_inverse=True)
        starts, lengths = self.spans(distinct, 1)
        check_limit("bytes in a name", int(lengths.max(initial=0)), limit)
        if self.read((starts + lengths)[distinct > 0], "u1").any():
            raise EnvelopeError("the file is damaged: a name does not end in a zero byte")
        data, bounds = self.data, zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        try:
            texts = [data[start:end].decode() for start, end in bounds]
        except UnicodeDecodeError:
            raise EnvelopeError("the file is damaged: a name is not UTF-8") from None
        return list(map(texts.__getitem__, which.tolist()))

    def views(self, starts: Positions, lengths: Positions) -> list[bytes | memoryview]:
        view, spans = memoryview(self.data), zip(starts.tolist(), lengths.tolist(), strict=True)
        return [view[start : start + length] if length else b"" for start, length in spans]

    def claim(self, starts: Positions, lengths: Positions) -> None:
        """Check that these ranges lie in the file, and count them against the allowance."""
        self.check_bounds(starts, starts + lengths)
        self._allowance -= int(lengths.sum())
        if self._allowance < 0:
            raise EnvelopeError(
                f"the file's parts overlap, and unpack to over {_MAX_SHARING} times its size"
            )

    def check_bounds(self, starts: Positions, ends: Positions) -> None:
        if starts.min(initial=0) < 0 or ends.max(initial=0) > len(self.data):
            raise EnvelopeError(_OUTSIDE)


class Tables:
    """Tables of one type. Each method gives one field of all of them, by its slot.

    Position 0 stands for an absent table, all of whose fields have their defaults.
    """

    def __init__(self, buffer: Buffer, positions: Positions) -> None:
        self.buffer, self.positions = buffer, positions
        layouts = np.where(positions > 0, positions - buffer.read(positions, "<i4"), 0)
        buffer.check_bounds(layouts, layouts + 4)
        buffer.claim(positions, np.full_like(positions, 12))  # About the least that a table takes.
        _, first, self._layout_of = np.unique(layouts, return_index=True, return_inverse=True)
        table = buffer.flatbuffers.table.Table
        self._examples = [table(buffer.data, at) for at in positions[first].tolist()]

    def __len__(self) -> int:
        return len(self.positions)

    def select(self, rows: NDArray[Any]) -> "Tables":
        return Tables(self.buffer, self.positions[rows])

    def numbers(self, slot: int, dtype: str, default: int = 0) -> NDArray[Any]:
        fields = self._fields(slot)
        return np.where(fields > 0, self.buffer.read(fields, dtype), default)

    def flags(self, slot: int, default: bool = False) -> list[bool]:
        return list(map(bool, self.numbers(slot, "u1", default).tolist()))

    def strings(self, slot: int, limit: int | None = None) -> list[str]:
        return self.buffer.strings(self.targets(slot), limit)

    def byte_spans(self, slot: int) -> tuple[Positions, Positions]:
        return self.buffer.spans(self.targets(slot), 1)

    def byte_vectors(self, slot: int) -> list[bytes | memoryview]:
        return self.buffer.views(*self.byte_spans(slot))

    def int_vectors(self, slot: int) -> list[tuple[int, ...]]:
        entries, counts = self._entries(slot)
        return split(self.buffer.read(entries, "<i4").tolist(), counts)

    def string_vectors(self, slot: int, limit: int) -> list[tuple[str, ...]]:
        entries, counts = self._entries(slot)
        return split(self.buffer.strings(self.buffer.follow(entries), limit), counts)

    def table(self, slot: int) -> "Tables":
        return Tables(self.buffer, self.targets(slot))

    def table_vectors(self, slot: int, what: str, limit: int) -> tuple["Tables", Positions]:
        """The tables of all the vectors end to end, and how many belong to each."""
        entries, counts = self._entries(slot, what, limit)
        return Tables(self.buffer, self.buffer.follow(entries)), counts

    def targets(self, slot: int) -> Positions:
        """Where the offset in this field leads, or 0."""
        fields = self._fields(slot)
        return np.where(fields > 0, self.buffer.follow(fields), 0)

    def _fields(self, slot: int) -> Positions:
        try:
            offsets = [table.Pos and table.Offset(4 + 2 * slot) for table in self._examples]
        except struct.error:
            raise EnvelopeError(_OUTSIDE) from None
        each = np.array(offsets, np.int64)[self._layout_of]
        return np.asarray(np.where(each > 0, self.positions + each, 0))

    def _entries(
        self, slot: int, what: str = "", limit: int | None = None
    ) -> tuple[Positions, Positions]:
        starts, counts = self.buffer.spans(self.targets(slot), 4)
        total = int(counts.sum())
        check_limit(what, total, limit)
        before = np.cumsum(counts) - counts
        return np.repeat(starts - 4 * before, counts) + 4 * np.arange(total), counts


def split(items: Sequence[Item], counts: Positions) -> list[tuple[Item, ...]]:
    """Consecutive runs of these lengths."""
    whole, ends = tuple(items), [0, *np.cumsum(counts).tolist()]
    return [whole[start:end] for start, end in itertools.pairwise(ends)]


def check_limit(what: str, actual: int, limit: int | None) -> None:
    if limit is not None and actual > limit:
        message = f"the file has {actual:,} {what}, and jaxguard reads at most {limit:,}"
        raise EnvelopeError(message, actual=actual, limit=limit)
