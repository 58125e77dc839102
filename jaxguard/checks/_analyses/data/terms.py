"""The sums that a masked mean, or its gradient, enters with a weight that no data decides.

Following these sums leads to where the means of a batch's parts are averaged. The way ends where a
mean is multiplied by data, as in `mean * count`, since that may give it its right weight.
"""

from collections.abc import Iterator

from jaxguard._core import versions
from jaxguard._ir import means
from jaxguard._ir.means import MaskedMean
from jaxguard._ir.nodes import Phase, Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.steps import parameters
from jaxguard.checks._program import Program

ADDING = ops.SUMS | ops.JOINS | ops.SHARD_SUMS | {"reduce_sum", "reduce_scatter"}
_LINEAR = ADDING | ops.COPIES | ops.PICKS | {"neg", "scatter", "scatter-add"}
_LINEAR |= {"dynamic_update_slice"}
_STACKING = ops.JOINS | {"scan_out", "unshard"}


class EqualTerms:
    """Follows the masked means of one program.

    Args:
        divisions: Every division by a count, those of the backward pass included.
    """

    def __init__(self, program: Program, divisions: list[Value]) -> None:
        self._divisions = divisions
        self._state = {slot.old for slot in program.state}
        self._equal_weights: dict[Value, bool] = {}

    def of_loss(self, found: MaskedMean) -> list[Value]:
        """The mean, and the sums that it enters."""

        def later(value: Value) -> Iterator[Value]:
            for user in self._linear_users(value):
                if user.is_backward:
                    continue
                # A mean that is spread over entries again, as in `x - mean`, is no loss.
                is_spread = ops.size(user.shape) > ops.size(value.shape)
                if user.op in _STACKING or not is_spread:
                    yield user

        return list(search.reach([found.mean], later))

    def of_gradient(self, found: MaskedMean) -> list[Value]:
        """The gradient of the mean, and the sums that it enters."""
        # A mean outside the forward pass may be a gradient already, as in `grad / mask.sum()`.
        starts = self.cotangents(found) if found.mean.is_forward else [found.mean]
        return list(search.reach(starts, self._linear_users))

    def cotangents(self, found: MaskedMean) -> list[Value]:
        """Where the backward pass divides by the mean's count, unless data weighs the loss."""
        starts = []
        # For `sum(errors * (mask / count))` the backward pass multiplies by the quotient.
        for quotient in search.downstream(found.division, ops.COPIES):
            for user in quotient.users:
                if user.op == "mul" and user.is_backward:
                    starts.append(user)
        starts += self._backward_divisions(found)
        return list(filter(self._has_equal_weight, starts))

    def _backward_divisions(self, found: MaskedMean) -> list[Value]:
        backward = [division for division in self._divisions if division.is_backward]
        own = [division for division in backward if _divides_by(division, found.count.value)]
        if own:
            return own
        # Remat counts again, so the count is another value. The traceback is still the same.
        return [division for division in backward if _is_repeat(division, found.division)]

    def _has_equal_weight(self, scaled: Value) -> bool:
        """Whether no data has weighed the cotangent that `scaled` divides by a count."""
        if scaled.op == "div":
            cotangent = scaled.inputs[0]
        else:
            cotangent = max(scaled.inputs, key=lambda operand: operand.order)
        steps = search.reach([cotangent], lambda value: value.inputs if value.is_backward else ())
        factors = [value for value in steps if not value.is_backward]
        return all(map(self._is_equal_weight, factors))

    def _linear_users(self, value: Value) -> Iterator[Value]:
        """The users that are `value` times an equal weight, perhaps with something added."""
        return (user for user in value.users if self._is_linear(user, value))

    def _is_linear(self, user: Value, value: Value) -> bool:
        if user.op == "div" and value is user.inputs[1]:
            return False
        if user.op in ("mul", "div"):
            # The factors of a backward pass are derivatives of the model, and no weights.
            return user.is_backward or self._is_equal_weight(ops.other_operand(user, value))
        if user.is_backward and value.is_backward:
            return True  # A backward pass is linear.
        if user.op in ops.CHOICES:
            return value is not user.inputs[0]  # That one is the condition.
        if user.op not in _LINEAR or not ops.is_float(user.dtype):
            return False
        # The way ends at the update. Averaging models, as local SGD does, is another matter.
        return not _moves_a_parameter(user, value)

    def _is_equal_weight(self, factor: Value) -> bool:
        """Whether `factor` follows from constants and state alone, and so from no part's count."""
        if factor not in self._equal_weights:
            sources = search.reach([factor], lambda value: value.inputs)
            self._equal_weights[factor] = not any(map(self._is_data, sources))
        return self._equal_weights[factor]

    def _is_data(self, value: Value) -> bool:
        if value.is_backward:
            return True
        return value.op == "input" and value not in self._state


def _moves_a_parameter(total: Value, term: Value) -> bool:
    """Whether `total` is an array that a loss reads, plus or minus `term`."""
    if total.op not in ops.SUMS or not total.shape or total.phase is not Phase.PLAIN:
        return False
    return any(parameters.readers(ops.other_operand(total, term)))


def _divides_by(division: Value, count: Value) -> bool:
    own = means.count_of(division.inputs[1])
    return own is not None and own.value is count


def _is_repeat(backward: Value, forward: Value) -> bool:
    assert backward.eqn and forward.eqn
    return versions.share_a_traceback(backward.eqn, forward.eqn)
