"""Host buffers that nobody else holds, and their way to the device."""

import functools
import itertools
import math
import reprlib
from collections.abc import Iterator
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from numpy.typing import NDArray

from jaxguard._core.kinds import DecodeKind
from jaxguard.staging._faults import device_failure, kind_by_text, refusal

Placement: TypeAlias = Any
"""A `Sharding`, a `PartitionSpec`, a device (whose class mypy cannot see) or `None`."""

MAX_BYTES = 1 << 38

_ALIGNMENT = 64  # XLA's CPU client adopts a buffer that is aligned so, and copies any other.
_WORTH_ALIGNING = 1 << 14
_SMALL_BYTES = 1 << 20
_USES_BEFORE_COMPILING = 8


def check_size(nbytes: int, max_bytes: int) -> None:
    if nbytes > max_bytes:
        raise refusal(
            DecodeKind.SIZE_OVERFLOW,
            f"the batch would reach {nbytes:,} bytes, and the limit is {max_bytes:,}",
            "use a smaller batch, or raise `max_bytes`",
        )


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """An empty array that becomes a CPU device's buffer without a second copy."""
    nbytes = math.prod(shape) * dtype.itemsize
    try:
        if nbytes <= _WORTH_ALIGNING:
            return np.empty(shape, dtype)
        raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
    except MemoryError as error:
        raise device_failure(error, "host", f"allocating {nbytes:,} bytes") from error
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % _ALIGNMENT)


def resolve_placement(placement: Placement) -> Placement:
    if isinstance(placement, PartitionSpec):
        if (mesh := jax.sharding.get_mesh()).empty:
            raise ValueError("a PartitionSpec needs jax.set_mesh; or pass a NamedSharding")
        return NamedSharding(mesh, placement)
    if placement is None or isinstance(placement, Sharding | jax.Device):
        return placement
    raise TypeError(
        "the second argument, sharding, must be a Sharding, a PartitionSpec or a device, "
        f"not {reprlib.repr(placement)}"
    )


def upload(data: Any, placement: Placement) -> jax.Array:
    """Start to move data that no one will write to.

    It is not waited for: on a GPU a transfer queues behind the running step, and so would we.
    """
    try:
        if _is_local_part(data, placement):
            array: jax.Array = jax.make_array_from_process_local_data(placement, np.asarray(data))
        else:
            array = jax.device_put(data, placement)
        return array
    except Exception as error:
        if _is_misfit(error, placement):
            raise refusal(
                DecodeKind.SAMPLE_TYPE_MISMATCH,
                f"the shape {np.shape(data)} does not fit its sharding: {error}",
                "pad or drop the last batch, or give this leaf a sharding of its own",
            ) from error
        raise _transfer_failure(error, placement) from error


def upload_soon(data: Any, placement: Placement) -> jax.Array:
    """As `upload`, but a small array may go through a compiled function, as in `jnp.array`.

    Entering a compiled function costs a quarter of a `device_put`. Compiling costs a thousand, so
    only shapes that keep coming take this way.
    """
    if (
        placement is None
        and type(data) is np.ndarray
        and data.nbytes <= _SMALL_BYTES
        and next(_uses(data.shape, data.dtype)) >= _USES_BEFORE_COMPILING
        and _may_enter_jit()
    ):
        try:
            array: jax.Array = _staged(data)
        except Exception as error:
            raise _transfer_failure(error, placement) from error
        return array
    return upload(data, placement)


@jax.jit
def _staged(data: jax.Array) -> jax.Array:
    return data


@functools.lru_cache(maxsize=1024)
def _uses(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Iterator[int]:
    return itertools.count()


def _may_enter_jit() -> bool:
    """Whether a compiled identity would do just what `device_put` does."""
    config: Any = jax.config
    return jax.default_backend() == "cpu" and not (
        config.jax_disable_jit
        or config.jax_debug_nans
        or config.jax_debug_infs
        or config.jax_transfer_guard_host_to_device
        or not jax.sharding.get_abstract_mesh().empty
    )


def _is_local_part(data: Any, placement: Placement) -> bool:
    if not isinstance(placement, Sharding) or placement.is_fully_addressable:
        return False
    if not isinstance(data, jax.Array):
        return True
    return data.is_fully_addressable and not jax.dtypes.issubdtype(data.dtype, jax.dtypes.extended)


def _is_misfit(error: Exception, placement: Placement) -> bool:
    """JAX tests a shape against a sharding in Python, but a full device raises `ValueError` too."""
    if kind_by_text(str(error)) == DecodeKind.INFRASTRUCTURE:
        return False
    in_python = isinstance(error, ValueError | IndexError | AssertionError)
    return in_python and isinstance(placement, Sharding)


def _transfer_failure(error: Exception, placement: Placement) -> Exception:
    device = next(iter(placement.device_set)) if isinstance(placement, Sharding) else placement
    backend = device.platform if device else jax.default_backend()
    return device_failure(error, backend, f"the transfer to {backend}")
