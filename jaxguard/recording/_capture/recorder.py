"""`Recorder`: what a user holds while a run goes on."""

import collections
import contextlib
import dataclasses
import difflib
import functools
import inspect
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
from jaxguard.recording._capture.journal import Callback, Journal
from jaxguard.recording._capture.keeping import DEFAULT_BYTES
from jaxguard.recording._capture.replaying import Explainer
from jaxguard.recording._capture.watching import Watcher, is_a_step
from jaxguard.recording._report.conflicts import Conflict, varying_axes
from jaxguard.recording._report.run_report import RunReport
from jaxguard.recording._store.history import Series
from jaxguard.recording._store.records import FORMAT, VERSION, Header
from jaxguard.recording._store.trace_files import TraceWriter, process_path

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
        callback: Gets the number and the scalars of each step, once the device has them.
        replay: Whether to keep the last calls' arguments, and replay the first call that is not
            finite to name the operation. A number is the most bytes to keep, by default 256 MiB.
        save_replays: A folder for the arguments of a replayed window. Without it, none go to disk.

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
        callback: Callback | None = None,
        replay: bool | int = False,
        save_replays: str | os.PathLike[str] | None = None,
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
        if callback is not None and not (callable(callback) and values):
            raise ValueError("callback takes a function of (step, scalars), and needs values=True")
        explainer = _explainer(replay, save_replays, bool(values))
        settings = bool(values), _axes(may_vary or {}), _kinds(ignore)
        header = Header(FORMAT, VERSION, jax.process_index(), jax.process_count(), *settings)
        self.path = None if path is None else process_path(Path(path), header.process)
        writer = TraceWriter(self.path, overwrite) if self.path else None
        self._journal = Journal(
            header,
            writer,
            raise_conflicts=raise_conflicts,
            first_step=operator.index(first_step),
            callback=callback,
            explainer=explainer,
        )
        self._values = values
        self._names: dict[tuple[str, object], str] = {}
        self._watchers: collections.deque[tuple[Any, str, Watcher]]
        self._watchers = collections.deque(maxlen=_MOST_WATCHERS)
        self._close = weakref.finalize(self, self._journal.close)  # Also when Python exits.
        self._journal.warn_of_failures()

    def watch(
        self, fn: Callable[Arguments, Result], name: str | None = None
    ) -> Callable[Arguments, Result]:
        """`fn`, recorded: each call is one of its steps. Watch the outermost function, after `jit`.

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
            return cast(Result, watcher(args, kwargs))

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
        track = "" if name == next(iter(self._names.values())) else name
        watcher = Watcher(fn, name, track, self._journal, self._values)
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
            self._journal.warn_of_failures()
            return self._journal.run.report()

    def series(self, name: str, role: str | None = None) -> Series:
        """A tensor's statistics by step so far, as `read_run(path).series` gives them.

        Once the steps no longer fit in the recorder's memory, each entry stands for several.
        """
        with self._journal.lock:
            self._journal.wait()
            return self._journal.run.series(name, role)

    def close(self) -> None:
        """Finish the file. Watched functions go on working, unrecorded, and `report` stays."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _explainer(
    replay: bool | int, folder: str | os.PathLike[str] | None, values: bool
) -> Explainer | None:
    if not isinstance(replay, int) or replay < 0:
        raise ValueError(f"replay must be True, False or a number of bytes, not {replay!r}")
    if not replay:
        if folder is not None:
            raise ValueError("save_replays needs replay=True")
        return None
    if not values:
        raise ValueError("replay needs values=True, which shows the call to replay")
    if jax.process_count() > 1:
        raise ValueError("replay reads every value on one host, so it needs a run of one process")
    most_bytes = DEFAULT_BYTES if replay is True else replay
    return Explainer(most_bytes, None if folder is None else Path(folder))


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
