"""Finding the user's own line, among the frames of JAX and other libraries."""

import functools
import inspect
import os
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING

from jaxguard._core.findings import Source

if TYPE_CHECKING:
    from jax.extend.core import JaxprEqn

_LIBRARY_ROOTS = (
    f"{Path(__file__).parents[1]}{os.sep}",
    f"{sysconfig.get_path('stdlib')}{os.sep}",
    "<frozen ",
)
_INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})


@functools.cache
def is_user_file(file: str) -> bool:
    return not file.startswith(_LIBRARY_ROOTS) and _INSTALL_FOLDERS.isdisjoint(Path(file).parts)


def equation_frames(eqn: "JaxprEqn") -> Iterable[tuple[CodeType, int]]:
    """The code and bytecode offset of each frame that made `eqn`, innermost first."""
    recorded = eqn.source_info.traceback
    return zip(*recorded.raw_frames(), strict=True) if recorded else ()


def equation_source(eqn: "JaxprEqn", *enclosing: "JaxprEqn") -> Source | None:
    """The user's line that made `eqn`.

    Pass the equations that enclose it, outermost first. A library's jitted function is traced
    once, so the frames inside it belong to its first caller or stop short of any.
    """
    chain = [*enclosing, eqn]
    for depth, outer in enumerate(enclosing):
        if _is_library_jit(outer):
            chain = chain[: depth + 1]
            break
    for candidate in reversed(chain):
        for code, offset in equation_frames(candidate):
            if is_user_file(code.co_filename):
                return Source(code.co_filename, _line_at(code, offset), code.co_name)
    return None


def caller_source() -> Source | None:
    """The innermost line of the user's code that is running now."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if is_user_file(frame.f_code.co_filename):
            return Source(frame.f_code.co_filename, line, frame.f_code.co_name)
    return None


def _is_library_jit(eqn: "JaxprEqn") -> bool:
    if eqn.primitive.name != "jit":
        return False
    body = eqn.params["jaxpr"].jaxpr
    # Libraries also jit wrappers around the user's function, so only JAX's own count.
    return f"{os.sep}jax{os.sep}_src{os.sep}" in (body.debug_info.func_filename or "")


def _line_at(code: CodeType, offset: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return next(lines, None) or code.co_firstlineno
