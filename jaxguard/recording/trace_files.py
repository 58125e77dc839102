"""Writing a run to a file as it goes, and reading files back."""

import codecs
import contextlib
import errno
import functools
import json
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from jaxguard._core.errors import GuardError, GuardWarning
from jaxguard._core.findings import Finding, Severity
from jaxguard.recording.encoding import NewerVersionError, decode, encode
from jaxguard.recording.kinds import RunKind, TraceFileKind
from jaxguard.recording.records import Header, Record
from jaxguard.recording.run import Run

LONGEST_LINE = 2**26
"""In bytes: the statistics of more than a million tensors."""


class TraceFileError(GuardError):
    """A file that is no trace, or one that this release cannot read."""


def process_path(path: Path, process: int) -> Path:
    """Where a process writes.

    >>> [process_path(Path("run.jsonl"), process).name for process in (0, 1)]
    ['run.jsonl', 'run.process1.jsonl']
    """
    return path.with_stem(f"{path.stem}.process{process}") if process else path


class TraceWriter:
    """Hands records to the operating system at once, so that a killed run loses none."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self._path = path
        self._file: BinaryIO | None = None
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder: name a file, as in {path / 'run.jsonl'}")
        holds_nothing = path.is_char_device() or path.is_fifo()
        try:
            self._file = path.open("wb" if overwrite or holds_nothing else "xb")
        except FileExistsError:
            raise FileExistsError(
                f"{path} exists: choose another name, or pass overwrite=True"
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._give_up(error)

    def write(self, records: Iterable[Record]) -> None:
        if self._file:
            try:
                self._file.write(b"".join(map(encode, records)))
                self._file.flush()
            except OSError as error:
                self._give_up(error)

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError):  # A failed write has warned, and fails here again.
                file.close()

    def _give_up(self, error: OSError) -> None:
        # Writing on after a part of a line would spoil the file; as its last line it does not.
        self.close()
        message = (
            f"cannot write {self._path} ({error.strerror}): the run goes on, its trace stops here"
        )
        warnings.warn(message, GuardWarning, stacklevel=1)


def read_run(first: str | os.PathLike[str], *others: str | os.PathLike[str]) -> Run:
    """Merge trace files into one run. The first process's file brings those of the others."""
    run, queue = Run(), [Path(path) for path in (first, *others)]
    seen: set[Path] = set()
    for path in queue:
        if path.resolve() not in seen:
            seen.add(path.resolve())
            header = _read_file(path, run)
            if header.process == 0:
                peers = (process_path(path, process) for process in range(1, header.processes))
                queue += filter(Path.exists, peers)
    found = len({header.process for header in run.headers})
    if found < (expected := max(header.processes for header in run.headers)):
        _note(
            run, RunKind.MISSING_PROCESS, f"these are the files of {found} of {expected} processes"
        )
    return run


def _note(run: Run, kind: RunKind, message: str) -> None:
    run.notes.append(Finding(kind=kind, severity=Severity.NOTE, message=message))


def _read_file(path: Path, run: Run) -> Header:
    header = None
    with path.open("rb") as file:
        for number, line in enumerate(iter(functools.partial(file.readline, LONGEST_LINE), b""), 1):
            if not (text := line.removeprefix(codecs.BOM_UTF8).strip()):
                continue
            try:
                if len(line) == LONGEST_LINE:
                    raise ValueError(f"it is longer than {LONGEST_LINE} bytes")
                record = decode(json.loads(text.decode()))
                if header is None:
                    header = _as_header(record)
                run.add(record)
            except (ValueError, RecursionError) as error:
                if not (header and isinstance(error, json.JSONDecodeError) and line[-1:] != b"\n"):
                    raise _unreadable(f"{path}, line {number}", error) from None
                message = (
                    f"{path}, line {number} is cut short, as when a run is killed or still going"
                )
                _note(run, RunKind.CUT_RECORD, message)
    if header is None:
        raise _unreadable(str(path), ValueError("the file is empty"))
    return header


def _as_header(record: Record) -> Header:
    if not isinstance(record, Header):
        raise ValueError("a trace begins with its header")
    return record


def _unreadable(place: str, error: Exception) -> TraceFileError:
    kind, reason = TraceFileKind.MALFORMED_RECORD, str(error)
    remedy = "pass a file that jaxguard.Recorder wrote; in an edited one, mend or delete that line"
    match error:
        case NewerVersionError():
            kind, remedy = TraceFileKind.NEWER_VERSION, "upgrade jaxguard"
        case json.JSONDecodeError():
            reason = f"it is not JSON ({error.msg} at column {error.colno})"
        case UnicodeDecodeError():
            reason = "it is not UTF-8 text"
        case RecursionError():
            reason = "it is nested too deeply"
    return TraceFileError(Finding(kind=kind, message=f"{place}: {reason}", help=remedy))
