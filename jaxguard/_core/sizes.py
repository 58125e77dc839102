"""Sizes written as text, such as `3*heads`, and the values that real shapes give their names.

An expression is only ever evaluated, on integers or on JAX's symbolic sizes. JAX does the algebra.
"""

import ast
import bisect
import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import jax

from jaxguard._core.meta import Size

Place = TypeVar("Place")
_Evaluator: TypeAlias = Callable[[Mapping[str, Size]], Size]

_LONGEST_TEXT = 500
_HIGHEST_POWER = 8
_NAME = re.compile(r"\b[^\W\d]\w*\b(?!\()")
_FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": jax.core.max_dim,
    "min": jax.core.min_dim,
}
_RING: dict[type, Callable[[Size, Size], Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}
_OPERATORS = _RING | {ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod}


@dataclasses.dataclass(frozen=True)
class Expression:
    """A parsed size.

    Attributes:
        text: As it was written.
        names: In the order of their first use.
        linear: The names that occur once, and only in sums and products.
        evaluate: The size, given a value for each name.
    """

    text: str
    names: tuple[str, ...]
    linear: frozenset[str]
    evaluate: _Evaluator = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=4096)
def expression(text: str) -> Expression:
    """Parse a size as people write it or as JAX prints it, or raise `ValueError`.

    >>> expression("(in + 1)//2 + max(n, 3)^2").evaluate({"in": 5, "n": 2})
    12
    """
    if len(text) > _LONGEST_TEXT:
        raise ValueError(f"a size may have at most {_LONGEST_TEXT} characters")
    if stray := re.search(r"[^\w\s+\-*/%^(),]", text):
        raise ValueError(f"{stray[0]!r} cannot be part of a size")
    used = _NAME.findall(text)
    if reserved := _FUNCTIONS.keys() & used:
        raise ValueError(f"{reserved.pop()!r} is a function of two sizes, and cannot name one")
    # Names are quoted, so that Python's keywords can be names too.
    source = _NAME.sub(lambda name: repr(name[0]), text).replace("^", "**").strip()
    try:
        tree = ast.parse(source, mode="eval").body
    except SyntaxError:
        raise ValueError("it is not a number, a name or a complete expression") from None
    linear = frozenset(name for name in _linear_names(tree) if used.count(name) == 1)
    return Expression(text, tuple(dict.fromkeys(used)), linear, _evaluator(tree, used))


def _evaluator(node: ast.expr, names: list[str]) -> _Evaluator:
    def applied(function: Callable[[Size, Size], Size], *operands: ast.expr) -> _Evaluator:
        left, right = (_evaluator(operand, names) for operand in operands)
        return lambda values: function(left(values), right(values))

    match node:
        case ast.Constant(int(number)):
            return lambda _: number
        case ast.Constant(str(name)) if name in names:
            return operator.itemgetter(name)
        case ast.UnaryOp(ast.USub(), operand) if not isinstance(operand, ast.UnaryOp):
            return applied(operator.sub, ast.Constant(0), operand)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return applied(_OPERATORS[type(op)], left, right)
        case ast.BinOp(base, ast.Pow(), ast.Constant(int(power)) as exponent) if (
            power <= _HIGHEST_POWER and "**" not in ast.unparse(base)
        ):
            return applied(operator.pow, base, exponent)
        case ast.Call(ast.Name(function), [left, right]) if function in _FUNCTIONS:
            return applied(_FUNCTIONS[function], left, right)
    raise ValueError("a size is made of integers, names, + - * // %, small powers, min and max")


def _linear_names(node: ast.expr) -> Iterator[str]:
    match node:
        case ast.Constant(str(name)):
            yield name
        case ast.UnaryOp(_, operand):
            yield from _linear_names(operand)
        case ast.BinOp(left, op, right) if type(op) in _RING:
            yield from (*_linear_names(left), *_linear_names(right))


class Claim(NamedTuple, Generic[Place]):
    """That the axis at `place`, which has `size`, is described by `declared`."""

    declared: Expression
    size: Size
    place: Place


