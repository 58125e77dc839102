"""How the commands print a report, or the reason why there is none."""

import json
import os
import sys
from typing import Any, TextIO

from jaxguard._core.rendering import printable
from jaxguard._core.report import Report

UNUSABLE = 2
INTERRUPTED = 130


def conclude(report: Report, *, as_json: bool, failure: int = 0, **more: Any) -> int:
    """Print the report and return the exit code, which is `failure` if that is not 0.

    `more` holds further keys for the JSON.
    """
    exit_code = failure or int(not report.ok)
    if as_json:
        print(json.dumps(report.to_dict() | {"ok": exit_code == 0} | more, indent=2), flush=True)
    else:
        # Importing rich can take longer than the check.
        show(report if report.findings else repr(report), sys.stdout)
    return exit_code


def show(value: object, stream: TextIO) -> None:
    """In colour, unless it is text already or the stream is no terminal."""
    if not isinstance(value, str) and _may_show_colour(stream):
        from rich.console import Console

        Console(file=stream, soft_wrap=isinstance(value, Report), highlight=False).print(value)
    else:
        encoding = getattr(stream, "encoding", None) or "utf-8"
        text = str(value).encode(encoding, "backslashreplace").decode(encoding)
        print(text, file=stream, flush=True)


def complain(reason: str, exit_code: int = UNUSABLE) -> int:
    print(f"jaxguard: {printable(reason)}", file=sys.stderr)
    return exit_code


def _may_show_colour(stream: TextIO | None) -> bool:
    return "FORCE_COLOR" in os.environ or bool(stream and stream.isatty())
