"""How the commands print a report, or the reason why there is none."""

import os
import sys

from jaxguard._core.rendering import printable
from jaxguard._core.report import Report

UNUSABLE = 2
INTERRUPTED = 130


def print_report(report: Report, *, as_json: bool) -> None:
    if as_json:
        print(report.to_json(), flush=True)
    elif report.findings and _may_show_colour():  # Importing rich can take longer than the check.
        from rich.console import Console

        Console(soft_wrap=True, highlight=False).print(report)
    else:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(repr(report).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def complain(reason: str, exit_code: int = UNUSABLE) -> int:
    print(f"jaxguard: {printable(reason)}", file=sys.stderr)
    return exit_code


def _may_show_colour() -> bool:
    return "FORCE_COLOR" in os.environ or bool(sys.stdout and sys.stdout.isatty())
