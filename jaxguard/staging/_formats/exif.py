"""The orientation in a block of EXIF data, which is laid out as a TIFF file."""

import struct

UPRIGHT = 1

_ORIENTATION = 274
_ENTRY_BYTES = 12
_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_INTEGER_FIELDS = {3: "H", 4: "I"}


def orientation(exif: bytes) -> int:
    """From 1 to 8. Cameras write much broken EXIF, and viewers then show the image as stored."""
    exif = exif.removeprefix(b"Exif\0\0")
    order = _BYTE_ORDERS.get(exif[:2])
    if order is None:
        return UPRIGHT
    try:
        (directory,) = struct.unpack_from(order + "I", exif, 4)
        (entries,) = struct.unpack_from(order + "H", exif, directory)
        for entry in range(entries):
            start = directory + 2 + entry * _ENTRY_BYTES
            tag, field = struct.unpack_from(order + "HH", exif, start)
            if tag == _ORIENTATION and field in _INTEGER_FIELDS:
                return valid(*struct.unpack_from(order + _INTEGER_FIELDS[field], exif, start + 8))
    except struct.error:
        return UPRIGHT
    return UPRIGHT


def valid(code: int) -> int:
    return code if 1 <= code <= 8 else UPRIGHT
