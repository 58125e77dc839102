"""Seeing each call of a jitted function, and handing it to those that judge the loop."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax

from jaxguard._core import versions
from jaxguard._core.findings import Finding, Severity
from jaxguard.checks._calls import JittedCall
from jaxguard.checks._hooking import Callee
from jaxguard.checks._registry import RuleKind
from jaxguard.cli._loops import batches, state
from jaxguard.cli._loops.anatomy import LeafUse
from jaxguard.cli._loops.calls import Route, RunningCall, follow, split_arguments
from jaxguard.cli._loops.compiles import Compiles, CompilingCall
from jaxguard.cli._loops.readings import LeafReader
from jaxguard.cli._loops.runs import CallChain, EnteredCall, Runs, Track
from jaxguard.cli._loops.steps import Traces, Variant

# A result that is not fed back is looked for in this many other calls, at this many steps.
_LOOKS, _STEPS_LOOKED_AFTER = 4, 16
_MOST_TRAINING = 8
_STAGES = versions.TRACE_EVENT, versions.LOWERING_EVENT, versions.COMPILE_EVENT


@dataclasses.dataclass
class _WatchedFunction:
    """All that is known of the calls of one definition of a function."""

    name: str
    runs: Runs = dataclasses.field(default_factory=Runs)
    compiles: Compiles = dataclasses.field(default_factory=Compiles)
    applies_gradients: bool = False
    failure: str | None = None

    def findings(self) -> Iterator[Finding]:
        runs = self.runs.runs
        for run in runs:
            run.count_skimmed()
        yield from state.findings(self.name, runs)
        for run in runs:
            yield from run.keys.findings(self.name, batches_vary=run.batches.vary)
        if not self.applies_gradients:
            yield from batches.findings(self.name, [run.batches for run in runs if run.trains])
        yield from self.compiles.findings(self.name)
        if self.failure:
            yield Finding(
                kind=RuleKind.UNCHECKED,
                severity=Severity.NOTE,
                message=f"the calls of {self.name} were not followed to the end: {self.failure}",
                help="faults of its loop may have gone unreported",
            )


@dataclasses.dataclass(slots=True)
class _Function:
    reference: weakref.ref[Any]
    definition: Hashable
    traces: Traces


@dataclasses.dataclass(slots=True)
class _Running:
    """A call in progress.

    Attributes:
        is_eager: Whether it runs on arrays, and is no part of a transformation.
        seconds: What JAX has spent on it, by the stage of compiling.
    """

    callee: Callee
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    traces: Traces
    loop: _WatchedFunction
    is_eager: bool
    variant: Variant | None = None
    entry: EnteredCall | None = None
    skimmed: CallChain | None = None
    crossings: Sequence[tuple[Track, Route]] = ()
    jaxpr: Any = None
    seconds: dict[str, float] | None = None


@dataclasses.dataclass
class _Awaited:
    """New parameters that were not fed back. Another function may get them."""

    result: weakref.ref[Any]
    run: CallChain
    loop: _WatchedFunction
    looks: int = _LOOKS


class _Thread(threading.local):
    running: _Running | None = None


class LoopWatcher:
    """Follows the calls of all jitted functions. No fault of its own reaches their caller."""

    def __init__(self) -> None:
        self._functions: dict[int, _Function] = {}
        self._loops: dict[Hashable, _WatchedFunction] = {}
        self._training: collections.deque[_WatchedFunction] = collections.deque(
            maxlen=_MOST_TRAINING
        )
        self._reader = LeafReader()
        self._thread = _Thread()
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._awaited: _Awaited | None = None
        self._gradient: tuple[weakref.ref[Any], Runs] | None = None
        jax.monitoring.register_event_duration_secs_listener(self._on_jax_event)

    def close(self) -> None:
        # The script may have cleared all listeners.
        with contextlib.suppress(AssertionError, ValueError):
            jax.monitoring.unregister_event_duration_listener(self._on_jax_event)

    def take_findings(self) -> list[Finding]:
        """Those of the calls so far. Later calls are taken for the first ones."""
        if os.getpid() != self._process:  # A fork has no device to wait for.
            return []
        with self._lock:
            self._reader.catch_up(wait=True)
            self._training.clear()
            loops, self._loops = self._loops, {}
            return [finding for loop in loops.values() for finding in loop.findings()]

    def run(self, callee: Callee, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        function = self._functions.get(id(callee.fn)) or self._add(callee.fn)
        loop = self._loops.get(function.definition) or self._add_loop(function, callee.fn)
        loop.compiles.calls += 1
        running = _Running(callee, args, kwargs, function.traces, loop, versions.is_eager())
        if function.traces.is_followed or self._awaited:
            self._safely(self._before, running)
        thread = self._thread
        outer, thread.running = thread.running, running
        try:
            result = callee.call(*args, **kwargs)
        finally:
            thread.running = outer
        if running.variant or running.seconds:
            self._safely(self._after, running, result)
        return result

    def meet(self, call: JittedCall) -> None:
        """Hear which trace the call in progress is about to run, when it leaves JAX's fast path."""
        running = self._thread.running
        if running and running.jaxpr is None:
            self._safely(self._meet, running, call)

    def _safely(self, method: Callable[..., None], running: _Running, *more: Any) -> None:
        if running.loop.failure:
            return
        try:
            with self._lock:
                method(running, *more)
        except Exception as error:  # No fault of ours may end a training run.
            running.loop.failure = f"{error!r:.300}"

    def _add(self, fn: Any) -> _Function:
        functions, key = self._functions, id(fn)
        reference = weakref.ref(fn, lambda _: functions.pop(key, None))
        functions[key] = _Function(reference, _definition(fn), Traces())
        return functions[key]

    def _add_loop(self, function: _Function, fn: Any) -> _WatchedFunction:
        return self._loops.setdefault(function.definition, _WatchedFunction(versions.jit_name(fn)))

    def _on_jax_event(self, event: str, duration_secs: float, **_: Any) -> None:
        if running := self._thread.running:
            seconds = running.seconds = running.seconds or {}
            # Traces nest, and the outermost is the longest.
            seconds[event] = max(seconds.get(event, 0.0), duration_secs)

    def _before(self, running: _Running) -> None:
        if not running.is_eager:
            return
        if self._awaited:
            self._look_for(self._awaited, running)
        if running.traces.is_followed:
            statics = running.callee.statics
            arguments, static = split_arguments(running.args, running.kwargs, statics)
            if variant := running.traces.known(arguments, static):
                try:
                    self._enter(running, variant, arguments)
                except LookupError:  # They have a new structure, whose trace is about to be met.
                    running.variant = None

    def _meet(self, running: _Running, call: JittedCall) -> None:
        running.jaxpr = call.traced.jaxpr
        if running.seconds:  # What has been compiled so far is a cost's or a probe's.
            running.seconds = {versions.TRACE_EVENT: running.seconds.get(versions.TRACE_EVENT, 0.0)}
        if not running.is_eager:
            return
        statics = running.callee.statics
        arguments, _ = split_arguments(running.args, running.kwargs, statics)
        variant = running.traces.of_trace(call, statics, lambda: self._gradient_among(arguments))
        if running.callee.is_pmap:
            running.traces.keep_for_pmap(variant)
        if variant.applies_gradients and self._gradient and not running.loop.applies_gradients:
            self._gradient[1].applied_by = running.loop.runs
            running.loop.applies_gradients = True
        if running.variant is not variant:
            running.entry, running.skimmed, running.crossings = None, None, ()
            self._enter(running, variant, arguments)

    def _enter(self, running: _Running, variant: Variant, arguments: Sequence[Any]) -> None:
        running.variant = variant
        runs = running.loop.runs
        if variant.passage and variant.passage.is_open:
            others = [x.runs.current for x in self._training if x is not running.loop]
            if tracks := [track for run in others if run for track in run.tracks.values()]:
                running.crossings = list(variant.passage.crossings(arguments, tracks))
        if variant.step is None or runs.is_full:
            return
        running.skimmed = runs.skim(variant.step, arguments)
        if running.skimmed is None:
            if not runs.runs:
                self._training.append(running.loop)
            self._reader.catch_up()
            running.entry = runs.enter(RunningCall(variant.step, arguments, self._reader))

    def _after(self, running: _Running, result: Any) -> None:
        entry, loop = running.entry, running.loop
        for track, route in running.crossings:
            track.handed_on = weakref.ref(follow(result, route))
        if running.skimmed:
            running.skimmed.leave_skimmed(result)
        elif entry:
            entry.call.result = result
            loop.runs.leave(entry)
            self._follow_results(entry, loop)
        if running.seconds and versions.COMPILE_EVENT in running.seconds:
            loop.compiles.add(
                CompilingCall(
                    running.callee,
                    running.args,
                    running.kwargs,
                    result,
                    running.traces,
                    running.jaxpr,
                    sum(running.seconds.get(stage, 0.0) for stage in _STAGES),
                    entry.run if entry else running.skimmed,
                )
            )

    def _follow_results(self, entry: EnteredCall, loop: _WatchedFunction) -> None:
        run, anatomy = entry.run, entry.call.step.anatomy
        if anatomy.updates and (run.is_chained or run.calls > _STEPS_LOOKED_AFTER):
            return
        trained = next(part for part in anatomy.parts if part.role is LeafUse.PARAMETERS)
        result = weakref.ref(entry.call.output(trained.places[0][1]))
        if anatomy.updates:
            self._awaited = _Awaited(result, run, loop)
        else:
            self._gradient = result, loop.runs

    def _look_for(self, awaited: _Awaited, running: _Running) -> None:
        awaited.looks -= 1
        is_next_step = running.loop is awaited.loop
        if not is_next_step and _place_of(awaited.result, (running.args, running.kwargs)):
            awaited.run.results_used += 1
            awaited.looks = 0
        if is_next_step or not awaited.looks:
            self._awaited = None

    def _gradient_among(self, arguments: Sequence[Any]) -> list[int]:
        return _place_of(self._gradient[0], arguments) if self._gradient else []


def _place_of(array: weakref.ref[Any], tree: Any) -> list[int]:
    wanted = array()
    return [place for place, leaf in enumerate(jax.tree.leaves(tree)) if leaf is wanted]


def _definition(fn: Any) -> Hashable:
    """What all closures of one function have in common, under any decorators."""
    name = getattr(fn, "__qualname__", None)  # Equinox's one wrapper takes each function's name.
    fn = inspect.unwrap(fn)
    while isinstance(fn, functools.partial):
        fn = inspect.unwrap(fn.func)
    code = getattr(fn, "__code__", None)
    return name, (code.co_filename, code.co_firstlineno) if code else type(fn).__qualname__
