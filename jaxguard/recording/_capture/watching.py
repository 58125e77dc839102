"""Calling a step, and learning its metadata whenever that can have changed.

JAX already looks at every leaf of a jitted function's arguments. So they are read only when it
compiles or its dispatch cache grows, and a steady step pays nothing for each leaf.
"""

import collections
import contextvars
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxguard._core import markers, versions
from jaxguard._core.errors import GuardWarning
from jaxguard._core.meta import TensorMeta, is_concrete_array
from jaxguard._core.paths import named_leaves
from jaxguard._core.source import caller_source
from jaxguard.probes._nonfinite.finding import is_inspecting
from jaxguard.recording._capture.columns import PROBES
from jaxguard.recording._capture.journal import Journal
from jaxguard.recording._capture.keeping import Keeper
from jaxguard.recording._capture.measured_step import EagerStep, MeasuredStep, NnxStep
from jaxguard.recording._capture.observing import ARRAYS, Site, received_meta, sightings
from jaxguard.recording._capture.signatures import Convention, Signature, explain
from jaxguard.recording._store.records import Recompile

_MOST_SIGNATURES = 16
_MOST_CAUSES = 100
_RUNS_EAGERLY = (
    "{} is not from jax.jit, jg.jit, nnx.jit or eqx.filter_jit, so to record its values it runs "
    "operation by operation, any jit inside it too. That is slow: "
    "jit the whole step, and watch that"
)
_IS_READY = (
    "{} was compiled ahead of time, so only its results are measured: "
    "watch the jitted function to see its gradients and what it observes"
)
_IS_TRANSFORMED = (
    "{} is called under grad or vmap, so the values of this call are not recorded: "
    "watch it after grad or vmap"
)
_IS_TRACED = (
    "{} is being traced, and only calls that run are recorded: "
    "watch the outermost function, as in recorder.watch(jax.jit(step))"
)


@dataclasses.dataclass(slots=True)
class _Call:
    """One call in progress. `spans` are the times at which JAX traced, lowered or compiled."""

    step: int
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    watcher: "Watcher"
    sites: dict[Site, set[str]]
    spans: list[tuple[float, float]]
    signature: Signature | None = None
    compiled: bool = False


_current_call: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("call", default=None)


def is_a_step(name: str) -> bool:
    """Whether a call made now runs. One that is traced would count once for all its runs."""
    if not versions.is_staging():
        return True
    if not (is_inspecting.get() or _current_call.get()):
        warnings.warn(_IS_TRACED.format(name), GuardWarning, stacklevel=3)
    return False


def _on_jax_event(event: str, start_time: float, end_time: float, **_: Any) -> None:
    call = _current_call.get()
    if call and event in (versions.TRACE_EVENT, versions.LOWERING_EVENT, versions.COMPILE_EVENT):
        while call.spans and call.spans[-1][0] >= start_time:  # Those were part of this one.
            call.spans.pop()
        call.spans.append((start_time, end_time))
        if event != versions.TRACE_EVENT:
            call.compiled = True
            call.watcher.read_arguments(call)  # Now, while donated ones still exist.


jax.monitoring.register_event_time_span_listener(_on_jax_event)


