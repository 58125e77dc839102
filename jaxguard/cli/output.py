"""How the commands print a report, or the reason why there is none."""

import json
import os
import sys

from jaxguard._core.rendering import printable
from jaxguard._core.report import Report

UNUSABLE = 2
INTERRUPTED = 130


def conclude(report: Report, *, as_json: bool, failure: int = 0) -> int:
    """Print the report and return the exit code, which is `failure` if that is not 0."""
    exit_code = failure or int(not report.ok)
    if as_json:
        print(json.dumps(report.to_dict() | {"ok": exit_code == 0}, indent=2), flush=True)
    elif report.findings and _may_show_colour():  # Importing rich can take longer than the check.
        from rich.console import Console

        Console(soft_wrap=True, highlight=False).print(report)
    else:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(repr(report).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    return exit_code


def complain(reason: str, exit_code: int = UNUSABLE) -> int:
    print(f"jaxguard: {printable(reason)}", file=sys.stderr)
    return exit_code


def _may_show_colour() -> bool:
    return "FORCE_COLOR" in os.environ or bool(sys.stdout and sys.stdout.isatty())
