"""A step compiled again with one more result: the statistics of what it observes."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.experimental.layout import Format

from jaxguard import gradients
from jaxguard._core import markers
from jaxguard._core.body import Body
from jaxguard._core.paths import named_arguments, named_leaves
from jaxguard._core.versions import (
    Named,
    dispatch_cache_size,
    is_recomputing,
    split_compiler_options,
)
from jaxguard.recording._capture.columns import PROBES
from jaxguard.recording._capture.harvest import Legend, harvest, specified
from jaxguard.recording._capture.keeping import Keeper, KeptCalls, MarkedStep
from jaxguard.recording._capture.observing import ARRAYS, NUMBERS, ToMeasure
from jaxguard.recording._capture.signatures import Convention, unboxed
from jaxguard.recording._capture.updates import Sample, UpdateMeter
from jaxguard.recording._store.records import Column, Role

_MOST_JITS = 256

Statics: TypeAlias = tuple[tuple[int, type, Any], ...]
"""The position, type and value of each leaf that is not traced. The type tells 1 from `True`."""


class Measurements(NamedTuple):
    """By step, a row of statistics for each column. The device may still be computing them."""

    rows: jax.Array
    legend: Legend
    kept: KeptCalls | None = None
    sample: Sample | None = None


class _Jit(NamedTuple):
    """The measured step for one kind of call, and the positions of the inputs that it donates."""

    call: Callable[..., Any]
    donated: frozenset[int]
    meter: UpdateMeter


@jax.tree_util.register_static
class _Skeleton(NamedTuple):
    """A pytree without its traced leaves, and for a step's result the legend of its rows.

    That of a result also has the paths of the inputs, those that may be parameters, and for a
    replay the marked trace.
    """

    structure: Any
    statics: Statics
    legend: Legend = Legend()
    paths: tuple[str, ...] = ()
    candidates: tuple[tuple[int, str], ...] = ()
    marked: MarkedStep | None = None

    def filled(self, arrays: Sequence[Any]) -> Any:
        leaves = list(arrays)
        for position, _, value in self.statics:
            leaves.insert(position, unboxed(value))
        return self.structure.unflatten(leaves)


def _split(tree: Any, traces: Callable[[type], bool]) -> tuple[list[Any], _Skeleton]:
    leaves, structure = jax.tree.flatten(tree)
    static = set(itertools.filterfalse(traces, set(map(type, leaves))))
    if not static:
        return leaves, _Skeleton(structure, ())
    statics = tuple((i, type(unboxed(x)), x) for i, x in enumerate(leaves) if type(x) in static)
    return [x for x in leaves if type(x) not in static], _Skeleton(structure, statics)


class MeasuredStep:
    """Calls a step through a `jax.jit` that donates, places and compiles as the step's own.

    Call it while listening for `PROBES`.
    """

    def __init__(
        self, convention: Convention, result: str, all_values: bool, keeper: Keeper | None = None
    ) -> None:
        self._convention, self._result, self._all_values = convention, result, all_values
        self._fn, self._compiler_options = split_compiler_options(convention.fn)
        self._traces = functools.cache(convention.traces)
        self._keeper = keeper
        self._paths: dict[int, str] = {}  # Of the arguments that are being traced, by `id`.
        self._of_guards: set[int] = set()
        self._jits: dict[_Skeleton, _Jit] = {}
        self._leaf_types: set[type] = set()

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Measurements]:
        return self._run(self._convention.boxed(args, kwargs))

    def _run(self, inputs: Any) -> tuple[Any, Measurements]:
        arrays, (jitted, donated, meter) = self._as_always(inputs) or self._looked_up(inputs)
        taken = self._keeper.before(arrays, donated) if self._keeper else None
        results, skeleton, rows = jitted(*arrays)
        kept = None
        if self._keeper and taken:
            kept = self._keeper.after(skeleton.marked, taken, results)
        sample = meter.after_call(arrays, results, skeleton.candidates)
        return skeleton.filled(results), Measurements(rows, skeleton.legend, kept, sample)

    def _as_always(self, inputs: Any) -> tuple[list[Any], _Jit] | None:
        """While all calls have been of one kind, checking that this one is too takes less time."""
        if len(self._jits) != 1:
            return None
        [(skeleton, only)] = self._jits.items()
        if skeleton.statics:
            return None
        try:
            arrays = skeleton.structure.flatten_up_to(inputs)
        except ValueError:
            return None
        return (arrays, only) if self._leaf_types.issuperset(map(type, arrays)) else None

    def _looked_up(self, inputs: Any) -> tuple[list[Any], _Jit]:
        arrays, skeleton = _split(inputs, self._traces)
        self._leaf_types = set(map(type, arrays))
        return arrays, self._jits.get(skeleton) or self._add_jit(skeleton, arrays)

    def cache_size(self) -> int:
        return sum(dispatch_cache_size(each.call) or 0 for each in self._jits.values())

    def _add_jit(self, skeleton: _Skeleton, arrays: Sequence[Any]) -> _Jit:
        marked = jax.jit(functools.partial(self._marked_step, skeleton))

        def measured(*inputs: Any) -> tuple[list[Any], _Skeleton, jax.Array]:
            traced = _trace(marked, inputs)
            body, outline = Body.of(traced.jaxpr), traced.out_info[1]
            results, legend, rows = harvest(body, inputs)
            step = MarkedStep(body, outline.paths) if self._keeper else None
            needed = set(legend.differentiated)
            candidates = tuple(each for each in outline.candidates if each[0] in needed)
            return (
                results,
                outline._replace(legend=legend, candidates=candidates, marked=step),
                rows,
            )

        measured.__name__ = getattr(self._convention.fn, "__name__", "step")
        if len(self._jits) == _MOST_JITS:
            del self._jits[next(iter(self._jits))]
        options = _jit_options(_trace(marked, arrays).jaxpr.jaxpr)
        options["compiler_options"].update(self._compiler_options)
        self._jits[skeleton] = _Jit(
            jax.jit(measured, **options), frozenset(options["donate_argnums"]), UpdateMeter()
        )
        return self._jits[skeleton]

    def _marked_step(self, skeleton: _Skeleton, *arrays: Any) -> tuple[list[Any], _Skeleton]:
        result = self._call_marked(*skeleton.filled(arrays))
        results, outline = _split(result, lambda leaf_type: issubclass(leaf_type, ARRAYS))
        paths = tuple(self._paths.get(id(x), f"input {i}") for i, x in enumerate(arrays))
        floats = [i for i, x in enumerate(arrays) if _may_be_a_parameter(x)]
        candidates = tuple((i, paths[i]) for i in floats if id(arrays[i]) not in self._of_guards)
        return results, outline._replace(paths=paths, candidates=candidates)

    def _call_marked(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        arguments = named_arguments(self._convention.fn, args, kwargs)
        leaves = (leaf for name, tree in arguments for leaf in named_leaves(tree, name))
        self._paths = {id(x): path for path, x in leaves}
        guards = list(filter(_is_guard, jax.tree.leaves((args, kwargs), is_leaf=_is_guard)))
        self._of_guards = set(map(id, jax.tree.leaves(guards)))
        if self._all_values:
            for name, argument in arguments:
                _mark_values(named_leaves(argument, name), every=True)
        before = _guards(arguments)
        result = self._fn(*args, **kwargs)
        _mark_guards(list(before.values()), _guards(self._state_after(arguments, result)))
        _mark_values(named_leaves(result, self._result, _is_guard), every=self._all_values)
        return result

    def _state_after(self, arguments: Named, result: Any) -> Named:
        return [(self._result, result)]


class _Node(NamedTuple):
    """Stands for a module, an optimizer or a variable among the arguments of an NNX step."""

    number: int


jax.tree_util.register_static(_Node)


class NnxStep(MeasuredStep):
    """An `nnx.jit`, which changes its arguments in place: their state goes in and out instead."""

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Measurements]:
        nnx = sys.modules["flax.nnx"]
        nodes: list[Any] = []

        def is_node(x: Any) -> bool:
            return isinstance(x, nnx.Object | nnx.Variable)

        def set_aside(x: Any) -> Any:
            if not is_node(x):
                return x
            nodes.append(x)
            return _Node(len(nodes) - 1)

        args, kwargs = jax.tree.map(
            set_aside, self._convention.boxed(args, kwargs), is_leaf=is_node
        )
        with nnx.update_context("jaxguard"):  # `nnx.cached_partial` insists that one is entered.
            split = nnx.split(nodes)
        (result, state), measurements = self._run(((args, kwargs), split))
        nnx.update(nodes, state)
        return result, measurements

    def _call_marked(self, args: Any, kwargs: Any) -> Any:
        nnx = sys.modules["flax.nnx"]
        arguments, nodes = args, nnx.merge(*kwargs)

        def is_node(x: Any) -> bool:
            return isinstance(x, _Node)

        def put_back(x: Any) -> Any:
            return nodes[x.number] if is_node(x) else x

        result = super()._call_marked(*jax.tree.map(put_back, arguments, is_leaf=is_node))
        return result, nnx.state(nodes)

    def _state_after(self, arguments: Named, result: Any) -> Named:
        return [*arguments, (self._result, result)]


class EagerStep(MeasuredStep):
    """Runs a plain function operation by operation. Compiling it would freeze its side effects."""

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Measurements]:
        met: list[tuple[Any, markers.Tag, str]] = []

        def receive(x: Any, tag: markers.Tag, phase: str) -> None:
            is_repeat = phase == "value" and is_recomputing()
            if isinstance(tag, PROBES) and not is_repeat:
                if not isinstance(x, ARRAYS + NUMBERS):  # It is being compiled after all.
                    raise TypeError(
                        "values inside shard_map or pmap cannot be recorded from a plain function: "
                        "jit the whole step, and watch that"
                    )
                met.append((x, tag, phase))

        # What was compiled ahead of time can only run as it is, and shows only its results.
        is_ready = isinstance(self._fn, jax.stages.Compiled)
        outer = markers.on_marker.set(receive)
        try:
            with contextlib.nullcontext() if is_ready else jax.disable_jit():
                result = self._call_marked(args, kwargs)
        finally:
            markers.on_marker.reset(outer)
        return result, _measure_afterwards(met)


def _measure_afterwards(met: Sequence[tuple[Any, markers.Tag, str]]) -> Measurements:
    """Harvest a program of nothing but these markers, so that they get a jitted step's columns."""
    arrays = {id(x): x for x, _, _ in met}

    def only_markers(*inputs: Any) -> None:
        traced = dict(zip(arrays, inputs, strict=True))
        for x, tag, phase in met:
            markers.marker_p.bind(traced[id(x)], tag=tag, phase=phase, mapped=((),))

    body = Body.of(jax.make_jaxpr(only_markers)(*arrays.values()))
    _, legend, rows = harvest(body, list(arrays.values()))
    return Measurements(rows, legend)


