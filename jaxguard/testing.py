"""Assertions for tests: what a function must not read, and what it must equal.

Each runs the function on real arrays, compiled, and leaves them as they are. One that fails raises
an `AssertionError` that names the line where the fault begins.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxguard._core.kinds import AssertionKind
from jaxguard.probes._assertions import invariance
from jaxguard.probes._assertions.calls import GuardAssertionError, experimenting
from jaxguard.probes._assertions.invariance import Axis, Trials
from jaxguard.probes._assertions.matching import Comparison

__all__ = [
    "AssertionKind",
    "GuardAssertionError",
    "assert_causal",
    "assert_ignores",
    "assert_independent",
    "assert_matches",
]

_RTOL = 2e-5


def assert_causal(
    fn: Callable[[Any], Any], x: Any, axis: int, *, out_axis: int | None = None, rtol: float = _RTOL
) -> None:
    """Assert that no position of `fn(x)` depends on a later position of `x`.

    It cuts the sequence, changes all that follows the cut, and compares the results before it. It
    tries every cut of a short sequence. Of a long one it tries 32 to 512, by the cost of a run,
    with the last position and the powers of two among them.

    Args:
        fn: A function of one argument. It may close over its weights.
        x: Tokens or floats, or a pytree of them.
        axis: The axis of time in each leaf of `x`.
        out_axis: That of the results, if it is another.
        rtol: How far a result may move, as a fraction of its size.

    >>> import jax.numpy as jnp
    >>> assert_causal(jnp.cumsum, jnp.arange(6.0), axis=0)
    """
    __tracebackhide__ = True
    with experimenting():
        trials = Trials(fn, x, rtol)
        time = Axis.of(trials, axis, out_axis)
        if found := time.first_leak(invariance.suffixes(time.length, trials.affordable())):
            remedy = "mask, pad or normalise so that each position reads only those up to itself"
            raise trials.failure(AssertionKind.NOT_CAUSAL, *found, remedy)


def assert_independent(
    fn: Callable[[Any], Any],
    x: Any,
    axis: int = 0,
    *,
    out_axis: int | None = None,
    rtol: float = _RTOL,
) -> None:
    """Assert that each example of `fn(x)` depends on no other example of `x`.

    The arguments are those of `assert_causal`, with `axis` the axis of the examples.

    It covers every pair of `n` examples in about `2 log n` runs.

    >>> import jax
    >>> assert_independent(jax.nn.softmax, jax.numpy.eye(3), axis=0)
    """
    __tracebackhide__ = True
    with experimenting():
        trials = Trials(fn, x, rtol)
        examples = Axis.of(trials, axis, out_axis)
        if found := examples.first_leak(invariance.halves(examples.length)):
            remedy = "look for a statistic of the batch, or a reshape that should be a transpose"
            raise trials.failure(AssertionKind.NOT_INDEPENDENT, *found, remedy)


def assert_ignores(fn: Callable[[Any], Any], x: Any, where: Any, *, rtol: float = _RTOL) -> None:
    """Assert that nothing in `fn(x)` depends on the entries of `x` at which `where` is true.

    Args:
        fn: A function of one argument, such as a loss, its gradient or a pooled prediction.
        x: Tokens or floats, or a pytree of them.
        where: A boolean mask with the first or the last axes of `x`, or a pytree of masks like `x`.
        rtol: How far a result may move, as a fraction of its size.

    >>> import jax.numpy as jnp
    >>> is_real = jnp.arange(4) < 3
    >>> assert_ignores(lambda x: x.mean(where=is_real), jnp.arange(4.0), where=~is_real)
    """
    __tracebackhide__ = True
    with experimenting():
        trials = Trials(fn, x, rtol)
        if leak := invariance.leak_from(trials, invariance.ignored_entries(trials, x, where)):
            cause = (
                f"the ignored part of {trials.paths[0] if len(trials.paths) == 1 else 'the input'}"
            )
            remedy = "mask those entries before anything sums, normalises or attends over them"
            raise trials.failure(AssertionKind.NOT_IGNORED, leak, cause, remedy)


def assert_matches(
    fn: Callable[..., Any],
    reference: Callable[..., Any],
    *args: Any,
    rtol: float | None = None,
    atol: float | None = None,
    gradients: bool = True,
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Sequence[int] = (),
) -> None:
    """Assert that `fn(*args)` has the values and the gradients of `reference(*args)`.

    If it has not, the error names the first line of `fn` that departs from the reference.

    The results are paired in order, and must have the same shapes and dict keys. A NaN equals a
    NaN, and integers must be equal. Matmuls are traced at the highest precision.

    The gradients are those of a random sum of all results, with your own derivative rules. Where
    the reference's gradient is NaN, any will do. Through a `while_loop`, which JAX cannot reverse,
    the derivatives along a random direction are compared. A reference in NumPy gets float64 copies,
    and its gradient is a difference quotient along a random direction.

    By default `rtol` is 5e-5 in float32, 1e-9 if all is float64, and twice the epsilon of any
    narrower float in either function. `atol` is `rtol` times the result's root mean square, plus
    four times what the result moves when the last bits of the arguments do. So a gradient that is
    zero in theory passes.

    Args:
        fn: The function to test: a port, a sharded step, cached decoding.
        reference: What it must equal, in JAX or in NumPy.
        args: Real arguments, which both get.
        rtol: The relative tolerance. By default it follows from the narrowest float in either.
        atol: The absolute one. By default it follows from each result's size and rounding.
        gradients: Whether to compare the gradients of all floats among the arguments too.
        kwargs: Keyword arguments for both.
        static_argnums: Arguments that are not traced.

    >>> import jax, jax.numpy as jnp
    >>> assert_matches(jax.nn.softplus, lambda x: jnp.log(1 + jnp.exp(x)), jnp.arange(3.0))
    """
    __tracebackhide__ = True
    with experimenting():
        comparison = Comparison(fn, reference, args, kwargs or {}, static_argnums)
        comparison.check(rtol, atol, gradients=gradients)
