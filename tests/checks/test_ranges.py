"""The ranges of random programs, against what running them gives."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings, strategies as st

from jaxguard._core.tracing import trace
from jaxguard.checks._program import Program

_NUMBERS = st.integers(-9, 9)
_UNARY = [
    lambda x, c: x + c,
    lambda x, c: c - x,
    lambda x, c: x * c,
    lambda x, c: x // (abs(c) + 1),
    lambda x, c: x % (abs(c) + 1),
    lambda x, c: jnp.clip(x, c, c + 5),
    lambda x, c: jnp.where(x < c, x + 7, x),
    lambda x, c: jnp.where(x >= c, 0, x),
    lambda x, c: jnp.abs(x) & 12,
    lambda x, c: x[::-1] ** 2,
    lambda x, c: jnp.cumsum(x),
    lambda x, c: x << abs(c),
    lambda x, c: jnp.abs(x) >> jnp.arange(6),
    lambda x, c: x + (x > c),
    lambda x, c: (x * 40).astype(jnp.int8).astype(jnp.int32),
    lambda x, c: (jnp.tanh(x / 3) * c).astype(jnp.int32),
    lambda x, c: jax.lax.scan(lambda n, _: (n + c, n), c, x)[1],
    lambda x, c: jax.lax.scan(lambda n, x: (n + x, n), c, x)[1],
    lambda x, c: jax.lax.scan(lambda n, x: (jnp.maximum(n, x), n), c, x)[1],
]
_BINARY = [jnp.add, jnp.subtract, jnp.multiply, jnp.minimum, lambda a, b: jnp.where(a > 2, a, b)]
_PROGRAMS = st.recursive(
    _NUMBERS.map(lambda start: lambda: jnp.arange(6) + start),
    lambda inner: (
        st.builds(lambda op, x, c: lambda: op(x(), c), st.sampled_from(_UNARY), inner, _NUMBERS)
        | st.builds(lambda op, x: lambda: op(y := x(), y + 1), st.sampled_from(_BINARY), inner)
        | st.builds(lambda op, a, b: lambda: op(a(), b()), st.sampled_from(_BINARY), inner, inner)
    ),
    max_leaves=4,
)


@settings(max_examples=120)
@given(_PROGRAMS | _PROGRAMS.map(lambda x: lambda: (y := x())[:, None] - 2 * y))
def test_every_value_lies_in_its_range_and_proven_ends_are_reached(fn):
    program = Program(trace(fn, ()))
    bounds, values = program.ranges[program.graph.outputs[0]], np.asarray(fn())
    assert bounds.low <= values.min() and values.max() <= bounds.high
    if bounds.is_proven:
        assert (bounds.low, bounds.high) == (values.min(), values.max())
