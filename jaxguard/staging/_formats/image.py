"""What every format's reader takes and gives."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jaxguard._core.errors import DecodeError
from jaxguard._core.extras import import_extra
from jaxguard._core.kinds import DecodeKind
from jaxguard.staging._faults import refusal

Pixels: TypeAlias = NDArray[Any]
Region: TypeAlias = tuple[slice, slice]

MAX_PIXELS = 1 << 27
_CHANNELS_PER_PIXEL = 4  # An image with more channels counts against the limit as more pixels.
_COLOR_CHANNELS = {
    "gray": 1,
    "inverted_gray": 1,
    "rgb": 3,
    "ycbcr": 3,
    "cmyk": 4,
    "inverted_cmyk": 4,
    "unknown": 0,
}


class Request(NamedTuple):
    """What is asked of one file. `threads` is for a codec that can share one image out."""

    reduce: int = 0
    region: Region | None = None
    max_pixels: int = MAX_PIXELS
    threads: int = 1
    page: int | None = None


class ImageInfo(NamedTuple):
    """What the images of one group have in common.

    Attributes:
        shape: Height, width and channels.
        dtype: The smallest type that holds the samples.
        bit_depth: How many of its bits they use.
        color_space: `gray`, `inverted_gray` (0 is white), `rgb`, `ycbcr`, `cmyk`,
            `inverted_cmyk` (0 is full ink) or `unknown`.
        color_channels: Where that space's channels are, in its order. BGR is `(2, 1, 0)`.
    """

    shape: tuple[int, int, int]
    dtype: np.dtype[Any]
    bit_depth: int
    color_space: str
    color_channels: tuple[int, ...]


class Image(NamedTuple):
    """A file whose headers have been read.

    Attributes:
        info: What `decode` writes.
        decode: Fills an array of that shape and type, with any strides.
        origin: The row and column of its first pixel, where only a part will be decoded.
        gpu_stream: Gives a raw codestream, where nvJPEG2000 would decode it to the same samples.
        alpha_channels: How many channels the file itself declares to be opacity.
        orientation: The file's EXIF orientation.
        extent: The height and width that are not padding, where it was fitted to a size.
    """

    info: ImageInfo
    decode: Callable[[Pixels], None]
    origin: tuple[int, int] = (0, 0)
    gpu_stream: Callable[[], bytes] | None = None
    alpha_channels: int = 0
    orientation: int = 1
    extent: tuple[int, int] | None = None

    def converted(self, info: ImageInfo, decode: Callable[[Pixels], None]) -> "Image":
        """The same file with its pixels changed on the CPU."""
        return self._replace(info=info, decode=decode, origin=(0, 0), gpu_stream=None)

    def pixels(self) -> Pixels:
        out = np.empty(self.info.shape, self.info.dtype)
        self.decode(out)
        return out


@functools.lru_cache(maxsize=256)
def describe(
    shape: tuple[int, int, int], bit_depth: int, kind: str = "u", color_space: str | None = None
) -> ImageInfo:
    """`kind` is NumPy's. A colour space that is not stated follows from the channels."""
    channels = shape[2]
    if color_space is None:
        color_space = "gray" if channels <= 2 else "rgb" if channels <= 4 else "unknown"
    if _COLOR_CHANNELS[color_space] > channels:
        color_space = "gray" if channels <= 2 else "unknown"
    itemsize = next(size for size in (1, 2, 4, 8) if bit_depth <= 8 * size)
    colors = tuple(range(_COLOR_CHANNELS[color_space]))
    return ImageInfo(shape, np.dtype(f"{kind}{itemsize}"), bit_depth, color_space, colors)


def check_extent(height: int, width: int, channels: int, max_pixels: int) -> None:
    if height <= 0 or width <= 0 or channels <= 0:
        raise invalid(f"the header gives an empty image, {height} x {width} x {channels}")
    if height * width * max(channels, _CHANNELS_PER_PIXEL) > max_pixels * _CHANNELS_PER_PIXEL:
        raise refusal(
            DecodeKind.SIZE_OVERFLOW,
            f"the header asks for {height} x {width} x {channels} samples, "
            f"and the limit is {max_pixels:,} pixels",
            "raise `max_pixels` if the image really is that large",
        )


def with_palette(image: Image, table: Pixels, info: ImageInfo) -> Image:
    """Look each of the image's indices up in `table`, which has a row for each colour."""

    def decode(out: Pixels) -> None:
        indices = image.pixels()[..., 0]
        if (highest := indices.max()) >= len(table):
            raise mismatch(f"a pixel has index {highest}, in a palette of {len(table)} colours")
        # `take` widens its indices to 64 bits, so it gets a few rows at a time.
        for top in range(0, len(out), 64):
            out[top : top + 64] = table.take(indices[top : top + 64], axis=0)

    return Image(info, decode, image.origin)


@functools.cache
def codecs() -> Any:
    return import_extra("imagecodecs", "codecs")


def run_codec(codec: Callable[..., Pixels], data: bytes, out: Pixels, **options: Any) -> None:
    """Decode straight into `out` where it is contiguous, and hold the result against it."""
    target = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
    try:
        result = codec(data, out=target, **options)
    except (RuntimeError, ValueError, IndexError, OverflowError) as error:
        if str(error).startswith("invalid out."):
            raise mismatch(f"the codec finds other samples than the header: {error}") from error
        raise invalid(f"the codec refuses it: {error}") from error
    if result.dtype != out.dtype or result.size != out.size:
        raise mismatch(
            f"the header gives {out.dtype}{list(out.shape)}, "
            f"and the codec {result.dtype}{list(result.shape)}"
        )
    # `np.may_share_memory` would hand the GIL over, which takes as long as a thumbnail.
    owner = result if result.base is None else result.base
    if owner is not out and owner is not out.base:
        out[...] = result.reshape(out.shape)


def run_planar_codec(
    codec: Callable[..., Pixels], data: bytes, out: Pixels, **options: Any
) -> None:
    """For a codec that can also write one channel after another, as NCHW has them."""
    planar = not out.flags.c_contiguous
    run_codec(codec, data, out.transpose(2, 0, 1) if planar else out, planar=planar, **options)


def check_depth(pixels: Pixels, bit_depth: int) -> None:
    """For a codec that does not clamp: no sample may use bits that the header does not give it."""
    if bit_depth < 8 * pixels.itemsize:
        low, high = sample_range(bit_depth, signed=pixels.dtype.kind == "i")
        if pixels.max() > high or (low and pixels.min() < low):
            span = f"{pixels.min()} to {pixels.max()}"
            raise mismatch(f"the header gives {bit_depth} bits, and the samples run from {span}")


def sample_range(bit_depth: int, *, signed: bool) -> tuple[int, int]:
    low = -(1 << bit_depth - 1) if signed else 0
    return low, low + (1 << bit_depth) - 1


def invalid(message: str) -> DecodeError:
    return refusal(DecodeKind.INVALID_STREAM, message, "fetch or encode the file again")


def unsupported(message: str, help: str = "convert the file with another tool") -> DecodeError:
    return refusal(DecodeKind.UNSUPPORTED_CODEC_CONTRACT, message, help)


def mismatch(message: str) -> DecodeError:
    return refusal(DecodeKind.SAMPLE_TYPE_MISMATCH, message, "fetch or encode the file again")
