"""Which padded arrays of numbers are masks. Any data has their type, so their uses decide."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxguard._core.body import Body
from jaxguard._ir import primitives
from jaxguard._ir.graph import Graph
from jaxguard._ir.nodes import Value, Wire
from jaxguard._ir.primitives import Kind
from jaxguard.shapes._padding.constants import constant_fact
from jaxguard.shapes._padding.facts import Bounded, Fill, PaddingFact, fill_of_constant

_CARRIERS = frozenset({"convert_element_type", "carry", "scan_in", "shard", "neg", "not"})
_ARITHMETIC = frozenset({"add", "sub", "mul", "max"}) | primitives.COMPARISONS


def masks_in(body: Body, facts: Mapping[Any, PaddingFact]) -> dict[Any, bool]:
    """The declared arrays whose padding is taken to be zero, and whether each is surely a mask.

    Args:
        body: A jaxpr, whose inputs and bounds' results are the keys.
        facts: What is known of each variable while no array of numbers counts as a mask.
    """
    graph = Graph(body)  # This one follows a value into the functions that it is passed to.
    variables = dict(zip(body.jaxpr.invars, graph.inputs, strict=True))
    for eqn, value in graph.marks:
        if isinstance(eqn.params["tag"], Bounded):
            variables[eqn.outvars[0]] = value
    declared = {var: value for var, value in variables.items() if var in facts and facts[var].pads}
    fact = functools.partial(_fact, facts, {value: facts[var] for var, value in declared.items()})
    arrays = {var: _Array(value, fact) for var, value in declared.items() if value.dtype != bool}
    origins = {form: array.value for array in arrays.values() for form in array.forms}

    masks = {}
    for var, array in arrays.items():
        # A mask has no more axes than what it masks.
        rank = _rank(array.value)
        partners = [origins.get(other, other) for other in array.weighted()]
        maskable = [other for other in partners if _rank(other) >= rank]
        # Of two declared arrays with as many axes, either may be the other's mask.
        rivals = [other for other in maskable if other in origins and _rank(other) == rank]
        if len(maskable) > len(rivals) or array.has_another_use_as_mask():
            masks[var] = True
        elif rivals:
            masks[var] = False
    graph.dissolve()
    return masks


def _fact(
    facts: Mapping[Any, PaddingFact], declared: Mapping[Value, PaddingFact], value: Value
) -> PaddingFact:
    if value in declared:
        return declared[value]
    if value.name == "constant":
        return constant_fact(value)
    if isinstance(value, Wire):  # It has no variable, and hands on what it is given.
        return _fact(facts, declared, value.inputs[-1 if value.name == "merge" else 0])
    variables = value.eqn.outvars if value.eqn else ()
    known = dict(zip(value.operation.results, variables, strict=False))
    return facts.get(known.get(value), PaddingFact(()))


class _Array:
    """An array that is declared as padded.

    Its `forms` are the values that are made from it by changes of layout, casts and arithmetic
    with constants, such as `1 - mask[:, None]`.
    """

    def __init__(self, value: Value, fact: Callable[[Value], PaddingFact]) -> None:
        self.value, self._fact = value, fact
        self.forms = _reached([value], self._keeps_form)

    def weighted(self) -> Iterator[Value]:
        """The padded data that it multiplies, as in `loss * mask`."""
        for product in self._users("mul", "dot_general"):
            others = [other for other in product.inputs if other not in self.forms]
            # In a matmul a mask sums rows up. One that keeps a padded axis takes this for data.
            if product.name == "mul" or not self._fact(product).pads:
                yield from filter(self._is_other_data, others)

    def has_another_use_as_mask(self) -> bool:
        return self._is_counted() or self._selects() or self._is_added_to_logits()

    def _selects(self) -> bool:
        """As in `where(mask > 0, loss, 0)`."""
        for choice in self._users("select_n"):
            predicate, *cases = choice.inputs
            if predicate in self.forms and any(map(self._is_other_data, cases)):
                return True
        return False

    def _is_added_to_logits(self) -> bool:
        """As in `(1 - mask) * -1e9`."""
        if not any(map(self._has_huge_factor, self.forms)):
            return False
        terms = (term for total in self._users("add", "sub") for term in total.inputs)
        return any(map(self._is_other_data, terms))

    def _has_huge_factor(self, value: Value) -> bool:
        if value.name != "mul":
            return False
        for factor in value.inputs:
            constant = self._fact(factor).constant
            if isinstance(constant, int | float) and fill_of_constant(-abs(constant)) is Fill.LOW:
                return True
        return False

    def _is_counted(self) -> bool:
        """As in `total / mask.sum()`. In `x / x.sum()` the padded axis is still there."""
        sums = [total for total in self._users("reduce_sum") if self._fact(total).total]
        counts = _reached(sums, self._keeps_count)
        for quotient in (user for count in counts for user in count.users if user.name == "div"):
            total, divisor = quotient.inputs
            divides_other_data = divisor in counts and total not in counts
            if divides_other_data and not self._fact(quotient).pads:
                return True
        return False

    def _users(self, *names: str) -> Iterator[Value]:
        return (user for form in self.forms for user in form.users if user.name in names)

    def _is_other_data(self, value: Value) -> bool:
        """Whether it has unmasked padding and is not made from this array, as `sigmoid(x)` is."""
        is_unmasked = any(pad.fill is not Fill.ZERO for pad in self._fact(value).pads.values())
        return is_unmasked and value not in self._dependents

    @functools.cached_property
    def _dependents(self) -> set[Value]:
        return _reached([self.value], lambda _: True)

    def _keeps_form(self, value: Value) -> bool:
        if value.name in _CARRIERS or value.kind in (Kind.IDENTITY, Kind.LAYOUT):
            return value.name != "concatenate"
        return value.name in _ARITHMETIC and self._has_a_constant(value)

    def _keeps_count(self, value: Value) -> bool:
        is_scaled = value.name == "div" and self._fact(value.inputs[1]).constant is not None
        is_summed = value.name == "reduce_sum" or value.name in primitives.SHARD_SUMS
        return is_scaled or is_summed or self._keeps_form(value)

    def _has_a_constant(self, value: Value) -> bool:
        return any(self._fact(operand).constant is not None for operand in value.inputs)


def _reached(starts: Sequence[Value], passes: Callable[[Value], bool]) -> set[Value]:
    """The `starts`, and what is computed from them through values that each pass."""
    reached, pending = set(starts), list(starts)
    while pending:
        for user in pending.pop().users:
            if user not in reached and passes(user):
                reached.add(user)
                pending.append(user)
    return reached


def _rank(value: Value) -> int:
    return sum(size != 1 for size in value.shape)
