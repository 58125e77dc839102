"""The headers of each image format, and how to get its stored samples out of imagecodecs."""

import re
import struct
from collections.abc import Callable
from typing import TypeAlias

from jaxguard.staging._formats import jp2, jpeg, jpeg2000, png, tiff
from jaxguard.staging._formats.image import Image, Request, invalid, unsupported

Reader: TypeAlias = Callable[[bytes, Request], Image]

SIGNATURE_BYTES = 132  # DICOM's comes after a preamble of 128.

_READERS: tuple[tuple[bytes | tuple[bytes, ...], Reader], ...] = (
    (jpeg2000.SIGNATURE, jpeg2000.read),
    (jp2.SIGNATURE, jp2.read),
    (png.SIGNATURE, png.read),
    (jpeg.SIGNATURE, jpeg.read),
    (tiff.SIGNATURES, tiff.read),
)

_OTHER_FORMATS = {
    "DICOM": rb".{128}DICM",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "AVIF": rb"....ftypavi[fs]",
    "HEIF": rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "Netpbm": rb"P[1-7Ff]\s",
    "Photoshop": rb"8BPS",
    "OpenEXR": rb"v/1\x01",
    "FITS": rb"SIMPLE  =",
    "QOI": rb"qoif",
    "DDS": rb"DDS ",
    "ICO": rb"\0\0\x01\0[^\0]\0",
    "ICNS": rb"icns",
    "JPEG XR": rb"II\xbc[\0\x01]",
    "Radiance HDR": rb"#\?(RADIANCE|RGBE)",
    "SGI": rb"\x01\xda[\0\x01][\x01\x02]",
    "PCX": rb"\x0a[\0\x02-\x05]\x01[\x01\x02\x04\x08]",
    "TGA": rb".\0[\x02\x03\x0a\x0b]\0{5}.{8}[\x08\x10\x18\x20]",
    "SVG": rb"(<\?xml.*)?<svg",
    "PostScript": rb"%!PS",
    "PDF": rb"%PDF-",
    "NumPy": rb"\x93NUMPY",
    "gzip": rb"\x1f\x8b\x08",
    "ZIP": rb"PK\x03\x04",
}


def reader_for(data: bytes) -> Reader:
    for signature, reader in _READERS:
        if data.startswith(signature):
            return reader
    for name, pattern in _OTHER_FORMATS.items():
        if re.match(pattern, data, re.DOTALL):
            raise unsupported(
                f"its format is {name}, and only JPEG 2000, PNG, JPEG and TIFF are decoded",
                "read it with a library for that format, and `stage` the pixels",
            )
    found = f"starts with {data[:12]!r}" if data else "is empty"
    raise invalid(f"it {found}, so it is no JPEG 2000, PNG, JPEG or TIFF image")


def read_image(data: bytes, request: Request) -> Image:
    """Check a file's structure to its end, and describe its samples. Decodes nothing."""
    reader = reader_for(data)
    if request.reduce and reader not in (jpeg2000.read, jp2.read):
        raise unsupported("only JPEG 2000 holds reduced resolutions", "decode it without `reduce`")
    if request.page and reader is not tiff.read:
        raise unsupported("only TIFF has further pages to choose", "decode it without `page`")
    try:
        return reader(data, request)
    except struct.error as error:
        raise invalid("the file ends inside a header, or a header is too short") from error
