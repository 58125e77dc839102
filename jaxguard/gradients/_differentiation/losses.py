"""What a loss is a mean over, as its jaxpr tells, and computing that count from the batch."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

from jaxguard._core import versions
from jaxguard._core.body import Body
from jaxguard._core.errors import GuardError, refusal
from jaxguard._core.kinds import AccumulationKind, GradientKind
from jaxguard._ir import means, primitives
from jaxguard._ir.control import walk
from jaxguard._ir.counters import literal
from jaxguard._ir.evaluator import bind
from jaxguard._ir.graph import Graph, reach
from jaxguard._ir.nodes import Value
from jaxguard._ir.primitives import CAST, Kind
from jaxguard.gradients._devices import Axes, made_varying, varying_axes
from jaxguard.gradients._differentiation.objective import Objective
from jaxguard.gradients._leaves import dtype_of, is_traced

Counter = Callable[[Sequence[jax.Array]], jax.Array]

_PLAIN_KINDS = frozenset(Kind) - {Kind.CONTROL, Kind.REFERENCE, Kind.FOREIGN}
_COPIES = primitives.IDENTITIES | {CAST, "neg", "reshape", "squeeze", "broadcast_in_dim"}
_ADDING = _COPIES | primitives.SUMS | primitives.SHARD_SUMS | {"exit", "carry", "unshard"}
_PRODUCTS = _COPIES | {"mul", "select_n", "reduce_sum"}
_TOTALS = primitives.SHARD_SUMS | {"reduce_sum", "dot_general"}
_WEIGHT_REMEDY = (
    "build the guard with weighted=True, and pass what the loss is a mean over, as in "
    "weight=mask.sum(). To weigh all microbatches alike, pass weight=1"
)


def step_weight(objective: Objective, weight: Any) -> Any:
    """The weight that makes `tx.step`'s microbatches and devices add up to the whole batch.

    Without a `weight` it is the count that the loss divides by, or `None` if there is none.
    """
    try:
        loss = _Loss(objective)
    except Exception as error:  # An eager call may read its arrays in Python.
        if weight is not None:
            return weight
        model = objective.model
        # If the fault is the function's own, this raises it.
        objective.evaluate(objective.free_leaves, model.held, model.args, model.kwargs)
        raise _inseparable("the loss function cannot be traced, so its count is unknown") from error
    if weight is None:
        return loss.own_count()
    loss.require_mean(weight)
    return loss.own_share(weight) if objective.axis_names else weight


class _Loss:
    """The graph of one call of a loss function, and the arrays that its inputs stand for."""

    def __init__(self, objective: Objective) -> None:
        model, self._axis_names = objective.model, objective.axis_names
        leaves, treedef = jax.tree.flatten((model.args, model.kwargs))
        # An eager call's batch would otherwise be a constant, and its count a plain number.
        kinds = jax.core.Tracer if versions.is_staging() else jax.Array | np.ndarray
        arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, kinds)}
        arrays = {i: x for i, x in arrays.items() if dtype_of(x) is not None}

        def forward(free: Sequence[Any], arrays: Mapping[int, Any]) -> jax.Array:
            filled = [arrays.get(i, x) for i, x in enumerate(leaves)]
            args, kwargs = jax.tree.unflatten(treedef, filled)
            return objective.evaluate(free, model.held, args, kwargs).loss

        free = objective.free_leaves
        body = Body.of(jax.make_jaxpr(forward)(free, arrays))
        self._graph = Graph(body)
        closed_over = [x for x in body.consts if isinstance(x, jax.core.Tracer | jax.Ref)]
        given = [*free, *arrays.values(), *closed_over]
        self._known = dict(zip(self._graph.values("input"), given, strict=False))
        self._parameters = set(self._graph.inputs[: len(free)])
        self._batch = set(self._graph.inputs[len(free) :]) or self._known.keys() - self._parameters
        divisions = [x for op in ("div", "pow", "integer_pow") for x in self._graph.values(op)]
        self._divisions = {
            found.mean: found.division
            for found in map(means.masked_mean, divisions)
            if found and not found.count.value.shape
        }

    def own_count(self) -> jax.Array | None:
        counts, others = self._counts()
        if any(map(self._has_a_count_for_each_column, others)):
            raise _inseparable("the loss is divided by several counts, each over the first axis")
        if not counts:
            return None
        if any(means.is_smoothed(x) for x in self._denominators()):
            raise _inseparable("the loss is divided by more than its count")
        if len(set(map(means.spelling, counts))) > 1:
            raise _inseparable("the terms of the loss are divided by different counts")
        if any(map(self._reads_the_batch, others)):
            raise _inseparable("only a part of the loss is divided by its count")
        return self._evaluated(counts[0])

    def own_share(self, weight: Any) -> Any:
        """`weight`, or if that counts all devices' entries, the part that is this device's."""
        counts, _ = self._counts()
        is_summed = _is_summed_over(weight, self._axis_names)
        if not counts or not (is_summed or _is_computable(counts[0])):
            return weight
        count, weight = self._evaluated(counts[0]), jnp.asarray(weight, float)
        count, weight = made_varying((count, weight), self._axis_names)
        total = lax.psum(count, self._axis_names)
        # A total that was taken before the step is known only by its value.
        is_total = (weight == total) | (weight == total / lax.axis_size(self._axis_names))
        is_total = (is_total & (weight != count)) | is_summed
        return jnp.where(is_total, count, weight)

    def require_mean(self, weight: Any) -> None:
        """Refuse a loss that sums over the very entries that `weight` counts."""

        def terms(value: Value) -> Sequence[Value]:
            return value.inputs if value.op in _ADDING and not value.shape else ()

        for term in reach(self._graph.outputs, terms):
            if term.op in ("reduce_sum", "dot_general") and self._sums_over(term, weight):
                raise refusal(
                    AccumulationKind.INVALID_WEIGHT,
                    "the loss is a sum over the entries that weight= counts, and not their mean",
                    "divide the loss by that count, since the guard multiplies by it again",
                )

    def _sums_over(self, total: Value, weight: Any) -> bool:
        def operands(value: Value) -> Sequence[Value]:
            return value.inputs if value.op in _PRODUCTS or value is total else ()

        steps = list(reach([total], operands))
        factors = [x for x in steps if not operands(x) and literal(x) != 0]
        if any(x.op == "div" or (not x.shape and x.op != "constant") for x in factors):
            return False  # It may be normalized entry by entry.
        # In `sum(params * x)`, what is summed over are the parameters.
        if not self._parameters.isdisjoint(factors):
            return False
        entries = total.inputs[0]
        if isinstance(weight, float):
            is_like_a_leaf = any(x.shape == entries.shape for x in self._parameters)
            has_rows = weight > 1 and weight in (entries.shape[0], np.prod(entries.shape))
            if has_rows and all(x.shape for x in factors) and not is_like_a_leaf:
                return self._reads_the_batch(total)
        return any(self._counts_it(weight, x) for x in steps if x.shape and x is not entries)

    def _counts_it(self, weight: Any, mask: Value) -> bool:
        data = means.mask_data(mask)
        if not data or not data <= self._known.keys() - self._parameters:
            return False
        arrays = [self._known[x] for x in data]
        if is_traced(weight):
            return not set(map(id, arrays)).isdisjoint(map(id, _history([weight])))
        if is_traced(arrays) or versions.is_staging() or not _is_computable(mask):
            return False
        return bool(_computed(mask, self._known).sum() == weight != 1)

    def _counts(self) -> tuple[list[Value], list[Value]]:
        """The counts that terms of the loss are divided by, and the terms that have none."""
        counts, others = [], []
        for term in reach(self._graph.outputs, self._terms):
            if count := self._count_of(term):
                counts.append(count)
            elif not self._terms(term):
                others.append(term)
        return counts, others

    def _terms(self, value: Value) -> Sequence[Value]:
        """The scalars of which `value` is a weighted sum."""
        if any(operand.shape for operand in value.inputs) or self._count_of(value):
            return ()
        if value.op in _ADDING or value.op == "mul":
            return value.inputs
        if value.op in ("select_n", "merge"):
            return value.inputs[1:]
        return value.inputs[:1] if value.op == "div" else ()

    def _denominators(self) -> list[Value]:
        """What the terms that have a count are divided by."""
        terms = filter(self._count_of, reach(self._graph.outputs, self._terms))
        return [x for x in map(self._denominator_of, terms) if x is not None]

    def _denominator_of(self, mean: Value) -> Value | None:
        return None if mean.shape else means.denominator_of(self._divisions.get(mean, mean))

    def _count_of(self, mean: Value) -> Value | None:
        """The number of entries that this scalar is divided by, if the batch decides it."""
        denominator = self._denominator_of(mean)
        if denominator is None:
            return None
        steps = list(means.steps_to(denominator))
        count = next((x for x in steps if x.op in _TOTALS), steps[-1])
        # The batch may bring its count along.
        is_given = count.op == "input" and _is_masked_sum(mean.inputs[0])
        is_counted = _is_total(count) or (is_given and self._reads_the_batch(mean.inputs[0]))
        return count if is_counted and self._follows_the_data(count) else None

    def _has_a_count_for_each_column(self, term: Value) -> bool:
        """Whether it averages masked means over the rows, such as one for each task."""

        def linear_operands(value: Value) -> Sequence[Value]:
            if value.op in _ADDING or value.op in _PRODUCTS:
                return value.inputs
            return value.inputs[:1] if value.op == "div" else ()

        for denominator in filter(None, map(means.denominator_of, reach([term], linear_operands))):
            for count in means.steps_to(denominator):
                is_by_column = count.op == "reduce_sum" and 0 in count.params["axes"]
                if is_by_column and count.shape and self._follows_the_data(count):
                    return True
        return False

    def _follows_the_data(self, count: Value) -> bool:
        """Whether it is no constant, nor moved by the parameters, as a Dice loss's is."""

        def smooth_operands(value: Value) -> Iterator[Value]:
            is_smooth = value.op != "stop_gradient" and jnp.issubdtype(value.dtype, jnp.inexact)
            return iter(value.inputs if is_smooth else ())

        sources = list(reach([count], smooth_operands))
        is_constant = all(x.op != "input" and not x.shape for x in _sources(count))
        return not is_constant and self._parameters.isdisjoint(sources)

    def _reads_the_batch(self, term: Value) -> bool:
        """Whether it is more than a penalty on the parameters, or a setting."""
        arrays = (x for x in _sources(term) if x in self._batch and x.shape)
        # A penalty may compare the parameters with a copy of them.
        shapes = {x.shape for x in self._parameters}
        is_layer = any(x.op in primitives.MATMULS for x in _sources(term))
        return any(is_layer or x.shape not in shapes for x in arrays)

    def _evaluated(self, count: Value) -> jax.Array:
        if not _is_computable(count):
            raise _inseparable(
                "the loss is divided by a count that comes out of a loop or a branch"
            )
        number = lax.stop_gradient(jnp.asarray(_computed(count, self._known), float))
        if varying_axes(number) - self._graph.outputs[0].aval.manual_axis_type.varying:
            raise _inseparable(
                "each device divides by its own count before the losses are averaged"
            )
        return number


