"""From the bytes of a `.tosa` file to a `TosaGraph`."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxguard.tosa._findings import EnvelopeError
from jaxguard.tosa._format import schema
from jaxguard.tosa._format.columns import Buffer, Bytes, Tables, check_limit, split
from jaxguard.tosa._format.graph import (
    Attributes,
    Block,
    Operator,
    Region,
    TosaGraph,
    TosaValue,
    Version,
)
from jaxguard.tosa._format.schema import (
    MAX_NAME_BYTES,
    BlockSlot,
    GraphSlot,
    LocationSlot,
    OperatorSlot,
    RegionSlot,
    ShapeSlot,
    TensorSlot,
    VersionSlot,
)

Record = TypeVar("Record", bound=tuple[Any, ...])


def read_graph(data: Bytes) -> TosaGraph:
    """Raises `EnvelopeError`. The tensors' data stays in `data`, and is not touched."""
    check_limit("bytes", len(data), schema.MAX_FILE_BYTES)
    buffer = Buffer(data)
    if not buffer.flatbuffers.util.BufferHasIdentifier(data, 0, schema.IDENTIFIER):
        start = f"it starts with {data[:8]!r}" if len(data) else "it is empty"
        raise EnvelopeError(f"this is not a binary TOSA file, whose bytes 4 to 7 are TOSA: {start}")
    root = buffer.root()
    version = _version(root.table(GraphSlot.VERSION))
    regions, _ = root.table_vectors(GraphSlot.REGIONS, "regions", schema.MAX_REGIONS)
    blocks, counts = regions.table_vectors(RegionSlot.BLOCKS, "blocks", schema.MAX_REGIONS)
    names = regions.strings(RegionSlot.NAME, MAX_NAME_BYTES)
    return TosaGraph(_records(Region, names, split(_blocks(blocks), counts)), version)


def _version(table: Tables) -> Version:
    if not table.positions.all():
        raise EnvelopeError("the file states no TOSA version")
    slots = VersionSlot.MAJOR, VersionSlot.MINOR, VersionSlot.PATCH
    major, minor, patch = (int(table.numbers(slot, "<i4", -1)[0]) for slot in slots)
    version = Version(major, minor, patch, table.flags(VersionSlot.DRAFT, default=True)[0])
    if (major, minor) != (1, 0) and (major, minor, version.draft) != (1, 1, True):
        raise EnvelopeError(
            f"the file's version is TOSA {version}, and jaxguard reads 1.0 and drafts of 1.1"
        )
    return version


def _blocks(blocks: Tables) -> list[Block]:
    operators, operator_counts = blocks.table_vectors(
        BlockSlot.OPERATORS, "operators", schema.MAX_OPERATORS
    )
    tensors, tensor_counts = blocks.table_vectors(BlockSlot.TENSORS, "tensors", schema.MAX_VALUES)
    shapes, shape_counts = blocks.table_vectors(BlockSlot.SHAPES, "shapes", schema.MAX_VALUES)
    values = zip(
        split(_tensors(tensors), tensor_counts), split(_shapes(shapes), shape_counts), strict=True
    )
    return _records(
        Block,
        blocks.strings(BlockSlot.NAME, MAX_NAME_BYTES),
        blocks.string_vectors(BlockSlot.INPUTS, MAX_NAME_BYTES),
        blocks.string_vectors(BlockSlot.OUTPUTS, MAX_NAME_BYTES),
        [own_tensors + own_shapes for own_tensors, own_shapes in values],
        split(_operators(operators), operator_counts),
    )


def _tensors(tensors: Tables) -> list[TosaValue]:
    names = tensors.strings(TensorSlot.NAME, MAX_NAME_BYTES)
    codes = tensors.numbers(TensorSlot.TYPE, "<u4")
    dtypes = _named(codes, schema.TYPE_NAMES)
    for row in np.flatnonzero(tensors.numbers(TensorSlot.SCALE_TYPE, "<u4")):
        dtypes[row] = f"block-scaled {dtypes[row]}"
    variables: list[str | None] = [None] * len(tensors)
    rows = np.flatnonzero(tensors.numbers(TensorSlot.IS_VARIABLE, "u1"))
    given = tensors.select(rows).strings(TensorSlot.VARIABLE_NAME, MAX_NAME_BYTES)
    for row, name in zip(rows, given, strict=True):
        variables[row] = name or names[row]
    shapes, unranked = tensors.int_vectors(TensorSlot.SHAPE), tensors.flags(TensorSlot.UNRANKED)
    check_limit("axes in a tensor", max(map(len, shapes), default=0), schema.MAX_AXES)
    for row in np.flatnonzero(codes == schema.SHAPE_ENTRY.code):
        if len(shapes[row]) == 1 and shapes[row][0] >= 0:  # Drafts list shapes among the tensors.
            dtypes[row] = schema.SHAPE
    return _records(TosaValue, names, dtypes, shapes, _tensor_data(tensors), variables, unranked)


