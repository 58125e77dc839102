"""The function closes over arrays of 64 KiB or more, one or many together.

They are frozen into the compiled program: later changes to them are ignored, compiling is slower,
and every compiled version holds its own copy.

Below 16 MiB, two kinds of arrays get only a note: integers that no loss reads, such as a game's
lookup tables, and a data set that is used whole by a function which takes no other data, such as a
sampler.

Left alone:

- Small constants, and a causal mask from NumPy.
- Whatever the step computes with `jnp`.
- Traced values that a loop body or an inner function closes over.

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
from collections.abc import Iterable, Iterator

import jax.numpy as jnp
import numpy as np

from jaxguard._core import versions
from jaxguard._core.findings import Severity
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.source import intent
from jaxguard.checks._analyses.source.places import place, written_at
from jaxguard.checks._program import Program
from jaxguard.checks._registry import RuleKind, Suspicion, rule

_LARGE, _HUGE = 64 * 1024, 16 * 1024**2
_OTHERS_SHOWN = 3
_ROWS_COMPARED = 64
_ROUNDING = 0.02  # What a sum of two sines may be off by in bfloat16.


@dataclasses.dataclass(frozen=True, kw_only=True)
class CapturedConstant(Suspicion):
    nbytes: int
    arrays: int


@rule(RuleKind.CAPTURED_CONSTANT)
def find(program: Program) -> Iterator[Suspicion]:
    arrays: dict[int, Value] = {}  # By identity, since an array that is used twice is held once.
    for constant in program.values("constant"):
        if constant.shape and constant.users:
            arrays.setdefault(id(constant.data), constant)
    if _total_bytes(arrays.values()) < _LARGE:
        return  # This spares most programs the next test, which reads tracebacks and contents.
    captured = [array for array in arrays.values() if not _follows_from_shapes(array)]
    nbytes = _total_bytes(captured)
    if nbytes < _LARGE:
        return

    largest, *others = sorted(captured, key=ops.nbytes, reverse=True)
    what = f"{len(captured)} arrays, the largest {largest}" if others else str(largest)
    large = [other for other in others if ops.nbytes(other) >= _LARGE]
    lines = dict.fromkeys(written_at(_first_use(array)) for array in [largest, *large])
    yield CapturedConstant(
        kind=RuleKind.CAPTURED_CONSTANT,
        severity=Severity.WARNING if _deserve_a_warning(captured, program) else Severity.NOTE,
        message=f"the function closes over {nbytes / 1024:,.0f} KiB: {what}",
        notes=(
            "they are frozen into the compiled program, which ignores later changes to them",
            *(f"another large one is used at {at}" for at in list(lines)[1 : 1 + _OTHERS_SHOWN]),
        ),
        help="pass them as arguments, or compute them in the function with `jnp`",
        nbytes=nbytes,
        arrays=len(captured),
        **place(_first_use(largest)),
    )


def _total_bytes(arrays: Iterable[Value]) -> int:
    return sum(map(ops.nbytes, arrays))


def _deserve_a_warning(arrays: list[Value], program: Program) -> bool:
    """Whether the arrays are huge, or of a kind that changes while the function is in use."""
    if _total_bytes(arrays) >= _HUGE:
        return True
    # A table of integers, such as a game's moves, is fixed unless it is a data set's tokens.
    arrays = [x for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact) or _is_trained_on(x)]
    if not _takes_data(program):
        # The arrays are then the one data set that the function fits, unless it draws batches.
        arrays = list(filter(_is_looked_up, arrays))
    return _total_bytes(arrays) >= _LARGE


def _takes_data(program: Program) -> bool:
    """Whether the function has an array among its arguments that is neither state nor a key."""
    state = {slot.old for slot in program.state}
    for argument in program.graph.inputs:
        if not argument.is_live or not argument.shape or argument in state:
            continue
        is_key = any(user.op.startswith("random_") for user in search.uses(argument))
        if not is_key:
            return True
    return False


def _is_looked_up(array: Value) -> bool:
    return any(user.op in ("gather", "dynamic_slice") for user in search.uses(array))


def _is_trained_on(array: Value) -> bool:
    batches = search.downstream(array, ops.ENTRYWISE | ops.PICKS)
    return any(user.is_forward for batch in batches for user in batch.users)


def _follows_from_shapes(constant: Value) -> bool:
    """Whether it is a table of positions or a causal mask, which cannot go stale."""
    if intent.is_called_by(constant.users[0], versions.TABULATING_CALLERS):
        return True
    return _is_causal_mask(constant) or _is_sinusoidal(constant)


def _is_causal_mask(constant: Value) -> bool:
    if not isinstance(constant.data, np.ndarray):
        return False
    table = np.squeeze(constant.data)
    if table.ndim != 2 or not table.size:
        return False
    # A causal mask is the same along each diagonal, and its two far corners differ.
    has_constant_diagonals = np.array_equal(table[1:, 1:], table[:-1, :-1])
    return has_constant_diagonals and bool(table[0, -1] != table[-1, 0])


def _is_sinusoidal(constant: Value) -> bool:
    """Whether each column is a sine or a cosine of the row's number, as positions are encoded."""
    is_readable = getattr(constant.data, "is_fully_addressable", True)
    is_inexact = jnp.issubdtype(constant.dtype, jnp.inexact)
    if not is_readable or not is_inexact or not 0 < ops.nbytes(constant) < _HUGE:
        return False
    table = np.squeeze(np.asarray(constant.data))
    if table.ndim < 2:
        return False
    rows = table[:_ROWS_COMPARED].astype(np.complex64).real
    rows = rows.reshape(len(rows), -1)
    is_sine, is_cosine = rows[0] == 0, rows[0] == 1
    if not (is_sine | is_cosine).all() or not -1 <= rows.min() < 0 or not rows.max() <= 1:
        return False

    # In a wave, the two neighbours of each entry add up to one and the same multiple of it.
    entries, neighbours = rows[1:-1], rows[:-2] + rows[2:]
    multiples = (entries * neighbours).sum(0) / ((entries**2).sum(0) + 1e-12)
    return bool(np.allclose(neighbours, multiples * entries, atol=_ROUNDING))


def _first_use(constant: Value) -> Value:
    return next(search.uses(constant), constant.users[0])
