"""What a leaf of a gradient or parameter tree is, and the dtype in which it is worked on."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import export

from jaxguard._core.errors import GradientTransformError
from jaxguard._core.findings import Finding
from jaxguard._core.kinds import GradientKind
from jaxguard._core.source import caller_source

PyTree: TypeAlias = Any
Keys: TypeAlias = tuple[Any, ...]

FLAX_FP8_COLLECTION = jax.tree_util.DictKey("_overwrite_with_gradient")


def dtype_of(x: Any) -> Any:
    """The dtype that JAX gives an array or a number, and `None` for anything else."""
    if isinstance(x, int | float | complex | np.ndarray | np.generic):
        numeric = not isinstance(x, np.ndarray | np.generic) or x.dtype.kind not in "OSUMm"
        return jax.dtypes.result_type(x) if numeric else None
    return x.dtype if isinstance(x, jax.Array | jax.ShapeDtypeStruct) else None


def is_inexact(x: Any) -> bool:
    dtype = dtype_of(x)
    return dtype is not None and jax.dtypes.issubdtype(dtype, jnp.inexact)


def is_absent(x: Any) -> bool:
    if x is None or isinstance(x, optax.MaskedNode):
        return True
    return (dtype := dtype_of(x)) is not None and dtype == jax.dtypes.float0


def is_quantized_container(x: Any) -> bool:
    """qwix's `QArray` and AQT's `QTensor` report the dtype of their scale, not of their data."""
    return not isinstance(x, jax.Array) and hasattr(type(x), "dtype") and hasattr(x, "qvalue")


def is_overwritten(keys: Keys) -> bool:
    """Whether the "gradient" here is the leaf's next value, as Flax's fp8 statistics are."""
    return FLAX_FP8_COLLECTION in keys


def is_traced(tree: PyTree) -> bool:
    """Whether any value is unknown until run time, as a symbolic size is too."""
    leaves = jax.tree.leaves(tree)
    return any(isinstance(x, jax.core.Tracer) or export.is_symbolic_dim(x) for x in leaves)


def trainable(params: PyTree) -> PyTree:
    """`params` with `None` for each leaf that no gradient can move."""
    return jax.tree.map_with_path(
        lambda keys, x: x if is_inexact(x) and not is_overwritten(keys) else None, params
    )


def varying_axes(x: Any) -> frozenset[Any]:
    """The `shard_map` axes along which `x` differs from device to device, as far as JAX tracks."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def checked_dtype(dtype: Any) -> np.dtype[Any] | None:
    """A work dtype that the user asked for. `None` leaves the choice to each leaf."""
    if dtype is None:
        return None
    try:
        resolved: np.dtype[Any] = np.dtype(dtype)
    except TypeError:
        raise invalid_dtype(f"{dtype!r} is not a dtype") from None
    if resolved not in (np.float32, np.float64):
        raise invalid_dtype(f"gradients cannot be worked on in {resolved.name}")
    if jax.dtypes.canonicalize_dtype(resolved) != resolved:
        raise invalid_dtype(
            "float64 would silently become float32, because x64 is off",
            'use float32, or call jax.config.update("jax_enable_x64", True) first',
        )
    return resolved


def work_dtype(x: Any, requested: np.dtype[Any] | None) -> np.dtype[Any]:
    """`requested`, or else float32 unless `x` is wider. Complex stays complex."""
    own = dtype_of(x)
    if requested is None:
        requested = np.dtype(np.float64 if jnp.finfo(own).bits > 32 else np.float32)
    is_complex = jnp.issubdtype(own, jnp.complexfloating)
    return np.promote_types(requested, np.complex64) if is_complex else requested


def to_work_dtype(x: Any, requested: np.dtype[Any] | None) -> jax.Array:
    return jnp.asarray(x, work_dtype(x, requested))


def times(x: jax.Array, factor: Any) -> jax.Array:
    """`x * factor` in the dtype of `x`, also under strict promotion."""
    return x * jnp.asarray(factor, x.dtype)


def invalid_dtype(message: str, help: str = "use float32 or float64") -> GradientTransformError:
    kind = GradientKind.INVALID_DTYPE
    return GradientTransformError(
        Finding(kind=kind, message=message, help=help, source=caller_source())
    )
