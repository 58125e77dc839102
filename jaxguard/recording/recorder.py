"""`Recorder`: what a user holds while a run goes on."""

import dataclasses
import difflib
import functools
import itertools
import operator
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Literal, ParamSpec, Self, TypeVar, cast

import jax

from jaxguard._core.errors import raise_findings
from jaxguard._core.kinds import TensorConflictKind
from jaxguard._core.meta import TensorMeta
from jaxguard.recording.conflicts import Conflict, varying_axes
from jaxguard.recording.journal import Journal
from jaxguard.recording.records import Header
from jaxguard.recording.run_report import RunReport
from jaxguard.recording.trace_files import TraceWriter, process_path
from jaxguard.recording.watching import Watcher

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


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
        if operator.index(first_step) < 0:
            raise ValueError(f"first_step must not be negative, but is {first_step}")
        ignored = tuple(map(TensorConflictKind, [ignore] if isinstance(ignore, str) else ignore))
        header = Header(
            jax.process_index(), jax.process_count(), bool(values), _axes(may_vary or {}), ignored
        )
        self.path = None if path is None else process_path(Path(path), header.process)
        writer = TraceWriter(self.path, overwrite) if self.path else None
        self._journal = Journal(header, writer, raise_conflicts)
        self._values = values
        self._steps = itertools.count(operator.index(first_step))
        self._first_name: str | None = None
        self._close = weakref.finalize(self, self._journal.close)  # Also when Python exits.

    def watch(
        self, fn: Callable[Arguments, Result], name: str | None = None
    ) -> Callable[Arguments, Result]:
        """`fn`, recorded: each call is one step. Watch the outermost function, after `jit`.

        Results have paths such as `result[0]`. Those of a function with another name than the
        first one watched have that name before them, as in `evaluate.result[0]`.
        """
        if not callable(fn):
            raise TypeError(f"watch takes the step function, not a {type(fn).__name__}")
        name = name or getattr(fn, "__name__", type(fn).__name__)
        self._first_name = self._first_name or name
        result = "result" if name == self._first_name else f"{name}.result"
        watcher = Watcher(fn, name, result, self._journal, self._values)

        @functools.wraps(fn, updated=())
        def watched(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if not self._close.alive:
                return fn(*args, **kwargs)
            return cast(Result, watcher(next(self._steps), args, kwargs))

        return watched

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


def _axes(may_vary: Mapping[str, int | Iterable[int]]) -> dict[str, tuple[int, ...]]:
    try:
        return {
            name: tuple(map(operator.index, axes if isinstance(axes, Iterable) else [axes]))
            for name, axes in may_vary.items()
        }
    except (AttributeError, TypeError):
        raise TypeError(
            f"may_vary maps ids to axes, as in {{'batch': 0}}, but is {may_vary!r}"
        ) from None
