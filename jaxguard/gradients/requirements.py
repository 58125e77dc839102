"""What a call of `guard` has to bring, besides valid gradients."""

from typing import Any

import jax

from jaxguard._core.errors import raise_findings
from jaxguard._core.findings import Finding
from jaxguard._core.kinds import AccumulationKind, GradientKind
from jaxguard._core.paths import leaf_path
from jaxguard._core.source import caller_source
from jaxguard.gradients.fit import require_fit
from jaxguard.gradients.leaves import dtype_of, varying_axes
from jaxguard.gradients.placement import tracked_axes
from jaxguard.gradients.scalars import accumulation_error, require_weight
from jaxguard.gradients.settings import Settings
from jaxguard.gradients.state import GuardState
from jaxguard.gradients.validation import Gradients


def require_params(params: Any) -> None:
    """A pytree of any kind will do, since frameworks probe `init` with leafless ones."""
    if jax.tree_util.all_leaves([params]) and dtype_of(params) is None:
        raise TypeError(
            f"init takes the parameters, a tree of arrays, not a {type(params).__name__}"
        )


def require_state(state: Any) -> None:
    if not isinstance(state, GuardState):
        raise accumulation_error(
            AccumulationKind.INVALID_STATE,
            f"the state is a {type(state).__name__}, not what this guard's init returns",
            "the order is (grads, state, params). Pass a checkpoint's state through "
            "tx.restore(saved, params), and an unguarded one through tx.adopt(state, params)",
        )


def require_fitting_state(
    settings: Settings, state: GuardState, fresh: GuardState, has_params: bool
) -> None:
    remedy = "use a state made for these parameters, by a guard with these settings"
    if settings.axis_names:
        remedy += "; under shard_map, its specs are tx.state_specs, and tx.restore changes its mesh"
    if not has_params:
        remedy += "; if some gradients are absent, pass params too"
    # NNX shows `init` other paths than `update`, so the names may differ in length.
    require_fit(state, fresh._replace(leaf_names=state.leaf_names), "state", remedy)


def require_weight_as_set(settings: Settings, weight: Any) -> None:
    if settings.weighted and weight is None:
        raise accumulation_error(
            AccumulationKind.INVALID_WEIGHT,
            "this guard is weighted, but the call has no weight=",
            "pass weight=, such as mask.sum(). Flax's TrainState.apply_gradients forwards no "
            "keywords: call jaxguard.apply_gradients(state, grads, weight=...)",
        )
    if weight is None:
        return
    if not settings.weighted:
        raise accumulation_error(
            AccumulationKind.INVALID_WEIGHT,
            "the call has a weight=, but this guard is not weighted",
            "build it with guard(..., weighted=True)",
        )
    require_weight(weight)


def require_own_gradients(settings: Settings, gradients: Gradients) -> None:
    """Under `shard_map`, `jax.grad` sums over devices unasked, and a sum is not a mean."""
    axes = set(tracked_axes(settings.axis_names))
    findings = [
        Finding(
            kind=GradientKind.PARAMETER_MISMATCH,
            message=f"the gradient of {leaf_path('params', keys)} is already summed over devices",
            path=leaf_path("params", keys),
            source=caller_source(),
            help="take each device's own, with jaxguard.value_and_grad(..., axis_name=...)",
        )
        for keys, x in (gradients.proper() if axes else {}).items()
        if not axes <= varying_axes(x)
    ]
    raise_findings(findings)
