"""Running a script or a module as `python` would, and living to tell how it ended.

`runpy` puts `__main__` and `sys.argv` back when the last line has run. But threads and `atexit`
functions go on from there, and one that pickles a checkpoint needs the script's classes.
"""

import atexit
import builtins
import contextlib
import importlib.machinery
import importlib.util
import os
import signal
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxguard.cli._output import INTERRUPTED, complain

_TERMINATED = 128 + signal.SIGTERM


class NoScriptError(Exception):
    """There is nothing to run."""


def execute(name: str, arguments: Sequence[str], *, is_module: bool) -> BaseException | None:
    """Run it as `__main__`, and return what ended it early."""
    sys.argv = [name, *arguments]
    if not sys.flags.safe_path:  # Then the first entry is the one that Python added for us.
        sys.path[0] = str(Path.cwd() if is_module else Path(name).resolve().parent)
    source = None if is_module else _read_script(Path(name))
    _exit_on_sigterm()
    try:
        main = _module_main(name) if is_module else _script_main(Path(name))
        loader: Any = main.__loader__
        code = (
            loader.get_code(main.__name__)
            if source is None
            else loader.source_to_code(source, main.__file__)
        )
        vars(main).update(__name__="__main__", __builtins__=builtins)
        sys.modules["__main__"] = main
        exec(code, vars(main))
    except NoScriptError:
        raise
    except BaseException as failure:  # The findings up to here are worth having, after Ctrl-C too.
        return failure
    return None


def finish() -> None:
    """Wait for the script's threads and run its `atexit` functions, as Python does when it ends.

    They may still jit and print. `multiprocessing` ends its workers with the same two calls.
    """
    with contextlib.suppress(KeyboardInterrupt, SystemExit):  # Either one ends the waiting.
        threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def exit_code(failure: BaseException | None) -> int:
    """Print what Python would for this ending, and give its exit code."""
    if failure is None:
        return 0
    if isinstance(failure, KeyboardInterrupt):
        return complain("interrupted", INTERRUPTED)
    if isinstance(failure, SystemExit):
        if failure.code is None or isinstance(failure.code, int):
            return failure.code or 0
        print(failure.code, file=sys.stderr)
        return 1
    frames = failure.__traceback__
    while frames and frames.tb_frame.f_code.co_name != "<module>":
        frames = frames.tb_next
    sys.excepthook(type(failure), failure.with_traceback(frames), frames)
    return 1


def _read_script(path: Path) -> bytes:
    if path.suffix == ".ipynb":  # JSON can pass for Python, and then does nothing.
        raise NoScriptError(f"{path} is a notebook: export it as a script, or use jg.jit in it")
    return path.read_bytes()


def _script_main(path: Path) -> ModuleType:
    main = ModuleType("__main__")
    main.__file__ = str(path.absolute())
    main.__loader__ = importlib.machinery.SourceFileLoader("__main__", main.__file__)
    return main


def _module_main(name: str) -> ModuleType:
    try:
        spec = importlib.util.find_spec(name)
    except ImportError as error:
        if error.name and not f"{name}.".startswith(f"{error.name}."):
            raise  # An import of the package's own failed.
        spec = None
    if spec is None:
        raise NoScriptError(f"there is no module named {name}")
    if spec.submodule_search_locations is not None:
        return _module_main(f"{name}.__main__")
    sys.argv[0] = spec.origin or name
    return importlib.util.module_from_spec(spec)


def _exit_on_sigterm() -> None:
    """`timeout` and job schedulers end a run so. A second signal ends it at once."""
    own_process = os.getpid()

    def leave(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if os.getpid() != own_process:  # A forked worker, which has no report to give.
            signal.raise_signal(signal.SIGTERM)
        raise SystemExit(_TERMINATED)

    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, leave)
