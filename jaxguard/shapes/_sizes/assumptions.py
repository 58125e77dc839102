"""Symbolic sizes that are known to meet some conditions.

JAX uses an inequality wherever it helps, but an equality only to rewrite one exact term. So
equalities are built into the sizes: `m == n` gives both one symbol, and `d % 4 == 0` gives `4*q`.
JAX is also slow and unsure on nested quotients, so its scope asks `Admitted` about those.
"""

import functools
import math
from collections.abc import Iterator, Sequence

from jax import export
from jax.extend.core import InconclusiveDimensionOperation

from jaxguard._core.meta import Size
from jaxguard._core.versions.sizes import Bounds, advised_scope
from jaxguard.shapes._sizes.conditions import RELATIONS, Condition
from jaxguard.shapes._sizes.periods import Admitted, is_periodic, is_remainder
from jaxguard.shapes._sizes.polynomials import (
    ZERO,
    Applied,
    Factor,
    Polynomial,
    Product,
    applied,
    total,
    without,
)


class Contradiction(ValueError):
    """No sizes meet the conditions."""


class Assumptions:
    """Conditions on the user's names, as a size for each name in terms of free symbols.

    Args:
        names: Where two are equal, the earlier one stays.
        conditions: What is assumed.
        for_export: Have the scope state every condition, for `jax.export` to check at each call.
            It keeps `n` whole where `n % m == 0`, since that cannot solve `m*q` for `q`.

    Attributes:
        values: Each name in terms of the symbols, which are names and quotients of names.
        remaining: What the symbols must still meet.
        admitted: The values of each symbol that meet the conditions on it alone.

    Raises:
        Contradiction: If it shows that the conditions exclude each other.
    """

    def __init__(
        self, names: Sequence[str], conditions: Sequence[Condition], *, for_export: bool = False
    ) -> None:
        self.names, self.conditions = tuple(names), tuple(conditions)
        self.values = {name: Polynomial.of(name) for name in names}
        self.remaining = [*conditions]
        self._for_export = for_export
        self._quotients: dict[str, tuple[Polynomial, Polynomial]] = {}
        self._proved: dict[Condition, bool] = {}
        self._factors: dict[Applied, Polynomial] = {}
        self._products: list[tuple[Product, int, Polynomial]] = []
        self._group_by_symbol()
        while self._substitute_equality() or self._substitute_multiple():
            self._group_by_symbol()
        self._products = [rule for c in self._joint_conditions() if (rule := self._product_rule(c))]

    def given(self, *conditions: Condition) -> "Assumptions":
        return Assumptions(self.names, (*self.conditions, *conditions))

    @functools.cached_property
    def scope(self) -> export.SymbolicScope:
        constraints = list(dict.fromkeys(self._constraints()))
        try:
            return advised_scope(constraints, self._rewrite, self._bounds)
        except (ValueError, NotImplementedError) as error:  # Or two equalities for one term.
            raise Contradiction(str(error)) from None

    @functools.cached_property
    def sizes(self) -> dict[str, Size]:
        """JAX's symbolic size for each of the user's names, to trace with."""
        return {name: value.to_size(self.scope) for name, value in self.values.items()}

    def proves(self, condition: Condition) -> bool:
        """Whether a condition on the user's names follows."""
        return self.proves_of_symbols(condition.map(lambda side: side.replace(self.values)))

    def proves_of_symbols(self, condition: Condition) -> bool:
        if condition not in self._proved:
            difference = self.simplified(condition.difference)
            self._proved[condition] = self._proves_sign(difference, condition.relation)
        return self._proved[condition]

    def simplified(self, size: Polynomial) -> Polynomial:
        """A size in the symbols, with each factor in its simplest form."""
        result = self._simplest_factors(size)
        for factors, multiple, replacement in self._products:
            for product, count in result.terms:
                rest = without(product, factors)
                if rest is not None and count % multiple == 0:
                    result += total([(rest, count // multiple)]) * replacement
                    result -= total([(product, count)])
        return result

    def in_user_names(self, size: Polynomial | Size) -> Polynomial:
        """A size in the symbols, written in the user's names: `q` becomes `d//4` again."""
        size = Polynomial.of(size)
        if self._quotients.keys().isdisjoint(size.names):
            return size
        return sum((self._term_in_user_names(*term) for term in size.terms), ZERO)

    def _term_in_user_names(self, product: Product, count: int) -> Polynomial:
        for index, factor in enumerate(product):
            if isinstance(factor, str) and factor in self._quotients:
                whole, step = self._quotients[factor]
                rest = total([(product[:index] + product[index + 1 :], count)])
                # Where `h` is `8*q`, `4*q` reads better as `h//2` than as `4*(h//8)`.
                common = math.gcd(count, step.content)
                rest, step = rest // common, step // common
                if len(step.terms) == 1 and (cancelled := rest.divided_by(*step.terms[0])):
                    rest, step = cancelled, Polynomial.of(1)
                return self.in_user_names(rest) * self.in_user_names(whole // step)
        return math.prod(map(self._factor_in_user_names, product), start=Polynomial.of(count))

    def _factor_in_user_names(self, factor: Factor) -> Polynomial:
        if isinstance(factor, str):
            return Polynomial.of(factor)
        return applied(factor.function, *map(self.in_user_names, (factor.left, factor.right)))

    def _group_by_symbol(self) -> None:
        """Sort the conditions on a single symbol into `admitted`, and drop those on none."""
        if any(not c.names and not c.holds({}) for c in self.remaining):
            raise Contradiction("the conditions exclude each other")
        if any(c.relation == "==" and _is_never_zero(c.difference) for c in self.remaining):
            raise Contradiction("no whole numbers meet the conditions")
        self.remaining = list(dict.fromkeys(c for c in self.remaining if c.names))
        symbols = dict.fromkeys(name for value in self.values.values() for name in value.names)
        periodic = list(filter(is_periodic, self.remaining))
        self.admitted = {
            symbol: Admitted(symbol, tuple(c for c in periodic if c.names == (symbol,)))
            for symbol in symbols
        }

    def _joint_conditions(self) -> list[Condition]:
        """The conditions that `admitted` cannot hold, such as those on several symbols."""
        return [c.map(self._simplest_factors) for c in self.remaining if not is_periodic(c)]

    def _simplest_factors(self, size: Polynomial) -> Polynomial:
        factors = {factor for product, _ in size.terms for factor in product}
        if all(self._simplest_factor(factor).lone_factor == factor for factor in factors):
            return size
        terms = (
            math.prod(map(self._simplest_factor, product), start=Polynomial.of(count))
            for product, count in size.terms
        )
        return sum(terms, ZERO)

    def _substitute_equality(self) -> bool:
        """Build one equality into the sizes. The result is whether there was one to build in."""
        for condition in self.remaining:
            if condition.relation != "==":
                continue
            if solution := solve(condition.difference, self.names):
                self._substitute(*solution)
                return True
            parts = _division(condition)
            if parts is None or self._for_export:
                continue
            # `d % heads == 0` makes `d` a multiple of `heads`.
            whole, divisor = parts
            name = whole.lone_factor
            if name in self.names and divisor.names and name not in divisor.names:
                self._substitute_quotient(str(name), divisor, 0)
                return True
        return False

    def _substitute_multiple(self) -> bool:
        """Replace one symbol by its only value, or by `step*q + offset` if its values fit that."""
        for symbol, admitted in self.admitted.items():
            values = admitted.values() if admitted.conditions else None
            if values is None:
                continue
            if not len(values):
                raise Contradiction(f"no value of {symbol} is left")
            step = math.gcd(*(values - values[0]))
            if step == 0:
                self._substitute(symbol, Polynomial.of(values[0]))
                return True
            if step > 1:
                # The quotient is at least 1, like any symbol, so the offset must not be positive.
                offset = -(-values[0] % step)
                self._substitute_quotient(symbol, Polynomial.of(step), offset)
                return True
        return False

    def _substitute_quotient(self, symbol: str, step: Polynomial, offset: int) -> None:
        quotient = f"_{symbol}_parts"
        self._quotients[quotient] = Polynomial.of(symbol) - offset, step
        self._substitute(symbol, step * Polynomial.of(quotient) + offset)

    def _substitute(self, symbol: str, replacement: Polynomial) -> None:
        def replaced(size: Polynomial) -> Polynomial:
            return size.replace({symbol: replacement})

        try:
            self.values = {name: replaced(value) for name, value in self.values.items()}
            conditions = [condition.map(replaced) for condition in self.remaining]
        except ZeroDivisionError:
            raise Contradiction("a size is divided by zero") from None
        conditions.append(Condition.of(replacement, ">=", 1))
        self.remaining = [
            Condition.of(c.difference, c.relation, 0) if c.difference.is_number else c
            for c in conditions
        ]

    @staticmethod
    def _product_rule(condition: Condition) -> tuple[Product, int, Polynomial] | None:
        """An equality such as `(h//2)*(w//2) == 196`, as a term and what replaces that."""
        if condition.relation != "==" or _division(condition):
            return None
        difference = condition.tidied().difference
        # A rule whose right side held its own term would be applied for ever.
        functions = (factor for factor in difference.factors() if isinstance(factor, Applied))
        nested = [term for f in functions for term, _ in (*f.left.terms, *f.right.terms)]
        for product, count in difference.terms:
            if product and all(without(term, product) is None for term in nested):
                return product, count, total([(product, count)]) - difference
        return None

    def _simplest_factor(self, factor: Factor) -> Polynomial:
        if isinstance(factor, str):
            return Polynomial.of(factor)
        if factor not in self._factors:
            operands = map(self._simplest_factors, (factor.left, factor.right))
            size = applied(factor.function, *operands)
            admitted = self._admitted_for(size)
            self._factors[factor] = _simplest(admitted, size) if admitted else size
        return self._factors[factor]

    def _admitted_for(self, size: Polynomial) -> Admitted | None:
        # `jax.export` adds symbols of its own to the scope, of which nothing is known.
        return self.admitted.get(size.names[0]) if len(size.names) == 1 else None

    def _proves_sign(self, size: Polynomial, relation: str) -> bool:
        """Whether `size` stands in that relation to zero at all admitted sizes."""
        condition = Condition(size, relation, ZERO)
        if size.is_number:
            return bool(condition.holds({}))
        admitted = self._admitted_for(size)
        verdict = admitted.always(condition) if admitted else None
        if verdict:
            return True
        # A counterexample settles it, unless a limit that other symbols set may exclude that.
        if verdict is False and size.names[0] not in self._entangled:
            return False
        if relation == "!=":  # JAX calls unequal whatever it cannot prove equal.
            return _is_never_zero(size) or any(self._proves_sign(size, side) for side in "><")
        try:
            return bool(RELATIONS[relation](size.to_size(self.scope), 0))
        except (InconclusiveDimensionOperation, ValueError):  # Or it meets a contradiction.
            return False

    def _rewrite(self, term: Size) -> Size | None:
        """For JAX's scope: a simpler form of `term`, if there is one."""
        size = Polynomial.of(term)
        if not self.admitted.keys() >= set(size.names):
            return None
        simplified = self.simplified(size)
        return None if simplified == size else simplified.to_size(self.scope)

    def _bounds(self, size: Size) -> Bounds | None:
        """For JAX's scope: the least and greatest value, and whether those are the tightest."""
        polynomial = Polynomial.of(size)
        admitted = self._admitted_for(polynomial)
        if admitted is None or (bounds := admitted.bounds(polynomial)) is None:
            return None
        return (*bounds, admitted.name not in self._entangled)

    @functools.cached_property
    def _entangled(self) -> set[str]:
        """The symbols that others put limits on, which only JAX can follow."""
        limits = (c for c in self._joint_conditions() if c.relation != "==")
        return {name for condition in limits for name in condition.names}

    def _constraints(self) -> Iterator[str]:
        """What JAX is told, for the comparisons of several symbols that it decides itself."""
        for symbol, admitted in self.admitted.items():
            low, high = admitted.bounds(Polynomial.of(symbol)) or (1, math.inf)
            if low > 1:
                yield f"{symbol} >= {low}"
            if high < math.inf:
                yield f"{symbol} <= {high}"
            if self._for_export or admitted.values() is None:
                limits = Admitted(symbol).given(*_limits(symbol, low, high))
                unstated = [c for c in admitted.conditions if not limits.always(c)]
                yield from (text for c in unstated for text in _as_inequalities(c))
        for condition in self._joint_conditions():
            parts = _division(condition)
            yield from _as_divisibility(*parts) if parts else _as_inequalities(condition)


_simplest = functools.lru_cache(maxsize=4096)(Admitted.simplest)


def solve(difference: Polynomial, names: Sequence[str]) -> tuple[str, Polynomial] | None:
    """A name and the size that it must have for `difference` to be zero, if one can be read off."""
    solutions = []
    for name in reversed(names):
        slope = dict(difference.terms).get((name,))
        if slope is None:
            continue
        rest = difference - Polynomial.of(name) * slope
        if name not in rest.names and (value := rest.divided_by((), -slope)):
            solutions.append((name, value))
    # `m == n + 1` leaves `n` free, where `n == m - 1` would put a limit on `m`.
    return min(solutions, key=lambda found: sum(n < 0 for _, n in found[1].terms), default=None)


def _is_never_zero(size: Polynomial) -> bool:
    """Whether a number divides all terms but the constant, as in `4*m*n - 1`."""
    common = (size - size.constant).content
    return common > 1 and size.constant % common != 0


def _limits(symbol: str, low: float, high: float) -> Iterator[Condition]:
    yield Condition.of(symbol, ">=", low)
    if high < math.inf:
        yield Condition.of(symbol, "<=", high)


def _division(condition: Condition) -> tuple[Polynomial, Polynomial] | None:
    """The dividend and the divisor, if it says that one divides the other."""
    factor = condition.left.lone_factor
    if isinstance(factor, Applied) and is_remainder(condition) and condition.right == ZERO:
        return factor.left, factor.right
    return None


def _as_divisibility(dividend: Polynomial, by: Polynomial) -> Iterator[str]:
    """Constraints that tell JAX that `by` divides `dividend`."""
    whole, divisor = dividend.to_size(), by.to_size()
    # A reshape with a -1 divides by the negated size.
    yield from (f"mod({whole}, {sign * divisor}) == 0" for sign in (1, -1))
    if by.names:  # For a number, JAX adds these itself.
        yield f"floordiv({whole}, {-divisor}) == {-(whole // divisor)}"
        yield f"{divisor * (whole // divisor)} == {whole}"


def _as_inequalities(condition: Condition) -> Iterator[str]:
    """The condition as JAX's constraints. JAX would take an equality for a rewriting rule."""
    tidy = condition.tidied()
    left, right = tidy.left.to_size(), tidy.right.to_size()
    if tidy.relation == "!=":
        yield f"max({left - right}, {right - left}) >= 1"
        return
    relations = (">=", "<=") if tidy.relation == "==" else (tidy.relation,)
    yield from (f"{left} {relation} {right}" for relation in relations)
