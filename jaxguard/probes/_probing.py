"""`probe`: trace a function, and run each experiment that applies to it."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from jaxguard._core import versions
from jaxguard._core.findings import Finding, Severity
from jaxguard._core.kinds import ProbeKind
from jaxguard._core.source import caller_source, function_source
from jaxguard._core.tracing import trace
from jaxguard.checks._calls import JittedCall
from jaxguard.checks._checking import CheckSettings
from jaxguard.checks._program import Program
from jaxguard.checks._registry import RuleKind
from jaxguard.checks._silencing import raise_invalid_setting
from jaxguard.probes._experiments import EXPERIMENTS
from jaxguard.probes._findings import Experiment, ExperimentOutcome, NotApplicableError, ProbeReport
from jaxguard.probes._subject import Subject
from jaxguard.probes._tapping import experimenting

Progress: TypeAlias = Callable[[str], None]


def probe(
    fn: Callable[..., Any],
    *args: Any,
    ignore: str | Iterable[str] = (),
    state: str | Iterable[str] = (),
    data: str | Iterable[str] = (),
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Sequence[int] = (),
    progress: bool = True,
) -> ProbeReport:
    """Run experiments on `fn(*args, **kwargs)`, and report the faults that they show.

    The arguments stay as they are, donated ones too, and none of the function's callbacks runs.

    Args:
        fn: A training step, a loss or a prediction: plain, jitted or under `eqx.filter_jit`.
        args: Real arguments, such as the first batch and the initial state.
        ignore: The kinds whose experiments are left out.
        state: The arguments that each call gets from the one before, as for `check`.
        data: The arguments that it does not.
        kwargs: Keyword arguments for `fn`.
        static_argnums: Arguments that are not traced, besides those that a jitted `fn` names.
        progress: Whether to name each experiment on standard error as it starts.
    """
    settings = CheckSettings.of(None, ignore, state, data).with_project()
    traced = functools.partial(trace, fn, args, kwargs, static_argnums, with_mutations=True)
    first = traced()
    source = function_source(fn) or caller_source()
    program = Program(first, source, donates_all=versions.is_filter_jit(fn))
    program.declared = settings.roles.locate(first.arguments)
    report = _run(Subject(program, first.inputs, traced), settings, progress)
    raise_invalid_setting(report.findings)
    return report


def probe_call(call: JittedCall, settings: CheckSettings, *, progress: bool = True) -> ProbeReport:
    """The same for a jitted call that is already traced. Call it before the arguments are donated.

    The function's body runs again only if it has derivative rules of the user's own.
    """
    program = call.program()
    program.declared = settings.roles.locate(program.trace.arguments)
    again = functools.partial(trace, call.jitted, call.args, call.kwargs)
    return _run(Subject(program, call.inputs(), again), settings, progress)


def _run(subject: Subject, settings: CheckSettings, shows_progress: bool) -> ProbeReport:
    findings: list[Finding] = []
    experiments = []
    for number, (kind, run) in enumerate(EXPERIMENTS.items(), 1):
        if kind in settings.ignored:
            experiments.append(Experiment(kind, ExperimentOutcome.NOT_APPLICABLE, "it is ignored"))
            continue
        if shows_progress:
            print(f"jaxguard: probe {number}/{len(EXPERIMENTS)}, {kind}", file=sys.stderr)
        try:
            with experimenting():
                detail, found = run(subject)
        except NotApplicableError as reason:
            experiments.append(Experiment(kind, ExperimentOutcome.NOT_APPLICABLE, str(reason)))
        except Exception as error:  # One that cannot follow the step must not stop the others.
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            experiments.append(Experiment(kind, ExperimentOutcome.FAILED, cause))
            findings.append(_unfinished(kind, cause, subject))
        else:
            experiments.append(
                Experiment(
                    kind, ExperimentOutcome.FOUND if found else ExperimentOutcome.PASSED, detail
                )
            )
            findings += found
    return ProbeReport(settings.unsilenced(findings).findings, experiments)


def _unfinished(kind: ProbeKind, cause: str, subject: Subject) -> Finding:
    return Finding(
        kind=RuleKind.UNCHECKED,
        severity=Severity.NOTE,
        message=f"the experiment {kind} could not run: {cause}",
        source=subject.program.source,
        help="faults of that kind may have gone unreported",
    )
