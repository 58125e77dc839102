"""A guard's calls: take the user's trees apart, refuse what cannot be right, and put them back."""

import dataclasses
import difflib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding

from jaxguard._core import markers, versions
from jaxguard._core.errors import raise_findings, refusal
from jaxguard._core.findings import Finding
from jaxguard._core.kinds import AccumulationKind, GradientKind
from jaxguard._core.paths import leaf_path
from jaxguard._core.source import caller_source
from jaxguard.gradients import _devices
from jaxguard.gradients._accumulation import require_weight
from jaxguard.gradients._differentiation.losses import is_reduced_already, require_own_weight
from jaxguard.gradients._differentiation.objective import ScaleInUse
from jaxguard.gradients._guard import alarms
from jaxguard.gradients._guard.optimizer import Frame, Optimizer
from jaxguard.gradients._guard.plan import (
    Plan,
    plan_of,
    refuse_objectives,
    shaped_like_params,
    unread_keywords,
)
from jaxguard.gradients._guard.settings import Settings
from jaxguard.gradients._guard.states import initial_state
from jaxguard.gradients._guard.window import (
    Closing,
    Microbatch,
    closed_if_due,
    stepped,
    without_outcome,
)
from jaxguard.gradients._leaves import (
    Keys,
    PyTree,
    Untrained,
    checked_dtype,
    dtype_of,
    float_leaves,
    is_overwritten,
    is_traced,
    to_work_dtype,
)
from jaxguard.gradients._models import keep_finite
from jaxguard.gradients._validation import Gradients, require_fit, validated
from jaxguard.gradients.state import GuardState, guards_in

_OWN_KEYWORDS = ("weight", "flush", "value")
_MOST_LAYOUTS = 8


@dataclasses.dataclass(frozen=True)
class CheckedCall:
    """One call, checked: its leaves, its optimizer, and the guard's own keywords.

    Attributes:
        wanted: For each float leaf, whether its gradient is used.
    """

    frame: Frame
    optimizer: Optimizer
    wanted: Sequence[bool]
    every: Any
    weight: Any
    flush: Any
    value: Any

    def with_results(self, params: PyTree, results: Sequence[Any], others: Any) -> PyTree:
        """`params`, with the `results` for its float leaves and the `others` by path."""
        pairs = zip(self.frame.plan.paths, results, strict=True)
        new = {keys: x for keys, x in pairs if x is not None} | others
        return jax.tree.map_with_path(new.get, params)


