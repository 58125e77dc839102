"""The loss cannot reach a parameter, so its gradient is always zero.

The parameter is unused, lies behind `argmax` or rounding, is dropped by a custom rule, or is read
from a closure and not from the argument that is differentiated. Weight decay can hide the fault,
because it moves the parameter all the same.

Left alone:

- Parameters behind `stop_gradient`.
- Parameters whose gradient the optimizer discards, as `optax.set_to_zero` does.

Bad:

```python
def loss(params, x):
    return jnp.sum(jnp.round(x * params["scale"]) + params["bias"])

report = jg.check(jax.grad(loss), {"scale": jnp.ones(4), "bias": jnp.ones(4)}, jnp.ones(4))
```

Good:

```python
def loss(params, x):
    y = x * params["scale"]
    return jnp.sum(y + jax.lax.stop_gradient(jnp.round(y) - y) + params["bias"])

report = jg.check(jax.grad(loss), {"scale": jnp.ones(4), "bias": jnp.ones(4)}, jnp.ones(4))
```
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from jaxguard._core import versions
from jaxguard._core.markers import GUARD_SCOPE
from jaxguard._ir.counters import literal
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.source import intent
from jaxguard.checks._analyses.source.places import place, written_at
from jaxguard.checks._analyses.steps.influence import Influence
from jaxguard.checks._analyses.steps.lineage import Slot
from jaxguard.checks._analyses.steps.training import is_gradient
from jaxguard.checks._program import Program
from jaxguard.checks._registry import RuleKind, Suspicion, rule

_OPTIMIZER = ops.ENTRYWISE | ops.SHARD_SUMS | {"carry", "merge"}
_SLOWEST_MOMENT = 0.9995  # A step keeps at most this share of a moment, and more of a parameter.


@dataclasses.dataclass(frozen=True, kw_only=True)
class NoGradient(Suspicion):
    """`cause` is `"unused"`, `"bypassed"`, or the operation that has no derivative."""

    cause: str


@rule(RuleKind.NO_GRADIENT, per_leaf=True)
def find(program: Program) -> Iterator[Suspicion]:
    influence = Influence(program.graph)
    slots = {slot.new: slot for slot in program.state if slot.lineage}
    outputs = {value: index for index, value in enumerate(program.graph.outputs)}
    # Autodiff fills a missing gradient with zeros. Where those end up tells whose gradient it is.
    for zero in _zeros(program):
        flow = set(search.reach([zero], _next_in_optimizer))
        results = sorted(outputs[value] for value in flow if value in outputs)
        if not results or not _is_from_autodiff(zero):
            continue
        updated = [slots[value] for value in flow if value in slots]
        if updated:
            parameter = _updated_parameter(updated, flow)
        else:
            parameter = _returned_parameter(results, flow, program, influence)
        if parameter is None or not ops.is_float(parameter.dtype):
            continue

        owners = {parameter}
        if updated:
            # The total of a parameter's gradients has its keys, and stands in for it.
            owners.update(*map(program.namesakes, results))
        if _is_other_state(parameter, owners, zero, influence):
            continue
        if not any(map(influence.is_frozen, owners)):
            yield _finding(parameter, zero, program, influence)


def _is_other_state(leaf: Value, owners: set[Value], zero: Value, influence: Influence) -> bool:
    """Whether a leaf that a zero reaches is no parameter after all."""
    if search.is_read(leaf):
        return False  # The loss reads it.
    if _is_rescaled(zero) and len(owners) == 1:
        return True  # A parameter would have moments, so this is a metric.
    # The loss's data may be computed from it, as from an environment's state.
    return influence.is_smooth(leaf)


def _finding(parameter: Value, zero: Value, program: Program, influence: Influence) -> NoGradient:
    if influence.is_smooth(parameter):
        use = next((user for user in search.uses(parameter) if user.is_forward), zero)
        cause, at = "bypassed", _backward_rule(parameter, program) or use
        note = "the loss uses it, but through a closure or a custom rule that drops its gradient"
        remedy = "read it from the differentiated argument, or return its cotangent from the rule"
    elif obstacle := influence.obstacle(parameter):
        cause, at = obstacle.op, obstacle
        name = "a cast to integers" if cause == ops.CAST else f"`{cause}`"
        note = f"it reaches the loss only through {name}, whose derivative is zero"
        remedy = "use a smooth or a straight-through version"
    else:
        cause, at = "unused", zero
        note = "the loss does not use it"
        remedy = "use it, or take it out of the parameters"
    return NoGradient(
        kind=RuleKind.NO_GRADIENT,
        message=f"the gradient of {program.path(parameter)} is always zero",
        path=program.path(parameter),
        notes=(note,),
        help=f"{remedy}; if it is frozen on purpose, say so with `jax.lax.stop_gradient`",
        cause=cause,
        **place(at),
    )


def _backward_rule(parameter: Value, program: Program) -> Value | None:
    """Where to point at a custom backward rule that drops the parameter's gradient.

    That is the rule's last value. With several such rules in the program, none is blamed.
    """
    if not any(map(intent.is_in_custom_rule, search.uses(parameter))):
        return None
    graph = program.graph
    made = list(filter(intent.is_in_backward_rule, graph.values(*graph.ops)))
    rules = {(line.file, line.function) for line in map(written_at, made) if line}
    return made[-1] if len(rules) == 1 else None


def _zeros(program: Program) -> Iterator[Value]:
    """The values that may be the zeros which autodiff puts where no cotangent arrived."""
    yield from _zero_arrays(program)
    # A scalar's zero is a bare literal, with no traceback to tell who made it.
    if program.differentiates:
        yield from _zero_scalars(program)


def _zero_arrays(program: Program) -> Iterator[Value]:
    for value in program.values("broadcast_in_dim"):
        fill = value.inputs[0]
        if fill.op != "constant" or value.scope.library:
            continue
        if value.users and all(map(ops.squared, value.users)):
            continue  # It is the imaginary part of a real gradient, in Optax's moments.
        if literal(fill) == 0:
            yield value


def _zero_scalars(program: Program) -> Iterator[Value]:
    """The literal zeros that are used like gradients: returned, rescaled or fed to an optimizer."""
    outputs = {ops.original(output) for output in program.graph.outputs if not output.shape}
    for value in program.graph.values("constant"):
        if value.shape or not ops.is_float(value.dtype) or float(value.data) != 0:
            continue
        if value in outputs or _enters_an_optimizer(value) or _is_rescaled(value):
            yield value


def _is_from_autodiff(zero: Value) -> bool:
    if zero.op == "constant":
        return True  # A literal has no traceback. `_zero_scalars` has chosen it by its use.
    if intent.is_in_jacobian(zero):
        return False  # A Jacobian is expected to have blocks of zeros.
    if zero.is_backward:
        return True
    return not versions.ZERO_GRADIENT_FRAMES.isdisjoint(intent.jax_functions(zero))


def _enters_an_optimizer(zero: Value) -> bool:
    """Whether `zero` is in `rate * 0`, `0 ** 2` or `0 + decay * momentum`, which nobody writes."""
    if not zero.users:
        return False
    user = zero.users[0]
    if user.shape or user.op not in ("mul", "integer_pow", "square", "add"):
        return False
    others = [operand for operand in user.inputs if operand.op != "constant"]
    if not others:
        return True  # Python would have folded arithmetic on the user's own numbers.
    if user.op != "add" or others[0].op != "mul":
        return False
    return {factor.op for factor in others[0].inputs} == {"constant", "input"}


def _is_rescaled(zero: Value) -> bool:
    """Whether a literal zero is clipped, unscaled or gathered, as a gradient is.

    A metric that is switched off looks the same, as in `0.0 / count`.
    """
    if zero.op != "constant" or not zero.users or _enters_an_optimizer(zero):
        return False
    user = zero.users[0]
    if user.op == "mul":
        # A gradient may be multiplied on its way into `jg.guard`, as by a loss scale.
        enters_guard = any(later.is_under(GUARD_SCOPE) for later in user.users)
        return enters_guard and not user.is_under(GUARD_SCOPE)
    return user.op in ("div", "reshape") and not user.shape


def _next_in_optimizer(value: Value) -> Iterator[Value]:
    """Where a zero gradient goes next, on its way through the optimizer."""
    for user in value.users:
        if _passes_on(user, value) and not _is_broadcast(user, value):
            yield user


def _passes_on(user: Value, gradient: Value) -> bool:
    """Whether `user` is a step that an optimizer could take with a finished gradient."""
    if not ops.is_float(user.dtype):
        return False
    if user.op == "reduce_sum":
        # The gradients of examples or of microbatches are averaged over their leading axis.
        return bool(user.shape) and user.shape == gradient.shape[1:]
    if user.is_backward:
        # Arithmetic in the backward pass means that it was no finished gradient yet.
        return user.op in ops.COPIES
    return user.op in _OPTIMIZER


def _is_broadcast(user: Value, gradient: Value) -> bool:
    """Whether `user` spreads the zero over a larger array, which no optimizer does."""
    if ops.size(user.shape) <= ops.size(gradient.shape):
        return False
    # Loops, meshes and `vmap` only stack the gradients of one parameter.
    return user.op not in ("scan_out", "unshard") and not user.is_mapped


def _has_another_gradient(new: Value, flow: set[Value]) -> bool:
    """Whether `new` is also made from a real gradient, as when two losses share one tree."""

    def earlier(value: Value) -> Iterable[Value]:
        if value.op not in _OPTIMIZER:
            return ()
        floats = [operand for operand in value.inputs if ops.is_float(operand.dtype)]
        if ops.is_scalar(new):
            return floats
        # A scalar that meets an array, such as a clipping factor, is no gradient of it.
        return [operand for operand in floats if not ops.is_scalar(operand)]

    return any(is_gradient(value) and value not in flow for value in search.reach([new], earlier))


def _updated_parameter(slots: Sequence[Slot], flow: set[Value]) -> Value | None:
    """The parameter among the state that a zero reaches, beside its moments and its averages."""

    def likeness(slot: Slot) -> tuple[bool, float, int]:
        # The loss reads a parameter, and a step keeps more of it than of a moment.
        weight = slot.lineage.weight if slot.lineage else 0
        return search.is_read(slot.old), weight, -slot.old.order

    slot = max(slots, key=likeness)
    is_read, weight, _ = likeness(slot)
    if not is_read and weight < _SLOWEST_MOMENT:
        return None  # It is a moment, and a later link discards the update.
    if _has_another_gradient(slot.new, flow):
        return None
    return slot.old


def _returned_parameter(
    results: Sequence[int], flow: set[Value], program: Program, influence: Influence
) -> Value | None:
    """The argument whose gradient one of these results is."""
    for index in results:
        result = program.graph.outputs[index]
        if _has_another_gradient(result, flow) or _is_only_a_default(result, flow):
            continue
        # A literal zero may as well be a total that was reset, unless it stands among gradients.
        is_bare_zero = not result.shape and ops.is_literal(result)
        if is_bare_zero and not _is_among_gradients(index, program):
            continue
        if namesakes := program.namesakes(index):
            return namesakes[0]
        # Without keys several arguments may fit. One that the loss does not reach is likeliest.
        if bare := program.namesakes(index, bare=True):
            return min(bare, key=influence.is_smooth)
    return None


def _is_only_a_default(result: Value, flow: set[Value]) -> bool:
    """Whether the zero is one case of a choice, and a number that was computed is another."""
    for value in search.reach([result], lambda each: flow.intersection(each.inputs)):
        cases = value.inputs[1:] if value.op in ops.CHOICES else ()
        others = [ops.original(case).op for case in cases if case not in flow]
        if set(others) - {"constant", "input"}:
            return True
    return False


def _is_among_gradients(index: int, program: Program) -> bool:
    """Whether the container that holds this result also holds a result of a backward pass."""
    parent = program.output_keys[index][:-1]
    for output, keys in zip(program.graph.outputs, program.output_keys, strict=True):
        if keys[: len(parent)] != parent:
            continue
        if any(copy.is_backward for copy in search.upstream(output, ops.COPIES)):
            return True
    return False
