"""Families of operations and of dtypes, and the short walks that need nothing else."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxguard.checks.analyses.graph import Value, reach


def _family(names: str) -> frozenset[str]:
    return frozenset(names.split())


CAST = "convert_element_type"
PLACEMENTS = _family("sharding_constraint reshard device_put shard layout_constraint")
RESHAPES = _family("broadcast_in_dim reshape squeeze transpose tile")
PASSAGES = PLACEMENTS | {"scan_in", "scan_out", "exit", "stop_gradient"}
COPIES = RESHAPES | PASSAGES | {CAST}
"""Their result holds the values of their one operand, and all of them."""
PICKS = _family("slice dynamic_slice gather rev split unstack")
"""Their result holds some values of their first operand."""
JOINS = _family("concatenate stack")
CHOICES = _family("select_n merge")
"""Their first operand chooses among the others."""
SUMS = _family("add add_any sub")
SHARD_SUMS = _family("psum psum_invariant")
PRODUCTS = _family("dot_general conv_general_dilated ragged_dot ragged_dot_general")
COMPARISONS = _family("eq ne lt le gt ge")
SCATTERS = _family("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
BINARY = SUMS | COMPARISONS | _family("mul div rem pow max min atan2 and or xor")
UNARY = _family(
    "neg abs sign exp exp2 expm1 log log1p sqrt rsqrt cbrt square integer_pow tanh logistic sin"
    " cos tan asin acos atan sinh cosh asinh acosh atanh erf erfc erf_inv lgamma digamma floor"
    " ceil round not is_finite real reduce_precision"
)
ELEMENTWISE = BINARY | UNARY | PLACEMENTS | {CAST, "select_n", "clamp", "stop_gradient"}
_LOCAL = (
    ELEMENTWISE | COPIES | PICKS | JOINS | _family("reduce_sum reduce_max reduce_or reduce_and")
)


@functools.cache
def is_float(dtype: Any) -> bool:
    return dtype is not None and jax.dtypes.issubdtype(dtype, jnp.floating)


@functools.cache
def is_integer(dtype: Any) -> bool:
    return dtype is not None and jax.dtypes.issubdtype(dtype, jnp.integer)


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
    return math.prod([axis for axis in shape if isinstance(axis, int)]) if shape else 1


def nbytes(value: Value) -> int:
    return size(value.shape) * int(getattr(value.dtype, "itemsize", 0))


def writes(scatter: Value) -> int:
    """How many indices a scatter has for one array: each row of a `vmap` has its own."""
    apart = scatter.params["dimension_numbers"].scatter_indices_batching_dims
    return size([n for axis, n in enumerate(scatter.inputs[1].shape[:-1]) if axis not in apart])


def original(value: Value) -> Value:
    """The value of which this one is a cast, a reshape or a copy."""
    while value.op in COPIES:
        value = value.inputs[0]
    return value


def uses(value: Value) -> Iterator[tuple[Value, Value]]:
    """Each user of `value` or of a copy of it, with the operand that it sees."""
    copies = reach([value], lambda copy: (user for user in copy.users if user.op in COPIES))
    return ((user, copy) for copy in copies for user in copy.users if user.op not in COPIES)


def is_read(value: Value) -> bool:
    """Whether a differentiated function uses it, as it does a parameter."""
    return any(user.is_forward for user, _ in uses(value))


def is_row_product(value: Value) -> bool:
    """Whether it only multiplies two arrays and sums, as a loss or a norm does."""
    if value.op != "dot_general":
        return False
    _, (batch_axes, _) = value.params["dimension_numbers"]
    return len(value.shape) == len(batch_axes)


def squared(value: Value) -> Value | None:
    """The `x` of a value that is `x * x`, or the sum of it that `vdot(x, x)` gives."""
    if value.op == "square" or (value.op == "integer_pow" and value.params["y"] == 2):
        return value.inputs[0]
    if value.op == "pow" and not (exponent := original(value.inputs[1])).shape:
        return value.inputs[0] if exponent.op == "constant" and exponent.data == 2 else None
    is_product = value.op == "mul" or is_row_product(value)
    return value.inputs[0] if is_product and value.inputs[0] is value.inputs[1] else None


def ancestry(value: Value, limit: int = 48) -> set[Value]:
    """`value` and the nearby values that it is computed from, without the scalar constants."""

    def operands(later: Value) -> Sequence[Value]:
        is_lookup = later.op in PICKS and original(later.inputs[0]).op == "input"
        return later.inputs[:1] if is_lookup else later.inputs if later.op in _LOCAL else ()

    return {each for each in reach([value], operands, limit) if each.shape or each.op != "constant"}


def is_guarded(value: Value, cause: Value) -> bool:
    """Whether a condition on what `cause` is computed from can skip or discard `value`."""
    related = ancestry(cause)
    conditions = [scope.condition for scope in value.scope.chain if not scope.is_loop]
    later = reach([value], lambda v: (u for u in v.users if u.op in ELEMENTWISE | COPIES), 32)
    for user in later:
        if user.op == "select_n" and user.scope.library is not (value.scope.library or user):
            conditions.append(user.inputs[0])
        elif user.op == "mul":
            conditions += [mask for mask in user.inputs if original(mask).dtype == bool]
    tests = (ancestry(condition) for condition in conditions if condition is not None)
    return any(value not in tested and not related.isdisjoint(tested) for tested in tests)
