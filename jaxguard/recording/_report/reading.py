"""Merging trace files into a run."""

import contextlib
import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxguard._core.findings import Finding, Severity
from jaxguard.recording._kinds import RunKind
from jaxguard.recording._report.run import Run
from jaxguard.recording._report.timeline import Timeline
from jaxguard.recording._store.history import Series
from jaxguard.recording._store.records import EMPTY_ROWS, Column, Header, Statistic, Step
from jaxguard.recording._store.trace_files import malformed, process_path, read_records


class _File(NamedTuple):
    """A trace file, the `number`th that was named. Files sort in their order of reading."""

    process: int
    first_step: float
    number: int
    path: Path


def read_run(first: str | os.PathLike[str], *others: str | os.PathLike[str]) -> Run:
    """Merge trace files into one run. The first process's file brings those of the others.

    Where a resumed run repeats steps, the file that starts later gives them.
    """
    files = _with_their_peers([Path(path) for path in (first, *others)])
    run = Run()
    _read(files, run)
    if all(file.path.is_file() for file in files):
        absolute = [file._replace(path=file.path.absolute()) for file in files]
        run.reread = functools.partial(_read_series, absolute)
    found = len({header.process for header in run.headers})
    expected = max(header.processes for header in run.headers)
    if found < expected:
        message = f"these are the files of {found} of {expected} processes"
        _note(run, RunKind.MISSING_PROCESS, message)
    return run


def _with_their_peers(paths: list[Path]) -> list[_File]:
    files: dict[Path, _File] = {}
    for path in paths:
        if path.resolve() in files:
            continue
        process, processes, first_step = _beginning(path)
        files[path.resolve()] = _File(process, first_step, len(files), path)
        if process == 0:
            paths += filter(Path.exists, (process_path(path, peer) for peer in range(1, processes)))
    return sorted(files.values())


def _beginning(path: Path) -> tuple[int, int, float]:
    """A file's process, the number of processes, and its first step."""
    if path.is_fifo():  # It can be read only once.
        return 0, 1, math.inf
    records: Any = read_records(path)
    with contextlib.closing(records):
        _, header = next(records)
        steps = (record.step for _, record in records if isinstance(record, Step))
        return header.process, header.processes, next(steps, math.inf)


def _read(files: Sequence[_File], run: Run) -> None:
    for place, file in enumerate(files):
        resumes = (
            later.first_step
            for later in files[place + 1 :]
            if later.process == file.process and later.first_step > file.first_step
        )
        records = read_records(file.path)
        _, header = next(records)
        assert isinstance(header, Header)
        run.begin(header, file.number, until=next(resumes, math.inf))
        for line, record in records:
            if record is None:
                cause = "as when a run is killed or still going"
                _note(run, RunKind.CUT_RECORD, f"{file.path}, line {line} is cut short, {cause}")
                continue
            try:
                run.add(record)
            except ValueError as error:
                raise malformed(file.path, line, str(error)) from None


def _note(run: Run, kind: RunKind, message: str) -> None:
    run.notes.append(Finding(kind=kind, severity=Severity.NOTE, message=message))


class _OneColumn(Timeline):
    """Keeps every step of one column, and nothing else."""

    def __init__(self, column: Column) -> None:
        super().__init__()
        self._column = column
        self.steps: list[int] = []
        self.data = bytearray()

    def register(self, record: Any) -> int | None:
        return record.columns.index(self._column) if self._column in record.columns else None

    def add(self, positions: int | None, step: int, data: bytes, *, counts: bool) -> None:
        if counts and positions is not None:
            start = positions * EMPTY_ROWS.nbytes
            self.steps.append(step)
            self.data += data[start : start + EMPTY_ROWS.nbytes]


def _read_series(files: Sequence[_File], track: str, column: Column) -> Series:
    run, kept = Run(), _OneColumn(column)
    run.timelines[track] = kept
    _read(files, run)
    rows = np.frombuffer(kept.data, "<f4").reshape(-1, len(Statistic))
    return Series.of(np.array(kept.steps, np.int64), rows)