def _tensor_data(tensors: Tables) -> list[bytes | memoryview]:
    """A model past 2 GiB keeps its data behind the tables, at offsets above 1."""
    starts, lengths = tensors.byte_spans(TensorSlot.DATA)
    offsets, sizes = (
        np.minimum(tensors.numbers(slot, "<u8"), schema.MAX_FILE_BYTES + 1).astype(np.int64)
        for slot in (TensorSlot.OFFSET, TensorSlot.SIZE)
    )
    behind = offsets > 1
    tensors.buffer.claim(offsets[behind], sizes[behind])
    return tensors.buffer.views(np.where(behind, offsets, starts), np.where(behind, sizes, lengths))


def _shapes(shapes: Tables) -> list[TosaValue]:
    names = shapes.strings(ShapeSlot.NAME, MAX_NAME_BYTES)
    lengths = shapes.numbers(ShapeSlot.LENGTH, "<u4").tolist()
    rows = zip(names, lengths, shapes.byte_vectors(ShapeSlot.DATA), strict=True)
    return [TosaValue(name, schema.SHAPE, (length,), data) for name, length, data in rows]


def _operators(operators: Tables) -> list[Operator]:
    return _records(
        Operator,
        _named(operators.numbers(OperatorSlot.CODE, "<u4"), schema.OPERATOR_NAMES),
        operators.string_vectors(OperatorSlot.INPUTS, MAX_NAME_BYTES),
        operators.string_vectors(OperatorSlot.OUTPUTS, MAX_NAME_BYTES),
        _attributes(operators),
        operators.table(OperatorSlot.LOCATION).strings(LocationSlot.TEXT),
    )


def _attributes(operators: Tables) -> list[Attributes | None]:
    tables = operators.table(OperatorSlot.ATTRIBUTES)
    codes = np.where(tables.positions > 0, operators.numbers(OperatorSlot.ATTRIBUTE_KIND, "u1"), 0)
    distinct = np.unique(codes[codes > 0])
    kinds = dict(zip(distinct.tolist(), _named(distinct, schema.OPERATOR_NAMES), strict=True))
    empty = {code: Attributes(kind) for code, kind in kinds.items()}
    attributes = list(map(empty.get, codes.tolist()))
    for code, kind in kinds.items():
        if names := schema.ATTRIBUTES.get(kind):
            rows = np.flatnonzero(codes == code)
            same_kind = tables.select(rows)
            columns = [
                zip(itertools.repeat(name), _field(same_kind, slot, name))
                for slot, name in enumerate(names)
            ]
            for row, fields in zip(rows.tolist(), zip(*columns, strict=True), strict=True):
                attributes[row] = Attributes(kind, fields)
    return attributes


def _field(tables: Tables, slot: int, name: str) -> Sequence[Any]:
    match schema.FIELD_TYPES[name]:
        case "enum":
            return _named(tables.numbers(slot, "<u4"), schema.ENUMERATIONS[name])
        case "int":
            return list(tables.numbers(slot, "<i4").tolist())
        case "ints":
            return tables.int_vectors(slot)
        case "bool":
            return tables.flags(slot)
        case "bytes":
            return list(map(bytes, tables.byte_vectors(slot)))
        case _:
            return tables.strings(slot, MAX_NAME_BYTES)


def _named(codes: Any, names: dict[int, str]) -> list[str]:
    known = {code: f"code {code}" for code in np.unique(codes).tolist()} | names
    return list(map(known.__getitem__, codes.tolist()))


def _records(record: type[Record], *columns: Iterable[Any]) -> list[Record]:
    # Three times as fast as a named tuple's own constructor, which is written in Python.
    return list(map(tuple.__new__, itertools.repeat(record), zip(*columns, strict=True)))