def _inseparable(problem: str) -> GuardError:
    message = f"{problem}, so the mean of several such losses may not be the whole batch's"
    return refusal(GradientKind.INSEPARABLE_BATCH, message, _WEIGHT_REMEDY)


def _is_total(count: Value) -> bool:
    """Whether it is made of sums, as `size - padding.sum()` is, or a loop adds it up."""

    def terms(value: Value) -> Sequence[Value]:
        return value.inputs if value.op in _COPIES or value.op in ("add", "sub", "mul") else ()

    return any(x.op in _TOTALS or x.op == "exit" for x in reach([count], terms))


def _is_masked_sum(total: Value) -> bool:
    factors = reach([total], lambda value: value.inputs if value.op in _PRODUCTS else ())
    return any(x.shape and means.mask_data(x) for x in factors)


def _sources(value: Value) -> list[Value]:
    return list(reach([value], lambda each: each.inputs))


def _is_computable(value: Value) -> bool:
    return all(source.operation.kind in _PLAIN_KINDS for source in _sources(value))


def _computed(value: Value, inputs: Mapping[Value, Any]) -> Any:
    """Run just the operations that `value` needs."""
    known = dict(inputs)
    for operation in sorted({x.operation for x in _sources(value)}, key=lambda x: x.order):
        if operation.name == "constant":
            known[operation.results[0]] = operation.results[0].data
        elif operation.eqn is not None:
            # The graph leaves out the casts that make operands vary alike under shard_map.
            operands = [known[x] for x in operation.inputs]
            operands = made_varying(operands, set().union(*map(varying_axes, operands)))
            known.update(zip(operation.results, bind(operation.eqn, operands), strict=True))
    return known[value]


