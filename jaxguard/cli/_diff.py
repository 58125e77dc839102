"""`jaxguard diff`: a recorded run beside a baseline."""

import argparse
import contextlib

from jaxguard.cli._output import conclude
from jaxguard.recording import compare_runs, read_run
from jaxguard.recording._report.comparison import NORM_FACTOR


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("baseline", metavar="BASELINE", help="the trace of the run that is known")
    parser.add_argument("trace", metavar="TRACE", help="the trace of the run to judge")
    parser.add_argument("--json", action="store_true", help="print the differences as JSON")
    parser.add_argument(
        "--norm-factor",
        type=_factor,
        default=NORM_FACTOR,
        metavar="N",
        help="report typical norms that grew or shrank N times (default: %(default)g)",
    )


def run(arguments: argparse.Namespace) -> int:
    runs = read_run(arguments.baseline), read_run(arguments.trace)
    report = compare_runs(*runs, norm_factor=arguments.norm_factor)
    return conclude(report, as_json=arguments.json)


def _factor(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"it must be a number above 1, but is {text!r}")
