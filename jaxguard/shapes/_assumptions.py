"""Symbolic sizes of which JAX knows that they meet some conditions.

JAX uses an inequality wherever it helps, but an equality only to rewrite one exact term. So
equalities are built into the sizes: `m == n` gives both one symbol, and `d % 4 == 0` gives `4*q`.
"""

import functools
import math
import re
from collections.abc import Iterator, Sequence

from jax import export

from jaxguard._core.meta import Size
from jaxguard._core.sizes import expression
from jaxguard._core.spec import size_names, symbolic
from jaxguard.shapes._conditions import Condition

_LONGEST_PERIOD = 2**16


class Assumptions:
    """Conditions on the user's names, as a scope and a size in it for each name.

    Args:
        names: Where two are equal, the earlier one stays.
        conditions: What is assumed.
        solvable: Keep `n` whole where `n % m == 0`, since `jax.export` cannot solve `m*q` for `q`.

    Raises:
        ValueError: If JAX sees that the conditions contradict each other, or cannot take one.
    """

    def __init__(
        self, names: Sequence[str], conditions: Sequence[Condition], *, solvable: bool = False
    ) -> None:
        self.names, self.conditions = tuple(names), tuple(conditions)
        self._plain = {name: symbolic(name) for name in names}
        self._quotients: dict[str, str] = {}
        self._multiples: list[str] = []
        for condition in conditions:
            self._substitute_equality(condition, solvable)
        self._substitute_multiples()
        positive = [Condition(name, ">=", "1") for name in names]
        constraints = [text for c in (*conditions, *positive) for text in self._constraints(c)]
        self.scope = _scope(list(dict.fromkeys(constraints)))
        self.sizes = {name: symbolic(str(size), self.scope) for name, size in self._plain.items()}
        self.symbols = size_names(self.sizes.values())

    def proves(self, condition: Condition) -> bool:
        return condition.is_proved(self.sizes)

    def in_user_names(self, size: Size | str) -> Size:
        """A size of this scope, without the quotients, as a spec would hold it."""
        parsed = expression(str(size))
        if not self._quotients.keys() & parsed.names:
            return symbolic(parsed.text)
        texts = {name: self._quotients.get(name, name) for name in parsed.names}
        sizes = {name: symbolic(text, self._naming_scope) for name, text in texts.items()}
        return symbolic(str(parsed.evaluate(sizes)))

    @functools.cached_property
    def _naming_scope(self) -> export.SymbolicScope:
        """Here `4*floordiv(d, 4)` is `d` again."""
        return _scope(self._multiples)

    def _substitute_equality(self, condition: Condition, solvable: bool) -> None:
        if condition.relation != "==":
            return
        left, right = condition.sides(self._plain)
        if solution := solve(left - right, self.names):
            self._substitute(*solution)
        elif (parts := _division(left, right)) and not solvable:
            name, divisor = str(parts[0]), parts[1]
            if name in self.names and size_names([divisor]) and name not in size_names([divisor]):
                self._substitute_multiple(name, divisor, 0)

    def _substitute_multiples(self) -> None:
        """Merge the conditions like `d % 4 == 0` on each name into one step and offset."""
        periodic: dict[str, list[Condition]] = {}
        for condition in self.conditions:
            if condition.relation == "==" and re.fullmatch(r".* % \d+", condition.left):
                left, right = condition.sides(self._plain)
                if len(names := size_names([left, right])) == 1 and names[0] in self.names:
                    periodic.setdefault(names[0], []).append(Condition.of(left, "==", right))
        for name, conditions in periodic.items():
            divisors = re.findall(r", (\d+)\)", " ".join(map(str, conditions)))
            period = min(math.lcm(*map(int, divisors)), _LONGEST_PERIOD)
            sizes = range(1, 4 * period + 1)
            fitting = [n for n in sizes if all(c.holds({name: n}) for c in conditions)]
            if len(fitting) > 1 and fitting == list(
                sizes[fitting[0] - 1 :: fitting[1] - fitting[0]]
            ):
                step = fitting[1] - fitting[0]
                self._substitute_multiple(name, step, fitting[0] - step)

    def _substitute_multiple(self, name: str, step: Size, offset: int) -> None:
        quotient, whole = f"_{name}_parts", symbolic(name) - offset
        self._quotients[quotient] = str(whole // step)
        self._multiples.append(f"{step * (whole // step)} == {whole}")
        self._substitute(name, step * symbolic(quotient) + offset)

    def _substitute(self, name: str, replacement: Size) -> None:
        self._plain = {n: _replaced(size, name, replacement) for n, size in self._plain.items()}

    def _constraints(self, condition: Condition) -> Iterator[str]:
        if condition.is_proved(self._plain):
            return
        left, right = condition.sides(self._plain)
        match condition.relation:
            case "!=":
                yield f"max({left - right}, {right - left}) >= 1"
            case ">":
                yield f"{left} >= {right + 1}"
            case "<":
                yield f"{left} <= {right - 1}"
            case "==" if parts := _division(left, right):
                # A reshape with a -1 divides by the negated size.
                whole, divisor = parts
                yield from (f"mod({whole}, {sign * divisor}) == 0" for sign in (1, -1))
                if size_names([divisor]):  # For a number, JAX adds these itself.
                    yield f"floordiv({whole}, {-divisor}) == {-(whole // divisor)}"
                    yield f"{divisor * (whole // divisor)} == {whole}"
            case "==" if isinstance(left, int):
                yield f"{right} == {left}"
            case relation:
                yield f"{left} {relation} {right}"


def solve(difference: Size, names: Sequence[str]) -> tuple[str, Size] | None:
    """A name and the size that it must have for `difference` to be zero, if one can be read off."""
    solutions = []
    for name in reversed(names):
        if name in expression(str(difference)).linear:
            rest = _replaced(difference, name, 0)
            slope = _replaced(difference, name, 1) - rest
            if isinstance(slope, int) and rest % slope == 0:
                solutions.append((name, -rest // slope))
    return min(solutions, key=lambda solution: str(solution[1]).count("-"), default=None)


def _replaced(size: Size, name: str, replacement: Size) -> Size:
    parsed = expression(str(size))
    return parsed.evaluate({n: replacement if n == name else symbolic(n) for n in parsed.names})


def _division(left: Size, right: Size) -> tuple[Size, Size] | None:
    """The dividend and divisor, if `left == right` says that one divides the other."""
    found = re.fullmatch(r"mod\(([^(),]+), ([^(),-]+)\)", str(left))
    return (symbolic(found[1]), symbolic(found[2])) if found and right == 0 else None


def _scope(constraints: Sequence[str]) -> export.SymbolicScope:
    try:
        return export.SymbolicScope(constraints)
    except NotImplementedError as error:  # Two equalities for one term.
        raise ValueError(str(error)) from None
