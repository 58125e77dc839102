"""The `jaxguard` command.

Each subcommand is a module with `add_arguments(parser)` and `run(arguments) -> int`. Exit codes:
0 for a pass, 1 for findings, 2 for a call or an input that cannot be used.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from jaxguard._core.errors import GuardError
from jaxguard.cli._output import INTERRUPTED, UNUSABLE, complain

_COMMANDS = {
    "run": "run a script and check every step that it jits",
    "report": "print the audit of a recorded run",
    "diff": "compare a recorded run with a baseline",
    "validate": "check a TOSA graph against the specification",
}
_PIPE_CLOSED = 141  # As a shell reports the end by SIGPIPE.


def main(argv: Sequence[str] | None = None) -> int:
    """Without `argv`, the command is all that this process does."""
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv, owns_process=argv is None)
    except KeyboardInterrupt:
        return complain("interrupted", INTERRUPTED)
    except BrokenPipeError:  # Whoever read the output, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # For the flush at exit.
        return _PIPE_CLOSED
    except GuardError as error:
        print(error, file=sys.stderr)
        return UNUSABLE
    except OSError as error:
        reason = error.strerror or str(error)
        return complain(f"{error.filename}: {reason}" if error.filename else reason)
    except ModuleNotFoundError as error:
        return complain(str(error))


def _dispatch(argv: Sequence[str], *, owns_process: bool) -> int:
    parser = argparse.ArgumentParser(prog="jaxguard", description="Find silent faults in JAX code.")
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="print the version")
    parser.set_defaults(owns_process=owns_process)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:  # Load only the one that is called: some take a second to import.
            module = importlib.import_module(f"jaxguard.cli._{name}")
            module.add_arguments(command)
    arguments = parser.parse_args(argv)
    return int(module.run(arguments))


class _PrintVersion(argparse.Action):
    """argparse's own action needs the version in advance, and to look it up slows every start."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"jaxguard {version('jaxguard')}, JAX {version('jax')}")
        parser.exit()
