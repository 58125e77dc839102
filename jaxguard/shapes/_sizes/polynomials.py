"""Sizes as parsed expressions that belong to no `SymbolicScope`: sums of products of factors."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import export

from jaxguard._core.meta import Size
from jaxguard._core.spec import SPEC_SCOPE, symbolic
from jaxguard._core.versions.sizes import size_terms

DIVISIONS = {"floordiv": "//", "mod": " % "}


@dataclasses.dataclass(frozen=True)
class Applied:
    """`floordiv`, `mod`, `max` or `min` of two sizes."""

    function: str
    left: "Polynomial"
    right: "Polynomial"

    def __str__(self) -> str:
        if self.function in DIVISIONS:
            return f"{_operand(self.left)}{DIVISIONS[self.function]}{_operand(self.right)}"
        return f"{self.function}({self.left}, {self.right})"


Factor: TypeAlias = str | Applied
Product: TypeAlias = tuple[Factor, ...]
"""Sorted factors, in which a power is a repeat. The empty product is 1."""


@dataclasses.dataclass(frozen=True)
class Polynomial:
    """Products with their coefficients, the longest product first. It prints as people write it.

    >>> h = Polynomial.of("h")
    >>> print(2 * (h // 2) * (h + 1) - 3)
    2*h*(h//2) + 2*(h//2) - 3
    """

    terms: tuple[tuple[Product, int], ...]

    @staticmethod
    def of(size: "Polynomial | Factor | Size") -> "Polynomial":
        """From a number, a name, a factor or one of JAX's symbolic sizes."""
        if isinstance(size, Polynomial):
            return size
        if isinstance(size, str | Applied):
            return _single((size,), 1)
        if not export.is_symbolic_dim(size):
            return _single((), operator.index(size))
        return total((map(_read_factor, factors), count) for factors, count in size_terms(size))

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.terms)

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(factor for factor in self.factors() if isinstance(factor, str)))

    @property
    def constant(self) -> int:
        """The term without factors."""
        return dict(self.terms).get((), 0)

    @property
    def is_number(self) -> bool:
        return not self.names

    @property
    def content(self) -> int:
        """The greatest common divisor of the coefficients."""
        return math.gcd(*(count for _, count in self.terms))

    @property
    def lone_factor(self) -> Factor | None:
        """The factor that it consists of, if it is no more than that."""
        match self.terms:
            case (((factor,), 1),):
                return factor
        return None

    def factors(self) -> Iterator[Factor]:
        """All of them, each after those that it holds."""
        for product, _ in self.terms:
            for factor in product:
                if isinstance(factor, Applied):
                    yield from factor.left.factors()
                    yield from factor.right.factors()
                yield factor

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        """Its value on numbers, NumPy arrays, polynomials or JAX's symbolic sizes."""
        result = 0
        for product, count in self.terms:
            result = result + math.prod((_value(f, values) for f in product), start=count)
        return result

    def replace(self, values: Mapping[str, "Polynomial"]) -> "Polynomial":
        if values.keys().isdisjoint(self.names):
            return self
        kept = {name: Polynomial.of(name) for name in self.names}
        return Polynomial.of(self.evaluate({**kept, **values}))

    def to_size(self, scope: export.SymbolicScope = SPEC_SCOPE) -> Size:
        return self.evaluate({name: symbolic(name, scope) for name in self.names})

    def divided_by(self, product: Product, count: int = 1) -> "Polynomial | None":
        """The quotient by one term, if that divides each of its own."""
        quotients = []
        for own, own_count in self.terms:
            rest = without(own, product)
            if rest is None or own_count % count:
                return None
            quotients.append((rest, own_count // count))
        return total(quotients)

    def __add__(self, other: "Polynomial | int") -> "Polynomial":
        return _sum(self, Polynomial.of(other))

    def __mul__(self, other: "Polynomial | int") -> "Polynomial":
        return _product(self, Polynomial.of(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Polynomial":
        return self * -1

    def __sub__(self, other: "Polynomial | int") -> "Polynomial":
        return self + -other

    def __floordiv__(self, other: "Polynomial | int") -> "Polynomial":
        return applied("floordiv", self, other)

    def __mod__(self, other: "Polynomial | int") -> "Polynomial":
        return applied("mod", self, other)

    def __str__(self) -> str:
        if self.lone_factor:
            return str(self.lone_factor)
        text = ""
        for product, count in sorted(self.terms, key=lambda term: term[1] < 0):
            words = [_operand(Polynomial.of(factor)) for factor in product]
            if abs(count) != 1 or not words:
                words.insert(0, str(abs(count)))
            text += (" - " if count < 0 else " + ") + "*".join(words)
        if text.startswith(" - "):
            return f"-{text[3:]}"
        return text[3:] or "0"


ZERO = Polynomial(())


def total(terms: Iterable[tuple[Iterable[Factor], int]]) -> Polynomial:
    """The sum of these products, each with its coefficient."""
    counts: dict[Product, int] = {}
    for factors, count in terms:
        product = tuple(sorted(factors, key=_rank))
        counts[product] = counts.get(product, 0) + count
    order = sorted(counts, key=lambda product: (-len(product), list(map(_rank, product))))
    return Polynomial(tuple((product, counts[product]) for product in order if counts[product]))


# A trace does the same few sums over and over.
@functools.lru_cache(maxsize=4096)
def _single(product: Product, count: int) -> Polynomial:
    return total([(product, count)])


@functools.lru_cache(maxsize=4096)
def _sum(left: Polynomial, right: Polynomial) -> Polynomial:
    return total([*left.terms, *right.terms])


@functools.lru_cache(maxsize=4096)
def _product(left: Polynomial, right: Polynomial) -> Polynomial:
    return total((p + q, m * n) for p, m in left.terms for q, n in right.terms)


def applied(function: str, left: Polynomial | int, right: Polynomial | int) -> Polynomial:
    """A function of two sizes, worked out where they are numbers or one divides the other."""
    left, right = Polynomial.of(left), Polynomial.of(right)
    if left.is_number and right.is_number:
        return Polynomial.of(_ON_SIZES[function](left.constant, right.constant))
    if function not in DIVISIONS:
        return left if left == right else Polynomial.of(Applied(function, left, right))
    if len(right.terms) == 1 and (quotient := left.divided_by(*right.terms[0])):
        return quotient if function == "floordiv" else ZERO
    return Polynomial.of(Applied(function, left, right))


def without(product: Product, part: Product) -> Product | None:
    """The factors that are left when those of `part` are taken out, if it has them all."""
    rest = list(product)
    for factor in part:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


_ON_SIZES: dict[str, Callable[[Any, Any], Any]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": jax.core.max_dim,
    "min": jax.core.min_dim,
}
_ON_ARRAYS = _ON_SIZES | {"max": np.maximum, "min": np.minimum}


def _value(factor: Factor, values: Mapping[str, Any]) -> Any:
    if isinstance(factor, str):
        return values[factor]
    operands = factor.left.evaluate(values), factor.right.evaluate(values)
    kinds = set(map(type, operands))
    if Polynomial in kinds:
        return applied(factor.function, *operands)
    functions = _ON_ARRAYS if np.ndarray in kinds else _ON_SIZES
    return functions[factor.function](*operands)


def _read_factor(factor: str | tuple[str, Size, Size]) -> Factor:
    if isinstance(factor, str):
        return factor
    function, left, right = factor
    return Applied(function, Polynomial.of(left), Polynomial.of(right))


@functools.lru_cache(maxsize=4096)
def _rank(factor: Factor) -> tuple[bool, str]:
    """Any fixed order makes equal sums alike. In this one, names come first."""
    return isinstance(factor, Applied), str(factor)


def _operand(size: Polynomial) -> str:
    """Its text, in brackets unless it would bind tightly enough without."""
    factor = size.lone_factor
    if isinstance(factor, Applied):
        is_tight = factor.function not in DIVISIONS
    else:
        is_tight = factor is not None or (size.is_number and size.constant >= 0)
    return str(size) if is_tight else f"({size})"
