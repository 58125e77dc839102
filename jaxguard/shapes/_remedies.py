"""From a comparison that a trace needs to the plainest condition under which JAX proves it."""

import functools
import math
import re
from collections.abc import Iterator, Sequence

from jaxguard._core.meta import Size
from jaxguard._core.spec import size_names, symbolic
from jaxguard.shapes._assumptions import Assumptions, solve
from jaxguard.shapes._conditions import Condition, witness

_SCANNED_SIZES = range(1, 2049)
_PRIMES = (37, 41, 43, 47, 53, 59, 61, 67)
_INNERMOST_CALL = re.compile(r"(floordiv|mod|min|max)\(([^(),]+), ([^(),]+)\)")


def remedy(need: Condition, assumed: Assumptions) -> Condition | None:
    """A condition that gives `need`: an equivalent one if there is one, or else a stronger one."""
    stronger = None
    for candidate in dict.fromkeys(_candidates(need, assumed)):
        conditions = [*assumed.conditions, candidate]
        if proves(assumed.names, conditions, need) and witness(conditions, assumed.names):
            left_out = [*assumed.conditions, need, candidate.negated()]
            if not any(witness(left_out, assumed.names, seed=seed) for seed in (None, 1)):
                return candidate
            stronger = stronger or candidate
    return stronger


def plainest(condition: Condition, assumed: Assumptions) -> Condition:
    """An `!=` as people would write it: `n >= 2` for `n != 1`, and `d % 4` for `mod(d, 4)`."""
    left, right = symbolic(condition.left), symbolic(condition.right)
    if assumed.proves(Condition.of(left, ">=", right)):
        greater = Condition.of(left, ">=", right + 1)
        if "mod(" not in condition.left:
            return remedy(greater, assumed) or greater
    return Condition(re.sub(r"^mod\((\w+), (\w+)\)$", r"\1 % \2", condition.left), "!=", str(right))


def proves(names: Sequence[str], conditions: Sequence[Condition], need: Condition) -> bool:
    try:
        return Assumptions(names, conditions).proves(need)
    except (ValueError, ZeroDivisionError):
        return False


def _candidates(need: Condition, assumed: Assumptions) -> Iterator[Condition]:
    """Guesses, the plainest first. None is used unless JAX proves the need from it."""
    left, right = symbolic(need.left), symbolic(need.right)
    if need.relation == "==":
        left, right = _cancelled(left, right)
        if solution := solve(left - right, assumed.names):
            yield _equality(*solution, assumed.names)
    for name in reversed(need.names):
        yield from _fitted(need, name, assumed)
    for function, first, second in _INNERMOST_CALL.findall(str(need)):
        if function in ("min", "max"):
            yield from (_at_least(first, second), _at_least(second, first))
        else:
            yield _divisible(*_cancelled(symbolic(first), symbolic(second)))
    if need.relation != "==":
        greater, lesser = (left, right) if need.relation[0] == ">" else (right, left)
        yield _at_least(str(greater), str(lesser + (need.relation in "<>")))
    yield from (Condition.of(left, need.relation, right), need)
    if need.relation == "==":
        yield Condition(need.right, "==", need.left)


def _fitted(need: Condition, name: str, assumed: Assumptions) -> Iterator[Condition]:
    """The patterns in the sizes of `name` that meet the need, while the others stand still."""
    others = {other: _PRIMES[i % len(_PRIMES)] for i, other in enumerate(need.names)}
    tests = [need, *(c for c in assumed.conditions if c.names == (name,) and "%" in c.left)]
    sizes = [n for n in _SCANNED_SIZES if all(c.holds(others | {name: n}) for c in tests)]
    if len(sizes) == 1:
        yield Condition.of(name, "==", sizes[0])
    elif sizes:
        step = math.gcd(*(size - sizes[0] for size in sizes))
        yield from (Condition.of(name, ">=", sizes[0]), Condition.of(name, "<=", sizes[-1]))
        yield Condition.of(f"{name} % {step}", "==", sizes[0] % step)
        yield Condition.of(name, ">=", max(set(_SCANNED_SIZES) - set(sizes), default=0) + 1)


def _cancelled(first: Size, second: Size) -> tuple[Size, Size]:
    """Both sizes without the factors that they share."""
    numbers = [int(number) for number in re.findall(r"\b\d+", f"{first} {second}")]
    common = {math.gcd(a, b) for a in numbers for b in numbers} - {0}
    for factor in [*map(symbolic, size_names([first, second])), *sorted(common, reverse=True)]:
        if first % factor == 0 and second % factor == 0:
            first, second = first // factor, second // factor
    return first, second


def _equality(name: str, size: Size, names: Sequence[str]) -> Condition:
    is_earlier_name = str(size) in names[: names.index(name)]
    return Condition.of(size, "==", name) if is_earlier_name else Condition.of(name, "==", size)


def _at_least(greater: str, lesser: str) -> Condition:
    if greater.isdigit():
        return Condition(lesser, "<=", greater)
    return Condition(greater, ">=", lesser)


def _divisible(whole: Size, divisor: Size) -> Condition:
    bracketed = functools.partial(re.sub, r"^(.*\W.*)$", r"(\1)")
    divisor = -divisor if str(divisor).startswith("-") else divisor
    return Condition(f"{bracketed(str(whole))} % {bracketed(str(divisor))}", "==", "0")
