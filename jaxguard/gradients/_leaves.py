"""What a leaf of a gradient or a scalar setting is, and the dtype in which it is worked on.

A factor, a divisor or a limit that this dtype cannot hold is refused, or made NaN if it is traced.
"""

import numbers
from collections.abc import Container, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import export, lax
from jax.typing import ArrayLike

from jaxguard._core.errors import GuardError, refusal
from jaxguard._core.kinds import GradientKind

PyTree: TypeAlias = Any
Keys: TypeAlias = tuple[Any, ...]

FLAX_FP8_COLLECTION = jax.tree_util.DictKey("_overwrite_with_gradient")


class Untrained(NamedTuple):
    """Stands for the gradient of an integer parameter, and asks for an update of zeros.

    `nnx.Optimizer` adds an update to every variable that its `wrt` selects, so `None` will not do.
    """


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
    if x is None or isinstance(x, optax.MaskedNode | Untrained):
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


def float_leaves(params: PyTree) -> PyTree:
    """`params` with `None` for each leaf that cannot have a gradient."""
    return jax.tree.map_with_path(
        lambda keys, x: x if is_inexact(x) and not is_overwritten(keys) else None, params
    )


def quantized_leaves(params: PyTree) -> list[bool]:
    """For each leaf, whether it lies in a quantized container, whose scale is not trained."""
    flags = []
    for node in jax.tree.leaves(params, is_leaf=is_quantized_container):
        flags += [is_quantized_container(node)] * len(jax.tree.leaves(node))
    return flags


def owner_of(keys: Keys, parameters: Container[Keys]) -> Keys | None:
    """The parameter that a leaf of a state belongs to: optimizers keep copies of the whole tree."""
    endings = (keys[start:] for start in range(len(keys) + 1))
    return next((ending for ending in endings if ending in parameters), None)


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


def real_dtype(leaves: Sequence[Any]) -> np.dtype[Any]:
    """The widest real type among `leaves`, and at least float32."""
    bits = max([32, *(jnp.finfo(x.dtype).bits for x in leaves)])
    return np.dtype(f"f{bits // 8}")


def times(x: jax.Array, factor: Any) -> jax.Array:
    """`x * factor` in the dtype of `x`, also under strict promotion."""
    return x * jnp.asarray(factor, x.dtype)


def invalid_dtype(message: str, remedy: str = "use float32 or float64") -> GuardError:
    return refusal(GradientKind.INVALID_DTYPE, message, remedy)


def checked_scalar(
    value: ArrayLike, name: str, dtype: Any = None, *, divisor: bool = False
) -> jax.Array:
    """`value` in the real type of `dtype`. A traced value that is no good becomes NaN."""
    require_scalar(value, name, dtype, divisor=divisor)
    info = _float_info(dtype)
    if not is_traced(value):
        return jnp.asarray(float(value), info.dtype)  # type: ignore[arg-type]
    x = jnp.asarray(value, info.dtype)
    if divisor:
        good = (x >= info.tiny) & (x <= 1 / info.tiny)
    else:
        good = jnp.isfinite(x) & ((jnp.abs(x) >= info.tiny) | _is_zero(jnp.asarray(value)))
    return jnp.where(good, x, jnp.nan)


def require_scalar(value: Any, name: str, dtype: Any = None, *, divisor: bool = False) -> None:
    """Refuse all that can be told without running. `dtype` defaults to the widest in use."""
    if problem := scalar_problem(value, _float_info(dtype), divisor):
        wanted = "a positive number" if divisor else "a finite number"
        remedy = f"pass {wanted} that {_float_info(dtype).dtype} can hold"
        raise refusal(GradientKind.INVALID_SCALAR, f"{name} {problem}", remedy)


def _float_info(dtype: Any) -> Any:
    return jnp.finfo(jax.dtypes.result_type(float) if dtype is None else dtype)


def scalar_problem(value: Any, info: Any, divisor: bool) -> str | None:
    """What is wrong with `value` as a number of the float type that `info` describes."""
    if divisor and isinstance(value, bool):
        return f"is {value}, not a number"
    if not isinstance(value, numbers.Real) and not export.is_symbolic_dim(value):
        if dtype_of(value) is None or jnp.iscomplexobj(value):
            return f"is a {type(value).__name__}, not a real number"
        if np.ndim(value):
            return f"has shape {np.shape(value)}, not that of a scalar"
    if is_traced(value):
        return None
    number, tiny = float(value), float(info.tiny)
    if not abs(number) <= float(info.max):
        return f"is {number}, which is not finite in {info.dtype}"
    if 0 < abs(number) < tiny:
        return f"is {number}, which {info.dtype} flushes to zero"
    if divisor and number <= 0:
        return f"is {number}, which is not positive"
    if divisor and 1 / number < tiny:
        return f"is {number}, whose reciprocal {info.dtype} flushes to zero"
    return None


def _is_zero(x: jax.Array) -> jax.Array:
    # A TPU cannot read the bits of a float64.
    if not jnp.issubdtype(x.dtype, jnp.floating) or x.dtype.itemsize == 8:
        return x == jnp.zeros_like(x)
    # Read the bits, because comparisons take a subnormal for zero.
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), np.dtype(f"u{x.dtype.itemsize}"))
    return bits << 1 == 0
