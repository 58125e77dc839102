"""`decode_batch`: read the headers, group the images, and decode each into its group's buffer."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxguard._core.errors import DecodeError, GuardWarning
from jaxguard._core.findings import Source
from jaxguard._core.kinds import DecodeKind
from jaxguard._core.rendering import plain_text
from jaxguard._core.source import caller_source
from jaxguard.staging import _cuda, _transfer
from jaxguard.staging._faults import ItemFault, refusal
from jaxguard.staging._formats.image import MAX_PIXELS, Image, ImageInfo, Pixels, Region, codecs
from jaxguard.staging._options import Options
from jaxguard.staging._results import DecodedBatch, ImageGroup
from jaxguard.staging._sources import ITEM_ERRORS, Item
from jaxguard.staging._transfer import MAX_BYTES, Placement
from jaxguard.staging._workers import for_each

_Failures: TypeAlias = dict[int, DecodeError]

_MOST_WARNED_OF = 5


def decode_batch(
    sources: Iterable[Any],
    sharding: Placement = None,
    *,
    strict: bool = False,
    layout: Literal["NHWC", "NCHW"] = "NHWC",
    color: Literal["rgb"] | None = None,
    reduce: int = 0,
    region: Region | Sequence[Region] | None = None,
    page: int | Sequence[int] | None = None,
    upright: bool = False,
    size: tuple[int, int] | None = None,
    signed: bool | None = None,
    decoder: Literal["cpu", "cuda"] = "cpu",
    workers: int | None = None,
    max_pixels: int = MAX_PIXELS,
    max_bytes: int = MAX_BYTES,
) -> DecodedBatch:
    """Decode JPEG 2000, HTJ2K, PNG, JPEG and TIFF images onto the device, as they are stored.

    Images of one size and sample type become one array. A source that gives no image goes to
    `.errors`, with a `GuardWarning`, and costs only itself.

    Formats are told apart by content, and JPEG 2000 may be raw, JP2 or JPH. Palettes are expanded,
    and a transform that is part of the compression is undone, such as JPEG's YCbCr. Nothing is
    rescaled, and no ICC profile or gamma is applied. A TIFF palette has 16 bits, and PNG's single
    transparent colour adds no channel. A file that names no colour space is taken as grey with 1 or
    2 channels, and as RGB with 3 or 4.

    `color="rgb"` repeats grey, converts YCbCr and CMYK, and leaves alpha out. It refuses an image
    whose further channels are not marked as alpha. A TIFF file of several pages is refused without
    `page`, which does not count overviews. `region` saves work only in a tiled JPEG 2000 image;
    others are decoded whole and cut. A group that lost an image may no longer divide by `sharding`.

    Images are decoded straight into their group's buffer, which a CPU device adopts without a copy.
    A path is read twice, for its header and for its pixels, so that the files are never all in
    memory.

    Args:
        sources: Paths, or files' contents as bytes or another buffer.
        sharding: Where each group's array goes, as for `stage`.
        strict: Raise a `DecodeError` with every bad source instead.
        layout: The order of each array's axes.
        color: `"rgb"` converts to three channels, in the same bit depth.
        reduce: How often to halve a JPEG 2000 image, by leaving out wavelet levels.
        region: Rows and columns of the reduced image, as in `np.s_[10:74, 20:84]`, or a list with
            a region for each source.
        page: Which page of a TIFF file, from 0, or a list with one for each source.
        upright: Apply each file's EXIF orientation, before `region` and `size`.
        size: One height and width for all images, which are cut about their centre, or padded
            with zeros below and to the right. Each group's `extents` say how much is real.
        signed: Whether the samples are two's complement, whatever the file says.
        decoder: `"cuda"` decodes JPEG 2000 with nvImageCodec. It is untried.
        workers: How many threads decode. By default, one for each core.
        max_pixels: The most that one file's header may ask for.
        max_bytes: The most that all groups together may take.

    >>> import imagecodecs
    >>> scan = imagecodecs.jpeg2k_encode(np.full((4, 6), 4095, np.uint16), bitspersample=12)
    >>> (group,) = decode_batch([scan, scan]).groups
    >>> group.array.shape, group.bit_depth, int(group.array.max())
    ((2, 4, 6, 1), 12, 4095)
    """
    options = Options.among(locals())
    # The GPU takes all the files of a group at once.
    batch = PreparedBatch(sources, options, keep_files=decoder == "cuda")
    return batch.decode(sharding, strict=strict)


def prepare_batch(
    sources: Iterable[Any],
    *,
    layout: Literal["NHWC", "NCHW"] = "NHWC",
    color: Literal["rgb"] | None = None,
    reduce: int = 0,
    region: Region | Sequence[Region] | None = None,
    page: int | Sequence[int] | None = None,
    upright: bool = False,
    size: tuple[int, int] | None = None,
    signed: bool | None = None,
    decoder: Literal["cpu", "cuda"] = "cpu",
    workers: int | None = None,
    max_pixels: int = MAX_PIXELS,
    max_bytes: int = MAX_BYTES,
) -> "PreparedBatch":
    """Read and check the sources once, to `.decode()` them in every epoch.

    The result holds the compressed bytes, so later changes to a file or a buffer do not reach it.
    The arguments are `decode_batch`'s.
    """
    options = Options.among(locals())
    return PreparedBatch(sources, options, keep_files=True)


class _Member(NamedTuple):
    """An item whose headers are sound. Without its `image`, it is read again to be decoded."""

    item: Item
    info: ImageInfo
    image: Image | None
    extent: tuple[int, int] | None
    orientation: int

    def decode(self, out: Pixels) -> None:
        image = self.image
        if image is None:
            image = self.item.open()
            if (image.info, image.extent) != (self.info, self.extent):
                raise refusal(DecodeKind.INFRASTRUCTURE, "it changed while the batch was decoded")
        image.decode(out)


class PreparedBatch:
    """Sources whose headers have been read, from `prepare_batch`."""

    def __init__(self, sources: Iterable[Any], options: Options, *, keep_files: bool) -> None:
        codecs()  # A missing extra is no fault of one item.
        self._options = options
        self._failures: _Failures = {}
        self._groups: dict[ImageInfo, list[_Member]] = {}
        members = self._read_headers(options.items(sources), keep_files)
        for member in members:
            self._groups.setdefault(member.info, []).append(member)
        nbytes = (
            len(group) * math.prod(info.shape) * info.dtype.itemsize
            for info, group in self._groups.items()
        )
        _transfer.check_size(sum(nbytes), options.max_bytes)

    @property
    def errors(self) -> tuple[ItemFault, ...]:
        """The sources whose headers were refused. Decoding may find more."""
        return _faults(self._failures)

    def decode(self, sharding: Placement = None, *, strict: bool = False) -> DecodedBatch:
        """Decode into new arrays. The arguments are `decode_batch`'s."""
        placement = _transfer.resolve_placement(sharding)
        failures = dict(self._failures)
        decoded = self._decode_on_gpu(failures) if self._options.decoder == "cuda" else {}
        decoded |= self._decode_on_cpu([i for i in self._groups if i not in decoded], failures)
        if failures and strict:
            raise DecodeError(*_faults(failures)) from failures[min(failures)].__cause__
        if failures:
            _warn(_faults(failures))
        groups = [
            self._group(info, _transfer.upload(array, placement), failures)
            for info, array in decoded.items()
            if len(array)
        ]
        groups.sort(key=lambda group: int(group.source_indices[0]))
        return DecodedBatch(tuple(groups), _faults(failures))

    def _read_headers(self, items: list[Item], keep_files: bool) -> list[_Member]:
        members: dict[int, _Member] = {}

        def read(item: Item) -> None:
            try:
                image = item.open()
            except ITEM_ERRORS as error:
                self._failures[item.position] = item.failure(error)
                return
            # Holding every file until all are decoded could double the batch's memory.
            keep = keep_files or isinstance(item.source, bytes)
            members[item.position] = _Member(
                item, image.info, image if keep else None, image.extent, image.orientation
            )

        # Headers are read in Python, so more threads help only with waiting for a disk.
        in_memory = all(isinstance(item.source, bytes) for item in items)
        for_each(read, items, 1 if in_memory else self._options.threads)
        return [members[position] for position in sorted(members)]

    def _decode_on_cpu(self, infos: list[ImageInfo], failures: _Failures) -> dict[ImageInfo, Any]:
        buffers: dict[ImageInfo, Pixels] = {}
        jobs: list[tuple[_Member, Pixels]] = []
        for info in infos:
            members = self._groups[info]
            buffers[info], slots = _allocate(len(members), info, self._options.layout)
            jobs += zip(members, slots, strict=True)

        self._run(jobs, failures)
        return {i: _without_gaps(buffers[i], self._groups[i], failures) for i in infos}

    def _decode_on_gpu(self, failures: _Failures) -> dict[ImageInfo, Any]:
        """The groups that nvImageCodec can decode whole."""
        gpu = _cuda.find_gpu()
        decoded: dict[ImageInfo, Any] = {}
        for info, members in self._groups.items():
            streams = [m.image.gpu_stream for m in members if m.image and m.image.gpu_stream]
            if len(streams) < len(members):
                continue
            results = _cuda.decode([stream() for stream in streams], info, gpu)
            images = self._completed_on_cpu(members, results, gpu, failures)
            decoded[info] = _cuda.stack(images, self._options.layout) if images else ()
        return decoded

    def _completed_on_cpu(
        self, members: list[_Member], results: list[jax.Array | None], gpu: Any, failures: _Failures
    ) -> list[jax.Array]:
        """The GPU's images, and in their places those that only the CPU could decode."""
        jobs = {}
        for slot, member in enumerate(members):
            if results[slot] is None:
                jobs[slot] = member, _transfer.allocate(member.info.shape, member.info.dtype)
        self._run(list(jobs.values()), failures)
        for slot, (member, pixels) in jobs.items():
            if member.item.position not in failures:
                results[slot] = _transfer.upload(pixels, gpu)
        return [image for image in results if image is not None]

    def _run(self, jobs: list[tuple[_Member, Pixels]], failures: _Failures) -> None:
        def decode(job: tuple[_Member, Pixels]) -> None:
            member, out = job
            try:
                member.decode(out)
            except ITEM_ERRORS as error:
                failures[member.item.position] = member.item.failure(error)

        for_each(decode, jobs, self._options.threads)

    def _group(self, info: ImageInfo, array: jax.Array, failures: _Failures) -> ImageGroup:
        members = [member for member in self._groups[info] if member.item.position not in failures]
        extents = np.tile(info.shape[:2], (len(members), 1))
        if self._options.size is not None:  # Only then can they differ.
            extents[:] = [member.extent or info.shape[:2] for member in members]
        return ImageGroup(
            array=array,
            source_indices=np.array([member.item.position for member in members]),
            extents=extents,
            orientations=np.array([member.orientation for member in members]),
            layout=self._options.layout,
            bit_depth=info.bit_depth,
            signed=info.dtype.kind != "u",
            color_space=info.color_space,
            color_channels=info.color_channels,
        )


