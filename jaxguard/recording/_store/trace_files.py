"""Records as files of JSON Lines. docs/reference/formats.md specifies the format."""

import codecs
import contextlib
import errno
import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import msgspec

from jaxguard._core.errors import GuardError
from jaxguard._core.findings import Finding
from jaxguard.recording._kinds import TraceFileKind
from jaxguard.recording._store.records import FORMAT, VERSION, Header, Record

LONGEST_LINE = 2**26
"""In bytes: the statistics of more than a million tensors."""

_ENCODER = msgspec.json.Encoder()
_DECODER: msgspec.json.Decoder[Record] = msgspec.json.Decoder(Record)


class TraceFileError(GuardError):
    """A file that is no trace, or one that this release cannot read."""


class _AnyHeader(msgspec.Struct):
    """The fields that the header of every version has."""

    format: str
    version: int


def process_path(path: Path, process: int) -> Path:
    """Where a process writes.

    >>> [process_path(Path("run.jsonl"), process).name for process in (0, 1)]
    ['run.jsonl', 'run.process1.jsonl']
    """
    return path.with_stem(f"{path.stem}.process{process}") if process else path


class TraceWriter:
    """Hands records to the operating system at once, so that a killed run loses none.

    Attributes:
        failure: Why it stopped writing. It neither raises nor warns, since a step's results may
            be on their way to the caller.
    """

    def __init__(self, path: Path, overwrite: bool) -> None:
        self._path = path
        self._file: BinaryIO | None = None
        self.failure: str | None = None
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

    def write(self, records: Sequence[Record]) -> None:
        if self._file:
            try:
                self._file.write(_encoded(records))
                self._file.flush()
            except OSError as error:
                self._give_up(error)

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError):  # A write that failed fails here again.
                file.close()

    def _give_up(self, error: OSError) -> None:
        # Writing on after a part of a line would spoil the file; as its last line it does not.
        self.close()
        self.failure = (
            f"cannot write {self._path} ({error.strerror}): the run goes on, its trace stops here"
        )


def _encoded(records: Sequence[Record]) -> bytes:
    try:
        return _ENCODER.encode_lines(records)
    except UnicodeEncodeError:  # The name of a source file need not be valid Unicode.
        lines = (json.dumps(msgspec.to_builtins(each), ensure_ascii=False) for each in records)
        return "".join(f"{line}\n" for line in lines).encode(errors="replace")


def read_records(path: Path) -> Iterator[tuple[int, Record | None]]:
    """Each record with the number of its line, a header first. A cut last line gives `None`."""
    has_header = False
    with path.open("rb") as file:
        lines = iter(functools.partial(file.readline, LONGEST_LINE), b"")
        for number, line in enumerate(lines, 1):
            text = line.removeprefix(codecs.BOM_UTF8).strip()
            if not text:
                continue
            if len(line) == LONGEST_LINE:
                raise malformed(path, number, f"it is longer than {LONGEST_LINE} bytes")
            record = _decoded(text, path, number, may_be_cut=has_header and line[-1:] != b"\n")
            if not has_header and not isinstance(record, Header):
                raise malformed(path, number, "a trace begins with its header")
            has_header = True
            yield number, record
    if not has_header:
        raise malformed(path, 1, "the file is empty")


def _decoded(text: bytes, path: Path, number: int, *, may_be_cut: bool) -> Record | None:
    try:
        return _DECODER.decode(text)
    except msgspec.ValidationError as error:
        _refuse_a_newer_version(text, path, number)
        reason = f"{error!s:.200}"
    except msgspec.DecodeError as error:
        if may_be_cut:
            return None
        reason = f"it is not JSON ({error})"
    except UnicodeDecodeError:
        reason = "it is not UTF-8 text"
    except RecursionError:
        reason = "it is nested too deeply"
    raise malformed(path, number, reason)


def _refuse_a_newer_version(text: bytes, path: Path, number: int) -> None:
    try:
        header = msgspec.json.decode(text, type=_AnyHeader)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return
    if header.format == FORMAT and header.version > VERSION:
        reason = f"the format has version {header.version}, and this jaxguard reads {VERSION}"
        message, kind = f"{path}, line {number}: {reason}", TraceFileKind.NEWER_VERSION
        raise TraceFileError(Finding(kind=kind, message=message, help="upgrade jaxguard")) from None


def malformed(path: Path, number: int, reason: str) -> TraceFileError:
    remedy = "pass a file that jaxguard.Recorder wrote; in an edited one, mend or delete that line"
    message = f"{path}, line {number}: {reason}"
    return TraceFileError(
        Finding(kind=TraceFileKind.MALFORMED_RECORD, message=message, help=remedy)
    )
