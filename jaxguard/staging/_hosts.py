"""A NumPy view of whatever a loader hands over. Nothing here changes a value."""

from typing import Any

import jax
import jax.dlpack
import numpy as np
from numpy.typing import NDArray

from jaxguard.staging import _tables
from jaxguard.staging._faults import device_failure, dtype_refusal

_DLPACK_HOST_DEVICES = (1, 3)  # kDLCPU, and kDLCUDAHost for pinned memory.


def host_view(leaf: Any) -> NDArray[Any]:
    if type(leaf) is np.ndarray:
        return leaf
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError("stage moves host data, so it cannot run inside jit, grad or vmap")
    if isinstance(leaf, np.ndarray | np.generic | int | float | complex | str | jax.Array):
        return _unmasked(leaf)
    if _tables.is_column(type(leaf)):  # Before DLPack, which has no nulls and no packed booleans.
        return _tables.column_view(leaf)
    if hasattr(leaf, "__dlpack__"):
        return _from_dlpack(leaf)
    if hasattr(leaf, "__array__") or hasattr(leaf, "__array_interface__"):
        return np.asarray(leaf)
    try:
        return np.asarray(memoryview(leaf))
    except (TypeError, ValueError) as error:
        raise dtype_refusal(
            np.dtype(object),
            f"a {type(leaf).__name__} is no array, buffer or DLPack producer",
            "convert it to arrays, or leave it on the host with `passthrough`",
        ) from error


def _unmasked(leaf: Any) -> NDArray[Any]:
    if isinstance(leaf, np.ma.MaskedArray) and np.any(leaf.mask):
        raise dtype_refusal(
            leaf.dtype,
            "a masked array would lose its mask",
            "stage `x.filled(value)` and `x.mask` as two leaves",
        )
    return np.asarray(leaf)


def _from_dlpack(leaf: Any) -> NDArray[Any]:
    try:
        if hasattr(leaf, "resolve_neg"):
            # PyTorch exports no tensor that needs a gradient, and leaves out a lazy negation.
            leaf = leaf.detach().resolve_conj().resolve_neg().cpu()
        return _import_tensor(leaf)
    except Exception as error:
        raise device_failure(error, "dlpack", f"reading a {type(leaf).__name__}") from error


def _import_tensor(tensor: Any) -> NDArray[Any]:
    on_host = tensor.__dlpack_device__()[0] in _DLPACK_HOST_DEVICES
    try:
        return np.from_dlpack(tensor, device=None if on_host else "cpu")
    except (RuntimeError, BufferError, TypeError):
        # NumPy has no bfloat16 or float8. JAX has, but takes only compact strides.
        compact = tensor.contiguous() if hasattr(tensor, "contiguous") else tensor
        with jax.enable_x64(True):  # Or JAX would narrow 64-bit data unchecked.
            return np.asarray(jax.dlpack.from_dlpack(compact))
