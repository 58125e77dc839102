"""The pattern of an elementwise operation. Often the natures of its operands decide it."""

from collections.abc import Hashable, Sequence

import numpy as np

from jaxguard._ir.links import Axis
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops
from jaxguard.checks._analyses.dependence import arithmetic
from jaxguard.checks._analyses.dependence.patterns import (
    CHANCE,
    CHOICE,
    IRREGULAR,
    NOISE,
    ONES,
    ORDINARY,
    ZEROS,
    Nature,
    Pattern,
    discrete,
    filled,
)

_UNDERFLOWING = frozenset({"exp", "exp2", "logistic", "max"})


def signature(value: Value) -> Hashable:
    """All that `derive` reads of the value itself."""
    if value.op == "integer_pow" or value.dtype == bool:
        return value.op, value.params.get("y"), value.inputs[0].dtype, len(set(value.inputs))
    return value.op, value.dtype


def derive(value: Value, operands: Sequence[Pattern]) -> Pattern:
    """The pattern of `value`, given those of its operands."""
    axes = frozenset[Axis]().union(*(operand.axes for operand in operands))
    variables = [operand for operand in operands if operand.number is None]
    if variables and (decided := _decided(value, operands, variables, axes)):
        return decided
    if not arithmetic.knows(value):
        is_activation = ops.is_float(value.dtype) and all(x.is_plain for x in operands)
        return ORDINARY if is_activation else discrete(axes)
    mask_axes = frozenset[Axis]().union(*(operand.mask_axes for operand in operands))
    if all(operand.nature is Nature.FIXED for operand in operands):
        pattern = Pattern(Nature.FIXED, axes, mask_axes, False, value, operands)
        if axes:
            return pattern
        # It is the same everywhere, so it is folded to a number at once.
        number = float(pattern.numbers({}, {}))
        return pattern if np.isnan(number) else filled(number)

    is_plain = _is_nowhere_zero(value, operands)
    if value.op in ops.SUMS:
        operands = list(map(_untrusted, operands))
    return Pattern(Nature.MIXED, axes, mask_axes, is_plain, value, operands)


def _is_nowhere_zero(value: Value, operands: Sequence[Pattern]) -> bool:
    if value.op in ops.SUMS:
        # A sum with an activation is not zero, though the other term can still make it huge.
        return any(term.is_plain and term.nature is not Nature.FIXED for term in operands)
    if value.op in _UNDERFLOWING:
        return False
    cases = operands[1:] if value.op in ops.CHOICES else operands
    return all(case.is_plain for case in cases)


def _untrusted(pattern: Pattern) -> Pattern:
    """The pattern of a parameter that is added, or whose gradient is stopped: it may be a mask."""
    if pattern.nature is Nature.TRAINED:
        return Pattern(Nature.FLOATS, pattern.axes)
    return pattern


def _decided(
    value: Value, operands: Sequence[Pattern], variables: Sequence[Pattern], axes: frozenset[Axis]
) -> Pattern | None:
    """The pattern, if it needs no expression. `variables` are the operands that are no number."""
    natures = {variable.nature for variable in variables}
    if value.op in ops.COMPARISONS or value.op == "is_finite":
        return _comparison(value, operands[-1].number, natures, axes)
    if value.op in ops.CHOICES:
        return _choice(operands[0], operands[1:])
    if scaled := _scaled(value, operands):
        return scaled

    if Nature.NOISE in natures:
        return _with_noise(value, natures)
    if natures <= IRREGULAR:
        return _irregular(value, natures, axes)
    if natures == {Nature.TOKENS} and value.op in (ops.CAST, "add"):  # As in `tokens + offset`.
        return variables[0]
    if all(operand.nature is Nature.DISCRETE for operand in operands):
        return discrete(axes)
    return None