class Watcher:
    """Runs one function for a recorder, on a track of its own."""

    def __init__(
        self, fn: Callable[..., Any], name: str, track: str, journal: Journal, values: bool | str
    ) -> None:
        self._convention = Convention(fn)
        self._name, self._track, self._journal = name, track, journal
        self._result = f"{track}.result" if track else "result"
        self._measured: MeasuredStep | None = None
        settings = self._convention, self._result, values == "all"
        self._eager = EagerStep(*settings)
        keeper = Keeper(journal.explainer.most_bytes) if journal.explainer else None
        if values and self._convention.is_compiled:
            self._measured = MeasuredStep(*settings, keeper)
        elif values and self._convention.is_nnx:
            self._measured = NnxStep(*settings, keeper)
        elif values:
            self._measured = self._eager
            message = _IS_READY if isinstance(fn, jax.stages.Compiled) else _RUNS_EAGERLY
            warnings.warn(message.format(name), GuardWarning, stacklevel=4)
        self._signatures: collections.deque[Signature] = collections.deque(maxlen=_MOST_SIGNATURES)
        self._outlines: dict[str, Any] = {}
        self._unfinished: dict[Site, set[str]] = {}
        self._cache_key = object()  # Not `self`, which JAX's caches would keep alive.
        self._cache_size = self._read_cache_size()

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._journal.explainer:  # A replay may need arrays that this call is about to donate.
            self._journal.wait()
        # Warnings may be errors. Now they cost nothing, but after the step its donated arguments.
        self._journal.warn_of_failures()
        measured = self._how_to_measure()
        step = self._journal.next_step(self._track)
        call, self._unfinished = _Call(step, args, kwargs, self, self._unfinished, []), {}
        try:
            if not self._convention.is_compiled and self._has_changed("arguments", (args, kwargs)):
                self.read_arguments(call)
            result, measurements = self._run(call, measured)
            try:
                self._journal.add_step(self._track, step, measurements)
                self._finish(call, result)
            except Exception as error:
                error.result = result  # type: ignore[attr-defined]  # The arguments may be donated.
                raise
        except KeyboardInterrupt:
            self._unfinished = call.sites  # JAX keeps its traces, and will not meet these again.
            raise
        return result

    def read_arguments(self, call: _Call) -> None:
        if call.signature is None:
            call.signature = Signature.of(self._convention, call.args, call.kwargs)
            sites = _here(call.signature.traced.items())
            self._journal.add_tensors(self._track, call.step, sites)

    def _how_to_measure(self) -> MeasuredStep | None:
        if self._measured is None:
            return None
        if versions.outermost_trace() is not None:
            warnings.warn(_IS_TRANSFORMED.format(self._name), GuardWarning, stacklevel=4)
            return None
        return self._eager if jax.config.jax_disable_jit else self._measured  # type: ignore[attr-defined]

    def _run(self, call: _Call, measured: MeasuredStep | None) -> tuple[Any, Any]:
        outer_call, outer_sites = _current_call.set(call), sightings.set(call.sites)
        try:
            if measured is None:
                with markers.listening(Site, key=self._cache_key):
                    return self._convention.fn(*call.args, **call.kwargs), None
            with markers.listening(Site, *PROBES, key=self._cache_key):
                return measured(call.args, call.kwargs)
        finally:
            _current_call.reset(outer_call)
            sightings.reset(outer_sites)

    def _finish(self, call: _Call, result: Any) -> None:
        previous, self._cache_size = self._cache_size, self._read_cache_size()
        is_new = call.compiled or self._cache_size != previous
        if is_new:
            self.read_arguments(call)
        if call.signature:
            if call.compiled and self._signatures:
                self._explain_compilation(call, call.signature)
            self._signatures.appendleft(call.signature)
        has_changed = not self._convention.is_compiled and self._has_changed("result", result)
        if is_new or call.sites or has_changed:
            sites = [*_settled(call.sites), *self._result_sites(result)]
            self._journal.add_tensors(self._track, call.step, sites)

    def _read_cache_size(self) -> int | None:
        if self._measured:
            return self._measured.cache_size()
        return versions.dispatch_cache_size(self._convention.fn)

    def _has_changed(self, name: str, tree: Any) -> bool:
        """For a plain function, which need not compile anything when its arrays change."""
        leaves, structure = jax.tree.flatten(tree)
        previous = self._outlines.get(name)
        self._outlines[name] = (structure, *map(_outline, leaves))
        return bool(previous != self._outlines[name])

    def _result_sites(self, result: Any) -> list[Site]:
        leaves = named_leaves(result, self._result)
        return _here((path, received_meta(x)) for path, x in leaves if isinstance(x, ARRAYS))

    def _explain_compilation(self, call: _Call, signature: Signature) -> None:
        causes, expected = explain(signature, self._signatures, self._journal.header.may_vary)
        if not causes and (self._measured is self._eager or jax.config.jax_disable_jit):  # type: ignore[attr-defined]
            return  # Only an operation that had not run before, as in another branch.
        seconds = sum(end - start for start, end in call.spans)
        kept, source = tuple(causes[:_MOST_CAUSES]), caller_source()
        self._journal.add(
            Recompile(call.step, self._name, seconds, kept, expected, source, self._track)
        )


def _outline(leaf: Any) -> Any:
    if is_concrete_array(leaf):
        has_layout = leaf.ndim > 1 and not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended)
        return leaf.aval, leaf.format if has_layout else leaf.sharding
    if isinstance(leaf, jax.Array):
        return leaf.aval
    return (leaf.dtype, leaf.shape) if isinstance(leaf, ARRAYS) else type(leaf)


def _here(metas: Iterable[tuple[str, TensorMeta]]) -> list[Site]:
    source = caller_source()
    return [Site(path, meta, source) for path, meta in metas]


def _settled(sites: Mapping[Site, set[str]]) -> Iterator[Site]:
    """The sites of a finished call, with what the program showed of their gradients."""
    in_program = {(site.name, site.source) for site, phases in sites.items() if phases}
    for site, phases in sites.items():
        if phases:
            flows = not phases.isdisjoint(("tangent", "cotangent"))
            meta = dataclasses.replace(site.meta, requires_grad=flows)
            yield dataclasses.replace(site, meta=meta)
        # JAX drops some traces, such as a loop's first with a weakly typed carry.
        elif (site.name, site.source) not in in_program:
            yield site
