"""Whether a value can grow as large as a logit, with nothing to keep it small.

A range without ends only says that no bound is known. That is also so of a cosine, of a
log-probability and of what has been shifted by its maximum. So this module looks for the opposite
evidence: an unbroken way back to a layer's output, or to an argument.
"""

from collections.abc import Iterator, Sequence

from jaxguard._ir.counters import literal
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.source import intent
from jaxguard.checks._analyses.steps.training import Training, leaf_of
from jaxguard.checks._program import Program

_MOVES = ops.COPIES | ops.PICKS | {"neg"}
_SUMS = ops.JOINS | {"add", "sub", "reduce_sum", "cumsum"}
_LIMITS = frozenset({"max", "min", "clamp", "tanh"})
_ROOTS = frozenset({"sqrt", "rsqrt", "pow"})
_MEANS = frozenset({"reduce_sum", "broadcast_in_dim"})
_EXTREMES = frozenset({"reduce_max", "reduce_min", "cummax", "cummin", "scatter-max", "abs"})


def is_free(value: Value, program: Program) -> bool:
    """Whether `value` grows with a layer's output or an argument. Its range may still limit it."""
    ranges = program.ranges
    is_bounded = ranges[value].is_bounded

    def operands(term: Value) -> Sequence[Value]:
        # If `value` has bounds, the caller compares those. If not, a limit that is itself an
        # argument, or a factor on it, is the user's to choose well.
        if term.op in _LIMITS and not is_bounded:
            is_one_sided = term.op != "clamp" and any(map(ops.is_literal, term.inputs))
            if not is_one_sided or ranges[term].is_bounded:
                return ()
        return _growing_operands(term)

    return any(_is_source(term, program) for term in search.reach([value], operands))


def largest_cosine(value: Value) -> float:
    """What `value` is for equal unit vectors, if it is their product over a temperature. Else 0."""
    factor = 1.0
    while value.op not in ops.MATMULS:
        if value.op in ops.COPIES or value.op in ops.PICKS:
            value = value.inputs[0]
            continue
        if value.op not in ("mul", "div"):
            return 0
        scaled, scale = value.inputs
        if value.op == "mul" and ops.is_literal(scaled):
            scaled, scale = scale, scaled
        number = literal(scale)
        if not number:
            return 0
        factor *= number if value.op == "mul" else 1 / number
        value = scaled
    return factor if all(map(_is_unit, value.inputs)) else 0


def may_be_shifted(value: Value) -> bool:
    """Whether one of the terms of `value` may be there to cancel the largest of the others."""
    return any(map(_is_shift, _terms(value)))


def is_log_density(value: Value, program: Program) -> bool:
    """Whether `value` holds a squared error or a sum of logarithms, which can lie far below 0."""

    def operands(term: Value) -> Sequence[Value]:
        # A mixture's log-weights have been shifted, but that does nothing for the other terms.
        return () if _is_shift(term) else _growing_operands(term)

    for term in search.reach([value], operands):
        if term.op == "reduce_sum" and any(part.op == "log" for part in _terms(term)):
            return is_free(term, program)
        error = ops.squared(term)
        if error is not None and _is_error(error):
            return True
    return False


def _is_shift(total: Value) -> bool:
    """Whether `total` may keep an exponent small, as `x - x.max()` and `x - relu(x)` do."""
    if total.op not in ("add", "sub") or any(map(ops.is_literal, total.inputs)):
        return False
    if total.op == "sub" and _is_reference(total.inputs[1]):
        return True
    return any(_is_extreme(term) for side in total.inputs for term in _scalings(side))


def _terms(value: Value) -> Iterator[Value]:
    return search.reach([value], _growing_operands)


def _growing_operands(value: Value) -> Sequence[Value]:
    """The operands with which `value` can grow without limit."""
    if value.op == "sub" and search.are_twins(*value.inputs):
        return ()  # `x - stop_gradient(x)` is 0, and only there for its derivative.
    if value.op in _SUMS or value.op in _LIMITS:
        return value.inputs
    if value.op == "mul" and not ops.squared(value):
        return () if _is_kept_small(value) else value.inputs
    return _scaled_operands(value)


def _is_kept_small(value: Value) -> bool:
    """Whether one operand of a product or a quotient cancels the growth of the other."""
    return _is_normalised(value) or _is_self_limited(value)


def _scaled_operands(value: Value) -> Sequence[Value]:
    """The operands of which `value` is a copy, a multiple or a masked version."""
    if value.op in _MOVES:
        return value.inputs[:1]
    if value.op == "div":
        return () if _is_kept_small(value) else value.inputs[:1]
    if value.op == "mul":
        return [factor for factor in value.inputs if not ops.is_literal(factor)]
    if value.op != "select_n":
        return ()
    cases = ops.variable_cases(value)
    if intent.jax_function(value) == "leaky_relu":
        return cases
    if len(cases) != 1:
        return ()
    # A choice that looks at its own case, as `where(x < 20, x, 0)` does, is a limit.
    case, tested = ops.original(cases[0]), search.expression(value.inputs[0])
    if any(search.are_twins(case, part) for part in tested):
        return ()
    return cases


