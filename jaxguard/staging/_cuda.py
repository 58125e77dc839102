"""JPEG 2000 on an NVIDIA GPU, through nvImageCodec. This has not yet been run on one."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.dlpack
import jax.numpy as jnp

from jaxguard._core.errors import DecodeError
from jaxguard._core.extras import import_extra
from jaxguard._core.kinds import DecodeKind
from jaxguard.staging._faults import DeviceFault, device_failure
from jaxguard.staging._formats.image import ImageInfo

_ONE_AT_A_TIME = threading.Lock()  # A decoder keeps the batch that it is working on.


def _nvimgcodec() -> Any:
    return import_extra("nvidia.nvimgcodec", "cuda")


def find_gpu() -> Any:
    """The default device if it is a GPU, or else this process's first."""
    _nvimgcodec()
    try:
        gpus = jax.local_devices(backend="cuda")
    except RuntimeError as error:
        raise _refusal(
            "JAX has no CUDA device", "leave out `decoder`, to decode on the CPU"
        ) from error
    config: Any = jax.config
    return config.jax_default_device if config.jax_default_device in gpus else gpus[0]


def decode(streams: Sequence[bytes], info: ImageInfo, gpu: Any) -> list[jax.Array | None]:
    """Each raw codestream's pixels on the GPU, as height, width and channels.

    nvImageCodec gives `None` for any failure, a full GPU included, so that says nothing of a file.
    """
    nv = _nvimgcodec()
    try:
        # Its defaults scale to 8-bit sRGB.
        params = nv.DecodeParams(
            apply_exif_orientation=False, color_spec=nv.ColorSpec.UNCHANGED, allow_any_depth=True
        )
        with _ONE_AT_A_TIME:
            decoder = _decoder(gpu.local_hardware_id)
            images = decoder.decode([nv.CodeStream(stream) for stream in streams], params=params)
    except RuntimeError as error:
        raise device_failure(error, "cuda", "nvImageCodec", DecodeKind.CUDA) from error
    try:
        return [_hand_over(image, info) for image in images]
    except (RuntimeError, BufferError, TypeError) as error:
        raise device_failure(error, "cuda", "the hand-over by DLPack") from error


def stack(images: Sequence[jax.Array], layout: str) -> jax.Array:
    """One array of XLA's own, so that nvImageCodec's buffers can go."""
    try:
        batch = jnp.stack(images)
        return (batch.transpose(0, 3, 1, 2) if layout == "NCHW" else batch).block_until_ready()
    except RuntimeError as error:
        raise device_failure(error, "cuda", "stacking the decoded images") from error


@functools.cache
def _decoder(device_id: int) -> Any:
    nv = _nvimgcodec()
    # Left to choose, it would fall back on CPU decoders of its own.
    kinds = nv.BackendKind.GPU_ONLY, nv.BackendKind.HYBRID_CPU_GPU
    return nv.Decoder(device_id=device_id, backends=[nv.Backend(kind) for kind in kinds])


def _hand_over(image: Any, info: ImageInfo) -> jax.Array | None:
    if image is None:
        return None
    array: jax.Array = jax.dlpack.from_dlpack(image)
    return array if (array.shape, array.dtype) == (info.shape, info.dtype) else None


def _refusal(message: str, help: str) -> DecodeError:
    return DecodeError(
        DeviceFault(kind=DecodeKind.CUDA, message=message, help=help, backend="cuda")
    )
