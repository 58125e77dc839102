"""The loss cannot reach a parameter, so its gradient is always zero.

The parameter is unused, lies behind `argmax` or rounding, is dropped by a custom rule, or is read
from a closure and not from the argument that is differentiated. Weight decay can hide this, as it
moves the parameter all the same.

Left alone: parameters behind `stop_gradient`, and those whose gradient the optimizer discards, as
`optax.set_to_zero` does.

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
from collections.abc import Container, Iterable, Iterator, Sequence

from jaxguard._core import versions
from jaxguard._core.findings import Source
from jaxguard._core.markers import GUARD_SCOPE
from jaxguard.checks.analyses import intent, ops
from jaxguard.checks.analyses.graph import Value, reach
from jaxguard.checks.analyses.influence import Influence
from jaxguard.checks.analyses.state import Slot
from jaxguard.checks.program import Program
from jaxguard.checks.registry import RuleKind, Suspicion, rule

_OPTIMIZER = ops.ELEMENTWISE | ops.COPIES | ops.SHARD_SUMS | {"carry", "merge"}
_LONGEST_UPDATE = 256
_SLOWEST_MOMENT = 0.9995


@dataclasses.dataclass(frozen=True, kw_only=True)
class NoGradient(Suspicion):
    """`cause` is `"unused"`, `"bypassed"`, or the operation that has no derivative."""

    cause: str


@rule(RuleKind.NO_GRADIENT, per_leaf=True)
def find(program: Program) -> Iterator[Suspicion]:
    influence = Influence(program.graph)
    slots = {slot.new: slot for slot in program.state if slot.lineage}
    outputs = {value: place for place, value in enumerate(program.graph.outputs)}
    for zero in _zero_gradients(program, outputs):
        flow = set(reach([zero], _onward, _LONGEST_UPDATE))
        places = sorted(outputs[value] for value in flow if value in outputs)
        if updated := [slots[value] for value in flow if value in slots]:
            parameter = _updated_parameter(updated, flow)
        else:
            zeros = (j for j in places if not _has_gradient(program.graph.outputs[j], flow))
            parameter = next(filter(None, (_mirrored(j, program, influence) for j in zeros)), None)
        if parameter is None or not ops.is_float(parameter.dtype):
            continue
        # The total of a parameter's gradients has its keys, and stands in for it.
        owners = [parameter, *(x for j in places for x in program.namesakes(j) if updated)]
        if _is_rescaled(zero) and len(set(owners)) == 1 and not ops.is_read(parameter):
            continue  # A parameter would have moments, or be read by the loss.
        if not any(map(influence.is_frozen, owners)):
            yield _finding(parameter, zero, program, influence)


def _finding(parameter: Value, zero: Value, program: Program, influence: Influence) -> NoGradient:
    if influence.is_smooth(parameter):
        use = next((user for user, _ in ops.uses(parameter) if user.is_forward), zero)
        cause, source = "bypassed", _custom_rule(parameter, program) or use.source
        note = "the loss uses it, but through a closure or a custom rule that drops its gradient"
        remedy = "read it from the differentiated argument, or return its cotangent from the rule"
    elif obstacle := influence.obstacle(parameter):
        cause, source = obstacle.op, obstacle.source
        name = "a cast to integers" if cause == ops.CAST else f"`{cause}`"
        note = f"it reaches the loss only through {name}, whose derivative is zero"
        remedy = "use a smooth or a straight-through version"
    else:
        cause, source, note = "unused", zero.source, "the loss does not use it"
        remedy = "use it, or take it out of the parameters"
    return NoGradient(
        kind=RuleKind.NO_GRADIENT,
        message=f"the gradient of {program.path(parameter)} is always zero",
        source=source or program.source,
        path=program.path(parameter),
        notes=(note,),
        help=f"{remedy}; if it is frozen on purpose, say so with `jax.lax.stop_gradient`",
        cause=cause,
    )


def _custom_rule(parameter: Value, program: Program) -> Source | None:
    """The last line that ran of the backward rule, if the parameter enters the only one."""
    if not any(intent.is_in_custom_rule(user) for user, _ in ops.uses(parameter)):
        return None
    graph = program.graph
    rules = [v.source for v in graph.values(*graph.ops) if intent.is_in_backward_rule(v)]
    return rules[-1] if len({source and source.function for source in rules}) == 1 else None


def _zero_gradients(program: Program, outputs: Container[Value]) -> Iterator[Value]:
    """The zeros that autodiff puts where no cotangent arrived, and a few others."""
    for value in program.graph.values("broadcast_in_dim"):
        fill = value.inputs[0]
        if value.scope.library or fill.op != "constant" or fill.shape:
            continue
        if program.ranges.constant(fill) != 0 or intent.is_in_jacobian(value):
            continue
        if value.is_backward or versions.ZERO_GRADIENT_FRAMES & intent.jax_functions(value):
            yield value
    if not program.differentiates:
        return
    for value in program.graph.values("constant"):  # A scalar's is a bare literal.
        if value.shape or not ops.is_float(value.dtype) or float(value.data):
            continue
        is_used = value in outputs or (value.users and _is_scalar_optimizer(value.users[0]))
        if is_used or _is_rescaled(value):
            yield value


def _is_scalar_optimizer(value: Value) -> bool:
    """Whether it is `rate * 0`, `0 ** 2` or `0 + decay * momentum`, which nobody writes."""
    if value.shape or value.op not in ("mul", "integer_pow", "square", "add"):
        return False
    others = [x for x in value.inputs if x.op != "constant"]
    if value.op != "add" or not others:
        return not others
    return others[0].op == "mul" and {x.op for x in others[0].inputs} == {"constant", "input"}


def _is_rescaled(zero: Value) -> bool:
    """Whether a literal zero is clipped, unscaled or gathered: a gradient, or an absent metric."""
    if zero.op != "constant" or not zero.users or _is_scalar_optimizer(user := zero.users[0]):
        return False
    if user.op == "mul":
        return not user.is_under(GUARD_SCOPE) and any(u.is_under(GUARD_SCOPE) for u in user.users)
    return user.op in ("div", "reshape") and not user.shape


def _onward(value: Value) -> Iterator[Value]:
    """Where a zero gradient goes next, on its way through the optimizer."""
    for user in value.users:
        is_mean = user.op == "reduce_sum" and bool(user.shape) and user.shape == value.shape[1:]
        is_stack = user.op in ("scan_out", "shard") or user.is_under(versions.MAPPED)
        if not (is_mean or user.op in _OPTIMIZER) or not ops.is_float(user.dtype):
            continue
        if ops.size(user.shape) > ops.size(value.shape) and not is_stack:
            continue
        if user.op in ops.COPIES or is_mean or not user.is_backward:
            yield user


def _has_gradient(new: Value, flow: set[Value]) -> bool:
    """Whether another loss gives the same parameter a gradient."""

    def earlier(value: Value) -> Iterable[Value]:
        operands = value.inputs if value.op in _OPTIMIZER else ()
        return (x for x in operands if ops.is_float(x.dtype) and (x.shape or not new.shape))

    found = reach([new], earlier, _LONGEST_UPDATE)
    return any(v.is_backward and v not in flow and ops.original(v).op != "constant" for v in found)


def _updated_parameter(slots: Sequence[Slot], flow: set[Value]) -> Value | None:
    """The parameter among the state that a zero reaches, beside its moments and its averages."""

    def likeness(slot: Slot) -> tuple[bool, float, int]:
        return ops.is_read(slot.old), slot.lineage.weight if slot.lineage else 0, -slot.old.order

    slot = max(slots, key=likeness)
    is_read, weight, _ = likeness(slot)
    is_moment = not is_read and weight < _SLOWEST_MOMENT  # A later link discards the update.
    return None if is_moment or _has_gradient(slot.new, flow) else slot.old


def _mirrored(place: int, program: Program, influence: Influence) -> Value | None:
    """The argument whose gradient the zero at `place` is."""
    results, outputs = program.trace.results, program.graph.outputs
    if outputs[place].op == "constant":
        # A literal zero may as well be a total that was reset, unless it stands among gradients.
        parent = results.keys[results.traced[place]][:-1]
        starts = (results.keys[leaf][: len(parent)] for leaf in results.traced)
        siblings = (x for x, start in zip(outputs, starts, strict=True) if start == parent)
        if not any(sibling.is_backward for sibling in siblings):
            return None
    bare = sorted(program.namesakes(place, bare=True), key=influence.is_smooth)
    return next(iter(program.namesakes(place) or bare), None)
