"""Records as lines of JSON. docs/recording.md specifies the format."""

import binascii
import json
from collections.abc import Callable
from typing import Any

from jaxguard._core.findings import Source
from jaxguard._core.report import jsonable
from jaxguard.recording.records import (
    LARGEST_STEP,
    Cause,
    Column,
    Columns,
    Header,
    Observation,
    Placement,
    Recompile,
    Record,
    Role,
    Step,
    Values,
)

FORMAT, VERSION = "jaxguard-trace", 1
MOST_PROCESSES = 2**17

_NONE = type(None)
_MISSING = object()


class NewerVersionError(ValueError):
    """A header of a format that this release does not know."""


def encode(record: Record) -> bytes:
    # These two are written at every step, where the general way below would show.
    if isinstance(record, Step):
        return b'{"type":"step","step":%d}\n' % record.step
    if isinstance(record, Values):
        fields = record.step, record.columns, binascii.b2a_base64(record.data, newline=False)
        return b'{"type":"values","step":%d,"columns":%d,"data":"%s"}\n' % fields
    identity = {"format": FORMAT, "version": VERSION} if isinstance(record, Header) else {}
    line = {"type": type(record).__name__.lower(), **identity, **jsonable(record._asdict())}
    return json.dumps(line, separators=(",", ":")).encode() + b"\n"


def decode(line: Any) -> Record:
    """The record in a parsed line. A `ValueError` says what is wrong with it."""
    record_type = _field(line, "type", str)
    if record_type not in _DECODERS:
        raise ValueError(f"the type {record_type!r:.40} is none of {', '.join(_DECODERS)}")
    return _DECODERS[record_type](line)


def _field(line: Any, name: str, *types: type) -> Any:
    if type(line) is not dict:
        raise ValueError(f"expected an object with the field {name!r}, not {line!r:.40}")
    value = line.get(name, _MISSING)
    if type(value) in types:
        return value
    raise ValueError(
        f"the field {name!r} is {'missing' if value is _MISSING else repr(value)[:40]}"
    )


def _items(items: Any, name: str, *types: type, length: int | None = None) -> tuple[Any, ...]:
    fits = type(items) is list and length in (None, len(items))
    if not fits or not set(map(type, items)).issubset(types):
        raise ValueError(f"the field {name!r} holds {items!r:.40}")
    return tuple(items)


def _list(line: Any, name: str, *types: type) -> tuple[Any, ...]:
    return _items(_field(line, name, list), name, *types)


def _count(line: Any, name: str = "step", largest: int = LARGEST_STEP) -> int:
    count: int = _field(line, name, int)
    if not 0 <= count <= largest:
        raise ValueError(f"the field {name!r} is out of range")
    return count


def _source(line: Any) -> Source | None:
    if (source := _field(line, "source", dict, _NONE)) is None:
        return None
    return Source(
        _field(source, "file", str), _count(source, "line"), _field(source, "function", str)
    )


def _placement(line: Any) -> Placement | None:
    if (device := _field(line, "device", dict, _NONE)) is None:
        return None
    splits = [_items(split, "splits", int, length=2) for split in _field(device, "splits", list)]
    return Placement(tuple(splits), _field(device, "devices", str, _NONE))


def _header(line: Any) -> Header:
    if _field(line, "format", str) != FORMAT:
        raise ValueError(f"the format is not {FORMAT!r}")
    version = _count(line, "version")
    if version > VERSION:
        raise NewerVersionError(
            f"the format has version {version}, and this jaxguard reads {VERSION}"
        )
    if version < 1:
        raise ValueError(f"there is no version {version}")
    may_vary = _field(line, "may_vary", dict)
    return Header(
        _count(line, "process"),
        _count(line, "processes", MOST_PROCESSES),
        _field(line, "values", bool),
        {name: _list(may_vary, name, int) for name in may_vary},
        _list(line, "ignore", str),
    )


def _observation(line: Any) -> Observation:
    return Observation(
        _count(line),
        _field(line, "id", str),
        _field(line, "dtype", str),
        _placement(line),
        _list(line, "shape", int, _NONE),
        None if line.get("layout") is None else _list(line, "layout", int),
        _field(line, "requires_grad", bool, _NONE),
        _source(line),
    )


def _recompile(line: Any) -> Recompile:
    seconds = _field(line, "seconds", float, int)
    if not 0 <= seconds <= LARGEST_STEP:
        raise ValueError("the field 'seconds' is out of range")
    causes = tuple(
        Cause(*(_field(cause, name, str) for name in ("path", "attribute", "before", "after")))
        for cause in _field(line, "causes", list)
    )
    function, expected = _field(line, "function", str), _field(line, "expected", bool)
    return Recompile(_count(line), function, seconds, causes, expected, _source(line))


def _columns(line: Any) -> Columns:
    pairs = [_items(pair, "columns", str, length=2) for pair in _field(line, "columns", list)]
    return Columns(_count(line, "number"), tuple(Column(id_, Role(role)) for id_, role in pairs))


def _values(line: Any) -> Values:
    data = binascii.a2b_base64(_field(line, "data", str), strict_mode=True)
    return Values(_count(line), _count(line, "columns"), data)


_DECODERS: dict[str, Callable[[Any], Record]] = {
    "header": _header,
    "step": lambda line: Step(_count(line)),
    "observation": _observation,
    "recompile": _recompile,
    "columns": _columns,
    "values": _values,
}