def require_own_weight(weight: Any, gradients: Iterable[Any], axis_names: Axes) -> None:
    """Refuse the count of all devices as the weight of one device's own mean."""
    if not axis_names or not _is_summed_over(weight, axis_names):
        return
    if not _has_sum_over(gradients, axis_names):
        raise refusal(
            AccumulationKind.INVALID_WEIGHT,
            f"the weight is summed over {axis_names[0]!r}, so all devices would weigh the same",
            "pass each device's own count, with no psum or pmean: the guard adds them up",
        )


def is_reduced_already(gradient: Any, weight: Any, axis_names: Axes) -> bool:
    """Whether it is a `psum` of the devices' own gradients, or a `pmean` that lost their weights.

    Under `pmap` and with `check_vma=False` its type does not tell. One that also has a count of all
    devices in it is the whole batch's, and reducing that again changes nothing.
    """
    eqn, is_mean = versions.staged_equation(gradient), False
    while eqn is not None and eqn.primitive.name in (CAST, "div"):
        if not all(map(versions.is_staged_literal, eqn.in_tracers[1:])):
            return False
        is_mean |= eqn.primitive.name == "div"
        eqn = versions.staged_equation(eqn.in_tracers[0])
    if not _is_sum_over(eqn, axis_names) or (is_mean and not is_traced(weight)):
        return False
    return not _has_sum_over(eqn.in_tracers, axis_names)


