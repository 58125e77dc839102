"""Test images, and files made from them by the codecs, by Pillow or by hand."""

import io
import struct
import warnings
import zlib

import imagecodecs as ic
import numpy as np
import pytest
from PIL import Image

import jaxguard as jg

# Older imagecodecs report a damaged HT code-block only as an exception that nobody can catch.
DAMAGES_HT = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
SIZ_GRID, SIZ_COMPONENTS = 8, 42  # Where these fields are in a codestream.


def noise(shape, depth=8, signed=False, seed=0):
    low = -(1 << depth - 1) if signed else 0
    dtype = f"{'i' if signed else 'u'}{1 if depth <= 8 else 2 if depth <= 16 else 4}"
    image = np.random.default_rng(seed).integers(low, low + (1 << depth), shape).astype(dtype)
    image.flat[0], image.flat[-1] = low, low + (1 << depth) - 1
    return image


def classic(image, depth=None, **options):
    options = {"codecformat": "j2k", "reversible": True, "planar": False} | options
    return bytes(ic.jpeg2k_encode(image, bitspersample=depth, **options))


def ht(image, depth=None, **options):
    options = {"reversible": True, "planar": False} | options
    if depth in (None, 8 * image.itemsize):
        return bytes(ic.htj2k_encode(image, **options))
    # The oldest encoder has no bit depth. Centred samples code the same at every depth.
    signed = image.dtype.kind == "i"
    centred = (image.astype(int) - (0 if signed else 1 << depth - 1)).astype(f"i{image.itemsize}")
    return with_components(ht(centred, **options), depth=depth - 1 | signed << 7)


def pillow(image, format="JPEG2000", mode=None, **options):
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    file = io.BytesIO()
    (image.convert(mode) if mode else image).save(file, format, **options)
    return file.getvalue()


def patched(data, position, new):
    return data[:position] + new + data[position + len(new) :]


def with_components(stream, *, depth=None, step=None, only=None):
    """Rewrite the depth or the subsampling of all components, or of `only` one."""
    (count,) = struct.unpack_from(">H", stream, SIZ_COMPONENTS - 2)
    for component in range(count) if only is None else [only]:
        at = SIZ_COMPONENTS + 3 * component
        stream = stream if depth is None else patched(stream, at, bytes([depth]))
        stream = stream if step is None else patched(stream, at + 1, bytes(step))
    return stream


def with_size(stream, height, width):
    return patched(stream, SIZ_GRID, struct.pack(">6I", width, height, 0, 0, width, height))


def with_segment(stream, marker, body=b""):
    at = stream.index(b"\xff\x90\x00\x0a")
    return stream[:at] + struct.pack(">HH", marker, len(body) + 2) + body + stream[at:]


def box(name, *contents):
    return struct.pack(">I4s", 8 + sum(map(len, contents)), name) + b"".join(contents)


def enumerated_colors(code):
    return box(b"colr", struct.pack(">3BI", 1, 0, 0, code))


def jp2(stream, *header_boxes, brand=b"jp2 ", depth=None):
    width, height = struct.unpack_from(">II", stream, SIZ_GRID)
    channels, stored_depth = struct.unpack_from(">HB", stream, SIZ_COMPONENTS - 2)
    ihdr = struct.pack(">IIH4B", height, width, channels, depth or stored_depth, 7, 0, 0)
    return (
        box(b"jP  ", b"\r\n\x87\n")
        + box(b"ftyp", brand, bytes(4), brand)
        + box(b"jp2h", box(b"ihdr", ihdr), *header_boxes)
        + box(b"jp2c", stream)
    )


def jp2_palette(table, depth_code):
    entries, columns = table.shape
    head = struct.pack(">HB", entries, columns) + bytes([depth_code] * columns)
    values = table.astype(table.dtype.newbyteorder(">")).tobytes()
    mapping = [struct.pack(">HBB", 0, 1, column) for column in range(columns)]
    return box(b"pclr", head, values) + box(b"cmap", *mapping)


def png_chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def gray_png(image, depth, height=None):
    bits = np.unpackbits(image[..., None], axis=-1)[..., 8 - depth :].reshape(len(image), -1)
    rows = b"".join(b"\0" + row.tobytes() for row in np.packbits(bits, axis=1))
    header = struct.pack(">II5B", image.shape[1], height or len(image), depth, 0, 0, 0, 0)
    chunks = (b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks)


def one_of_each():
    """A small file for each way through the readers."""
    rgb, gray = noise((20, 24, 3)), noise((20, 24), 12)
    indexed = Image.fromarray(rgb).quantize(16)
    return {
        "j2k": classic(rgb),
        "j2k-tiled": pillow(rgb, no_jp2=True, tile_size=(16, 16), num_resolutions=3, plt=True),
        "jp2": classic(gray, 12, codecformat="jp2"),
        "jp2-palette": jp2(classic(noise((20, 24), 4), 4), jp2_palette(noise((16, 3)), 7)),
        "ht": ht(rgb),
        "ht-lossy": ht(rgb, level=0.02, reversible=False),
        "jph-tiled": jp2(ht(gray, 12, tile=(16, 16), tilepart=1, tlm=True), brand=b"jph "),
        "png": bytes(ic.png_encode(rgb)),
        "png-palette": pillow(indexed, "PNG"),
        "jpeg": pillow(rgb, "JPEG"),
        "jpeg-progressive": pillow(rgb, "JPEG", progressive=True),
        "tiff": pillow(rgb, "TIFF"),
        "tiff-palette": pillow(indexed, "TIFF", compression="tiff_lzw"),
        "bigtiff-tiled": bytes(ic.tiff_encode(gray, bigtiff=True, tile=(16, 16))),
    }


def quietly(sources, **options):
    with warnings.catch_warnings(action="ignore", category=jg.GuardWarning):
        return jg.decode_batch(sources, **options)


def group_of(file, **options):
    (group,) = jg.decode_batch([file], strict=True, **options).groups
    return group


def fault_of(file, **options):
    batch = quietly([file], **options)
    assert not batch.groups
    return batch.errors[0]


def assert_decodes_to(file, expected, **options):
    """In both layouts, which take different ways into the buffer."""
    expected = np.atleast_3d(expected)
    for layout, axes in ("NCHW", (2, 0, 1)), ("NHWC", (0, 1, 2)):
        group = group_of(file, layout=layout, **options)
        np.testing.assert_array_equal(
            np.asarray(group.array)[0], expected.transpose(axes), strict=True
        )
    return group
