"""What a leaf of a gradient or parameter tree is, and the dtype in which it is worked on."""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import export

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