def _is_summed_over(weight: Any, axis_names: Axes) -> bool:
    """Whether all that `weight` is made of went through a sum over these devices."""

    def is_sum(x: Any) -> bool:
        return _is_sum_over(versions.staged_equation(x), axis_names)

    history = _history([weight], is_sum)
    roots = [x for x in history if versions.staged_equation(x) is None]
    return any(map(is_sum, history)) and all(map(versions.is_staged_literal, roots))


def _has_sum_over(gradients: Iterable[Any], axis_names: Axes) -> bool:
    """Whether any sum over these devices went into `gradients`, as a global count does."""
    for eqn in filter(None, map(versions.staged_equation, _history(gradients))):
        inner = (each for jaxpr in jaxprs_in_params(eqn.params) for each, _ in walk(jaxpr))
        if any(_is_sum_over(each, axis_names) for each in (eqn, *inner)):
            return True
    return False


def _is_sum_over(eqn: Any, axis_names: Axes) -> bool:
    if eqn is None or eqn.primitive.name not in primitives.SHARD_SUMS:
        return False
    return not set(axis_names).isdisjoint(eqn.params["axes"])


def _history(values: Iterable[Any], is_end: Callable[[Any], bool] = lambda _: False) -> list[Any]:
    """The tracers of the step that is being traced from which these were computed."""
    found = list(values)
    seen = set(map(id, found))
    for x in found:
        eqn = versions.staged_equation(x)
        for operand in () if eqn is None or is_end(x) else eqn.in_tracers:
            if id(operand) not in seen:
                seen.add(id(operand))
                found.append(operand)
    return found


def counter(count: Value, degree: int, inputs: Sequence[Value]) -> Counter | None:
    """A function from the rows of a microbatch of any size to what its loss is a mean over.

    It is `None` unless the count is one number that follows plainly from the rows. One that the
    parameters move has a gradient of its own, which no weighting of microbatches would give.

    Args:
        count: A sum over the rows, or with a `degree` of -1 their mean.
        inputs: The rows, in the graph of `count`.
    """
    if count.shape or degree not in (0, -1) or not _is_computable(count):
        return None
    for source in _sources(count):
        if source.kind is Kind.COLLECTIVE or (source.op == "input" and source not in inputs):
            return None
    size: int = inputs[0].shape[0]

    def of_that_size(rows: Sequence[jax.Array]) -> jax.Array:
        number = _computed(count, dict(zip(inputs, rows, strict=True)))
        return jnp.asarray(number, float) * (size if degree == -1 else 1)

    def of_one_row(row: Sequence[jax.Array]) -> jax.Array:
        return of_that_size([jnp.broadcast_to(x, (size, *x.shape)) for x in row]) / size

    def counted(rows: Sequence[jax.Array]) -> jax.Array:
        if len(rows[0]) == size:
            return of_that_size(rows)
        return jax.vmap(of_one_row)(rows).sum()

    return counted
