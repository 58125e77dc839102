"""What is done to decoded samples, and only on request: a crop, and conversion to RGB."""

import numpy as np

from jaxguard.staging.formats.image import (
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
    return Image(
        info,
        lambda out: np.copyto(out, image.pixels()[rows, columns]),
        alpha_channels=image.alpha_channels,
    )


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

    return Image(info, decode)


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
