"""What the frame that compares two sizes tells of that comparison."""

import ast
import dis
import functools
import itertools
import linecache
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxguard._core.files import is_user_file
from jaxguard._core.findings import Source
from jaxguard._core.meta import Size

Site: TypeAlias = tuple[tuple[CodeType, int], ...]
"""A comparison in the code, with the calls that lead to it, innermost first."""

# These are written for symbolic sizes: where they ask, the path for "no" serves every size.
_SIZE_AWARE = frozenset({"jax", "jaxlib", "jaxguard", "numpy", "opt_einsum"})
_DEEPEST_HELPER = 5
# What may be evaluated a second time, since it only looks things up.
_LOOKUPS = (ast.Name, ast.Attribute, ast.Subscript, ast.Slice, ast.Constant, ast.Tuple, ast.Starred)
_ARITHMETIC = (ast.UnaryOp, ast.BinOp, ast.unaryop, ast.operator, ast.expr_context)
_SHAPE_FUNCTIONS = (jnp.shape, np.shape, tuple)


def user_line(frames: Iterator[tuple[FrameType, int]]) -> Source | None:
    """The first of these lines that is the user's."""
    for frame, line in frames:
        if is_user_file(frame.f_code.co_filename) and not is_size_aware(frame):
            return Source(frame.f_code.co_filename, line, frame.f_code.co_name)
    return None


def is_size_aware(frame: FrameType) -> bool:
    """Whether the frame's code is written for symbolic sizes, so that its comparisons are safe."""
    # By module, since the methods that `dataclass` writes have no file.
    return _is_size_aware_module(frame.f_globals.get("__name__", ""), frame.f_code.co_filename)


@functools.lru_cache(maxsize=1024)
def _is_size_aware_module(module: str, file: str) -> bool:
    package = module.partition(".")[0]
    return package in _SIZE_AWARE or (package in sys.stdlib_module_names and not is_user_file(file))


def callers(frame: FrameType | None) -> tuple[list[FrameType], Site]:
    """The innermost few frames, and where each of them is now."""
    frames: list[FrameType] = []
    while frame is not None and len(frames) < _DEEPEST_HELPER:
        frames.append(frame)
        frame = frame.f_back
    return frames, tuple([(each.f_code, each.f_lasti) for each in frames])


def has_raised(code: CodeType, place: int) -> bool:
    """Whether the instruction at which a frame ended is a `raise` or an `assert`."""
    return dis.opname[code.co_code[place]] == "RAISE_VARARGS"


def numbers_in_sets(frame: FrameType) -> list[int]:
    """The numbers in the function's set literals, as in `n in {1, 3}`."""
    sets = (constant for constant in frame.f_code.co_consts if isinstance(constant, frozenset))
    return sorted(item for items in sets for item in items if type(item) is int)


def compared_alongside(frame: FrameType, size: Size) -> list[tuple[Any, Any]]:
    """All pairs of entries, if the frame compares two shapes and has got as far as `size`.

    Python stops at the first pair that differs. A residual block asks `x.shape != y.shape`, and is
    heard to ask about the heights, though the channels settle it at any size.
    """
    operands = _compared_operands(frame.f_code, frame.f_lasti)
    if operands is None:
        return []
    sides, functions = operands
    try:
        scope = frame.f_globals, dict(frame.f_locals)
        if any(eval(function, *scope) not in _SHAPE_FUNCTIONS for function in functions):
            return []
        left, right = eval(sides, *scope)
    except Exception:  # The file has changed since it was imported.
        return []
    if not isinstance(left, tuple) or not isinstance(right, tuple):
        return []
    if not any(entry is size for entry in (*left, *right)):
        return []
    return list(itertools.zip_longest(left, right))


@functools.lru_cache(maxsize=1024)
def _compared_operands(code: CodeType, place: int) -> tuple[CodeType, list[CodeType]] | None:
    """Code for the two sides of the `==` or `!=` at that place, and for the functions they call."""
    first, last, start, end = next(itertools.islice(code.co_positions(), place // 2, None))
    if first is None or last is None:
        return None
    # Columns count bytes.
    lines = [line.encode() for line in linecache.getlines(code.co_filename)[first - 1 : last]]
    text = b"".join([*lines[:-1], *(line[:end] for line in lines[-1:])])[start:]
    try:
        node = ast.parse(b"(%s)" % text, mode="eval").body
    except (SyntaxError, ValueError):
        return None
    match node:
        case ast.Compare(left, [ast.Eq() | ast.NotEq()], [right]):
            sides = ast.Tuple([left, right], ast.Load())
        case _:
            return None
    parts = list(ast.walk(sides))
    if not all(isinstance(part, (*_LOOKUPS, *_ARITHMETIC, ast.Call)) for part in parts):
        return None
    return _compiled(sides), [_compiled(part.func) for part in parts if isinstance(part, ast.Call)]


def _compiled(node: ast.expr) -> CodeType:
    return compile(ast.fix_missing_locations(ast.Expression(node)), "<shapes>", "eval")
