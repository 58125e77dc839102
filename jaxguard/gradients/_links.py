"""Checked links for any `optax.chain`. Each validates its gradients and casts before arithmetic."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxguard._core.errors import GuardWarning, refusal
from jaxguard._core.kinds import GradientKind
from jaxguard.gradients._devices import (
    SPECS_REMEDY,
    Axes,
    declared_axes,
    disguised,
    untracked_axes,
    varying_axes,
)
from jaxguard.gradients._leaves import (
    Keys,
    PyTree,
    checked_dtype,
    checked_scalar,
    invalid_dtype,
    real_dtype,
    require_scalar,
    times,
    to_work_dtype,
)
from jaxguard.gradients._norm import leaf_squares
from jaxguard.gradients._validation import Gradients, validated


def check_gradients() -> optax.GradientTransformationExtraArgs:
    """Refuse gradients that do not fit their parameters, and pass the rest on untouched.

    The test is made while the step is traced, and compiles to nothing. It needs the `params` of
    `update` to check more than dtypes.

    >>> import jax.numpy as jnp, jaxguard
    >>> tx, params = check_gradients(), {"w": jnp.ones((3, 1))}
    >>> try:
    ...     tx.update({"w": jnp.ones(3)}, tx.init(params), params)
    ... except jaxguard.GuardError as error:
    ...     print(error.message)
    the gradient of params['w'] has shape (3,), not (3, 1)
    """

    def update(updates: PyTree, state: Any, params: PyTree = None, **_: Any) -> tuple[PyTree, Any]:
        updates = validated(updates, params).marked(params).tree()
        if params is None:
            advice = "check_gradients could check only dtypes: call update(grads, state, params)"
            warnings.warn(advice, GuardWarning, stacklevel=2)
        return updates, state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def cast(dtype: DTypeLike) -> optax.GradientTransformationExtraArgs:
    """Cast gradients to float32 or float64. Complex ones keep their imaginary parts."""
    if checked_dtype(dtype) is None:
        raise invalid_dtype("cast needs a dtype, not None")

    def convert(gradients: Gradients) -> Gradients:
        work = checked_dtype(dtype)  # Again, because x64 may have been switched off since.
        return gradients.map(lambda x: to_work_dtype(x, work))

    return _link(convert)


def scale(
    factor: ArrayLike, dtype: DTypeLike | None = None
) -> optax.GradientTransformationExtraArgs:
    """Multiply gradients by `factor`, in `dtype`: by default float32, or a leaf's wider type.

    >>> import jax.numpy as jnp
    >>> tx = scale(1024)
    >>> tx.update(jnp.float16(300), tx.init(None))[0]
    Array(307200., dtype=float32)
    """
    require_scalar(factor, "the factor", checked_dtype(dtype))
    return _multiplying(lambda work: checked_scalar(factor, "the factor", work), dtype)


def unscale(
    divisor: ArrayLike, dtype: DTypeLike | None = None
) -> optax.GradientTransformationExtraArgs:
    """Divide gradients by a positive `divisor`, such as a loss scale. `dtype` is as in `scale`."""
    require_scalar(divisor, "the divisor", checked_dtype(dtype), divisor=True)
    return _multiplying(
        lambda work: 1 / checked_scalar(divisor, "the divisor", work, divisor=True), dtype
    )


def clip_by_global_norm(
    max_norm: ArrayLike, *, param_specs: PyTree = None
) -> optax.GradientTransformationExtraArgs:
    """Scale gradients down to a global norm of at most `max_norm`, in float32 or wider.

    Under `shard_map`, `param_specs` say which leaves are split, so that the norm is global.

    The norm is right for entries from 1e-31 up to the largest float32.

    >>> import jax.numpy as jnp
    >>> tx = clip_by_global_norm(1.0)
    >>> [f"{x:.3f}" for x in tx.update(jnp.array([3e30, 4e30]), tx.init(None))[0]]
    ['0.600', '0.800']
    """
    require_scalar(max_norm, "max_norm", divisor=True)

    def clip(gradients: Gradients) -> Gradients:
        gradients = gradients.map(lambda x: to_work_dtype(x, None))
        leaves = list(gradients.proper().values())
        if not leaves:
            return gradients
        limit = checked_scalar(max_norm, "max_norm", real_dtype(leaves), divisor=True)
        clipped = _clipped(leaves, limit, tuple(_shard_axes(gradients.proper(), param_specs)))
        return gradients.replace(dict(zip(gradients.proper(), clipped, strict=True)))

    return _link(clip)


def _shard_axes(gradients: Mapping[Keys, jax.Array], param_specs: PyTree) -> list[Axes]:
    if param_specs is not None:
        return declared_axes(param_specs, list(gradients))
    # They may be shards of one gradient or the gradients of separate batches. Types do not tell.
    if unclear := set(untracked_axes()).union(*map(varying_axes, gradients.values())):
        raise refusal(
            GradientKind.AMBIGUOUS_SHARDING,
            f"the gradients may differ along {', '.join(sorted(map(repr, unclear)))}, "
            "so each device would clip by a norm of its own",
            SPECS_REMEDY,
        )
    return [()] * len(gradients)


@jax.jit(static_argnums=2, inline=True)  # So that an eager call is one dispatch.
def _clipped(leaves: list[jax.Array], limit: jax.Array, axes: tuple[Axes, ...]) -> list[jax.Array]:
    clip = leaf_squares(leaves, axes).clipping(limit)
    return [clip(x) for x in leaves]


def _multiplying(
    factor_in: Callable[[Any], jax.Array], dtype: DTypeLike | None
) -> optax.GradientTransformationExtraArgs:
    def multiply(gradients: Gradients) -> Gradients:
        work = checked_dtype(dtype)
        gradients = gradients.map(lambda x: to_work_dtype(x, work))
        factors = {
            d: factor_in(d) for d in dict.fromkeys(x.dtype for x in gradients.proper().values())
        }
        return gradients.map(lambda x: _product(x, factors[x.dtype]))

    return _link(multiply)


@jax.jit(inline=True)
def _product(x: jax.Array, factor: jax.Array) -> jax.Array:
    return disguised(times(x, factor))


def _link(transform: Callable[[Gradients], Gradients]) -> optax.GradientTransformationExtraArgs:
    def update(updates: PyTree, state: Any, params: PyTree = None, **_: Any) -> tuple[PyTree, Any]:
        return transform(validated(updates, params)).tree(), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
