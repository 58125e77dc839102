"""`read_headers`: what is known of images before any is decoded."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxguard.staging._faults import ItemFault
from jaxguard.staging._formats.image import MAX_PIXELS
from jaxguard.staging._options import Options
from jaxguard.staging._sources import ITEM_ERRORS, Item
from jaxguard.staging._workers import for_each


@dataclasses.dataclass(frozen=True, eq=False)
class ImageHeaders:
    """A row for each source, which is zero for those in `errors`.

    Attributes:
        sizes: Height and width.
        orientations: The EXIF orientation, from 1 (upright, or not stated) to 8.
        errors: The sources whose headers were refused. Decoding may find more.
    """

    sizes: NDArray[Any]
    orientations: NDArray[Any]
    errors: tuple[ItemFault, ...]


def read_headers(
    sources: Iterable[Any],
    *,
    upright: bool = False,
    page: int | Sequence[int] | None = None,
    max_pixels: int = MAX_PIXELS,
) -> ImageHeaders:
    """Each image's size and orientation. No file is kept. The arguments are `decode_batch`'s."""
    options = Options(upright=upright, page=page, max_pixels=max_pixels)
    items = options.items(sources)
    sizes = np.zeros((len(items), 2), np.int64)
    orientations = np.zeros(len(items), np.int32)
    faults: list[ItemFault] = []

    def read(item: Item) -> None:
        try:
            image = item.open()
        except ITEM_ERRORS as error:
            faults.append(item.failure(error).args[0])
            return
        sizes[item.position] = image.info.shape[:2]
        orientations[item.position] = image.orientation

    for_each(read, items, options.threads)
    return ImageHeaders(sizes, orientations, tuple(sorted(faults, key=lambda fault: fault.index)))
