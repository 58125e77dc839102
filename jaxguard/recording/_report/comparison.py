"""How a run differs from a baseline."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from jaxguard._core.findings import Finding, Severity
from jaxguard._core.rendering import listed
from jaxguard._core.report import Report
from jaxguard.recording._kinds import DiffKind, RunKind
from jaxguard.recording._report.audit import Audit, GradientState, has_died
from jaxguard.recording._report.run import Run
from jaxguard.recording._report.run_report import RunReport
from jaxguard.recording._store.summaries import ValueSummary

NORM_FACTOR = 10.0
# The sizes of these parts of guard's state follow the parameters, whose own changes are reported.
_BOOKKEEPING = (".leaf_names", ".leaf_faults", ".history.alarm")
_EVENTS = (RunKind.SPIKE, RunKind.DIVERGENCE, RunKind.STALLED)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Change(Finding):
    """Something that was `before` in the baseline, and is `after` in the run."""

    attribute: str
    before: Any
    after: Any


def compare_runs(baseline: Run, run: Run, *, norm_factor: float = NORM_FACTOR) -> Report:
    """What is new in `run` is an error or a warning, and what it has mended is a note.

    Tensors are matched by id, so the code and the number of steps may differ. A typical norm
    counts as changed if it is `norm_factor` times as large or as small.
    """
    if not norm_factor > 1:
        raise ValueError(f"norm_factor must be above 1, but is {norm_factor}")
    old, new = baseline.report(), run.report()
    return Report(
        [
            *_steps(old, new),
            *_faults(old, new),
            *_metadata(baseline, run),
            *_tensors(baseline, run),
            *_recompiles(old, new),
            *_audits(old.audit, new.audit, norm_factor),
            *baseline.notes,
            *run.notes,
        ]
    )


def _steps(old: RunReport, new: RunReport) -> Iterator[Change]:
    before, after = old.totals.steps, new.totals.steps
    if bool(before) != bool(after):
        yield Change(
            kind=DiffKind.NO_STEPS,
            severity=Severity.WARNING,
            message=f"the {'run' if before else 'baseline'} has no step, so nothing was compared",
            attribute="steps",
            before=before,
            after=after,
        )


def _identity(finding: Finding) -> tuple[Any, ...]:
    # Which tensor moved first in an event differs from seed to seed.
    return finding.kind, None if finding.kind in _EVENTS else finding.path, finding.severity


def _faults(old: RunReport, new: RunReport) -> Iterator[Finding]:
    def by_identity(report: RunReport) -> dict[tuple[Any, ...], Finding]:
        return {_identity(f): f for f in (*report.errors, *report.warnings)}

    before, after = by_identity(old), by_identity(new)
    yield from (finding for identity, finding in after.items() if identity not in before)
    for identity, finding in before.items():
        # Without values, a run cannot show that a fault of values is gone.
        measured = finding.kind in list(RunKind) and finding.kind != RunKind.RECOMPILE
        if identity not in after and new.totals.steps and (new.audit or not measured):
            message = f"only in the baseline: {finding.message}"
            yield Finding(
                kind=DiffKind.RESOLVED, severity=Severity.NOTE, message=message, path=finding.path
            )


def _metadata(baseline: Run, run: Run) -> Iterator[Change]:
    for id_, attributes in run.ledger.sightings.items():
        if id_.endswith(_BOOKKEEPING):
            continue
        for (kind, context), known in baseline.ledger.sightings.get(id_, {}).items():
            news = (
                new
                for new in attributes.get((kind, context), ())
                if not any(run.ledger.agree(id_, kind, old.value, new.value) for old in known)
            )
            if known and kind not in run.ledger.ignore and (new := next(news, None)):
                yield Change(
                    kind=DiffKind.METADATA_CHANGED,
                    severity=Severity.WARNING,
                    message=f"the {kind} of {id_} was {known[0].value}, and is now {new.value}",
                    path=id_,
                    source=new.source,
                    attribute=kind,
                    before=known[0].value,
                    after=new.value,
                )


def _tensors(baseline: Run, run: Run) -> Iterator[Finding]:
    for name, one, other in (("baseline", baseline, run), ("run", run, baseline)):
        if ids := [id_ for id_ in one.ledger.sightings if id_ not in other.ledger.sightings]:
            message = f"only the {name} has {listed(ids)}"
            yield Finding(
                kind=DiffKind.TENSORS_CHANGED, severity=Severity.NOTE, message=message, path=ids[0]
            )


def _recompiles(old: RunReport, new: RunReport) -> Iterator[Change]:
    before, after = old.totals.recompiles, new.totals.recompiles
    if after > before:
        faults = (*new.errors, *new.warnings)
        unexpected = any(finding.kind == RunKind.RECOMPILE for finding in faults)
        yield Change(
            kind=DiffKind.MORE_RECOMPILES,
            severity=Severity.WARNING if unexpected else Severity.NOTE,
            message=f"recompiles rose from {before} to {after}",
            attribute="recompiles",
            before=before,
            after=after,
        )


def _norm(summary: ValueSummary) -> float:
    """The typical norm, which leaves zeros out, or 0 for a tensor that has died."""
    return 0 if has_died(summary) else summary.typical_norm or 0


def _audits(old: Audit | None, new: Audit | None, factor: float) -> Iterator[Finding]:
    if old is None or new is None:
        if old or new:
            message = f"only the {'baseline' if old else 'run'} has values, so none were compared"
            yield Finding(kind=DiffKind.TENSORS_CHANGED, severity=Severity.NOTE, message=message)
        return
    sides = (
        ("the gradient of ", old.gradients, new.gradients),
        ("", old.values, new.values),
    )
    # A gradient that dies has a finding of its own.
    dead = {*old.gradient_states[GradientState.ZERO], *new.gradient_states[GradientState.ZERO]}
    for prefix, olds, news in sides:
        for id_ in filter(olds.__contains__, news):
            if not (olds[id_].size and news[id_].size) or (prefix and id_ in dead):
                continue
            before, after = _norm(olds[id_]), _norm(news[id_])
            if max(before, after) > factor * min(before, after):
                yield Change(
                    kind=DiffKind.NORM_CHANGED,
                    severity=Severity.WARNING,
                    message=f"the typical norm of {prefix}{id_} was {before:.3g}, "
                    f"and is now {after:.3g}",
                    path=id_,
                    attribute="norm",
                    before=before,
                    after=after,
                )
