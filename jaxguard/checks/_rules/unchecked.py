"""A note, not a fault: the rules could not see into a part of the program.

The rules take the results of such a part as unknown, and go on. The cause is one of these:

- A callback, a foreign function or a kernel whose result the program uses.
- A primitive that jaxguard does not know.
- A rule that failed, or whose searches grew too long.
- A jitted function that is called so often that only its first calls were followed.

Left alone: a callback that only logs, and `eqx.error_if`.

Noted:

```python
def on_host(x):
    return jax.pure_callback(np.sort, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

report = jg.check(on_host, jnp.ones(4))
```

Checked:

```python
report = jg.check(jnp.sort, jnp.ones(4))
```
"""

from collections.abc import Iterator

from jaxguard._core import versions
from jaxguard._core.files import framework_of
from jaxguard._core.findings import Severity
from jaxguard._ir import primitives
from jaxguard._ir.nodes import Value
from jaxguard._ir.primitives import Kind
from jaxguard.checks._analyses.source.places import place, stack
from jaxguard.checks._program import Program
from jaxguard.checks._registry import RuleKind, Suspicion, rule

_MESSAGES = {
    Kind.FOREIGN: "the rules cannot see into `{}`",
    Kind.UNKNOWN: "the rules do not know the primitive `{}`",
}


@rule(RuleKind.UNCHECKED)
def find(program: Program) -> Iterator[Suspicion]:
    for name in program.graph.ops:
        message = _MESSAGES.get(primitives.entry(name).kind)
        if message is None:
            continue
        for value in program.values(name):
            if not only_asserts(value):
                yield _note(value, message.format(name))
    if calls := program.graph.named("call"):
        message = f"{len(calls):,} calls were checked only where they first occur"
        yield _note(next(iter(calls[0].results), None), message)


def only_asserts(value: Value) -> bool:
    """Whether `value` comes from a run-time assertion, such as `eqx.error_if`."""
    callers = {(framework_of(line.file), line.function) for line in stack(value)}
    return not callers.isdisjoint(versions.ASSERTING_FUNCTIONS)


def _note(value: Value | None, message: str) -> Suspicion:
    return Suspicion(
        kind=RuleKind.UNCHECKED,
        severity=Severity.NOTE,
        message=message,
        help="faults that pass through it can go unreported",
        **place(value),
    )