class GuardMethods:
    """The methods of one guard, on plain trees."""

    def __init__(self, settings: Settings, inner: Any, every: Any, param_specs: PyTree) -> None:
        self.settings, self._inner = settings, inner
        self._every, self._param_specs = every, param_specs
        # What follows from the parameters' types alone. An eager loop asks on every call.
        self._known: dict[Any, dict[Any, Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_known": {}}

    def plan(self, params: PyTree) -> Plan:
        floats = float_leaves(params)
        known = self._known_of(floats)
        plan: Plan | None = known.get("plan")
        if plan is None:
            plan = plan_of(self._inner, floats, checked_dtype(self.settings.dtype))
            # A mask that Python computes may thaw a leaf later, so what is frozen is asked anew.
            known["plan"] = plan if len(plan.trained) == len(plan.roles) else None
        return plan

    def _known_of(self, floats: PyTree) -> dict[Any, Any]:
        leaves, treedef = jax.tree.flatten(floats)
        key = treedef, tuple(map(jax.typeof, leaves)), jax.dtypes.result_type(float)
        if key not in self._known and len(self._known) >= _MOST_LAYOUTS:
            self._known.clear()
        return self._known.setdefault(key, {})

    def init(self, params: PyTree) -> GuardState:
        # A pytree of any kind will do, since frameworks probe `init` with leafless ones.
        if jax.tree_util.all_leaves([params]) and dtype_of(params) is None:
            raise TypeError(
                f"init takes the parameters, a tree of arrays, not a {type(params).__name__}"
            )
        for keys, x in jax.tree.leaves_with_path(float_leaves(params)):
            sharding = getattr(x, "sharding", None) if not is_traced(x) else jax.typeof(x).sharding
            if isinstance(sharding, NamedSharding):
                self._require_replicated(keys, _devices.axes_in(sharding.spec))
        if self.settings.warn:  # NNX puts this state into the variables that it will keep.
            alarms.watch_states()
        state = initial_state(self.settings, self._inner, self.plan(params), float_leaves(params))
        if versions.is_optax_placeholder(params):
            # It has no dtype to tell whether there are masters, but the state that is mapped does.
            mapped = guards_in(versions.state_being_mapped(params))
            has_masters = any(guard.master_params is not None for guard in mapped)
            return state._replace(master_params=params if has_masters else None)
        if not versions.is_staging():
            alarms.start_run()
        ready: GuardState = _devices.placed_like(_devices.unaliased(state, params), params)
        return ready

    def update(
        self, updates: PyTree, state: GuardState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, GuardState]:
        """Optax's `update`. Takes `weight=`, `value=`, and `flush=True` to close the window."""
        require_state(state)
        has_params = params is not None
        if params is None:
            params = self._stand_in_params(updates, state)
        with jax.named_scope(markers.GUARD_SCOPE):
            gradients = validated(shaped_like_params(updates, params), params)
            floats = _with_gradients(params, gradients)
            call = self.call(state, floats, extra, applies=False, has_params=has_params)
            results, state = self._run(call, gradients, state, params)
            owners = dict(jax.tree.leaves_with_path(params))
            new = {keys: x - owners[keys] for keys, x in overwrites(gradients.get, owners).items()}
            for keys, x in zip(call.frame.plan.paths, results, strict=True):
                if gradients.get(keys) is not None:
                    new[keys] = jnp.zeros_like(owners[keys]) if x is None else x
            if versions.is_staging():
                # Adding 0 gives each update an equation of its own, by which the checker knows it.
                with jax.named_scope(markers.GUARD_UPDATES_SCOPE):
                    new = {keys: x + 0 for keys, x in new.items()}
            leaves = [
                jnp.zeros_like(owners[keys]) if isinstance(x, Untrained) else new.get(keys, x)
                for keys, x in gradients.leaves.items()
            ]
        return jax.tree.unflatten(gradients.treedef, leaves), state

    def apply(
        self, grads: PyTree, state: GuardState, params: PyTree, keywords: Mapping[str, Any]
    ) -> tuple[PyTree, GuardState]:
        require_state(state)
        with jax.named_scope(markers.GUARD_SCOPE):
            gradients = validated(shaped_like_params(grads, params), params)
            call = self.call(state, _with_gradients(params, gradients), keywords)
            results, state = self._run(call, gradients, state, params)
            others = overwrites(gradients.get, dict(jax.tree.leaves_with_path(params)))
        return call.with_results(params, results, others), state

    def flush(
        self, state: GuardState, params: PyTree, with_value: bool, extra: Mapping[str, Any]
    ) -> tuple[PyTree, GuardState]:
        require_state(state)
        # A Python float has no sum: it was a setting, or the first step made it an array.
        floats = jax.tree.map(lambda x: None if type(x) is float and x is not params else x, params)
        with jax.named_scope(markers.GUARD_SCOPE):
            call = self.call(state, float_leaves(floats), extra, adds=False)
            optimizer = dataclasses.replace(
                call.optimizer, takes_value=with_value or call.optimizer.takes_value
            )
            state = state._replace(history=without_outcome(state.history))
            absent = [False] * len(call.wanted)
            closing = Closing(absent, True, call.every, True, adds_now=False)
            results, state = closed_if_due(call.frame, optimizer, state, closing)
        return call.with_results(params, results, {}), state

    def averaged(self, state: GuardState, params: PyTree) -> PyTree:
        require_state(state)
        if state.average_params is None:
            raise ValueError("this guard keeps no average: build it with guard(..., average=0.999)")
        averages = dict(jax.tree.leaves_with_path(state.average_params))
        if unknown := averages.keys() - dict(jax.tree.leaves_with_path(params)).keys():
            problem = f"the state has an average of {leaf_path('params', unknown.pop())}"
            raise refusal(
                AccumulationKind.INVALID_STATE, problem, "pass the state's own parameters"
            )
        return jax.tree.map_with_path(
            lambda keys, x: averages[keys].astype(dtype_of(x)) if keys in averages else x, params
        )

    def call(
        self,
        state: GuardState,
        floats: PyTree,
        keywords: Mapping[str, Any],
        *,
        applies: bool = True,
        has_params: bool = True,
        adds: bool = True,
    ) -> CheckedCall:
        """Check a call that brings these float parameters. Unless it `adds`, it only closes."""
        settings, extra = self.settings, dict(keywords)
        if settings.warn:
            alarms.watch_states()
        weight, flush, value = (extra.pop(name, None) for name in _OWN_KEYWORDS)
        if adds:
            _require_weight_as_set(settings, weight)
            self._require_axes()
        if settings.accumulates:
            refuse_objectives(extra)
        plan = self.plan(floats)
        if settings.warn and versions.is_staging():
            alarms.watch_leaves(plan.paths)
        self._require_fitting(state, plan, floats, has_params)
        self._require_read(plan, floats, extra, is_chained=not applies)

        wanted = plan
        if not plan.is_complete:  # With the keywords at hand, the frozen leaves can be found now.
            wanted = plan_of(self._inner, floats, settings.dtype, {"value": 0.0, **extra})
        params = [jnp.asarray(x) for x in plan.listed(floats)]
        frame = Frame(
            settings, plan, params, has_params, applies, self._shard_axes(state, plan, params)
        )
        every = self._every(state.history.applied_steps) if callable(self._every) else self._every
        return CheckedCall(
            frame=frame,
            optimizer=Optimizer(self._inner, extra, plan.takes_value),
            wanted=[role.is_trained for role in wanted.roles],
            every=every,
            weight=float(weight)
            if isinstance(weight, int)
            else weight,  # jit refuses one past 2^31.
            flush=False if flush is None else flush,
            value=value,
        )

    def _run(
        self, call: CheckedCall, gradients: Gradients, state: GuardState, params: PyTree
    ) -> tuple[list[Any], GuardState]:
        paths = call.frame.plan.paths
        ScaleInUse.require_current(gradients.leaves.values(), state.scaling)
        unwanted = {keys for keys, flag in zip(paths, call.wanted, strict=True) if not flag}
        gradients = gradients.marked(params, unwanted)
        used = {keys: x for keys, x in gradients.proper().items() if keys not in unwanted}
        _require_own_gradients(self.settings, used, call.weight)
        require_own_weight(call.weight, used.values(), self.settings.axis_names)
        present = [gradients.get(keys) is not None for keys in paths]
        batch = Microbatch(list(map(used.get, paths)), present, call.weight, call.value)
        return stepped(call.frame, call.optimizer, state, batch, call.every, call.flush)

    def _stand_in_params(self, grads: PyTree, state: GuardState) -> PyTree:
        """A tree with the parameters' shapes, for optimizers that are called without them."""
        settings = self.settings
        if state.master_params is not None or settings.axis_names or settings.average is not None:
            raise ValueError(
                "with half-precision parameters, an average or an axis_name, guard needs the "
                "parameters: call tx.update(grads, state, params)"
            )
        like_grads = validated(grads, None).map(lambda x: to_work_dtype(x, settings.dtype))
        if state.window is None:
            return like_grads.tree()
        # A frozen leaf has no sum, and is known by its gradient.
        return jax.tree.map_with_path(
            lambda keys, x: x if dtype_of(x) is not None else like_grads.get(keys),
            state.window.window_sums,
            is_leaf=lambda x: isinstance(x, optax.MaskedNode),
        )

    def _require_fitting(
        self, state: GuardState, plan: Plan, floats: PyTree, has_params: bool
    ) -> None:
        known, key = self._known_of(floats), (plan.roles, jax.sharding.get_abstract_mesh())
        if key not in known:
            build = functools.partial(initial_state, self.settings, self._inner, plan)
            known[key] = jax.eval_shape(build, floats)
        remedy = "use a state made for these parameters, by a guard with these settings"
        if state.history.alarm is None or (state.window and state.window.window_unit is None):
            remedy = "pass a state of an earlier release through tx.restore(state, params)"
        if self.settings.axis_names:
            remedy += "; under shard_map its specs are tx.state_specs; tx.restore changes its mesh"
        if not has_params:
            remedy += "; if some gradients are absent, pass params too"
        # NNX shows `init` other paths than `update`, so the names may differ in length.
        require_fit(state, known[key]._replace(leaf_names=state.leaf_names), "state", remedy)

    def _require_read(
        self, plan: Plan, floats: PyTree, extra: Mapping[str, Any], is_chained: bool
    ) -> None:
        """Refuse a keyword that nothing reads, since it was meant to change something.

        In a chain it may be another link's, so only one that is nearly the guard's own is refused.
        """
        meant = {name: difflib.get_close_matches(name, _OWN_KEYWORDS, 1, 0.8) for name in extra}
        suspects = [name for name in extra if meant[name] or not is_chained]
        if not suspects:
            return
        known, key = self._known_of(floats), frozenset(extra)
        if key not in known:
            keywords = {"value": 0.0, **extra} if plan.takes_value else extra
            known[key] = unread_keywords(self._inner, floats, self.settings.dtype, keywords)
        for name in (name for name in suspects if name in known[key]):
            raise refusal(
                GradientKind.UNKNOWN_KEYWORD,
                f"neither the guard nor its optimizer reads {name}=",
                f"write {meant[name][0]}=" if meant[name] else "leave it out",
            )

    def _require_axes(self) -> None:
        if not _devices.are_bound(self.settings.axis_names):
            raise refusal(
                GradientKind.AMBIGUOUS_SHARDING,
                f"this guard has the axis_name {self.settings.axis_names}, but runs outside it",
                "call it inside the shard_map or pmap; under plain jit, leave axis_name out",
            )

    def _require_replicated(self, keys: Keys, split_along: Any) -> None:
        for name in (name for name in self.settings.axis_names if name in split_along):
            raise refusal(
                GradientKind.AMBIGUOUS_SHARDING,
                f"{leaf_path('params', keys)} is split along {name!r}, the guard's axis_name, so "
                "the gradients of different shards would be averaged",
                "leave axis_name out, and differentiate the loss's mean over all devices",
            )

    def _shard_axes(
        self, state: GuardState, plan: Plan, params: Sequence[jax.Array]
    ) -> tuple[_devices.Axes, ...]:
        """The axes over which each leaf's norm has to be summed."""
        mesh = jax.sharding.get_abstract_mesh()
        if self._param_specs is not None:
            axes = _devices.declared_axes(self._param_specs, plan.paths)
        elif not mesh.manual_axes:
            return ((),) * len(params)
        elif unclear := set(_devices.untracked_axes()) - set(self.settings.axis_names):
            raise refusal(
                GradientKind.AMBIGUOUS_SHARDING,
                f"with check_vma=False the parameters may be split along {unclear.pop()!r}, "
                "and each shard would then clip and skip on its own",
                _devices.SPECS_REMEDY,
            )
        else:
            # Along an axis on which the counts differ too, the devices hold independent runs.
            runs = _devices.varying_axes(state.history.applied_steps)
            varying = [_devices.varying_axes(x) - runs for x in params]
            axes = [tuple(name for name in mesh.axis_names if name in each) for each in varying]
        for keys, each in zip(plan.paths, axes, strict=True):
            self._require_replicated(keys, each)
        return tuple(axes)


def require_state(state: Any) -> None:
    if not isinstance(state, GuardState):
        raise refusal(
            AccumulationKind.INVALID_STATE,
            f"the state is a {type(state).__name__}, not what this guard's init returns",
            "the order is (grads, state, params), and (loss_fn, params, state) for step. Pass a "
            "checkpoint's state through tx.restore(saved, params), and an unguarded one through "
            "tx.adopt(state, params)",
        )


def overwrites(gradient_at: Any, owners: Mapping[Keys, Any]) -> dict[Keys, jax.Array]:
    """The next values of Flax's fp8 statistics: taken on every call, where they are finite."""
    values = {keys: gradient_at(keys) for keys in owners if is_overwritten(keys)}
    return {keys: keep_finite(x, owners[keys]) for keys, x in values.items() if x is not None}


def _with_gradients(params: PyTree, gradients: Gradients) -> PyTree:
    """The float parameters, but for Python floats with no gradient: an Equinox `Dropout`'s rate."""
    return jax.tree.map_with_path(
        lambda keys, x: None if type(x) is float and gradients.get(keys) is None else x,
        float_leaves(params),
    )


def _require_weight_as_set(settings: Settings, weight: Any) -> None:
    if settings.weighted and weight is None:
        raise refusal(
            AccumulationKind.INVALID_WEIGHT,
            "this guard is weighted, but the call has no weight=",
            "pass weight=, such as mask.sum(). Flax's TrainState.apply_gradients forwards no "
            "keywords: call jaxguard.apply_gradients(state, grads, weight=...)",
        )
    if weight is None:
        return
    if not settings.weighted:
        raise refusal(
            AccumulationKind.INVALID_WEIGHT,
            "the call has a weight=, but this guard is not weighted",
            "build it with guard(..., weighted=True)",
        )
    require_weight(weight)


def _require_own_gradients(settings: Settings, gradients: Mapping[Keys, Any], weight: Any) -> None:
    """Under `shard_map`, `jax.grad` sums over devices unasked, and a sum is not a mean."""
    axes = set(_devices.tracked_axes(settings.axis_names))
    findings = [
        Finding(
            kind=GradientKind.PARAMETER_MISMATCH,
            message=f"the gradient of {leaf_path('params', keys)} is already summed over devices",
            path=leaf_path("params", keys),
            source=caller_source(),
            help="use tx.step, or jaxguard.value_and_grad(..., axis_name=...), with no pmean",
        )
        for keys, x in (gradients if settings.axis_names else {}).items()
        if not axes <= _devices.varying_axes(x)
        or is_reduced_already(x, weight, settings.axis_names)
    ]
    raise_findings(findings)