def _trace(jitted: Any, arrays: Sequence[Any]) -> Any:
    try:
        return jitted.trace(*arrays)
    except Exception as error:
        # Under `jax.checking_leaks`, JAX 0.10 takes its own hold on a marker's effect for a leak.
        if not (jax.config.jax_check_tracer_leaks and "effect_handles" in str(error)):  # type: ignore[attr-defined]
            raise
    with jax.check_tracer_leaks(False):
        return jitted.trace(*arrays)


def _may_be_a_parameter(x: Any) -> bool:
    aval = jax.typeof(x)
    if not (isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.floating)):
        return False
    return bool(aval.size) and aval.memory_space != jax.memory.Space.Host


def _is_guard(x: Any) -> bool:
    return isinstance(x, gradients.GuardState)


def _guards(trees: Named) -> dict[str, gradients.Status]:
    leaves = [leaf for name, tree in trees for leaf in named_leaves(tree, name, _is_guard)]
    return {path: gradients.status(leaf) for path, leaf in leaves if _is_guard(leaf)}


def _mark_guards(before: Sequence[gradients.Status], after: Mapping[str, gradients.Status]) -> None:
    """Each loss scale, and how many updates this call skipped and applied: any number, or none."""

    def skips(statuses: Iterable[gradients.Status]) -> Any:
        counts = (
            each.skipped_nonfinite + each.skipped_empty + each.skipped_spikes for each in statuses
        )
        return sum(map(jnp.sum, counts))

    def updates(statuses: Iterable[gradients.Status]) -> Any:
        return sum(jnp.sum(status.steps) for status in statuses)

    if not after:
        return
    statuses = list(after.values())
    for path, status in after.items():
        markers.mark(status.loss_scale.max(), ToMeasure(Column(path, Role.LOSS_SCALE)))
    if len(before) == len(after):
        skipped, applied = skips(statuses) - skips(before), updates(statuses) - updates(before)
    else:  # A state that was no argument tells only of its last update.
        skipped = sum(jnp.count_nonzero(status.skipped) for status in statuses)
        applied = sum(jnp.count_nonzero(status.updated) for status in statuses)
    pending = functools.reduce(jnp.maximum, (status.microbatches.max() for status in statuses))
    for role, count in {
        Role.SKIPPED: skipped,
        Role.APPLIED: applied,
        Role.PENDING: pending,
    }.items():
        markers.mark(count, ToMeasure(Column(next(iter(after)), role)))


