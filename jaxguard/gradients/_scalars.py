"""Factors, divisors and limits: refused when concrete, flagged when traced."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import export, lax
from jax.typing import ArrayLike

from jaxguard._core.errors import refusal
from jaxguard._core.kinds import GradientKind
from jaxguard.gradients._leaves import dtype_of, is_traced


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
