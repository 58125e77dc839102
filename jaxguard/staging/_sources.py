"""From one item of a batch to its `Image`, and from its failure to its finding."""

import os
from typing import Any, NamedTuple

from jaxguard._core.errors import DecodeError
from jaxguard._core.kinds import DecodeKind
from jaxguard.staging import _formats, _pixels
from jaxguard.staging._faults import ItemFault, dtype_refusal, refusal
from jaxguard.staging._formats.image import Image, Request, unsupported
from jaxguard.staging._narrowing import ENABLE_X64

ITEM_ERRORS = (DecodeError, OSError, MemoryError)


class Item(NamedTuple):
    """One source, with what is asked of it."""

    position: int
    source: Any
    request: Request
    rgb: bool
    x64: bool
    upright: bool
    size: tuple[int, int] | None
    signed: bool | None

    def open(self) -> Image:
        """Read the source and check its headers."""
        image = _formats.read_image(_load(self.source), self.request)
        if self.signed is not None:
            image = self._with_sign(image, self.signed)
        if self.upright:
            image = _pixels.turned_upright(image)
        if self.request.region:
            image = _pixels.cropped(image, self.request.region)
        if self.rgb:
            image = _pixels.as_rgb(image)
        if self.size:
            image = _pixels.fitted(image, self.size)
        if image.info.dtype.itemsize == 8 and not self.x64:
            dtype = image.info.dtype
            raise dtype_refusal(dtype, f"JAX would narrow its {dtype} samples", ENABLE_X64)
        return image

    def _with_sign(self, image: Image, signed: bool) -> Image:
        restated = _pixels.with_sign(image, signed)
        if self.request.reduce and restated is not image:
            raise unsupported(
                "reducing would average samples that were coded with the other sign",
                "decode it without `reduce`",
            )
        return restated

    def failure(self, error: DecodeError | OSError | MemoryError) -> DecodeError:
        """The error as this item's own, with its cause."""
        cause = error.__cause__ if isinstance(error, DecodeError) else error
        if not isinstance(error, DecodeError):
            reason = getattr(error, "strerror", None) or str(error) or "out of memory"
            error = refusal(DecodeKind.INFRASTRUCTURE, reason)
        path = f"sources[{self.position}]"
        place = f"{path} ({os.fsdecode(self.source)})" if is_path(self.source) else path
        fault = ItemFault(
            kind=error.kind,
            message=f"{place}: {error.message}",
            path=path,
            help=error.help,
            index=self.position,
            dtype=getattr(error, "dtype", None),
        )
        failure = DecodeError(fault)
        failure.__cause__ = cause
        return failure


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _load(source: Any) -> bytes:
    if isinstance(source, bytes):
        return source
    if is_path(source):
        return _read_file(source)
    try:
        return memoryview(source).tobytes()
    except (TypeError, ValueError) as error:
        raise refusal(
            DecodeKind.INVALID_STREAM,
            f"a {type(source).__name__} is neither encoded bytes nor a path",
            "pass the file's path or its contents",
        ) from error


def _read_file(path: str | os.PathLike[str]) -> bytes:
    if "\0" in os.fsdecode(path):
        raise refusal(DecodeKind.INVALID_STREAM, "this is no path", "pass contents as bytes")
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - A `Path` costs more than the read.
        # Read no more of what is no image.
        _formats.reader_for(file.read(_formats.SIGNATURE_BYTES))
        file.seek(0)
        return file.readall()
