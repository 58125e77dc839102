"""TOSA's operators as JAX primitives, so that a rule can be written as a JAX function.

Such a rule takes a primitive's operands and parameters. It is traced, and its jaxpr is lowered in
the primitive's place.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive

Rewrite: TypeAlias = Callable[..., Any]

elementwise_p = Primitive("tosa_elementwise")
operator_p = Primitive("tosa_operator")
elementwise_p.def_abstract_eval(
    lambda *xs, name, dtype: jax.core.ShapedArray(
        np.broadcast_shapes(*(x.shape for x in xs)), dtype
    )
)
operator_p.def_abstract_eval(lambda *_, shape, dtype, **__: jax.core.ShapedArray(shape, dtype))


class NotLowerableError(Exception):
    """This use of a primitive has no exact form in TOSA. The message completes "TOSA has no"."""


def elementwise(name: str, *operands: Any, dtype: Any = None) -> Array:
    """By default, the result has the type of the last operand."""
    dtype = np.dtype(operands[-1].dtype if dtype is None else dtype)
    return cast(Array, elementwise_p.bind(*operands, name=name, dtype=dtype))


def operator(
    name: str, *operands: Any, shape: Sequence[int], dtype: Any = None, **attributes: Any
) -> Array:
    """By default, the result has the type of the first operand."""
    dtype = np.dtype(operands[0].dtype if dtype is None else dtype)
    return cast(
        Array, operator_p.bind(*operands, name=name, shape=tuple(shape), dtype=dtype, **attributes)
    )


def is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def in_float32(rule: Rewrite) -> Rewrite:
    """Run a rule of several steps in float32, so that a half-precision result rounds only once."""

    @functools.wraps(rule)
    def widened(*operands: Array, **params: Any) -> Any:
        if not is_float(operands[0]):
            return rule(*operands, **params)
        return rule(*(x.astype(np.float32) for x in operands), **params).astype(operands[0].dtype)

    return widened
