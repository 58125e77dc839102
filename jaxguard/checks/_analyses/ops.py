"""Families of operations and of dtypes, and what one operation tells by itself."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxguard._ir import primitives
from jaxguard._ir.counters import literal
from jaxguard._ir.nodes import Value
from jaxguard._ir.primitives import (
    BINARY as BINARY,
    CAST as CAST,
    COMPARISONS as COMPARISONS,
    MATMULS as MATMULS,
    SCATTERS as SCATTERS,
    SHARD_SUMS as SHARD_SUMS,
    SUMS as SUMS,
)

PLACEMENTS = primitives.PLACEMENTS | {"shard", "unshard"}
RESHAPES = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose", "tile"})
PASSAGES = PLACEMENTS | {"scan_in", "scan_out", "exit", "stop_gradient"}
COPIES = RESHAPES | PASSAGES | {CAST}
"""Their result holds the values of their one operand, and all of them."""
PICKS = frozenset({"slice", "dynamic_slice", "gather", "rev", "split", "unstack", "get"})
"""Their result holds some values of their first operand."""
WRITES = SCATTERS | {"dynamic_update_slice"}
"""Their result is their first operand, with some entries written to."""
JOINS = frozenset({"concatenate", "stack"})
CHOICES = frozenset({"select_n", "merge"})
"""Their first operand chooses among the others."""
ELEMENTWISE = primitives.ELEMENTWISE | PLACEMENTS | {"stop_gradient"}
ENTRYWISE = ELEMENTWISE | COPIES
"""Each entry of their result comes from one entry of each operand."""


@functools.cache
def is_float(dtype: Any) -> bool:
    return dtype is not None and jax.dtypes.issubdtype(dtype, jnp.floating)


@functools.cache
def is_integer(dtype: Any) -> bool:
    return dtype is not None and jax.dtypes.issubdtype(dtype, jnp.integer)


@functools.cache
def is_key(dtype: Any) -> bool:
    return dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def is_number(dtype: Any) -> bool:
    """Whether it is a float, an integer or a truth value, and so no key or token."""
    return is_float(dtype) or is_integer(dtype) or dtype == bool  # noqa: E721


@functools.cache
def is_half(dtype: Any) -> bool:
    """Whether it is a float of at most 16 bits."""
    return is_float(dtype) and jnp.finfo(dtype).bits <= 16


@functools.cache
def epsilon(dtype: Any) -> float:
    """The distance from 1 to the next float."""
    return float(jnp.finfo(dtype).eps)


def size(shape: Sequence[Any]) -> int:
    """The number of elements. A symbolic size counts as 1."""
    if not shape:
        return 1
    return math.prod([axis for axis in shape if isinstance(axis, int)])


def is_static(shape: Sequence[Any]) -> bool:
    """Whether it has entries, and no size is symbolic."""
    return all(isinstance(axis, int) and axis > 0 for axis in shape)


def nbytes(value: Value) -> int:
    return size(value.shape) * int(getattr(value.dtype, "itemsize", 0))


def original(value: Value) -> Value:
    """The value of which this one is a cast, a reshape or a copy."""
    while value.op in COPIES:
        value = value.inputs[0]
    return value


def is_scalar(value: Value) -> bool:
    """Whether it is one number, however far that was broadcast."""
    return not value.shape or size(original(value).shape) == 1


def is_literal(value: Value) -> bool:
    """Whether it is a number that the program spells out, however far that was broadcast."""
    value = original(value)
    return value.op == "constant" and not value.shape


def other_operand(result: Value, operand: Value) -> Value:
    """The one of two operands that is not `operand`."""
    first, second = result.inputs
    return second if first is operand else first


def variable_cases(choice: Value) -> list[Value]:
    """The cases of a `where` that are no literals."""
    return [case for case in choice.inputs[1:] if not is_literal(case)]


def is_divisor(value: Value) -> bool:
    """Whether something is divided by this very value."""
    return any(user.op == "div" and user.inputs[1] is value for user in value.users)


def writes(scatter: Value) -> int:
    """How many indices a scatter has for one array: each row of a `vmap` has its own."""
    apart = scatter.params["dimension_numbers"].scatter_indices_batching_dims
    lengths = scatter.inputs[1].shape[:-1]
    return size([length for axis, length in enumerate(lengths) if axis not in apart])


def repeats(value: Value) -> int:
    """How often the loops around it run it. One of unknown length counts once."""
    return math.prod(loop.trips or 1 for loop in value.scope.loops)


def is_row_product(value: Value) -> bool:
    """Whether it only multiplies two arrays and sums, as a loss or a norm does."""
    if value.op != "dot_general":
        return False
    _, (batch_axes, _) = value.params["dimension_numbers"]
    return len(value.shape) == len(batch_axes)


def is_layer(value: Value) -> bool:
    """Whether it is a convolution, or a matmul that is more than a product of rows."""
    return value.op in MATMULS and not is_row_product(value)


def squared(value: Value) -> Value | None:
    """The `x` of a value that is `x * x`, or the sum of it that `vdot(x, x)` gives."""
    match value.op:
        case "square":
            is_square = True
        case "integer_pow":
            is_square = value.params["y"] == 2
        case "pow":
            is_square = literal(value.inputs[1]) == 2
        case "mul":
            is_square = value.inputs[0] is value.inputs[1]
        case "dot_general":
            is_square = value.inputs[0] is value.inputs[1] and is_row_product(value)
        case _:
            is_square = False
    return value.inputs[0] if is_square else None
