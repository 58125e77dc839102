"""What is done to decoded samples, and only on request: turns, crops, padding and colours."""

import numpy as np

from jaxguard.staging._formats.image import (
    Image,
    Pixels,
    Region,
    describe,
    sample_range,
    unsupported,
)

# ITU-T T.871, which sYCC shares: a row for each of Y, Cb and Cr.
_YCBCR_TO_RGB = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]])
_ROWS_AT_A_TIME = 32
# For each EXIF orientation: whether rows become columns, and then the step along each axis.
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
_INKS = ("cmyk", "inverted_cmyk")


def cropped(image: Image, region: Region) -> Image:
    cuts = []
    for axis, wanted, origin, size in zip(
        ("rows", "columns"), region, image.origin, image.info.shape, strict=False
    ):
        start, stop = wanted.start or 0, wanted.stop or origin + size
        if not start < stop <= origin + size:
            raise unsupported(
                f"the region takes {axis} {start}:{stop}, and the image has {origin + size}",
                "give the region in the pixels that are left after `reduce`",
            )
        cuts.append(slice(start - origin, stop - origin))
    rows, columns = cuts
    shape = rows.stop - rows.start, columns.stop - columns.start, image.info.shape[2]
    if shape == image.info.shape:
        return image
    info = image.info._replace(shape=shape)
    return image.converted(info, lambda out: np.copyto(out, image.pixels()[rows, columns]))


def with_sign(image: Image, signed: bool) -> Image:
    """The same bits, read as two's complement or not, as DICOM's Pixel Representation says."""
    stored, kind = image.info, "i" if signed else "u"
    if stored.dtype.kind == kind:
        return image
    if stored.dtype.kind == "f":
        raise unsupported("its samples are floats", "leave out `signed`")
    unused_bits = 8 * stored.dtype.itemsize - stored.bit_depth

    def decode(out: Pixels) -> None:
        image.decode(out.view(stored.dtype))
        # The shift back fills with the sign bit in a signed type, and with zeros in an unsigned.
        out <<= unused_bits
        out >>= unused_bits

    info = stored._replace(dtype=np.dtype(f"{kind}{stored.dtype.itemsize}"))
    return image.converted(info, decode)._replace(origin=image.origin)


def turned_upright(image: Image) -> Image:
    if image.orientation == 1:
        return image
    swaps_axes, row_step, column_step = _TURNS[image.orientation]
    height, width, channels = image.info.shape
    shape = (width, height, channels) if swaps_axes else image.info.shape

    def decode(out: Pixels) -> None:
        stored = image.pixels()
        out[...] = (stored.swapaxes(0, 1) if swaps_axes else stored)[::row_step, ::column_step]

    return image.converted(image.info._replace(shape=shape), decode)


def fitted(image: Image, size: tuple[int, int]) -> Image:
    """Cut about the centre where it is too large, and padded at the end, as `bounded` expects."""
    height, width, channels = image.info.shape
    if (height, width) == size:
        return image
    rows, columns = min(height, size[0]), min(width, size[1])
    top, left = (height - rows) // 2, (width - columns) // 2

    def decode(out: Pixels) -> None:
        out[:rows, :columns] = image.pixels()[top : top + rows, left : left + columns]
        out[rows:] = 0
        out[:rows, columns:] = 0

    info = image.info._replace(shape=(*size, channels))
    return image.converted(info, decode)._replace(extent=(rows, columns))


def as_rgb(image: Image) -> Image:
    """Three channels in the same type and depth. Alpha is left out, and no other channel."""
    stored = image.info
    info = describe((*stored.shape[:2], 3), stored.bit_depth, stored.dtype.kind)
    if stored == info:
        return image
    space = stored.color_space
    is_convertible = space in ("inverted_gray", "ycbcr", *_INKS) and stored.dtype.kind == "u"
    if space not in ("gray", "rgb") and not is_convertible:
        raise unsupported(f"{stored.dtype} {space} is not converted to RGB", "leave out `color`")
    bands = stored.shape[2] - len(stored.color_channels) - image.alpha_channels
    if bands > 0:
        raise unsupported(
            f"RGB would lose {bands} of its channels, neither {space} nor marked as alpha",
            "leave out `color`, and choose the channels yourself",
        )
    _, white = sample_range(stored.bit_depth, signed=False)

    def decode(out: Pixels) -> None:
        colors = image.pixels()[..., list(stored.color_channels)]
        if space == "ycbcr":
            _ycbcr_to_rgb(colors, white, out)
        elif space in _INKS:
            _inks_to_rgb(white - colors if space == "cmyk" else colors, white, out)
        else:
            out[...] = white - colors if space == "inverted_gray" else colors

    return image.converted(info, decode)


def _inks_to_rgb(light: Pixels, white: int, out: Pixels) -> None:
    """`light` is what each ink lets through. No ICC profile is applied."""
    for top in range(0, len(out), _ROWS_AT_A_TIME):
        rows = slice(top, top + _ROWS_AT_A_TIME)
        out[rows] = (light[rows, :, :3] * (light[rows, :, 3:] / white)).round()


def _ycbcr_to_rgb(colors: Pixels, white: int, out: Pixels) -> None:
    neutral = np.array([0.0, 1, 1]) * (white + 1) / 2
    for top in range(0, len(out), _ROWS_AT_A_TIME):
        rows = slice(top, top + _ROWS_AT_A_TIME)
        out[rows] = ((colors[rows] - neutral) @ _YCBCR_TO_RGB).round().clip(0, white)
