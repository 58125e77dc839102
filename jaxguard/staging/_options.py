"""The arguments of `decode_batch`, checked once and dealt out to the items."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxguard.staging._formats.image import MAX_PIXELS, Region, Request
from jaxguard.staging._narrowing import has_x64
from jaxguard.staging._sources import Item, is_path
from jaxguard.staging._transfer import MAX_BYTES
from jaxguard.staging._workers import usable_cores

_CHOICES = {"layout": ("NHWC", "NCHW"), "color": (None, "rgb"), "decoder": ("cpu", "cuda")}
_LEAST = {"reduce": 0, "workers": 1, "max_pixels": 1, "max_bytes": 1}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    layout: str = "NHWC"
    color: str | None = None
    reduce: int = 0
    region: Region | Sequence[Region] | None = None
    page: int | Sequence[int] | None = None
    upright: bool = False
    size: tuple[int, int] | None = None
    signed: bool | None = None
    decoder: str = "cpu"
    workers: int | None = None
    max_pixels: int = MAX_PIXELS
    max_bytes: int = MAX_BYTES

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """From the arguments of a function that takes each of them under its own name."""
        return cls(**{field.name: arguments[field.name] for field in dataclasses.fields(cls)})

    @functools.cached_property
    def threads(self) -> int:
        return usable_cores() if self.workers is None else self.workers

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be {choices[0]!r} or {choices[1]!r}, not {value!r}")
        for name, least in _LEAST.items():
            value = self.threads if name == "workers" else getattr(self, name)
            if not isinstance(value, int) or value < least:
                raise ValueError(f"{name} must be an int of at least {least}, not {value!r}")
        if self.signed not in (None, True, False):
            raise ValueError(f"signed must be True, False or None, not {self.signed!r}")

    def items(self, sources: Iterable[Any]) -> list[Item]:
        if is_path(sources) or isinstance(sources, bytes | bytearray | memoryview | Mapping):
            raise TypeError(
                f"sources must be a list of paths or of bytes, not one {type(sources).__name__}"
            )
        if isinstance(sources, set | frozenset):
            raise TypeError("a set has no order for `source_indices` to refer to: pass a list")
        sources = list(sources)
        # With fewer images than workers, the spare ones help inside each image.
        threads = max(1, self.threads // max(1, len(sources)))
        whole = Request(self.reduce, None, self.max_pixels, threads)
        requests = [whole] * len(sources)
        if self.region is not None:
            requests = [whole._replace(region=each) for each in _regions(self.region, len(sources))]
        if self.page is not None:
            pages = zip(requests, _pages(self.page, len(sources)), strict=True)
            requests = [request._replace(page=page) for request, page in pages]
        rgb, x64 = self.color == "rgb", has_x64()
        size = None if self.size is None else _size(self.size)
        return [
            Item(i, source, requests[i], rgb, x64, self.upright, size, self.signed)
            for i, source in enumerate(sources)
        ]


def _size(size: Any) -> tuple[int, int]:
    if np.shape(size) != (2,) or not all(_is_int(side, least=1) for side in size):
        raise ValueError(f"size must be a height and a width, such as (224, 224), not {size!r}")
    return int(size[0]), int(size[1])


def _pages(page: Any, count: int) -> list[int]:
    pages = list(page) if np.ndim(page) else [page] * count
    if len(pages) != count:
        raise ValueError(f"there are {len(pages)} pages for {count} sources")
    for each in pages:
        if not _is_int(each, least=0) or each >= 2**32:
            raise ValueError(f"a page is an int counted from 0, not {each!r}")
    return [int(each) for each in pages]


def _regions(region: Any, count: int) -> list[Region]:
    # One region is a tuple of slices, so several are a sequence of tuples.
    is_several = isinstance(region, list | tuple) and all(isinstance(r, tuple) for r in region)
    if not is_several:
        return [_checked(region)] * count
    if len(region) != count:
        raise ValueError(f"there are {len(region)} regions for {count} sources")
    return [_checked(each) for each in region]


def _checked(region: Any) -> Region:
    if isinstance(region, tuple) and len(region) == 2 and all(map(_is_span, region)):
        return _in_python_ints(region[0]), _in_python_ints(region[1])
    raise ValueError(
        "a region is a slice of rows and one of columns, counted from 0, not empty and without "
        f"steps, as in np.s_[10:74, 20:84]; got {region!r}"
    )


def _in_python_ints(span: slice) -> slice:
    return slice(int(span.start or 0), None if span.stop is None else int(span.stop))


def _is_span(span: Any) -> bool:
    if not isinstance(span, slice) or span.step not in (None, 1):
        return False
    start = span.start or 0
    if not _is_int(start, least=0):
        return False
    return span.stop is None or _is_int(span.stop, least=int(start) + 1)


def _is_int(value: Any, *, least: int) -> bool:
    return isinstance(value, int | np.integer) and bool(value >= least)
