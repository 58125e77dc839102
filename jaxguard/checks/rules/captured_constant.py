"""The function closes over arrays of 64 KiB or more, one or many together.

They are frozen into the compiled program: later changes to them are ignored, compiling is slower,
and every compiled version holds its own copy.

Left alone: small constants, whatever the step computes with `jnp`, a causal mask from NumPy, and
traced values that a loop body or an inner function closes over.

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

import numpy as np

from jaxguard._core import versions
from jaxguard._core.findings import Source
from jaxguard.checks.analyses import intent, ops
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
        if constant.shape and constant.users and not _is_derived(constant)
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


def _is_derived(constant: Value) -> bool:
    """Whether it follows from the shapes alone, and so cannot go stale: a rotary table, a mask."""
    frame = intent.caller(constant.users[0])
    if frame and frame[0].co_qualname.startswith(versions.TABULATING_CALLERS):
        return True
    if (
        not isinstance(constant.data, np.ndarray)
        or np.squeeze(constant.data).ndim != 2
        or not constant.data.size
    ):
        return False
    table = np.squeeze(constant.data)
    return bool(table[0, -1] != table[-1, 0]) and np.array_equal(table[1:, 1:], table[:-1, :-1])


def _first_use(constant: Value) -> Source | None:
    return next((user.source for user, _ in ops.uses(constant)), constant.users[0].source)