def _mark_values(leaves: Named, *, every: bool) -> None:
    """Mark every array, or else the floats that are scalars or may hold one for each step."""
    for path, leaf in leaves:
        if not isinstance(leaf, jax.Array):
            continue
        column = Column(path, Role.VALUE)
        if every:
            markers.mark(leaf, ToMeasure(column))
        elif leaf.ndim <= 1 and jnp.issubdtype(leaf.dtype, jnp.floating):
            markers.mark(leaf, ToMeasure(column, only_if_scalars=leaf.ndim == 1))


def _jit_options(jaxpr: Any) -> dict[str, Any]:
    """What the jits directly in `jaxpr` ask of its inputs and results, for the one around them."""
    donated: set[int] = set()
    shardings: dict[int, Any] = {}
    compiler_options: dict[str, Any] = {}
    keep_unused = False
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "jit":
            donated |= set(map(id, itertools.compress(eqn.invars, eqn.params["donated_invars"])))
            asked = specified([*eqn.params["in_shardings"], *eqn.params["out_shardings"]])
            layouts = [*eqn.params["in_layouts"], *eqn.params["out_layouts"]]
            for var, sharding, layout in zip(eqn.invars + eqn.outvars, asked, layouts, strict=True):
                if sharding or layout is not None:
                    shardings[id(var)] = sharding if layout is None else Format(layout, sharding)
            compiler_options.update(eqn.params["compiler_options_kvs"])
            keep_unused |= eqn.params["keep_unused"]
    return {
        "compiler_options": compiler_options,
        "keep_unused": keep_unused,
        "donate_argnums": [i for i, var in enumerate(jaxpr.invars) if id(var) in donated],
        "in_shardings": [shardings.get(id(var)) for var in jaxpr.invars],
        "out_shardings": ([shardings.get(id(var)) for var in jaxpr.outvars], None, None),
    }