def _allocate(count: int, info: ImageInfo, layout: str) -> tuple[Pixels, Pixels]:
    """A group's buffer, and the same memory seen as NHWC."""
    height, width, channels = info.shape
    if layout == "NHWC":
        buffer = _transfer.allocate((count, height, width, channels), info.dtype)
        return buffer, buffer
    buffer = _transfer.allocate((count, channels, height, width), info.dtype)
    return buffer, buffer.transpose(0, 2, 3, 1)


def _without_gaps(buffer: Pixels, members: list[_Member], failures: _Failures) -> Pixels:
    """Move the good images up, in place, over those that failed in the codec."""
    good = [slot for slot, member in enumerate(members) if member.item.position not in failures]
    for target, slot in enumerate(good):
        if target != slot:
            buffer[target] = buffer[slot]
    return buffer[: len(good)]


def _faults(failures: _Failures) -> tuple[ItemFault, ...]:
    return tuple(failures[position].args[0] for position in sorted(failures))


def _warn(faults: tuple[ItemFault, ...]) -> None:
    text = (
        f"{len(faults)} of the batch's sources gave no image, and are in `.errors`:\n\n"
        + plain_text(faults[:_MOST_WARNED_OF])
    )
    # `warnings.warn` would show the same text from the same line only once, however much is lost.
    caller = caller_source() or Source(__file__, 0, "")
    warnings.warn_explicit(text, GuardWarning, caller.file, caller.line)
