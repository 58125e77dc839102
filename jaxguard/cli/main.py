"""The `jaxguard` command.

Each subcommand is a module with `add_arguments(parser)` and `run(arguments) -> int`. Exit codes:
0 for a pass, 1 for findings, 2 for a call or an input that cannot be used.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

from jaxguard._core.errors import GuardError
from jaxguard._core.rendering import printable

_COMMANDS = {
    "run": "run a script and check every step that it jits",
    "report": "print the audit of a recorded run",
    "diff": "compare a recorded run with a baseline",
    "validate": "check a TOSA graph against the specification",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="jaxguard", description="Find silent faults in JAX code.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:  # Load only the one that is called: some take a second to import.
            module = importlib.import_module(f"jaxguard.cli.{name}")
            module.add_arguments(command)
    arguments = parser.parse_args(argv)
    try:
        return int(module.run(arguments))
    except KeyboardInterrupt:
        print("jaxguard: interrupted", file=sys.stderr)
        return 130
    except GuardError as error:
        print(error, file=sys.stderr)
    except (OSError, ModuleNotFoundError) as error:
        print(f"jaxguard: {printable(str(error))}", file=sys.stderr)
    return 2
