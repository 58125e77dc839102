"""`Recorder`: what a user holds while a run goes on."""

import collections
import contextlib
import dataclasses
import difflib
import functools
import inspect
import itertools
import operator
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, ParamSpec, Self, TypeVar, cast

import jax

from jaxguard._core.errors import raise_findings
from jaxguard._core.kinds import TensorConflictKind
from jaxguard._core.meta import TensorMeta
from jaxguard._core.versions import dispatch_cache_size, jit_name
from jaxguard.recording.conflicts import Conflict, varying_axes
from jaxguard.recording.journal import Journal
from jaxguard.recording.records import Header
from jaxguard.recording.run_report import RunReport
from jaxguard.recording.trace_files import TraceWriter, process_path
from jaxguard.recording.watching import Watcher, is_a_step

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MOST_WATCHERS = 16
_STAGES = ("lower", "trace", "eval_shape")


class Recorder:
    """Watches the steps of a run, and says afterwards what happened.

    Args:
        path: A trace file to write as the run goes. Further processes add `.process1` and so on.
        values: Whether to measure observed values, gradients and scalar results. `"all"` also
            measures every other argument and result.
        may_vary: For an id, a pytree's name or `"*"`, the axes whose sizes may change.
        ignore: The kinds of conflict to leave out.
        raise_conflicts: Whether each new conflict raises `TensorConflictError`.
        overwrite: Whether `path` may replace a file.
        first_step: The number of the first call, for a run that resumes.

    >>> recorder = Recorder()
    >>> double = recorder.watch(jax.jit(lambda x: 2 * x))
    >>> _ = double(jax.numpy.ones(4)), double(jax.numpy.ones(3))
    >>> [conflict.message for conflict in recorder.conflicts()]
    ['the shape of x was (4,), then (3,)', 'the shape of result was (4,), then (3,)']
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        values: bool | Literal["all"] = False,
        may_vary: Mapping[str, int | Iterable[int]] | None = None,
        ignore: str | Iterable[str] = (),
        raise_conflicts: bool = False,
        overwrite: bool = False,
        first_step: int = 0,
    ) -> None:
        if values not in (False, True, "all"):
            raise ValueError(f"values must be False, True or 'all', not {values!r}")
        if not isinstance(path, str | os.PathLike | None):
            raise TypeError(
                f"path names the trace file, but is a {type(path).__name__}; "
                "the step goes to recorder.watch(step)"
            )
        if not hasattr(first_step, "__index__") or first_step < 0:
            raise ValueError(f"first_step must be an integer from 0 up, not {first_step!r}")
        settings = bool(values), _axes(may_vary or {}), _kinds(ignore)
        header = Header(jax.process_index(), jax.process_count(), *settings)
        self.path = None if path is None else process_path(Path(path), header.process)
        writer = TraceWriter(self.path, overwrite) if self.path else None
        self._journal = Journal(header, writer, raise_conflicts)
        self._values = values
        self._steps = itertools.count(operator.index(first_step))
        self._names: dict[tuple[str, object], str] = {}
        self._watchers: collections.deque[tuple[Any, str, Watcher]]
        self._watchers = collections.deque(maxlen=_MOST_WATCHERS)
        self._close = weakref.finalize(self, self._journal.close)  # Also when Python exits.

    def watch(
        self, fn: Callable[Arguments, Result], name: str | None = None
    ) -> Callable[Arguments, Result]:
        """`fn`, recorded: each call is one step. Watch the outermost function, after `jit`.

        Results have paths such as `result[0]`. Those of each function after the first have its
        name before them, as in `evaluate.result[0]`.
        """
        if not callable(fn):
            raise TypeError(f"watch takes the step function, not a {type(fn).__name__}")
        if isinstance(fn, functools.partial) and dispatch_cache_size(fn.func) is not None:
            return functools.partial(self.watch(fn.func, name), *fn.args, **fn.keywords)
        name = self._distinct_name(fn, name)
        watcher = self._watcher(fn, name)

        @functools.wraps(fn, updated=())
        def watched(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if not (self._close.alive and is_a_step(name)):
                return fn(*args, **kwargs)
            return cast(Result, watcher(next(self._steps), args, kwargs))

        vars(watched).update({stage: getattr(fn, stage) for stage in _STAGES if hasattr(fn, stage)})
        return watched

    def _distinct_name(self, fn: Callable[..., Any], given: str | None) -> str:
        """Functions of one name but of different code, such as two lambdas, are numbered."""
        name = given or jit_name(fn)
        count = sum(known == name for known, _ in self._names)
        key = name, None if given else _code_of(fn)
        return self._names.setdefault(key, f"{name} ({count + 1})" if count else name)

    def _watcher(self, fn: Callable[..., Any], name: str) -> Watcher:
        """A new watcher compiles anew, so `recorder.watch(step)(...)` in a loop keeps its first."""
        for known, known_name, watcher in self._watchers:
            if known is fn and known_name == name:
                return watcher
        result = "result" if name == next(iter(self._names.values())) else f"{name}.result"
        watcher = Watcher(fn, name, result, self._journal, self._values)
        self._watchers.append((fn, name, watcher))
        return watcher

    def conflicts(self) -> list[Conflict]:
        """One finding for each id and attribute that disagreed, earliest first."""
        with self._journal.lock:
            return self._journal.run.conflicts()

    def metadata(self, name: str) -> TensorMeta:
        """What all observations of an id agree on, with `None` for an axis that may vary.

        Raises:
            TensorConflictError: If they disagree.
            KeyError: If there were none.
        """
        metas = self._journal.metas
        if name not in metas:
            near = difflib.get_close_matches(name, metas, n=1)
            raise KeyError(f"{name} was not observed" + (f"; {near[0]} was" if near else ""))
        raise_findings(self._journal.run.conflicts([name]))
        meta = metas[name]
        varying = varying_axes(self._journal.header.may_vary, name, meta.ndim)
        shape = tuple(None if axis in varying else size for axis, size in enumerate(meta.shape))
        return dataclasses.replace(meta, shape=shape)

    def report(self) -> RunReport:
        """The conflicts, the recompiles and the audit so far. It waits for running steps."""
        with self._journal.lock:
            self._journal.wait()
            return self._journal.run.report()

    def close(self) -> None:
        """Finish the file. Watched functions go on working, unrecorded, and `report` stays."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _code_of(fn: Any) -> object:
    fn = inspect.unwrap(fn)
    if isinstance(fn, functools.partial):
        return _code_of(fn.func)
    return getattr(fn, "__code__", type(fn))


def _kinds(ignore: str | Iterable[str]) -> tuple[str, ...]:
    kinds = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    if unknown := [kind for kind in kinds if kind not in list(TensorConflictKind)]:
        known = ", ".join(TensorConflictKind)
        raise ValueError(f"ignore takes kinds of conflict ({known}), not {unknown[0]!r}")
    return kinds


def _axes(may_vary: Mapping[str, int | Iterable[int]]) -> dict[str, tuple[int, ...]]:
    with contextlib.suppress(AttributeError, TypeError):
        if all(isinstance(name, str) for name in may_vary):
            return {
                name: tuple(map(operator.index, axes if isinstance(axes, Iterable) else [axes]))
                for name, axes in may_vary.items()
            }
    raise TypeError(f"may_vary maps ids to axes, as in {{'batch': 0}}, but is {may_vary!r}")
