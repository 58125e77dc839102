"""`jaxguard run SCRIPT [ARGS]`."""

import argparse
import contextlib
import os
import runpy
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from jaxguard._core.rendering import printable
from jaxguard.cli.interception import Interception, kinds
from jaxguard.cli.output import print_report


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
    parser.add_argument("script", type=Path, help="a Python file, which needs no change")
    parser.add_argument("args", nargs=argparse.REMAINDER, help="passed on to the script")


def run(arguments: argparse.Namespace) -> int:
    """0 if the script ends well with no warning or error; its own exit code if it fails; else 1."""
    script = arguments.script.absolute()
    script.open("rb").close()
    interception = Interception(script.parent, arguments.target, arguments.ignore)
    output = _stdout_to_stderr() if arguments.json else contextlib.nullcontext()
    with interception.active(), output:
        failure = _execute(script, [str(arguments.script), *arguments.args])
    try:
        interception.settings  # noqa: B018  # A script that jits nothing has not tested them yet.
    except ValueError as error:
        print(f"jaxguard: {printable(str(error))}", file=sys.stderr)
        return 2
    code, report = _exit_code(failure, script), interception.report()
    print_report(report, as_json=arguments.json)
    return code or int(bool(report.errors or report.warnings))


def _execute(script: Path, argv: list[str]) -> BaseException | None:
    """Run `script` as Python would, and return what ended it early."""
    before = sys.argv, sys.path[:]
    sys.argv, sys.path[0] = argv, str(script.resolve().parent)
    try:
        runpy.run_path(str(script), run_name="__main__")
    except BaseException as failure:  # The findings up to here are worth having, after Ctrl-C too.
        return failure
    finally:
        sys.argv, sys.path[:] = before
    return None


def _exit_code(failure: BaseException | None, script: Path) -> int:
    if failure is None:
        return 0
    if isinstance(failure, KeyboardInterrupt):
        print("jaxguard: interrupted", file=sys.stderr)
        return 130
    if isinstance(failure, SystemExit):
        if failure.code is None or isinstance(failure.code, int):
            return failure.code or 0
        print(failure.code, file=sys.stderr)
        return 1
    frames = failure.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != str(script):
        frames = frames.tb_next
    traceback.print_exception(failure.with_traceback(frames))
    return 1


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
