"""What elementwise operations leave in the padding of one axis.

Each rule takes the operands, as seen along that axis, and gives the `Fill` of the result. An
operand that varies along the axis may be the mask, and the rules then assume that it is.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxguard._ir import primitives
from jaxguard._ir.nodes import Operation
from jaxguard.shapes._padding.facts import AxisFact, Fill, Pad, either, fill_of_constant


@dataclasses.dataclass(frozen=True)
class PaddedOperand:
    """One operand: what is known of its axis, and the constant in all its entries, if any."""

    axis: AxisFact
    constant: Any = None

    @property
    def fill(self) -> Fill | None:
        return self.axis.fill if isinstance(self.axis, Pad) else None

    @property
    def is_mask(self) -> bool:
        return isinstance(self.axis, Pad) and self.axis.is_mask

    @property
    def may_be_zero(self) -> bool:
        """Whether it may be zero all through the padding, so that a product with it is."""
        return self.fill is Fill.ZERO or self.axis == "varying" or self.constant == 0

    @property
    def may_be_chosen(self) -> bool:
        """Whether the code may have set its padding on purpose, to a value that is not known."""
        return self.axis == "varying" or self.fill is Fill.CHOSEN

    @property
    def may_be_mask(self) -> bool:
        return self.may_be_chosen or self.fill is Fill.ZERO


def fill_after(operation: Operation, operands: Sequence[PaddedOperand]) -> Fill:
    """The fill of the result of an elementwise `operation`. At least one operand is padded."""
    worst = max(operand.fill for operand in operands if operand.fill)
    if not worst.is_judged:
        return worst
    if _finds_padding(operation, operands):
        return Fill.CHOSEN
    return _RULES.get(operation.name, _unknown)(operands)


def gives_mask(operation: Operation, operands: Sequence[PaddedOperand]) -> bool:
    """Whether the result is like `tokens != 0`, or made of masks and constants alone."""
    if all(operand.is_mask for operand in operands if operand.constant is None):
        return True
    if not _finds_padding(operation, operands):
        return False
    if operation.name not in ("lt", "le", "gt", "ge"):
        return True
    # `rank < 5` is a metric, where `tokens > 0` and `index >= 0` look for a filler.
    return any(operand.constant in (0, -1) for operand in operands)


def product(operands: Sequence[PaddedOperand]) -> Fill:
    if any(operand.may_be_zero for operand in operands):
        return Fill.ZERO
    fills = [operand.fill for operand in operands if operand.fill]
    if Fill.CHOSEN in fills:
        return Fill.CHOSEN
    return max(fills)


def _quotient(operands: Sequence[PaddedOperand]) -> Fill:
    numerator, denominator = operands
    if numerator.fill is Fill.ZERO or denominator.axis == "uniform":
        return numerator.fill or Fill.CHOSEN
    return _unknown(operands)


def _sum(operands: Sequence[PaddedOperand]) -> Fill:
    terms = [operand for operand in operands if operand.constant != 0]
    fills = {term.fill for term in terms}
    if fills <= {Fill.ZERO}:
        return Fill.ZERO
    if fills == {Fill.LOW, Fill.CHOSEN}:
        return Fill.CHOSEN
    if Fill.LOW in fills:
        return Fill.LOW
    # The padding of `1 - mask` is 1 on purpose.
    is_complement = all(term.is_mask or term.constant is not None for term in terms)
    may_be_masked = any(term.may_be_chosen for term in terms)
    if not may_be_masked and not is_complement:
        return Fill.RAW
    if Fill.RAW in fills:  # The other term may be a bias that masks logits.
        return Fill.LOW
    return Fill.CHOSEN


def _selection(operands: Sequence[PaddedOperand]) -> Fill:
    predicate, *cases = operands
    fills = [case.fill or fill_of_constant(case.constant) for case in cases]
    if predicate.may_be_mask:  # In the padding it picks a case that is masked, if there is one.
        masked = [fill for fill in fills if fill is not Fill.RAW]
        return either(masked or fills)
    if predicate.fill and len(set(fills)) > 1:  # Unmasked padding picks among them.
        return Fill.RAW
    return either(fills)


def _exponential(operands: Sequence[PaddedOperand]) -> Fill:
    fill = _same(operands)
    return {Fill.LOW: Fill.ZERO, Fill.ZERO: Fill.RAW}.get(fill, fill)


def _zero_preserving(operands: Sequence[PaddedOperand]) -> Fill:
    fill = _same(operands)
    return Fill.RAW if fill is Fill.LOW else fill


def _negation(operands: Sequence[PaddedOperand]) -> Fill:
    fill = _same(operands)
    return Fill.CHOSEN if fill is Fill.LOW else fill


def _same(operands: Sequence[PaddedOperand]) -> Fill:
    return operands[0].fill or Fill.CHOSEN


def _unknown(operands: Sequence[PaddedOperand]) -> Fill:
    """Any other operation leaves padding unmasked only if no operand could have masked it."""
    if all(operand.fill is Fill.RAW or operand.axis == "uniform" for operand in operands):
        return Fill.RAW
    return Fill.CHOSEN


def _finds_padding(operation: Operation, operands: Sequence[PaddedOperand]) -> bool:
    """Whether a comparison could tell the padding by its value, as `tokens != 0` does."""
    is_cast_to_bool = operation.params.get("new_dtype") == np.dtype(bool)
    if operation.name not in _COMPARISONS and not is_cast_to_bool:
        return False
    if len(set(operation.inputs)) == 1:  # isnan, isfinite and a cast to bool
        return True
    if not any(operand.axis == "uniform" for operand in operands):
        return False
    # A threshold on floats does not single out one filler.
    return operation.name in ("eq", "ne") or jnp.issubdtype(operation.inputs[0].dtype, jnp.integer)


_COMPARISONS = primitives.COMPARISONS | {"is_finite"}
_RULES: dict[str, Callable[[Sequence[PaddedOperand]], Fill]] = {
    name: rule
    for rule, names in {
        product: "mul and",
        _quotient: "div",
        _sum: "add add_any sub",
        _selection: "select_n",
        _exponential: "exp exp2 logistic",
        _negation: "neg",
        _same: "convert_element_type reduce_precision real conj",
        _zero_preserving: "abs square integer_pow pow sqrt cbrt sign floor ceil round sin tan sinh"
        " tanh asin atan asinh atanh erf erf_inv log1p expm1 imag",
    }.items()
    for name in names.split()
}
