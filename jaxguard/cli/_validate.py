"""`jaxguard validate FILE`."""

import argparse
import os
from pathlib import Path

from jaxguard.cli._output import complain, conclude


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a binary TOSA 1.0 graph")
    parser.add_argument(
        "--profile",
        action="append",
        metavar="NAME",
        help="PRO-INT or PRO-FP; repeat it, or use commas (default: both)",
    )
    parser.add_argument(
        "--extension",
        action="append",
        metavar="NAME",
        help="such as EXT-BF16; repeat it, or use commas"
        " (default: none with --profile, otherwise all but EXT-DYNAMIC)",
    )
    parser.add_argument("--level", default="8K", help="8K or none (default: 8K)")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(arguments: argparse.Namespace) -> int:
    # Most of this command's time is NumPy's start, and it needs no threads for linear algebra.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from jaxguard.tosa import Target, validate

    profiles, extensions = (
        names and ",".join(names) for names in (arguments.profile, arguments.extension)
    )
    try:
        target = Target(profiles, extensions, arguments.level)
    except ValueError as error:
        return complain(str(error))
    report = validate(arguments.file, target)
    return conclude(report, as_json=arguments.json)
