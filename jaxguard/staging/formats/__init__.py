"""The headers of each image format, and how to get its stored samples out of imagecodecs."""

import struct
from collections.abc import Callable
from typing import TypeAlias

from jaxguard.staging.formats import jp2, jpeg, jpeg2000, png, tiff
from jaxguard.staging.formats.image import Image, Request, invalid, unsupported

Reader: TypeAlias = Callable[[bytes, Request], Image]

SIGNATURE_BYTES = len(jp2.SIGNATURE)

_READERS: tuple[tuple[bytes | tuple[bytes, ...], Reader], ...] = (
    (jpeg2000.SIGNATURE, jpeg2000.read),
    (jp2.SIGNATURE, jp2.read),
    (png.SIGNATURE, png.read),
    (jpeg.SIGNATURE, jpeg.read),
    (tiff.SIGNATURES, tiff.read),
)


def reader_for(data: bytes) -> Reader:
    for signature, reader in _READERS:
        if data.startswith(signature):
            return reader
    found = f"starts with {data[:SIGNATURE_BYTES]!r}" if data else "is empty"
    raise invalid(f"it {found}, so it is no JPEG 2000, PNG, JPEG or TIFF image")


def read_image(data: bytes, request: Request) -> Image:
    """Check a file's structure to its end, and describe its samples. Decodes nothing."""
    reader = reader_for(data)
    if request.reduce and reader not in (jpeg2000.read, jp2.read):
        raise unsupported("only JPEG 2000 holds reduced resolutions", "decode it without `reduce`")
    try:
        return reader(data, request)
    except struct.error as error:
        raise invalid("the file ends inside a header, or a header is too short") from error
