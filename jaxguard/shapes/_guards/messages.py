"""The shapes that an error's message shows, for checks whose comparisons cannot be overheard."""

import itertools
import re
from collections.abc import Collection, Iterator

from jaxguard._core.sizes import expression
from jaxguard._core.spec import symbolic
from jaxguard.shapes._sizes.polynomials import Polynomial

_LONGEST_MESSAGE = 4000
_PUNCTUATION = re.compile(r"\w*\(|[\[\]),]")


def shown_shapes(message: str, symbols: Collection[str] = ()) -> list[list[Polynomial | None]]:
    """Each list in brackets that has a size in it. What is no size is `None`."""
    shapes = ([_size(text, symbols) for text in texts] for texts in _lists(message))
    return [shape for shape in shapes if any(shape)]


def differing_sizes(
    message: str, symbols: Collection[str] = ()
) -> Iterator[tuple[Polynomial, Polynomial]]:
    """Where neighbouring shapes differ, or neighbours in a list of sizes that ends the line."""
    headline = message.partition("\n")[0]
    shapes = shown_shapes(headline, symbols) or shown_shapes(message, symbols)
    if not shapes:
        ending = headline.rpartition(": ")[2].rstrip(".")
        shapes = [[size] for sizes in shown_shapes(f"({ending})", symbols) for size in sizes]
    for first, second in itertools.pairwise(shapes):
        if len(first) != len(second):
            continue
        for left, right in zip(first, second, strict=True):
            if left and right and left != right:
                yield left, right


def _lists(message: str) -> Iterator[list[str]]:
    """The items of each pair of brackets, apart from those of a call such as `max(a, b)`."""
    # For each open bracket: whether a function's name precedes it, and where its items start.
    opened: list[tuple[bool, list[int]]] = []
    for mark in _PUNCTUATION.finditer(message[:_LONGEST_MESSAGE]):
        if mark[0].endswith(("(", "[")):
            opened.append((len(mark[0]) > 1, [mark.end()]))
        elif opened:
            is_call, cuts = opened[-1]
            cuts.append(mark.end())
            if mark[0] == ",":
                continue
            opened.pop()
            if not is_call:
                items = (message[start : end - 1] for start, end in itertools.pairwise(cuts))
                yield [item for item in items if item.strip()]


def _size(text: str, symbols: Collection[str]) -> Polynomial | None:
    try:
        is_ours = set(expression(text).names) <= set(symbols)
        return Polynomial.of(symbolic(text)) if is_ours else None
    except (ValueError, ZeroDivisionError):
        return None
