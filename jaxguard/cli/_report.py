"""`jaxguard report`: the audit of a recorded run."""

import argparse
from pathlib import Path

from jaxguard.cli._output import conclude
from jaxguard.recording import read_run, render_page


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "traces", nargs="+", type=Path, metavar="TRACE", help="trace files to merge"
    )
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")
    parser.add_argument(
        "--html",
        nargs="?",
        const=True,
        type=_page_path,
        metavar="PAGE",
        help="write an offline page, by default beside the first trace",
    )
    parser.add_argument("--strict", action="store_true", help="exit with 1 for warnings too")


def run(arguments: argparse.Namespace) -> int:
    recorded, first = read_run(*arguments.traces), arguments.traces[0]
    if arguments.html:
        page = first.with_name(f"{first.stem}.html") if arguments.html is True else arguments.html
        if page.exists() and any(map(page.samefile, arguments.traces)):
            raise FileExistsError(f"the page would replace the trace {page}: name another")
        page.write_text(render_page(recorded, first.name), "utf-8")
    report = recorded.report()
    fails_strictly = arguments.strict and bool(report.warnings)
    return conclude(report, as_json=arguments.json, failure=int(fails_strictly))


def _page_path(text: str) -> Path:
    # In `--html a.jsonl b.jsonl`, the page would replace a trace.
    if Path(text).suffix.lower() not in (".html", ".htm"):
        raise argparse.ArgumentTypeError(f"the page's name must end in .html, but is {text!r}")
    return Path(text)
