"""Finding the user's own line, among the frames of JAX and other libraries."""

import contextlib
import functools
import importlib.util
import inspect
import os
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any, TypeAlias

from jaxguard._core.findings import Source

if TYPE_CHECKING:
    from jax.extend.core import JaxprEqn

Frame: TypeAlias = tuple[CodeType, int]
"""A function's code, and the bytecode offset that it had reached."""

_LIBRARY_ROOTS = (
    f"{Path(__file__).parents[1]}{os.sep}",
    f"{sysconfig.get_path('stdlib')}{os.sep}",
    "<frozen ",
)
_JAX_ROOTS = tuple(
    f"{folder}{os.sep}"
    for package in ("jax", "jaxlib")
    for folder in getattr(importlib.util.find_spec(package), "submodule_search_locations", ())
)
_INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})


@functools.cache
def is_user_file(file: str) -> bool:
    return not file.startswith(_LIBRARY_ROOTS) and _INSTALL_FOLDERS.isdisjoint(Path(file).parts)


@functools.cache
def is_jax_file(file: str) -> bool:
    """Whether `file` is JAX's, or a part of Python that JAX's calls pass through."""
    return file.startswith(_JAX_ROOTS) or file == contextlib.__file__


def equation_frames(eqn: "JaxprEqn") -> Iterable[Frame]:
    """The frames that made `eqn`, innermost first. They end at the function that was traced."""
    recorded = eqn.source_info.traceback
    return zip(*recorded.raw_frames(), strict=True) if recorded else ()


def equation_source(eqn: "JaxprEqn", *enclosing: "JaxprEqn") -> Source | None:
    """The user's line that made `eqn`.

    Pass the equations that enclose it, outermost first. A library's jitted function is traced
    once, so the frames inside it belong to its first caller or stop short of any.
    """
    chain = [*enclosing, eqn]
    for depth, outer in enumerate(enclosing):
        if is_jax_function(outer):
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
        code = frame.f_code
        is_dataclass_init = (code.co_filename, code.co_name) == ("<string>", "__init__")
        if is_user_file(code.co_filename) and not is_dataclass_init:
            return Source(code.co_filename, line, code.co_name)
    return None


def function_source(fn: Any) -> Source | None:
    """Where the user defined `fn`, under any decorators."""
    code = getattr(inspect.unwrap(fn), "__code__", None)
    if code is None or not is_user_file(code.co_filename):
        return None
    return Source(code.co_filename, code.co_firstlineno, code.co_name)


def is_jax_function(eqn: "JaxprEqn") -> bool:
    """Whether `eqn` calls one of JAX's own jitted functions, such as `jnp.where`."""
    # Other libraries also jit wrappers around the user's function, so only JAX's own count.
    return eqn.primitive.name == "jit" and _is_jax_definition(
        eqn.params["jaxpr"].jaxpr.debug_info.func_src_info or ""
    )


@functools.lru_cache(maxsize=4096)
def _is_jax_definition(name_at_file: str) -> bool:
    place = name_at_file.rpartition(" at ")[2]
    # `pmap` jits a function of JAX's around the user's.
    return is_jax_file(place) and not Path(place).name.startswith("pmap.py")


def _line_at(code: CodeType, offset: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return next(lines, None) or code.co_firstlineno
