"""A note, not a fault: the rules could not see into a part of the program.

That is a callback, a foreign function, a kernel or another primitive with a jaxpr of unknown
wiring; a rule that could not finish; or a jitted function that is called so often that only its
first calls were followed. The rules take the results of such a part as unknown, and go on.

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

from jax.extend.core import jaxprs_in_params

from jaxguard._core.findings import Finding, Severity
from jaxguard._core.markers import GUARD_SCOPE
from jaxguard.checks.analyses import ops
from jaxguard.checks.analyses.graph import Value
from jaxguard.checks.program import Program
from jaxguard.checks.registry import RuleKind, rule

_FOREIGN = ("pure_callback", "io_callback", "ffi_call", "call_exported", "buffer_callback")
# The graph follows control flow, and the jaxpr of a reduction only combines two scalars.
_UNDERSTOOD = ops.SCATTERS | ops.PASSAGES | {"carry", "merge", "call", "reduce", "reduce_window"}


@rule(RuleKind.UNCHECKED)
def find(program: Program) -> Iterator[Finding]:
    graph = program.graph
    for op in graph.ops:
        if op not in _UNDERSTOOD and (
            op in _FOREIGN or any(jaxprs_in_params(graph.first(op).params))
        ):
            for value in graph.values(op):
                if not value.is_under(GUARD_SCOPE):
                    yield _note(value, f"the rules cannot see into `{op}`")
    for value in graph.skipped[:1]:
        yield _note(value, f"{len(graph.skipped):,} calls were checked only where they first occur")


def _note(value: Value, message: str) -> Finding:
    return Finding(
        kind=RuleKind.UNCHECKED,
        severity=Severity.NOTE,
        message=message,
        source=value.source,
        help="faults that pass through it can go unreported",
    )
