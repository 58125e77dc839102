"""Factors, divisors, limits and weights: refused when concrete, flagged when traced."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import export, lax
from jax.typing import ArrayLike

from jaxguard._core.errors import GradientTransformError, WeightedAccumulationError
from jaxguard._core.findings import Finding
from jaxguard._core.kinds import AccumulationKind, GradientKind
from jaxguard._core.source import caller_source
from jaxguard.gradients.leaves import dtype_of, is_traced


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
    if problem := _problem(value, _float_info(dtype), divisor):
        wanted = "a positive number" if divisor else "a finite number"
        raise GradientTransformError(
            Finding(
                kind=GradientKind.INVALID_SCALAR,
                message=f"{name} {problem}",
                source=caller_source(),
                help=f"pass {wanted} that {_float_info(dtype).dtype} can hold",
            )
        )


def require_weight(weight: Any) -> None:
    """Refuse a weight that is no scalar, or a concrete one that is negative or not finite."""
    problem = _problem(weight, jnp.finfo(jnp.float32), divisor=False)
    if not problem and not is_traced(weight) and float(weight) < 0:
        problem = f"is {weight}, which is negative"
    if problem:
        remedy = "pass one number, 0 or more, such as the microbatch's count of tokens"
        raise accumulation_error(AccumulationKind.INVALID_WEIGHT, f"the weight {problem}", remedy)


def screened_weight(weight: ArrayLike, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """The weight in `dtype`, or 0 if it is invalid; and whether it is."""
    x = checked_scalar(weight, "the weight", dtype)
    invalid = ~(x >= 0)
    return jnp.where(invalid, 0, x), invalid


def weighted(x: jax.Array, weight: jax.Array) -> jax.Array:
    """`weight * x`, except that weight 0 gives 0 whatever `x` holds."""
    return jnp.where(weight != 0, x, 0) * weight.astype(x.dtype)


def weight_unit(total: jax.Array) -> jax.Array:
    """What weights are measured in while they add up to `total`: 1, or a smaller total itself.

    A weight of 1e-30 would otherwise flush a gradient of 1e-10 to zero.
    """
    return lax.stop_gradient(jnp.where((total > 0) & (total < 1), total, 1))


def in_next_unit(total: jax.Array, added: jax.Array) -> tuple[jax.Array, jax.Array]:
    """When the weight `total` grows by `added`: the factors for the sums, and for new weights."""
    unit = weight_unit(total + added)
    return jnp.where(total > 0, weight_unit(total) / unit, 1), 1 / unit


def accumulation_error(
    kind: AccumulationKind, message: str, remedy: str
) -> WeightedAccumulationError:
    return WeightedAccumulationError(
        Finding(kind=kind, message=message, help=remedy, source=caller_source())
    )


def _float_info(dtype: Any) -> Any:
    return jnp.finfo(jax.dtypes.result_type(float) if dtype is None else dtype)


def _problem(value: Any, info: Any, divisor: bool) -> str | None:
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
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x == jnp.zeros_like(x)
    # Read the bits, because comparisons take a subnormal for zero.
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), np.dtype(f"u{x.dtype.itemsize}"))
    return bits << 1 == 0
