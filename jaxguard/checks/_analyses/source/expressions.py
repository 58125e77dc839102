"""Reading the expression behind an operation, for what tracing leaves no trace of.

Only the expression itself is read. Names are not looked up, and comments are ignored.
"""

import ast
import contextlib
import functools
import itertools
import linecache
import operator
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeAlias

from jaxguard._core.versions import Frame

Span: TypeAlias = tuple[Any, ...]
"""An expression's file, its first and last line, and its first and last column."""

_OPERATORS: dict[type[ast.AST], Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
}


def span_of(frame: Frame) -> Span:
    code, offset = frame
    return code.co_filename, *_position(code, offset)


@functools.lru_cache(maxsize=1024)
def _position(code: CodeType, offset: int) -> tuple[Any, ...]:
    # Equal functions of two files have equal code, so the file is no part of what is cached.
    return next(itertools.islice(code.co_positions(), offset // 2, None))


def keywords(frame: Frame) -> set[str | None]:
    """The names of the keyword arguments of the call that `frame` had reached. `**` is `None`."""
    node = _parse(_text(span_of(frame)))
    return {keyword.arg for keyword in node.keywords} if isinstance(node, ast.Call) else set()


def written_numbers(frame: Frame) -> list[float]:
    """The literals, or the arithmetic on literals, that the expression's operands can be."""
    return _operand_numbers(_text(span_of(frame)))


@functools.lru_cache(maxsize=1024)
def _operand_numbers(text: str) -> list[float]:
    match _parse(text):
        case ast.BinOp(left=left, right=right):
            operands = [left, right]
        case ast.AugAssign(value=value):
            operands = [value]
        case ast.Call(args=args, keywords=named):
            operands = [*args, *(keyword.value for keyword in named)]
        case _:
            operands = []
    return [number for operand in operands for number in _numbers(operand)]


def _text(span: Span) -> str:
    file, first, last, start, end = span
    if start is None:  # Python runs without column numbers.
        return ""
    # Columns count bytes.
    lines = [line.encode() for line in linecache.getlines(file)[first - 1 : last]]
    if not lines:
        return ""
    lines[-1] = lines[-1][:end]
    lines[0] = lines[0][start:]
    return b"".join(lines).decode(errors="replace")


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> ast.AST | None:
    """The expression or statement in `text`.

    There is none if the file is missing, or has changed since it was imported.
    """
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.parse(f"({text}\n)", mode="eval").body
    with contextlib.suppress(SyntaxError, ValueError, IndexError):
        return ast.parse(text).body[0]
    return None


def _numbers(operand: ast.AST) -> list[float]:
    """The numbers that `operand` can be, if they are written out."""
    match operand:
        case ast.IfExp(body=body, orelse=orelse):
            first, second = _numbers(body), _numbers(orelse)
            # The traced constant may have come from a side that is not known, or is exactly 0 or 1.
            if not first or not second:
                return []
            both = first + second
            return both if {0, 1}.isdisjoint(both) else []
        case ast.Call(args=[argument, *_]):  # As in `jnp.asarray(1e-8, dtype)`.
            return _numbers(argument)
    number = _number(operand)
    return [] if number is None else [number]


def _number(node: ast.AST) -> float | None:
    """The value of a literal, or of arithmetic on literals such as `1 - 1e-4`."""
    match node:
        case ast.Constant(value=int() | float() as number):
            with contextlib.suppress(OverflowError):
                return float(number)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            positive = _number(operand)
            return None if positive is None else -positive
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            with contextlib.suppress(ArithmeticError, TypeError):  # An operand may be `None`.
                return float(_OPERATORS[type(op)](_number(left), _number(right)))
    return None