def _scaled(value: Value, operands: Sequence[Pattern]) -> Pattern | None:
    """The pattern of an operation that leaves the zeros of its first operand as they are."""
    first = operands[0]
    if value.op in ops.PLACEMENTS:
        return first
    match value.op:
        case "stop_gradient":
            return _untrusted(first)
        case ops.CAST if ops.is_float(value.dtype):
            return first
        case "mul" if any(operand.number == 0 for operand in operands):
            return ZEROS
        case "div" if ops.is_float(value.dtype) and operands[1].nature is not Nature.FIXED:
            return ORDINARY if first.number else first  # A divisor closes nothing.
        case "rsqrt":
            return ORDINARY
    return None


def _with_noise(value: Value, natures: set[Nature]) -> Pattern:
    if value.op == "floor":  # `floor(keep + uniform)` is a coin.
        return CHANCE
    # Noise may be scaled by anything. It ends where it is added to an activation.
    is_added = value.op in ops.SUMS and Nature.ORDINARY in natures
    return ORDINARY if is_added else NOISE


def _irregular(value: Value, natures: set[Nature], axes: frozenset[Axis]) -> Pattern:
    """The pattern of an operation on activations and on irregular flags alone."""
    if value.dtype != bool:
        if not ops.is_float(value.dtype):
            return discrete(axes)
        if Nature.ORDINARY in natures:
            return ORDINARY
    # Flags stay flags, also once they are scaled, as those of a dropout are.
    return CHANCE if Nature.CHANCE in natures else CHOICE


def _choice(which: Pattern, cases: Sequence[Pattern]) -> Pattern | None:
    """The pattern of a `where` or a `cond`, if it needs no expression."""
    if which.number is not None:
        return cases[int(np.clip(which.number, 0, len(cases) - 1))]
    if len(set(cases)) == 1:
        return cases[0]
    if which.nature not in IRREGULAR:
        return None
    nonzero = [case for case in cases if case.number != 0]
    if len(nonzero) != 1:  # As in a leaky ReLU.
        is_activation = all(case is ORDINARY or case.number for case in nonzero)
        return ORDINARY if is_activation else None
    (kept,) = nonzero
    if kept.number:  # `where(flags, 2, 0)` is only the flags, scaled.
        return which
    return kept  # Dropout and ReLUs leave most entries as they are.


def _comparison(
    value: Value, limit: float | None, natures: set[Nature], axes: frozenset[Axis]
) -> Pattern | None:
    """The pattern of a test, if it needs no expression. `limit` is its last operand's number."""
    if natures == {Nature.FIXED}:
        return None
    outcome = None
    if natures == {Nature.TOKENS}:
        outcome = _for_ordinary_tokens(value.op, limit)
    elif natures <= {Nature.ORDINARY, Nature.MIXED}:
        outcome = _for_finite_numbers(value, limit)
    if outcome is not None:
        return ONES if outcome else ZEROS

    if natures & {Nature.NOISE, Nature.CHANCE}:
        return CHANCE
    if natures <= IRREGULAR:
        return CHOICE
    # Flax tests `mask != 0`, which keeps what is known of a mask that is part data.
    is_of_a_mask = Nature.MIXED in natures and value.inputs[0].dtype == bool
    return None if is_of_a_mask else discrete(axes)


def _for_ordinary_tokens(op: str, limit: float | None) -> bool | None:
    """The outcome of comparing tokens that are positive and not special with `limit`, if known."""
    if limit is None:
        return None
    if op in ("eq", "ne"):  # As in `tokens != PAD`.
        return op == "ne"
    if limit <= 0:  # As in `tokens > 0`.
        return op in ("gt", "ge")
    return None


def _for_finite_numbers(value: Value, limit: float | None) -> bool | None:
    """The outcome of a test for NaN or infinity, as in `nan_to_num`: an ordinary run has none."""
    if value.op == "is_finite":
        return True
    if value.op not in ("eq", "ne"):
        return None
    if value.inputs[0] is value.inputs[1]:  # `isnan(x)` is traced as `x != x`.
        return value.op == "eq"
    if limit == np.inf:
        return value.op == "ne"
    return None
