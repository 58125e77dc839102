"""From a `TosaGraph` to the bytes of a `.tosa` file."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxguard._core.extras import import_extra
from jaxguard.tosa._format import schema
from jaxguard.tosa._format.graph import Attributes, Block, Operator, Region, TosaGraph, TosaValue
from jaxguard.tosa._format.schema import (
    BlockSlot,
    GraphSlot,
    LocationSlot,
    OperatorSlot,
    RegionSlot,
    ShapeSlot,
    TensorSlot,
    VersionSlot,
)

Field: TypeAlias = tuple[str, int]
"""One of the builder's types of scalar, and a value."""

_OFFSET = "UOffsetTRelative"
_ALIGNMENT = 8
_INLINE_BYTES = 2**30
_OPERATOR_CODES = {name: code for code, name in schema.OPERATOR_NAMES.items()}
_TYPE_CODES = {name: code for code, name in schema.TYPE_NAMES.items()}


def write_graph(graph: TosaGraph, inline_bytes: int = _INLINE_BYTES) -> bytes:
    """Serialize `graph`, valid or not.

    FlatBuffers ends at 2 GiB, so the tensors' data past the first `inline_bytes` goes behind it.
    """
    return _Writer(graph, inline_bytes).finish()


class _Writer:
    def __init__(self, graph: TosaGraph, inline_bytes: int) -> None:
        self.graph, self.room = graph, inline_bytes
        self.builder = import_extra("flatbuffers", "tosa").Builder()
        self.builder.ForceDefaults(True)
        self.written: dict[Attributes | str, Field] = {}
        # Data for behind the tables, with where its offset is to go, counted from their end.
        self.behind: list[tuple[int, bytes | memoryview]] = []

    def finish(self) -> bytes:
        major, minor, patch, draft = self.graph.version
        version = {
            VersionSlot.MAJOR: ("Int32", major),
            VersionSlot.MINOR: ("Int32", minor),
            VersionSlot.PATCH: ("Int32", patch),
            VersionSlot.DRAFT: ("Bool", draft),
        }
        regions = self.vector([self.region(region) for region in self.graph.regions])
        _, root = self.table({GraphSlot.VERSION: self.table(version), GraphSlot.REGIONS: regions})
        self.builder.Finish(root, schema.IDENTIFIER)
        tables = self.builder.Output()
        parts, size = [tables], len(tables)
        for from_end, data in self.behind:
            padding = bytes(-size % _ALIGNMENT)
            at = len(tables) - from_end
            tables[at : at + 8] = (size + len(padding)).to_bytes(8, "little")
            parts += [padding, data]
            size += len(padding) + len(data)
        return b"".join(parts)

    def region(self, region: Region) -> Field:
        blocks = self.vector([self.block(block) for block in region.blocks])
        return self.table({RegionSlot.NAME: self.string(region.name), RegionSlot.BLOCKS: blocks})

    def block(self, block: Block) -> Field:
        tensors = [self.tensor(value) for value in block.values if value.dtype != schema.SHAPE]
        shapes = [self.shape(value) for value in block.values if value.dtype == schema.SHAPE]
        fields = {
            BlockSlot.NAME: self.string(block.name),
            BlockSlot.OPERATORS: self.vector([self.operator(op) for op in block.operators]),
            BlockSlot.TENSORS: self.vector(tensors),
            BlockSlot.INPUTS: self.strings(block.inputs),
            BlockSlot.OUTPUTS: self.strings(block.outputs),
            BlockSlot.SHAPES: self.vector(shapes),
        }
        return self.table(fields)

    def tensor(self, value: TosaValue) -> Field:
        inline = len(value.data) <= self.room
        self.room -= len(value.data) * inline
        fields = {
            TensorSlot.NAME: self.string(value.name),
            TensorSlot.SHAPE: self.ints(value.shape),
            TensorSlot.TYPE: ("Uint32", _TYPE_CODES[value.dtype]),
            TensorSlot.DATA: self.data(value.data if inline else b""),
        }
        if value.variable is not None:
            fields[TensorSlot.IS_VARIABLE] = ("Bool", True)
            fields[TensorSlot.VARIABLE_NAME] = self.string(value.variable)
        if value.unranked:
            fields[TensorSlot.UNRANKED] = ("Bool", True)
        if inline:
            return self.table(fields)
        self.start_table(
            fields
            | {TensorSlot.SIZE: ("Uint64", len(value.data)), TensorSlot.OFFSET: ("Uint64", 0)}
        )
        self.behind.append((self.builder.Offset(), value.data))
        return _OFFSET, self.builder.EndObject()

    def shape(self, value: TosaValue) -> Field:
        fields = {
            ShapeSlot.NAME: self.string(value.name),
            ShapeSlot.LENGTH: ("Uint32", value.shape[0]),
            ShapeSlot.DATA: self.data(value.data),
        }
        return self.table(fields)

    def operator(self, operator: Operator) -> Field:
        fields = {
            OperatorSlot.CODE: ("Uint32", _OPERATOR_CODES[operator.name]),
            OperatorSlot.INPUTS: self.strings(operator.inputs),
            OperatorSlot.OUTPUTS: self.strings(operator.outputs),
            OperatorSlot.LOCATION: self.location(operator.location),
        }
        if attributes := operator.attributes:
            fields[OperatorSlot.ATTRIBUTES] = self.attributes(attributes)
            fields[OperatorSlot.ATTRIBUTE_KIND] = ("Uint8", _OPERATOR_CODES[attributes.kind])
        return self.table(fields)

    def location(self, text: str) -> Field:
        if text not in self.written:
            self.written[text] = self.table({LocationSlot.TEXT: self.string(text)})
        return self.written[text]

    def attributes(self, attributes: Attributes) -> Field:
        if attributes not in self.written:
            fields = {
                schema.ATTRIBUTES[attributes.kind].index(name): self.attribute(name, value)
                for name, value in attributes.fields
            }
            self.written[attributes] = self.table(fields)
        return self.written[attributes]

    def attribute(self, name: str, value: Any) -> Field:
        match schema.FIELD_TYPES[name]:
            case "enum":
                codes = {word: code for code, word in schema.ENUMERATIONS[name].items()}
                return "Uint32", codes[value]
            case "int":
                return "Int32", value
            case "ints":
                return self.ints(value)
            case "bool":
                return "Bool", value
            case "bytes":
                return self.data(value)
            case _:
                return self.string(value)

    def table(self, fields: Mapping[Any, Field]) -> Field:
        self.start_table(fields)
        return _OFFSET, self.builder.EndObject()

    def start_table(self, fields: Mapping[Any, Field]) -> None:
        self.builder.StartObject(max(fields, default=-1) + 1)
        for slot, (scalar, value) in fields.items():
            getattr(self.builder, f"Prepend{scalar}Slot")(slot, value, 0)

    def vector(self, items: Sequence[Field]) -> Field:
        self.builder.StartVector(4, len(items), 4)
        for _, offset in reversed(items):
            self.builder.PrependUOffsetTRelative(offset)
        return _OFFSET, self.builder.EndVector()

    def string(self, text: str) -> Field:
        return _OFFSET, self.builder.CreateSharedString(text, errors="replace")

    def strings(self, texts: Sequence[str]) -> Field:
        return self.vector([self.string(text) for text in texts])

    def ints(self, numbers: Sequence[int]) -> Field:
        return _OFFSET, self.builder.CreateNumpyVector(np.array(numbers, "<i4"))

    def data(self, data: bytes | memoryview) -> Field:
        self.builder.Prep(_ALIGNMENT, len(data))
        return _OFFSET, self.builder.CreateByteVector(bytes(data))
