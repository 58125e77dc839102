"""`jaxguard run SCRIPT [ARGS]`."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from jaxguard.cli import scripts
from jaxguard.cli.interception import Interception, kinds
from jaxguard.cli.output import complain, conclude


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json",
        action="store_true",
        help="print the report as JSON, and send the script's own output to stderr",
    )
    parser.add_argument("--target", help="also report what keeps a step from running there")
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
    parser.add_argument("script", help="a Python file, which needs no change")
    rest = parser.add_argument("args", nargs=argparse.REMAINDER, help="passed on to the script")
    rest.required = False


def run(arguments: argparse.Namespace) -> int:
    """0 if the script ends well with no warning or error; its own exit code if it fails; else 1."""
    script, is_module = arguments.script, arguments.is_module
    folder = Path.cwd() if is_module else Path(script).absolute().parent
    interception = Interception(folder, arguments.target, arguments.ignore)
    output = _stdout_to_stderr() if arguments.json else contextlib.nullcontext()
    try:
        with interception.active(), output:
            failure = scripts.execute(script, arguments.args, is_module=is_module)
        interception.settings  # noqa: B018  # A script that jits nothing has not tested them yet.
    except (scripts.NoScriptError, ValueError) as error:
        return complain(str(error))
    code, report = scripts.exit_code(failure), interception.report()
    return conclude(report, as_json=arguments.json, failure=code)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """For native code and child processes too, so that stdout holds the JSON alone."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
