"""Reading the expression behind an operation, for what tracing leaves no trace of."""

import ast
import collections
import contextlib
import functools
import itertools
import linecache
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from jaxguard._core.source import Frame

_OPERATORS: dict[type[ast.AST], Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
}
_CASTS = frozenset({"array", "asarray", "float", "float16", "bfloat16", "float32", "half"})
_SCOPES = (ast.Module, ast.FunctionDef, ast.Lambda)
_UNKNOWN = ast.Pass()
_DEEPEST, _WIDEST = 7, 4


@functools.lru_cache(maxsize=4096)
def span_of(frame: Frame) -> tuple[Any, ...]:
    """The first and last line, and the first and last column, of the expression."""
    code, offset = frame
    return next(itertools.islice(code.co_positions(), offset // 2, None))


def keywords(frame: Frame) -> set[str | None]:
    """The names of the keyword arguments of the call that `frame` had reached."""
    *_, node = _enclosing_nodes(frame) or [_UNKNOWN]
    return {keyword.arg for keyword in node.keywords} if isinstance(node, ast.Call) else set()


@functools.lru_cache(maxsize=4096)
def written_numbers(frame: Frame) -> list[set[float]]:
    """For each operand of the expression that the source tells, the numbers that it may be."""
    *outer, node = _enclosing_nodes(frame) or [_UNKNOWN]
    if not isinstance(node, ast.BinOp | ast.AugAssign | ast.Call):
        return []
    scopes = [scope for scope in outer if isinstance(scope, _SCOPES)]
    operands = (x.value if isinstance(x, ast.keyword) else x for x in ast.iter_child_nodes(node))
    found = (_numbers(operand, scopes, _DEEPEST) for operand in operands)
    return [numbers for numbers in found if not any(map(math.isnan, numbers))]


def _enclosing_nodes(frame: Frame) -> Sequence[ast.AST]:
    """The syntax from the module down to the expression. Empty if there is no source."""
    return _nodes_at("".join(linecache.getlines(frame[0].co_filename)), span_of(frame))


@functools.lru_cache(maxsize=1024)
def _nodes_at(text: str, span: tuple[Any, ...]) -> Sequence[ast.AST]:
    first_line, last_line, start, end = span
    nodes: list[Any] = []
    node: Any = _parse(text) if start is not None else None
    while node is not None:
        nodes.append(node)
        inner = (
            child
            for child in ast.iter_child_nodes(node)
            if isinstance(child, ast.expr | ast.stmt | ast.keyword)
            and (child.lineno, child.col_offset) <= (first_line, start)
            and (child.end_lineno, child.end_col_offset) >= (last_line, end)
        )
        node = next(inner, None)
    return nodes


@functools.lru_cache(maxsize=32)
def _parse(text: str) -> ast.Module | None:
    try:
        return ast.parse(text)
    except SyntaxError:  # The file has changed since it was imported.
        return None


def _numbers(node: ast.AST, scopes: Sequence[ast.AST], depth: int) -> set[float]:
    """NaN stands for any number that the source does not tell."""

    def of(*children: ast.AST) -> set[float]:
        if not depth or len(children) > _WIDEST:
            return {math.nan}
        found = (_numbers(child, scopes, depth - 1) for child in children)
        return set().union(*found)

    match node:
        case ast.Constant(value=int() | float() as number):
            return {float(number)}
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return {-number for number in of(operand)}
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            with contextlib.suppress(ArithmeticError, TypeError):
                pairs = itertools.islice(itertools.product(of(left), of(right)), 16)
                return {float(_OPERATORS[type(op)](*pair)) for pair in pairs}
        case ast.IfExp(body=body, orelse=orelse):
            return of(body, orelse)
        case ast.Call(func=ast.Attribute(value=value, attr="astype")):
            return of(value)
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name), args=[first, *_]):
            return of(first) if name in _CASTS else {math.nan}
        case ast.Name(id=name):
            return of(*_meanings(name, scopes))
        case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str() as name)):
            return of(*_settings(scopes[0]).get(name, [_UNKNOWN]))
    return {math.nan}


def _meanings(name: str, scopes: Sequence[ast.AST]) -> Sequence[ast.AST]:
    """What a variable is assigned, or what its module passes for a parameter."""
    for scope in reversed(scopes):
        assigned = _assignments(scope).get(name, [])
        if isinstance(scope, ast.FunctionDef | ast.Lambda):
            assigned = assigned + _passed(name, scope, scopes[0])
        if assigned:
            return assigned
    return [_UNKNOWN]


def _passed(name: str, function: ast.FunctionDef | ast.Lambda, module: ast.AST) -> list[ast.AST]:
    parameters = function.args
    positional = [parameter.arg for parameter in (*parameters.posonlyargs, *parameters.args)]
    keyword_only = [parameter.arg for parameter in parameters.kwonlyargs]
    if name not in positional + keyword_only:
        return []
    defaults = dict(zip(positional[::-1], parameters.defaults[::-1], strict=False))
    defaults |= {n: d for n, d in zip(keyword_only, parameters.kw_defaults, strict=True) if d}
    passed: list[ast.AST] = []
    for call in _calls(module).get(getattr(function, "name", ""), []):
        given = dict(zip(positional, call.args, strict=False))
        given |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
        passed.append(given.get(name, defaults.get(name, _UNKNOWN)))
    return passed or [defaults.get(name, _UNKNOWN)]


@functools.lru_cache(maxsize=256)
def _assignments(scope: ast.AST) -> dict[str, list[ast.AST]]:
    """What each variable of a module, a function or a class is assigned."""
    assigned = collections.defaultdict(list)
    pending = list(ast.iter_child_nodes(scope))
    for node in pending:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            target, value = (
                node.targets[0] if isinstance(node, ast.Assign) else node.target,
                node.value,
            )
            pairs = zip(
                getattr(target, "elts", [target]), getattr(value, "elts", [value]), strict=False
            )
            for name, meaning in pairs:
                assigned[getattr(name, "id", "")].append(meaning or _UNKNOWN)
        elif not isinstance(node, (*_SCOPES, ast.ClassDef, ast.expr)):
            pending += ast.iter_child_nodes(node)
    return dict(assigned)


@functools.lru_cache(maxsize=32)
def _calls(module: ast.AST) -> dict[str, list[ast.Call]]:
    calls = collections.defaultdict(list)
    for node in ast.walk(module):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            calls[node.func.id].append(node)
    return dict(calls)


@functools.lru_cache(maxsize=32)
def _settings(module: ast.AST) -> dict[str, list[ast.AST]]:
    """What `config.name` or `config["name"]` may be: a class's field, a keyword, a dict's item."""
    settings: dict[str, list[ast.AST]] = collections.defaultdict(list)
    for node in ast.walk(module):
        if isinstance(node, ast.ClassDef):
            for name, values in _assignments(node).items():
                settings[name] += [value for value in values if value is not _UNKNOWN]
        elif isinstance(node, ast.keyword) and node.arg:
            settings[node.arg].append(node.value)
        elif isinstance(node, ast.Dict):
            for key, value in zip(node.keys, node.values, strict=True):
                settings[getattr(key, "value", "")].append(value)
    return dict(settings)
