"""A step compiled again with one more result: the statistics of what it observes."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.experimental.layout import Format

from jaxguard import gradients
from jaxguard._core import markers
from jaxguard._core.body import Body
from jaxguard._core.paths import named_arguments, named_leaves
from jaxguard._core.versions import dispatch_cache_size, is_recomputing
from jaxguard.recording.columns import PROBES
from jaxguard.recording.harvest import harvest, specified
from jaxguard.recording.observing import ARRAYS, NUMBERS, Measured
from jaxguard.recording.records import Column, Role
from jaxguard.recording.signatures import Convention, unboxed

_MOST_JITS = 256

Statics: TypeAlias = tuple[tuple[int, type, Any], ...]
"""The position, type and value of each leaf that is not traced. The type tells 1 from `True`."""


class Measurements(NamedTuple):
    """A row of statistics for each column. The device may still be computing them."""

    rows: jax.Array
    columns: tuple[Column, ...]


@jax.tree_util.register_static
class _Skeleton(NamedTuple):
    """A pytree without its traced leaves, and for a step's result the columns that go with it."""

    structure: Any
    statics: Statics
    columns: tuple[Column, ...] = ()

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

    def __init__(self, convention: Convention, result: str, all_values: bool) -> None:
        self._convention, self._result, self._all_values = convention, result, all_values
        self._traces = functools.cache(convention.traces)
        self._jits: dict[_Skeleton, Callable[..., Any]] = {}

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Measurements]:
        arrays, skeleton = _split(self._convention.boxed(args, kwargs), self._traces)
        jitted = self._jits.get(skeleton) or self._add_jit(skeleton, arrays)
        results, skeleton, rows = jitted(*arrays)
        return skeleton.filled(results), Measurements(rows, skeleton.columns)

    def cache_size(self) -> int:
        return sum(dispatch_cache_size(jitted) or 0 for jitted in self._jits.values())

    def _add_jit(self, skeleton: _Skeleton, arrays: Sequence[Any]) -> Callable[..., Any]:
        marked = jax.jit(functools.partial(self._marked_step, skeleton))

        def measured(*inputs: Any) -> tuple[list[Any], _Skeleton, jax.Array]:
            traced = marked.trace(*inputs)
            results, columns, rows = harvest(Body.of(traced.jaxpr), inputs)
            return results, traced.out_info[1]._replace(columns=tuple(columns)), rows

        measured.__name__ = getattr(self._convention.fn, "__name__", "step")
        if len(self._jits) == _MOST_JITS:
            del self._jits[next(iter(self._jits))]
        self._jits[skeleton] = jax.jit(measured, **_jit_options(marked.trace(*arrays).jaxpr.jaxpr))
        return self._jits[skeleton]

    def _marked_step(self, skeleton: _Skeleton, *arrays: Any) -> tuple[list[Any], _Skeleton]:
        result = self._call_marked(*skeleton.filled(arrays))
        return _split(result, lambda leaf_type: issubclass(leaf_type, ARRAYS))

    def _call_marked(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        fn = self._convention.fn
        if self._all_values:
            for name, argument in named_arguments(fn, args, kwargs):
                _mark_values(named_leaves(argument, name))
        before = _guards(named_leaves((args, kwargs), "", _is_guard))
        result = fn(*args, **kwargs)
        leaves = named_leaves(result, self._result, _is_guard)
        _mark_guards(list(before.values()), _guards(leaves))
        _mark_values([(path, x) for path, x in leaves if self._all_values or _is_float_scalar(x)])
        return result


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

        outer = markers.on_marker.set(receive)
        try:
            with jax.disable_jit():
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
    _, columns, rows = harvest(body, list(arrays.values()))
    return Measurements(rows, tuple(columns))


def _is_guard(x: Any) -> bool:
    return isinstance(x, gradients.GuardState)


def _guards(leaves: Sequence[tuple[str, Any]]) -> dict[str, gradients.Status]:
    return {path: gradients.status(leaf) for path, leaf in leaves if _is_guard(leaf)}


def _mark_guards(before: Sequence[gradients.Status], after: Mapping[str, gradients.Status]) -> None:
    """Each loss scale, and how many updates this call skipped: it may hold many, or none."""

    def total(statuses: Iterable[gradients.Status]) -> Any:
        return sum(jnp.sum(status.skipped_nonfinite + status.skipped_empty) for status in statuses)

    if not after:
        return
    for path, status in after.items():
        markers.mark(status.loss_scale.max(), Measured(Column(path, Role.LOSS_SCALE)))
    if len(before) == len(after):
        skipped = total(after.values()) - total(before)
    else:  # A state that was no argument tells only of its last update.
        skipped = sum(jnp.count_nonzero(status.skipped) for status in after.values())
    markers.mark(skipped, Measured(Column(next(iter(after)), Role.SKIPPED)))


def _is_float_scalar(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.ndim == 0 and jnp.issubdtype(x.dtype, jnp.floating)


def _mark_values(leaves: Sequence[tuple[str, Any]]) -> None:
    for path, leaf in leaves:
        if isinstance(leaf, jax.Array):
            markers.mark(leaf, Measured(Column(path, Role.VALUE)))


def _jit_options(jaxpr: Any) -> dict[str, Any]:
    """What the jits directly in `jaxpr` ask of its inputs and results, for the one around them."""
    donated: set[int] = set()
    shardings: dict[int, Any] = {}
    compiler_options: dict[str, Any] = {}
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "jit":
            donated |= set(map(id, itertools.compress(eqn.invars, eqn.params["donated_invars"])))
            asked = specified([*eqn.params["in_shardings"], *eqn.params["out_shardings"]])
            layouts = [*eqn.params["in_layouts"], *eqn.params["out_layouts"]]
            for var, sharding, layout in zip(eqn.invars + eqn.outvars, asked, layouts, strict=True):
                if sharding:
                    shardings[id(var)] = sharding if layout is None else Format(layout, sharding)
            compiler_options.update(eqn.params["compiler_options_kvs"])
    return {
        "compiler_options": compiler_options,
        "donate_argnums": [i for i, var in enumerate(jaxpr.invars) if id(var) in donated],
        "in_shardings": [shardings.get(id(var)) for var in jaxpr.invars],
        "out_shardings": ([shardings.get(id(var)) for var in jaxpr.outvars], None, None),
    }
