"""What `decode_batch` gives. Both classes are pytrees, so they pass through `prefetch`."""

import dataclasses
from typing import Any

import jax
from numpy.typing import NDArray

from jaxguard.staging._faults import ItemFault

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ImageGroup:
    """The images that share a size, a sample type and a colour space.

    Attributes:
        array: All of them, in the smallest type that holds their samples.
        source_indices: Each image's place in `sources`, ascending: `labels[source_indices]`.
        layout: `"NHWC"` or `"NCHW"`. Grey has one channel.
        bit_depth: How many bits the samples use: 12 for 0 to 4095 in uint16.
        signed: Whether they can be negative.
        color_space: `gray`, `inverted_gray` (0 is white), `rgb`, `ycbcr`, `cmyk`,
            `inverted_cmyk` (0 is full ink) or `unknown`.
        color_channels: Where that space's channels are, in its order. BGR is `(2, 1, 0)`.
        extents: Each image's height and width without the padding that `size` added.
        orientations: Each file's EXIF orientation, from 1 to 8, whether or not it was applied.
    """

    array: jax.Array
    source_indices: NDArray[Any] | jax.Array
    extents: NDArray[Any] | jax.Array
    orientations: NDArray[Any] | jax.Array
    layout: str = dataclasses.field(metadata=_STATIC)
    bit_depth: int = dataclasses.field(metadata=_STATIC)
    signed: bool = dataclasses.field(metadata=_STATIC)
    color_space: str = dataclasses.field(metadata=_STATIC)
    color_channels: tuple[int, ...] = dataclasses.field(metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class DecodedBatch:
    """Each source is in exactly one group, or in `errors`. Both are in the sources' order."""

    groups: tuple[ImageGroup, ...]
    errors: tuple[ItemFault, ...] = dataclasses.field(metadata=_STATIC)
