"""`validate`: the envelope of a file first, then its meaning."""

import contextlib
import gc
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

from jaxguard._core.findings import Finding, Severity
from jaxguard._core.report import Report
from jaxguard.tosa._findings import EnvelopeError, NoteKind
from jaxguard.tosa._format.columns import Bytes
from jaxguard.tosa._format.graph import TosaGraph
from jaxguard.tosa._format.reader import read_graph
from jaxguard.tosa._target import Target, resolve_target
from jaxguard.tosa._validator.block_checks import BlockChecker
from jaxguard.tosa._validator.captures import isolate_regions
from jaxguard.tosa._validator.region_checks import control_flow_faults, variable_faults
from jaxguard.tosa._validator.wiring import Wiring, region_name_faults, value_name_faults


def validate(
    bytes_or_path: bytes | bytearray | memoryview | str | os.PathLike[str],
    target: Target | str | None = None,
) -> Report:
    """Check a serialized TOSA 1.0 graph, and report all its faults.

    It does not import JAX. Time and memory are linear in the graph's size, and a file's weights are
    mapped, not read.

    A file that is damaged, has another identifier or version, or has names that are repeated,
    undeclared or produced twice gives `invalid_envelope`, and is checked no further. Drafts of 1.0
    and 1.1 open with the note `draft_version` and are checked as 1.0, and what only 1.1 has is
    named as such. Only in a draft may a region use a value of an earlier region that was not passed
    to it.

    Args:
        bytes_or_path: The contents of a `.tosa` file, or its path.
        target: A `Target`, or its parts as in `"PRO-INT, EXT-INT16, 8K"`. The default is both
            profiles at level 8K, with every extension but EXT-DYNAMIC.

    >>> validate(b"not a graph").findings[0].kind
    <SemanticKind.INVALID_ENVELOPE: 'invalid_envelope'>
    """
    target = resolve_target(target)
    try:
        with _collector_paused():
            return Report(graph_findings(read_graph(_load(bytes_or_path)), target))
    except EnvelopeError as error:
        return Report([error.finding])


def graph_findings(graph: TosaGraph, target: Target) -> list[Finding]:
    findings: list[Finding] = []
    if graph.version.draft:
        message = f"the file is marked TOSA {graph.version}, and is checked as TOSA 1.0"
        findings.append(
            Finding(kind=NoteKind.DRAFT_VERSION, message=message, severity=Severity.NOTE)
        )
    regions = isolate_regions(graph).regions
    blocks = [Wiring.of(region.name, block) for region in regions for block in region.blocks]
    envelope = [*region_name_faults(graph), *(f for b in blocks for f in value_name_faults(b))]
    if envelope:  # Whatever else is found would rest on a guess at what the names mean.
        return [*findings, *envelope]
    checker = BlockChecker(target)
    for block in blocks:
        findings += checker.check(block)
    return [*findings, *control_flow_faults(blocks, target.level), *variable_faults(blocks)]


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A graph is many small tuples with no cycles, and scanning them would double the time."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


def _load(source: object) -> Bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"validate takes a TOSA file's bytes or path, not {type(source).__name__}")
    path = Path(source)
    size = path.stat().st_size
    if not path.is_file():
        raise OSError(f"{str(path)!r} is not a regular file")
    with path.open("rb") as file:
        # Mapped, so that a model's weights are never read.
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b""
