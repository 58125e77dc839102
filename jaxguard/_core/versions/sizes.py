"""What jaxguard knows of the insides of JAX's symbolic sizes, whose classes are private."""

import contextlib
import math
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType, SimpleNamespace
from typing import Any, Protocol, TypeAlias

from jax import export
from jax.extend.core import InconclusiveDimensionOperation

from jaxguard._core.meta import Size

RawFactor: TypeAlias = str | tuple[str, Size, Size]
"""A name, or `floordiv`, `mod`, `max` or `min` with its two operands."""
Bounds: TypeAlias = tuple[float, float, bool]
"""The least and the greatest value, and whether there is no use in looking for tighter ones."""

_SIZE_CLASS: Any = type(export.symbolic_shape("n")[0])
_size_class_lock = threading.RLock()
_INEQUALITIES = {"__ge__": ">=", "__le__": "<=", "__gt__": ">", "__lt__": "<"}
_NEEDS_A_NUMBER = re.compile(
    r"_DimExpr|requires a constant|non-constant|non-integer pow|(?i:polymorphi)"
)
# JAX takes bounds from its cache as they are if they were computed at the highest precision.
_EXACT, _ROUGH = SimpleNamespace(value=math.inf), SimpleNamespace(value=-math.inf)


def size_terms(size: Size) -> Iterator[tuple[list[RawFactor], int]]:
    """The factors and the coefficient of each term of a symbolic size. A power is a repeat."""
    for term, coefficient in size._sorted_terms:
        factors: list[RawFactor] = []
        for factor, power in term._factors:
            factors += [factor.var or (factor.operation, *factor.operands)] * power
        yield factors, coefficient


def advised_scope(
    constraints: Sequence[str],
    rewrite: Callable[[Size], Size | None],
    bounds: Callable[[Size], Bounds | None],
) -> export.SymbolicScope:
    """A scope that asks two functions before it does its own algebra. `None` leaves it to JAX.

    JAX looks up each term that it makes in the scope's table of rules, and each size that it
    compares in the scope's cache of bounds. Both are dicts, whose `get` can answer for them all.

    Args:
        constraints: As for any scope. They are read first, so they stay as they are written.
        rewrite: A simpler size that is equal to a term.
        bounds: Those of a size.
    """
    scope: Any = export.SymbolicScope(constraints)
    scope._normalization_rules = _Rules(scope, rewrite)
    scope._bounds_cache = _BoundsCache(bounds)
    return scope  # type: ignore[no-any-return]


class _Rules(dict[Any, tuple[Any, int]]):
    def __init__(self, scope: Any, rewrite: Callable[[Size], Size | None]) -> None:
        super().__init__(scope._normalization_rules)
        self._scope, self._rewrite = scope, rewrite
        self._answers: dict[Any, tuple[Any, int] | None] = dict(self)
        self._is_answering = False

    def __bool__(self) -> bool:
        return True

    def get(self, term: Any, default: Any = None) -> Any:
        try:
            return self._answers[term] or default
        except KeyError:
            if self._is_answering:  # The terms of an answer are as simple as they get.
                return default
        self._is_answering = True
        try:
            simpler = self._rewrite(_SIZE_CLASS(((term, 1),), self._scope))
        finally:
            self._is_answering = False
        self._answers[term] = None if simpler is None else (self._as_sum(simpler), 1)
        return self._answers[term] or default

    def _as_sum(self, size: Size) -> Any:
        """A rule's right side has terms, even if it is a number."""
        if export.is_symbolic_dim(size):
            return size
        module = sys.modules[_SIZE_CLASS.__module__]
        return module._ensure_poly(size, "rewrite", self._scope)


class _BoundsCache(dict[Any, Any]):
    def __init__(self, bounds: Callable[[Size], Bounds | None]) -> None:
        super().__init__()
        self._bounds = bounds

    def get(self, size: Any, default: Any = None) -> Any:
        if (known := super().get(size)) is not None:
            return known
        if (bounds := self._bounds(size)) is None:
            return default
        low, high, are_tight = bounds
        return self.setdefault(size, (low, high, _EXACT if are_tight else _ROUGH))


class SizeListener(Protocol):
    """Hears what is asked of symbolic sizes, and by which frame."""

    def on_unproved(self, size: Size, other: Any, caller: FrameType) -> bool:
        """JAX cannot show that the two are equal. The result is the answer to `==`."""

    def on_undecided(
        self, size: Size, relation: str, other: Size, caller: FrameType
    ) -> bool | None:
        """JAX cannot decide an inequality. The result is the answer, or `None` to let it raise."""

    def on_hash(self, size: Size, caller: FrameType) -> None: ...

    def on_divisor(self, size: Size, caller: FrameType) -> None: ...


@contextlib.contextmanager
def overhearing_sizes(listener: SizeListener) -> Iterator[None]:
    """Report each comparison of a symbolic size that is not proved, each `hash` and division.

    JAX answers False to an equality that it cannot prove, and offers no way to learn that it did.
    So the methods of its private class are wrapped meanwhile.
    """

    def equal(size: Size, other: Any) -> bool:
        if size is other or plain["__eq__"](size, other):
            return True
        caller = sys._getframe(1)
        if caller.f_code is _SIZE_CLASS.__ne__.__code__:
            caller = sys._getframe(2)
        # A `__new__` is JAX interning a type: those are collisions in its hash table.
        return caller.f_code.co_name != "__new__" and listener.on_unproved(size, other, caller)

    def is_true(size: Size) -> bool:
        return not listener.on_unproved(size, 0, sys._getframe(1))

    def hashed(size: Size) -> Any:
        listener.on_hash(size, sys._getframe(1))
        return plain["__hash__"](size)

    def comparing(name: str) -> Callable[[Size, Any], Any]:
        def compare(size: Size, other: Any) -> Any:
            try:
                return plain[name](size, other)
            except InconclusiveDimensionOperation:
                answer = listener.on_undecided(size, _INEQUALITIES[name], other, sys._getframe(1))
                if answer is None:
                    raise
                return answer

        return compare

    def dividing(name: str) -> Callable[[Size, Any], Any]:
        def divide(size: Size, divisor: Any) -> Any:
            if isinstance(divisor, _SIZE_CLASS):
                listener.on_divisor(divisor, sys._getframe(1))
            return plain[name](size, divisor)

        return divide

    wrapped: dict[str, Any] = {"__eq__": equal, "__bool__": is_true, "__hash__": hashed}
    wrapped |= {name: comparing(name) for name in _INEQUALITIES}
    wrapped |= {name: dividing(name) for name in ("__floordiv__", "__mod__", "__divmod__")}
    with _size_class_lock:
        plain: dict[str, Any] = {name: vars(_SIZE_CLASS).get(name) for name in wrapped}
        try:
            _set_methods(wrapped)
            yield
        finally:
            _set_methods(plain)


def _set_methods(methods: Mapping[str, object]) -> None:
    for name, method in methods.items():
        if method is None:
            delattr(_SIZE_CLASS, name)
        else:
            setattr(_SIZE_CLASS, name, method)


def is_inconclusive(error: BaseException) -> bool:
    """Whether it comes from an inequality that JAX could not decide."""
    return "' is inconclusive" in f"{error} {error.__cause__}"


def may_divide_by_zero(error: BaseException) -> bool:
    """Whether JAX gave up on a quotient because it cannot show that the divisor is not zero."""
    return "Possible division by 0" in str(error)


def needs_a_number(error: BaseException) -> bool:
    """Whether a symbolic size was used where only an integer will do."""
    return bool(_NEEDS_A_NUMBER.search(str(error).partition("\n")[0]))