def _scalings(value: Value) -> Iterator[Value]:
    return search.reach([value], _scaled_operands)


def _is_source(term: Value, program: Program) -> bool:
    """Whether `term` is a layer's output or an activation, and so may be of any size."""
    if term.op == "input":
        return _is_passed_activation(term, program)
    if term.op == "mul":  # The score of two embeddings.
        return all(factor.op == "gather" and leaf_of(factor) for factor in term.inputs)
    if term.op not in ops.MATMULS:
        return False
    if all(program.ranges[operand].is_bounded for operand in term.inputs):
        return False
    # The product of two unit vectors is a cosine. The caller may have normalised one side.
    others = [operand for operand in term.inputs if not _is_unit(operand)]
    if len(others) == 1:
        return not _is_given(others[0], program)
    return bool(others)


def _is_given(operand: Value, program: Program) -> bool:
    """Whether `operand` is stored as it is and not trained, as a queue or class embeddings are."""
    origin = ops.original(operand)
    if origin.op not in ("input", "constant", "carry"):
        return False
    return not Training(program).is_trained(origin)


def _is_passed_activation(argument: Value, program: Program) -> bool:
    """Whether it is a whole argument of floats. A leaf of a tree may be a small parameter."""
    if not argument.shape or not ops.is_float(argument.dtype):
        return False
    if any(slot.old is argument and slot.is_update for slot in program.state):
        return False
    keys = program.keys(argument)
    return keys is not None and len(keys) == 1


def _is_unit(value: Value) -> bool:
    """Whether it is made of vectors that were divided by their length."""

    def parts(whole: Value) -> Sequence[Value]:
        if whole.op in ops.JOINS or whole.op == "all_gather":
            return whole.inputs
        return _scaled_operands(whole)

    return any(map(_has_unit_length, search.reach([value], parts)))


def _has_unit_length(value: Value) -> bool:
    if not _is_normalised(value):
        return False
    scales = list(_chains(value))
    if not any(map(_is_computed_root, scales)):
        return False  # It is a masked mean, or a softmax.
    # A layer norm divides by the root of a mean, which leaves the length at the root of the width.
    return not any(part.op == "div" and part.inputs[0].op in _MEANS for part in scales)


def _chains(value: Value) -> Iterator[Value]:
    for operand in value.inputs:
        yield from search.chain(operand)


def _is_normalised(value: Value) -> bool:
    """Whether it is a quotient by a length, a spread or a total that the program computes."""
    if value.op == "div":
        scale = search.expression(value.inputs[1])
        return any(part.op.startswith("reduce_") or _is_computed_root(part) for part in scale)
    if value.op == "mul":  # As in `x * rsqrt(variance)`.
        return any(map(_is_computed_root, _chains(value)))
    return False


def _is_self_limited(value: Value) -> bool:
    """Whether one operand is a function of the other, as in `x / (1 + abs(x))` or `x * sign(x)`."""
    first, second = (list(search.chain(operand)) for operand in value.inputs)
    return search.are_twins(first[-1], second[-1])


def _is_computed_root(value: Value) -> bool:
    # Attention divides by the root of its width, which is a number.
    return value.op in _ROOTS and not ops.is_literal(value.inputs[0])


def _is_reference(subtrahend: Value) -> bool:
    """Whether it comes from elsewhere, as a stored maximum or an earlier log-probability does."""
    *_, origin = _scalings(subtrahend)
    if origin.op in ops.MATMULS:  # The difference of two logits is as free as either.
        return False
    # A Gaussian's log-density subtracts a squared error and the logarithm of its spread.
    return not ops.squared(origin) and not _is_spread(origin)


def _is_spread(value: Value) -> bool:
    """Whether it is the `log(sigma)` of a density, and not the logarithm of a total."""
    return value.op == "log" and ops.original(value.inputs[0]).op not in ("reduce_sum", "abs")


def _is_extreme(term: Value) -> bool:
    """Whether `term` is a maximum, a minimum, a magnitude, or a `where` that acts as one."""
    if term.op == "carry":  # A running maximum.
        term = ops.original(term.inputs[1])
    if term.op in _EXTREMES or term.op in ("max", "min"):
        return True
    return term.op == "select_n" and not _scaled_operands(term)


def _is_error(value: Value) -> bool:
    """Whether it is a difference of two things, of which one is a layer's output."""
    for part in _scalings(value):
        if part.op != "sub":
            continue
        # Among the distances of a set to itself there is always a zero.
        first, second = map(ops.original, part.inputs)
        if search.are_twins(first, second):
            return False
        return any(term.op in ops.MATMULS for term in _terms(part))
    return False
