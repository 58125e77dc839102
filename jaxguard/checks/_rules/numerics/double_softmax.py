"""Probabilities are passed where logits belong.

A model that ends in a softmax or a sigmoid still trains if its loss applies that function again.
But its "logits" lie between 0 and 1, so the loss cannot fall far and the gradients are weak.

Left alone:

- A `log` between the two.
- `log_softmax` applied twice, which changes nothing.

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

from collections.abc import Callable, Iterator

from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.source import intent
from jaxguard.checks._analyses.source.places import place, written_at
from jaxguard.checks._program import Program
from jaxguard.checks._registry import RuleKind, Suspicion, rule

_LOG_SUM_EXP = ops.COPIES | {"exp", "reduce_sum", "abs", "log"}


@rule(RuleKind.DOUBLE_SOFTMAX)
def find(program: Program) -> Iterator[Suspicion]:
    for softmax in filter(_is_softmax, program.values("div")):
        yield from _uses_as_logits(softmax, "softmax", _starts_log_softmax)
    for sigmoid in program.values("logistic"):
        yield from _uses_as_logits(sigmoid, "sigmoid", _starts_log_sigmoid)


def _uses_as_logits(
    probabilities: Value, name: str, takes_logits: Callable[[Value, Value], bool]
) -> Iterator[Suspicion]:
    for user in search.uses(probabilities):
        if takes_logits(user, probabilities) and not user.is_backward:
            yield Suspicion(
                kind=RuleKind.DOUBLE_SOFTMAX,
                message=f"the result of a {name} is used as logits",
                notes=(f"the {name} is applied again at {user.source or written_at(user)}",),
                help="return the logits, and leave the normalising to the loss",
                **place(probabilities),
            )


def _is_softmax(quotient: Value) -> bool:
    """Whether `quotient` is `exp(x) / sum(exp(x))`."""
    numerator = ops.original(quotient.inputs[0])
    if numerator.op != "exp":
        return False
    total = ops.original(quotient.inputs[1])
    return total.op == "reduce_sum" and ops.original(total.inputs[0]) is numerator


def _starts_log_sigmoid(user: Value, probabilities: Value) -> bool:
    """Whether `user` starts a call of `jax.nn.log_sigmoid` that is given `probabilities`."""
    if user.scope.library is probabilities.scope.library:
        return False
    return intent.jax_function(user) == "log_sigmoid"


def _starts_log_softmax(user: Value, probabilities: Value) -> bool:
    """Whether `user` starts `log(sum(exp(x - max(x))))`."""
    if user.op != "sub" or ops.original(user.inputs[0]) is not probabilities:
        return False
    if not search.is_maximum(user.inputs[1]):
        return False
    return any(later.op == "log" for later in search.downstream(user, _LOG_SUM_EXP))
