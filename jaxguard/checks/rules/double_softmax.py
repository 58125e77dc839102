"""Probabilities are passed where logits belong.

A model that ends in a softmax or a sigmoid, followed by a loss that applies it again, still trains,
but its "logits" lie between 0 and 1: the loss cannot fall far and the gradients are weak.

Left alone: a `log` between the two, and `log_softmax` applied twice, which changes nothing.

Bad:

```python
def loss(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(jax.nn.softmax(logits), labels).mean()

report = jg.check(loss, jnp.ones((8, 10)), jnp.zeros(8, int))
```

Good:

```python
def loss(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

report = jg.check(loss, jnp.ones((8, 10)), jnp.zeros(8, int))
```
"""

from collections.abc import Iterator

from jaxguard.checks.analyses import ops
from jaxguard.checks.analyses.graph import Value, reach
from jaxguard.checks.program import Program
from jaxguard.checks.registry import RuleKind, Suspicion, rule


@rule(RuleKind.DOUBLE_SOFTMAX)
def find(program: Program) -> Iterator[Suspicion]:
    for value in program.graph.values("div", "logistic"):
        name = "sigmoid" if value.op == "logistic" else "softmax"
        if (name == "softmax" and not _is_softmax(value)) or value.is_backward:
            continue
        takes_logits = _starts_log_sigmoid if name == "sigmoid" else _starts_log_softmax
        for user, _ in ops.uses(value):
            if takes_logits(user, value) and not user.is_backward:
                yield Suspicion(
                    kind=RuleKind.DOUBLE_SOFTMAX,
                    message=f"the result of a {name} is used as logits",
                    source=value.source,
                    notes=(f"the {name} is applied again at {user.source}",),
                    help="return the logits, and leave the normalising to the loss",
                )


def _starts_log_sigmoid(user: Value, probabilities: Value) -> bool:
    call = user.scope.library
    return (
        call is not None and call.name == "log_sigmoid" and call is not probabilities.scope.library
    )


def _is_softmax(quotient: Value) -> bool:
    numerator, total = map(ops.original, quotient.inputs)
    is_total = total.op == "reduce_sum" and ops.original(total.inputs[0]) is numerator
    return numerator.op == "exp" and is_total


def _starts_log_softmax(user: Value, probabilities: Value) -> bool:
    """Whether `user` starts `log(sum(exp(x - max(x))))`."""
    if user.op != "sub" or ops.original(user.inputs[0]) is not probabilities:
        return False
    if all(each.op != "reduce_max" for each in ops.ancestry(user.inputs[1], 10)):
        return False
    through = ops.COPIES | {"exp", "reduce_sum", "abs", "log"}
    later = reach([user], lambda each: (u for u in each.users if u.op in through), 16)
    return any(each.op == "log" for each in later)
