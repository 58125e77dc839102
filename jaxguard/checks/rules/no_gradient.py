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
import functools
from collections.abc import Container, Iterable, Iterator

from jaxguard._core import versions
from jaxguard._core.findings import Source
from jaxguard.checks.analyses import intent, ops
from jaxguard.checks.analyses.graph import Value, reach
from jaxguard.checks.analyses.state import Slot
from jaxguard.checks.program import Program
from jaxguard.checks.registry import RuleKind, Suspicion, rule

_STEPS = frozenset({"round", "floor", "ceil", "sign", "argmax", "argmin"})
_OPTIMIZER = ops.ELEMENTWISE | ops.COPIES | {"carry", "merge", "psum", "psum_invariant"}
_LONGEST_UPDATE = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class NoGradient(Suspicion):
    """`cause` is `"unused"`, `"bypassed"`, or the operation that has no derivative."""

    cause: str


@rule(RuleKind.NO_GRADIENT, per_leaf=True)
def find(program: Program) -> Iterator[Suspicion]:
    fates, slots = _Fates(program), {slot.new: slot for slot in program.state}
    outputs = {value: place for place, value in enumerate(program.graph.outputs)}
    for zero in _zero_gradients(program, outputs):
        flow = set(reach([zero], _onward, _LONGEST_UPDATE))
        updated = [slots[value] for value in flow if value in slots and slots[value].lineage]
        returned = [value for value in flow if value in outputs and value not in slots]
        if updated:
            slot = max(updated, key=_likeness_to_parameter)
            parameter = None if _has_gradient(slot.new, flow) else slot.old
        else:
            zeros = (outputs[value] for value in returned if not _has_gradient(value, flow))
            parameter = next(filter(None, (_mirrored(j, program, fates) for j in zeros)), None)
        if parameter and ops.is_float(parameter.dtype) and (fate := fates.of(parameter)):
            cause, note, remedy, source = fate
            yield NoGradient(
                kind=RuleKind.NO_GRADIENT,
                message=f"the gradient of {program.path(parameter)} is always zero",
                source=(
                    _custom_rule(parameter, program) or source or zero.source or program.source
                ),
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
        if program.ranges.constant(fill) != 0:
            continue
        is_autodiff = value.is_backward or versions.ZERO_GRADIENT_FRAMES & intent.jax_functions(
            value
        )
        if is_autodiff and not intent.is_in_jacobian(value):
            yield value
    if not program.differentiates:
        return
    for value in program.graph.values("constant"):  # A scalar's is a bare literal.
        is_used = value in outputs or (value.users and _is_scalar_optimizer(value.users[0]))
        if is_used and not value.shape and program.ranges.constant(value) == 0:
            yield value


def _is_scalar_optimizer(value: Value) -> bool:
    """Whether it is `rate * 0`, `0 ** 2` or `0 + decay * momentum`, which nobody writes."""
    if value.shape or value.op not in ("mul", "integer_pow", "square", "add"):
        return False
    others = [x for x in value.inputs if x.op != "constant"]
    if value.op != "add" or not others:
        return not others
    return others[0].op == "mul" and {x.op for x in others[0].inputs} == {"constant", "input"}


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


def _likeness_to_parameter(slot: Slot) -> tuple[bool, float, int]:
    """A gradient also reaches the optimizer's moments, and an average of the parameter."""
    is_read = any(user.is_forward for user, _ in ops.uses(slot.old))
    return is_read, slot.lineage.weight if slot.lineage else 0, -slot.old.order


def _mirrored(place: int, program: Program, fates: "_Fates") -> Value | None:
    """The argument whose gradient the zero at `place` is."""
    results, outputs = program.trace.results, program.graph.outputs
    if outputs[place].op == "constant":
        # A literal zero may as well be a total that was reset, unless it stands among gradients.
        parent = results.keys[results.traced[place]][:-1]
        keys = (results.keys[leaf][: len(parent)] for leaf in results.traced)
        if not any(
            x.is_backward for x, start in zip(outputs, keys, strict=True) if start == parent
        ):
            return None
    named = program.namesakes(place)
    bare = sorted(program.namesakes(place, bare=True), key=lambda value: value in fates.live)
    return next(iter(named or bare), None)


class _Fates:
    """What stands between each value and the loss. One search serves all parameters."""

    def __init__(self, program: Program) -> None:
        self._graph = program.graph

    def of(self, parameter: Value) -> tuple[str, str, str, Source | None] | None:
        """The cause, its description, the remedy and the line. `None` if it is frozen."""
        if any(user.op == "stop_gradient" for user in parameter.users):
            return None
        if parameter in self.live:
            use = next((user for user, _ in ops.uses(parameter) if user.is_forward), None)
            note = (
                "the loss uses it, but through a closure or a custom rule that drops its gradient"
            )
            remedy = (
                "read it from the differentiated argument, or return its cotangent from the rule"
            )
            return "bypassed", note, remedy, use.source if use else None
        if parameter in self._frozen and parameter not in self._behind_steps:
            return None
        if step := self._behind_steps.get(parameter) or self._behind_tests.get(parameter):
            name = "a cast to integers" if step.op == ops.CAST else f"`{step.op}`"
            note = f"it reaches the loss only through {name}, whose derivative is zero"
            return step.op, note, "use a smooth or a straight-through version", step.source
        return (
            "unused",
            "the loss does not use it",
            "use it, or take it out of the parameters",
            None,
        )

    @functools.cached_property
    def live(self) -> dict[Value, Value]:
        """What a scalar at the end of a forward pass depends on smoothly."""
        scalars = (v for v in self._graph.values(*self._graph.ops) if not v.shape)
        ends = [
            value
            for value in scalars
            if ops.is_float(value.dtype) and value.op != "constant" and value.is_forward
            if not value.users
            or value in self._graph.outputs
            or any(not user.is_under(versions.FORWARD_PASS) for user in value.users)
        ]
        return _behind(end for end in ends if _is_smooth(end))

    @functools.cached_property
    def _frozen(self) -> dict[Value, Value]:
        stops = self._graph.values("stop_gradient")  # A softmax stops that of its maximum.
        return _behind(s for s in stops if all(v.op != "reduce_max" for v in ops.ancestry(s, 6)))

    @functools.cached_property
    def _behind_steps(self) -> dict[Value, Value]:
        casts = [cast for cast in self._graph.values(ops.CAST) if ops.is_integer(cast.dtype)]
        return _behind(v for v in self._graph.values(*_STEPS) + casts if v.is_forward)

    @functools.cached_property
    def _behind_tests(self) -> dict[Value, Value]:
        choices = self._graph.values(*ops.COMPARISONS, "sort", "top_k")
        return _behind(value for value in choices if value.is_forward)


def _is_smooth(value: Value) -> bool:
    return ops.is_float(value.dtype) and value.op not in _STEPS and value.op != "stop_gradient"


def _behind(ends: Iterable[Value]) -> dict[Value, Value]:
    """Each value that one of `ends` is computed from by smooth operations, with that end."""
    found: dict[Value, Value] = {}
    for end in ends:

        def operands(value: Value) -> Iterator[Value]:
            return (
                x for x in value.inputs if x not in found and _is_smooth(x) and not x.is_backward
            )

        found.update(dict.fromkeys(reach([end], operands), end))
    return found