class Bindings(Generic[Place]):
    """The value of each name, taken from the first claim that settles it.

    Attributes:
        values: By name.
        origins: The claim that gave each name its value.
        broken: The claims that cannot hold, given the earlier ones.
    """

    def __init__(self, lowest: int) -> None:
        self.values: dict[str, Size] = {}
        self.origins: dict[str, Claim[Place]] = {}
        self.broken: list[Claim[Place]] = []
        self._lowest = lowest
        self._waiting: list[Claim[Place]] = []

    def add(self, claim: Claim[Place]) -> None:
        """Check a claim, now or as soon as enough of its names have values."""
        unknown = self._unknown(claim)
        if not unknown:
            if self.declared_size(claim) != claim.size:
                self.broken.append(claim)
        elif len(unknown) == 1 and unknown[0] in claim.declared.linear:
            self._solve(claim, unknown[0])
        else:
            self._waiting.append(claim)

    def complete(self, lowest: Mapping[str, int]) -> None:
        """Choose values for names that no claim settles, such as those of a lone `h*w`."""
        while self._waiting:
            claim = self._waiting[0]
            name, *others = self._unknown(claim)
            choices = range(lowest.get(name, self._lowest), 2**48)
            size_at = functools.partial(self._size_at, claim, name)
            index = 0 if others else bisect.bisect_left(choices, claim.size, key=size_at)
            self._bind(name, choices.start + index, claim)

    def declared_size(self, claim: Claim[Place]) -> Size | None:
        """What the claim's expression comes to, or `None` if it has no value."""
        try:
            return claim.declared.evaluate(self.values)
        except (KeyError, ZeroDivisionError):
            return None

    def explain(self, claim: Claim[Place]) -> str:
        """How a broken claim fails, as the end of a sentence about its axis."""
        text, declared = claim.declared.text, self.declared_size(claim)
        if not claim.declared.names:
            return f"is {claim.size}, not {text}"
        if declared is None:
            return f"is {claim.size}, which {text} cannot be"
        return f"is {claim.size}, but {text} is {declared}"

    def _unknown(self, claim: Claim[Place]) -> list[str]:
        return [name for name in claim.declared.names if name not in self.values]

    def _size_at(self, claim: Claim[Place], name: str, value: int) -> Any:
        return claim.declared.evaluate({**self.values, name: value})

    def _solve(self, claim: Claim[Place], name: str) -> None:
        offset = self._size_at(claim, name, 0)
        slope = self._size_at(claim, name, 1) - offset
        if isinstance(slope, int) and slope == 0:  # An empty axis times anything.
            self._waiting.append(claim)
            return
        value, remainder = divmod(claim.size - offset, slope)
        if remainder != 0 or (isinstance(value, int) and value < self._lowest):
            self.broken.append(claim)
        else:
            self._bind(name, value, claim)

    def _bind(self, name: str, value: Size, origin: Claim[Place]) -> None:
        self.values[name], self.origins[name] = value, origin
        waiting, self._waiting = self._waiting, []
        for claim in waiting:
            self.add(claim)


def split_axes(text: str) -> list[re.Match[str]]:
    """The axes of a spec or a contract. Spaces part them, except within brackets."""
    if not isinstance(text, str):
        raise TypeError(f"axes are a string such as 'batch time 8', not {type(text).__name__}")
    return list(re.finditer(r"(?:\((?:[^()]|\([^()]*\))*\)|\S)+", text))


def malformed(axis: re.Match[str], problem: object) -> ValueError:
    """An error that underlines `axis`, one of the results of `split_axes`."""
    if "," in re.sub(r"\(.*\)", "", axis[0]):
        problem = "axes are parted by spaces, not commas"
    shown = "".join(c if c.isprintable() else " " for c in axis.string)
    underline = " " * axis.start() + "^" * len(axis[0])
    return ValueError(f"cannot read the axis {axis[0]!r}: {problem}\n  {shown}\n  {underline}")
