"""Calling a step, and learning its metadata whenever that can have changed.

JAX already looks at every leaf of a jitted function's arguments. So they are read only when it
compiles or its dispatch cache grows, and a steady step pays nothing for each leaf.
"""

import collections
import contextlib
import contextvars
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxguard._core import markers, versions
from jaxguard._core.errors import GuardWarning, TensorConflictError
from jaxguard._core.meta import TensorMeta
from jaxguard._core.paths import named_leaves
from jaxguard._core.source import caller_source
from jaxguard.recording.columns import PROBES
from jaxguard.recording.journal import Journal
from jaxguard.recording.measured_step import EagerStep, MeasuredStep
from jaxguard.recording.observing import ARRAYS, Site, received_meta, sightings
from jaxguard.recording.records import Recompile
from jaxguard.recording.signatures import Convention, Signature, explain

_MOST_SIGNATURES = 16
_MOST_CAUSES = 100
_RUNS_EAGERLY = (
    "{} is not from jax.jit, jg.jit or eqx.filter_jit, so to record its values it runs operation "
    "by operation, any jit inside it too. That is slow: jit the whole step, and watch that"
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
_inspecting = contextvars.ContextVar("inspecting", default=False)


@contextlib.contextmanager
def inspecting() -> Iterator[None]:
    """Within this context a watched function is traced on purpose, so that needs no warning."""
    outer = _inspecting.set(True)
    try:
        yield
    finally:
        _inspecting.reset(outer)


def is_a_step(name: str) -> bool:
    """Whether a call made now runs. One that is traced would count once for all its runs."""
    if not versions.is_staging():
        return True
    if not (_inspecting.get() or _current_call.get()):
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
    """Runs one function for a recorder. `result` is the root of its results' paths."""

    def __init__(
        self, fn: Callable[..., Any], name: str, result: str, journal: Journal, values: bool | str
    ) -> None:
        self._convention = Convention(fn)
        self._name, self._result, self._journal = name, result, journal
        measured = MeasuredStep if self._convention.is_compiled else EagerStep
        self._measured = measured(self._convention, result, values == "all") if values else None
        if isinstance(self._measured, EagerStep):
            warnings.warn(_RUNS_EAGERLY.format(name), GuardWarning, stacklevel=4)
        self._tags = (Site, *PROBES) if values else (Site,)
        self._signatures: collections.deque[Signature] = collections.deque(maxlen=_MOST_SIGNATURES)
        self._outlines: dict[str, Any] = {}
        self._unfinished: dict[Site, set[str]] = {}
        self._cache_key = object()  # Not `self`, which JAX's caches would keep alive.
        self._cache_size = self._read_cache_size()

    def __call__(self, step: int, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        call, self._unfinished = _Call(step, args, kwargs, self, self._unfinished, []), {}
        try:
            if not self._convention.is_compiled and self._has_changed("arguments", (args, kwargs)):
                self.read_arguments(call)
            result = self._run(call)
            previous, self._cache_size = self._cache_size, self._read_cache_size()
            is_new = call.compiled or self._cache_size != previous
            if is_new or call.sites or not self._convention.is_compiled:
                self._finish(call, result, is_new)
        except KeyboardInterrupt:
            self._unfinished = call.sites  # JAX keeps its traces, and will not meet these again.
            raise
        return result

    def read_arguments(self, call: _Call) -> None:
        if call.signature is None:
            call.signature = Signature.of(self._convention, call.args, call.kwargs)
            self._journal.add_tensors(call.step, _here(call.signature.traced.items()))

    def _run(self, call: _Call) -> Any:
        outer_call, outer_sites = _current_call.set(call), sightings.set(call.sites)
        try:
            with markers.listening(*self._tags, key=self._cache_key):
                if self._measured is None:
                    result, measurements = self._convention.fn(*call.args, **call.kwargs), None
                else:
                    result, measurements = self._measured(call.args, call.kwargs)
        finally:
            _current_call.reset(outer_call)
            sightings.reset(outer_sites)
        if measurements and isinstance(measurements.rows, jax.core.Tracer):
            raise TypeError(
                "a step that records values cannot be transformed: watch it after grad or vmap"
            )
        self._journal.add_step(call.step, measurements)
        return result

    def _finish(self, call: _Call, result: Any, is_new: bool) -> None:
        try:
            if is_new:
                self.read_arguments(call)
            if call.signature:
                if call.compiled and self._signatures:
                    self._explain_compilation(call, call.signature)
                self._signatures.appendleft(call.signature)
            if (
                self._convention.is_compiled
                or self._has_changed("result", result)
                or is_new
                or call.sites
            ):
                sites = [*_settled(call.sites), *self._result_sites(result)]
                self._journal.add_tensors(call.step, sites)
        except TensorConflictError as error:
            error.result = result  # type: ignore[attr-defined]  # The arguments may be donated.
            raise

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
        if not causes and isinstance(self._measured, EagerStep):
            return  # Only an operation that had not run before, as in another branch.
        seconds = sum(end - start for start, end in call.spans)
        kept, source = tuple(causes[:_MOST_CAUSES]), caller_source()
        self._journal.add(Recompile(call.step, self._name, seconds, kept, expected, source))


def _outline(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return leaf.aval, getattr(leaf, "sharding", None)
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
