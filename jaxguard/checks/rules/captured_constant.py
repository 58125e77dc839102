"""The function closes over arrays of 64 KiB or more, one or many together.

They are frozen into the compiled program: later changes to them are ignored, compiling is slower,
and every compiled version holds its own copy.

Left alone: small constants, whatever the step computes with `jnp`, such as a mask, and traced
values that a loop body or an inner function closes over.

Bad:

```python
table = jnp.ones((1024, 64))

report = jg.check(lambda ids: table[ids], jnp.arange(8))
```

Good:

```python
table = jnp.ones((1024, 64))

report = jg.check(lambda table, ids: table[ids], table, jnp.arange(8))
```
"""

import dataclasses
from collections.abc import Iterator

from jaxguard._core.findings import Source
from jaxguard.checks.analyses import ops
from jaxguard.checks.analyses.graph import Value
from jaxguard.checks.program import Program
from jaxguard.checks.registry import RuleKind, Suspicion, rule

_LARGE = 64 * 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class CapturedConstant(Suspicion):
    nbytes: int
    arrays: int


@rule(RuleKind.CAPTURED_CONSTANT)
def find(program: Program) -> Iterator[Suspicion]:
    arrays = {
        id(constant.data): constant
        for constant in reversed(program.graph.values("constant"))
        if constant.shape and constant.users
    }
    captured = sorted(arrays.values(), key=lambda array: (-ops.nbytes(array), array.order))
    if (nbytes := sum(map(ops.nbytes, captured))) < _LARGE:
        return
    largest, *others = captured
    what = f"{len(captured)} arrays, the largest {largest}" if others else str(largest)
    lines = dict.fromkeys(_first_use(other) for other in others if ops.nbytes(other) >= _LARGE)
    lines.pop(source := _first_use(largest), None)
    yield CapturedConstant(
        kind=RuleKind.CAPTURED_CONSTANT,
        message=f"the function closes over {nbytes / 1024:,.0f} KiB: {what}",
        source=source or program.source,
        notes=(
            "they are frozen into the compiled program, which ignores later changes to them",
            *(f"another large one is used at {line}" for line in list(lines)[:3]),
        ),
        help="pass them as arguments, or compute them in the function with `jnp`",
        nbytes=nbytes,
        arrays=len(captured),
    )


def _first_use(constant: Value) -> Source | None:
    return next((user.source for user, _ in ops.uses(constant)), constant.users[0].source)
