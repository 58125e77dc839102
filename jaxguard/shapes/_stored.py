"""The JSON of a stored domain, checked field by field so that an error can name its place."""

import json

import msgspec


class _StoredVersion(msgspec.Struct):
    """The fields that every version has."""

    format: str
    version: int


class _StoredSource(msgspec.Struct):
    file: str
    line: int
    function: str


class _StoredGuard(msgspec.Struct):
    condition: str
    source: _StoredSource | None
    sufficient_only: bool


class StoredDomain(msgspec.Struct):
    """Version 1, as docs/reference/formats.md specifies it."""

    positional: tuple[str, ...]
    dynamic: tuple[str, ...]
    arrays: dict[str, tuple[str, tuple[int | str, ...]]]
    static: dict[str, str]
    ranges: tuple[tuple[str, int | None, int | None], ...]
    guards: tuple[_StoredGuard, ...]


def read_domain(text: str | bytes, format: str, version: int) -> StoredDomain:
    """Raises `ValueError` with the cause, and with the line or the field."""
    if not isinstance(text, str | bytes | bytearray):
        raise ValueError(f"it is a {type(text).__name__}; pass the file's contents")
    if not text.strip():
        raise ValueError("it is empty")
    try:
        # From bytes, `json` also reads a byte-order mark and UTF-16.
        fields = json.loads(text.encode() if isinstance(text, str) else text)
    except (RecursionError, ValueError) as error:
        raise ValueError(f"it is not JSON ({error})") from None
    try:
        # Not strict, since other tools write 12 back as 12.0 or "12".
        header = msgspec.convert(fields, _StoredVersion, strict=False)
        if header.format != format:
            raise ValueError(f"its format is {header.format!r}")
        if header.version > version:
            raise ValueError(f"it has version {header.version}; upgrade jaxguard")
        return msgspec.convert(fields, StoredDomain, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
