"""jaxtyping's notation for axes."""

import dataclasses
import functools
import re

from jaxguard._core.meta import Size
from jaxguard._core.sizes import Expression, expression, malformed, split_axes

_AXIS = re.compile(r"(?P<modifiers>[#*?_]*)(?:\w+=)?(?P<size>.*)", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class AxisWord:
    """One word of a contract.

    Attributes:
        size: `None` for `_` and `...`, which take anything.
        variadic: `*name` and `...` stand for any number of axes.
        broadcasts: `#name` may also be 1.
        per_leaf: `?name` has a value for each leaf, which trees of one structure share.
    """

    size: Expression | None
    variadic: bool = False
    broadcasts: bool = False
    per_leaf: bool = False


@functools.lru_cache(maxsize=1024)
def parse_axes(text: str) -> tuple[AxisWord, ...]:
    axes: list[AxisWord] = []
    for word in split_axes(text):
        try:
            axes.append(_axis(word[0]))
            if sum(axis.variadic for axis in axes) > 1:
                raise ValueError("only one axis may be `...` or start with `*`")
        except ValueError as problem:
            raise malformed(word, problem) from None
    return tuple(axes)


def _axis(word: str) -> AxisWord:
    if word == "...":
        return AxisWord(None, variadic=True)
    parts = _AXIS.fullmatch(word)
    assert parts is not None
    modifiers = parts["modifiers"]
    if "_" in modifiers:
        return AxisWord(None, variadic="*" in modifiers)
    if len(set(modifiers)) < len(modifiers):
        raise ValueError("each of #, * and ? may be used once")
    if {"*", "?"} & set(modifiers) and not parts["size"].isidentifier():
        raise ValueError("* and ? must be followed by a name")
    return AxisWord(expression(parts["size"]), "*" in modifiers, "#" in modifiers, "?" in modifiers)


def line_up(
    axes: tuple[AxisWord, ...], shape: tuple[Size, ...]
) -> list[tuple[AxisWord, int, tuple[Size, ...]]] | None:
    """Each word with the index of its first axis and its sizes. `None` if the rank is wrong."""
    spare = len(shape) - sum(not axis.variadic for axis in axes)
    if spare < 0 or (spare > 0 and not any(axis.variadic for axis in axes)):
        return None
    lined_up, start = [], 0
    for axis in axes:
        end = start + (spare if axis.variadic else 1)
        lined_up.append((axis, start, shape[start:end]))
        start = end
    return lined_up
