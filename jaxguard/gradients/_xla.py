"""Ways to get the program that we want out of JAX and XLA. None of them changes a value."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxguard._core import versions

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def by_platform(*, cpu: Callable[[], Result], accelerator: Callable[[], Result]) -> Result:
    """The form for the platform that the program is lowered for, which need not be this machine's.

    A CPU kernel has one result, and temporaries are dear there. A GPU kernel can have several
    results, a reduction among them.
    """
    result: Result = lax.platform_dependent(cpu=cpu, default=accelerator)
    return result


def branch(condition: Any, work: Callable[[], Result], idle: Callable[[], Result]) -> Result:
    """`lax.cond`, or Python's `if` in an eager call, where a `cond` would compile every time.

    `idle` hands on what `work` would change in place.
    """
    if not isinstance(condition, jax.core.Tracer) and not versions.is_staging():
        return work() if condition else idle()
    in_usual_order: Callable[[], Result] = functools.partial(lax.cond, condition, work, idle)
    if not versions.BRANCH_ORDER_CAUSES_COPIES:
        return in_usual_order()
    reversed_order = functools.partial(lax.cond, jnp.logical_not(condition), idle, work)
    return by_platform(cpu=in_usual_order, accelerator=reversed_order)


def compiled_when_eager(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`fn` as one program in an eager call. It must not call users' code, which jit would freeze.

    Under a trace it runs as it is, so that Python numbers stay constants.
    """
    compiled = jax.jit(fn)

    @functools.wraps(fn)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        result: Result = (fn if versions.is_staging() else compiled)(*args, **kwargs)
        return result

    return run


def computed_once(x: jax.Array) -> jax.Array:
    """`x`, stored. Otherwise XLA repeats all that led to it inside the kernel of every leaf.

    A GPU's compiler respects the barrier. On JAX 0.10's CPU it is gone before fusion, but a
    division is never repeated there.
    """
    is_flag = x.dtype == bool
    number = x.astype(jnp.float32) if is_flag else x
    number /= lax.optimization_barrier(jnp.ones((), number.dtype))
    stored: jax.Array = lax.optimization_barrier(number != 0 if is_flag else number)
    return stored


def disguised(x: jax.Array) -> jax.Array:
    """`x` as a value that XLA knows nothing of, so that it merges no factor or expression with it.

    Merged, the factors 1e-20 and 1e-20 would be 0.
    """
    return jnp.where(lax.optimization_barrier(jnp.array(True)), x, jnp.zeros((), x.dtype))


def after(scalar: jax.Array, earlier: list[jax.Array]) -> jax.Array:
    """`scalar`, not known to XLA until the vectors in `earlier` are."""
    total = lax.stop_gradient(jnp.concatenate(earlier).sum()).astype(scalar.dtype)
    return computed_once(jnp.where(lax.optimization_barrier(jnp.array(False)), total, scalar))
