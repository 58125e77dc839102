"""`jaxguard run SCRIPT [ARGS]`."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from jaxguard._core.errors import GuardError
from jaxguard.cli import _scripts
from jaxguard.cli._costs import CostListener
from jaxguard.cli._early import EarlyWarnings
from jaxguard.cli._interception import Interception, kinds
from jaxguard.cli._output import UNUSABLE, complain, conclude
from jaxguard.cli._probes import Prober


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json",
        action="store_true",
        help="print the report as JSON, and send the script's own output to stderr",
    )
    parser.add_argument("--target", help="also report what keeps a step from running there")
    parser.add_argument(
        "--probe",
        action="store_true",
        help="run the experiments of jg.probe on each training step, at its first call",
    )
    parser.add_argument(
        "--cost",
        action="store_true",
        help="print each step's memory and communication before it first runs",
    )
    parser.add_argument(
        "--on", metavar="CARD", help="give that cost on a card such as h100, which need not be here"
    )
    parser.add_argument(
        "--ignore",
        type=kinds,
        action="extend",
        default=[],
        metavar="KIND[,KIND]",
        help="leave these findings out",
    )
    parser.add_argument(
        "-m", action="store_true", dest="is_module", help="the script is a module, as in python -m"
    )
    # As one argument, since argparse would drop a `--` that stands between two.
    parser.add_argument(
        "script",
        nargs=argparse.PARSER,
        help="a Python file, which needs no change, and its own arguments",
    )


def run(arguments: argparse.Namespace) -> int:
    """0 if the script ends well with no warning or error; its own exit code if it fails; else 1."""
    script, *script_arguments = arguments.script[arguments.script[0] == "--" :]
    is_module = arguments.is_module
    folder = Path.cwd() if is_module else Path(script).absolute().parent
    interception = Interception(folder, arguments.target, arguments.ignore)
    if arguments.probe:
        interception.prober = Prober(interception)
    own_process = os.getpid()
    with _stream_for_report(divert=arguments.json, for_good=arguments.owns_process) as stream:
        listener = CostListener(
            interception, arguments.on, sys.stderr if arguments.json else stream
        )
        wants_cost = arguments.cost or arguments.on is not None
        if wants_cost:
            interception.on_trace.append(listener)
        with interception.active(), _warning_early(interception):
            try:
                failure = _scripts.execute(script, script_arguments, is_module=is_module)
            except _scripts.NoScriptError as error:
                return complain(str(error))
            exit_code = _scripts.exit_code(failure)
            if arguments.owns_process:
                _scripts.finish()
        if os.getpid() != own_process:  # A child that the script forked has no report to give.
            return exit_code
        if isinstance(failure, GuardError):
            interception.add(failure.findings)
        for fault in interception.settings().faults:
            exit_code = complain(fault.message)
        if listener.is_usable is False:
            exit_code = UNUSABLE
        _flush_stdout()
        report = interception.report()
        more = {"costs": listener.costs} if wants_cost else {}
        if interception.prober:
            more["probes"] = interception.prober.probes
            if not interception.prober.probes:
                complain("--probe: no jitted function that differentiates was called")
        with contextlib.redirect_stdout(stream):
            return conclude(report, as_json=arguments.json, failure=exit_code, **more)


@contextlib.contextmanager
def _warning_early(interception: Interception) -> Iterator[None]:
    with contextlib.closing(EarlyWarnings(sys.stderr)) as warnings:
        interception.on_finding.append(warnings.hear)
        try:
            yield
        finally:
            interception.on_finding.remove(warnings.hear)


@contextlib.contextmanager
def _stream_for_report(*, divert: bool, for_good: bool) -> Iterator[TextIO]:
    """Where stdout leads now, whatever the script makes of it.

    With `divert`, all other output goes to stderr: that of native code and child processes too,
    and `for_good` that of the destructors that run when Python ends.
    """
    _flush_stdout()
    stdout = sys.stdout
    with os.fdopen(os.dup(1), "w", encoding=getattr(stdout, "encoding", None)) as copy:
        if divert:
            os.dup2(2, 1)
            sys.stdout = sys.stderr
        try:
            yield copy if for_good else stdout
        finally:
            if not for_good:
                os.dup2(copy.fileno(), 1)
                sys.stdout = stdout


def _flush_stdout() -> None:
    for stream in (sys.stdout, sys.__stdout__):
        # The script may have closed it, or put an object of its own in its place.
        with contextlib.suppress(AttributeError, ValueError):
            stream.flush()  # type: ignore[union-attr]
