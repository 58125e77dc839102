"""`tx.step`: differentiate, accumulate and apply in one call."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxguard._core import markers, versions
from jaxguard._core.errors import refusal
from jaxguard._core.kinds import GradientKind
from jaxguard.gradients._differentiation.backward import accumulated
from jaxguard.gradients._differentiation.objective import (
    Evaluation,
    Objective,
    differentiable_leaves,
    require_loss_function,
)
from jaxguard.gradients._guard.calls import Call, Guard, overwrites, require_state
from jaxguard.gradients._guard.window import (
    Closing,
    Microbatch,
    closed_if_due,
    extended,
    flags,
    next_addition,
    stepped,
    weighed,
)
from jaxguard.gradients._leaves import Keys, PyTree, float_leaves, is_overwritten
from jaxguard.gradients._models import Unboxed, model_of, took_batch
from jaxguard.gradients._sharding import tracked_axes, true_along, untracked_axes
from jaxguard.gradients._validation import mark_gradient
from jaxguard.gradients._weights import Addition, divisor_of
from jaxguard.gradients.state import GuardState


def trained_once(
    guard: Guard,
    loss_fn: Callable[..., Any],
    has_aux: bool,
    params: PyTree,
    state: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    keywords: Mapping[str, Any],
) -> tuple[PyTree, Any, Any]:
    require_loss_function(loss_fn)
    plain = Unboxed(params, state, takes_objects=True)
    require_state(plain.state)
    if isinstance(params, optax.LookaheadParams):
        raise TypeError("with optax.lookahead, differentiate params.fast and call tx.apply")
    model = model_of(params, args, kwargs, state, with_arrays=False)
    owners = dict(jax.tree.leaves_with_path(plain.params))
    can_have_gradient = dict(zip(owners, differentiable_leaves(plain.params), strict=True))
    floats = jax.tree.map_with_path(
        lambda keys, x: None if type(x) is float and not can_have_gradient[keys] else x,
        float_leaves(plain.params),
    )
    with jax.named_scope(markers.GUARD_SCOPE):
        call = guard.call(plain.state, floats, keywords)
    wanted = dict(zip(call.frame.plan.paths, call.wanted, strict=True))
    is_free = [can_have_gradient[k] and wanted.get(k, is_overwritten(k)) for k in owners]
    scale = plain.state.scaling.loss_scale if plain.state.scaling else None
    objective = Objective.of(model, loss_fn, has_aux, scale, guard.settings.axis_names, is_free)
    _require_whole_gradients(objective)
    paths = [keys for keys, flag in zip(owners, is_free, strict=True) if flag]

    # A recorder has to be shown each gradient whole.
    is_watched = markers.is_listening(markers.Gradient)
    adds_inside = plain.state.window is not None and versions.is_staging() and not is_watched
    run = _adding_inside if adds_inside else _adding_afterwards
    results, new_state, grads, (loss, aux, changes) = run(call, objective, paths, plain.state)

    with jax.named_scope(markers.GUARD_SCOPE):
        new_params = call.with_results(plain.params, results, overwrites(grads.get, owners))
        model.commit(
            model.screened(
                changes, model.held, lambda: true_along(took_batch(new_state), objective.axis_names)
            )
        )
        loss = _over_devices(call, plain.state, loss)
    return *plain.boxed(new_params, new_state), (loss, aux) if has_aux else loss


def _require_whole_gradients(objective: Objective) -> None:
    """Where JAX does not track what varies, summing gradients over devices is left to users."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    others = tuple(name for name in manual if name not in objective.axis_names)
    unclear: Any = [name for name in untracked_axes() if name in others]
    if not unclear and others and not tracked_axes(others):  # Under pmap, runs may be independent.
        model = objective.model
        unclear = objective.reduced_axes(others, model.held, model.args, model.kwargs)
    if unclear:
        raise refusal(
            GradientKind.AMBIGUOUS_SHARDING,
            f"JAX does not track {unclear[0]!r} here, so it would not sum the gradients along it",
            "make it the guard's axis_name, or use check_vma=True, or else reduce the gradients "
            "yourself and call tx.apply",
        )


def _adding_afterwards(
    call: Call, objective: Objective, paths: list[Keys], state: GuardState
) -> tuple[list[Any], GuardState, dict[Keys, Any], Evaluation]:
    model, plan = objective.model, call.frame.plan
    scaled, evaluation = objective.gradients(model.held, model.args, model.kwargs)
    grads = dict(
        zip(paths, objective.rescaled(scaled, Addition().over(objective.scale)), strict=True)
    )
    with jax.named_scope(markers.GUARD_SCOPE):
        marked = [
            mark_gradient(keys, grads[keys]) if keys in grads else None for keys in plan.paths
        ]
        batch = Microbatch(marked, [True] * len(marked), call.weight, evaluation.loss)
        results, state = stepped(call.frame, call.optimizer, state, batch, call.every, call.flush)
    return results, state, grads, evaluation


def _adding_inside(
    call: Call, objective: Objective, paths: list[Keys], state: GuardState
) -> tuple[list[Any], GuardState, dict[Keys, Any], Evaluation]:
    frame, model, window = call.frame, objective.model, state.window
    assert window is not None
    before = dict(zip(frame.plan.paths, frame.plan.listed(window.window_sums), strict=True))
    with jax.named_scope(markers.GUARD_SCOPE):
        weight = weighed(frame.settings, state.history, call.weight)
        addition = next_addition(frame.settings, window, weight).over(objective.scale)
        # With an axis_name a sum is this device's row of a stack.
        sums = [before.get(keys) for keys in paths]
        sums = jax.tree.map(lambda x: x[0], sums) if frame.settings.axis_names else sums

    added, evaluation = accumulated(
        lambda: objective.gradients(model.held, model.args, model.kwargs), sums, addition
    )

    with jax.named_scope(markers.GUARD_SCOPE):
        grads = dict(zip(paths, added, strict=True))
        sums = [
            None if total is None else grads.get(keys, total).reshape(total.shape)
            for keys, total in before.items()
        ]
        present = [True] * len(sums)
        window = extended(frame, window, weight, sums, flags(present), evaluation.loss)
        state = state._replace(history=weight.history, window=window)
        closing = Closing(present, True, call.every, call.flush, adds_now=False)
        results, state = closed_if_due(frame, call.optimizer, state, closing)
    return results, state, grads, evaluation


def _over_devices(call: Call, state: GuardState, loss: jax.Array) -> jax.Array:
    """The weighted mean of the devices' losses, or 0 if none has weight."""
    settings = call.frame.settings
    if not settings.axis_names:
        return loss
    own, total, _ = weighed(settings, state.history, call.weight)
    addition = Addition.weighted(own, jnp.zeros_like(total), total)
    summed = lax.psum(addition.term(loss, total.dtype), settings.axis_names)
    mean: jax.Array = summed / jnp.where(total == 0, 1, divisor_of(total))
    return mean
