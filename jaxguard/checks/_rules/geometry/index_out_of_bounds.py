"""An index is provably out of range.

JAX raises nothing: a read is clamped or filled, and a write is dropped. The proof comes from
constants, `arange`, `linspace`, `randint`, `axis_index` and loop counters, from sums and products
of them, and from an `argmax` that is used as it is.

Left alone:

- Indices that are data, and clipped indices.
- An explicit `mode` or `fill_value`.
- A read that a condition on the same index skips or masks.
- What JAX's own functions do with their indices, such as the ids that `segment_sum` drops.

Bad:

```python
def differences(x):
    return jax.lax.map(lambda t: x[t + 1] - x[t], jnp.arange(len(x)))

report = jg.check(differences, jnp.ones(8))
```

Good:

```python
def differences(x):
    return jax.lax.map(lambda t: x[t + 1] - x[t], jnp.arange(len(x) - 1))

report = jg.check(differences, jnp.ones(8))
```
"""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.lax import GatherScatterMode

from jaxguard._core import versions
from jaxguard._ir.nodes import Value
from jaxguard.checks._analyses import ops, search
from jaxguard.checks._analyses.numerics.intervals import Range
from jaxguard.checks._analyses.source import expressions, intent
from jaxguard.checks._analyses.source.places import place
from jaxguard.checks._program import Program
from jaxguard.checks._registry import RuleKind, Suspicion, rule

_READS = ("gather", "dynamic_slice")


@dataclasses.dataclass(frozen=True, kw_only=True)
class IndexOutOfBounds(Suspicion):
    index: int
    axis: int
    size: int


class _IndexedSpan(NamedTuple):
    """An index, the axis that it indexes, and how many entries it takes from there on."""

    start: Value
    axis: int
    length: Any


@rule(RuleKind.INDEX_OUT_OF_BOUNDS)
def find(program: Program) -> Iterator[Suspicion]:
    by_cause = collections.defaultdict(list)
    for number, (index, finding) in enumerate(_overruns(program)):
        # One index that is too large for several arrays of one length is one mistake.
        varies_with = program.ranges[index].sources
        by_cause[varies_with or number, finding.index, finding.size].append(finding)
    for first, *others in by_cause.values():
        lines = {each.source for each in others if each.source} - {first.source}
        notes = [f"the same index is out of range at {line}" for line in sorted(lines)]
        yield dataclasses.replace(first, notes=(*first.notes, *notes))


def _overruns(program: Program) -> Iterator[tuple[Value, IndexOutOfBounds]]:
    """Each index that is out of range, with the finding for that one access."""
    for access in program.values(*_READS, "dynamic_update_slice", *ops.SCATTERS):
        function, array = intent.jax_function(access), access.inputs[0]
        if access.is_backward:
            continue  # It repeats the indices of an access in the forward pass.
        if function and function not in versions.INDEXING_FUNCTIONS:
            continue  # JAX's other functions go out of range on purpose, to drop entries.
        for span in _indexed_spans(access):
            size = array.shape[span.axis]
            worst = _worst_index(span, size, program)
            if worst is None or _is_handled(access, span.start):
                continue
            finding = IndexOutOfBounds(
                kind=RuleKind.INDEX_OUT_OF_BOUNDS,
                message=f"index {worst} is out of range for axis {span.axis} of {array}",
                path=program.path(array),
                notes=(
                    "the read is clamped or filled, with no error"
                    if access.op in _READS
                    else "the write is dropped or moved, with no error",
                ),
                help="mend the index or the length, or ask for a `mode` through `x.at[i]`",
                index=worst,
                axis=span.axis,
                size=size,
                **place(access),
            )
            yield span.start, finding


def _worst_index(span: _IndexedSpan, size: Any, program: Program) -> int | None:
    """An index that is surely reached and out of range, as it was written."""
    if not isinstance(size, int) or not isinstance(span.length, int):
        return None  # A symbolic size may be large enough.
    bounds = program.ranges[span.start]
    if not bounds.is_proven or _is_beside_an_argmax(span, bounds, program):
        return None
    if bounds.high + span.length > size:
        return int(bounds.high + span.length - 1)
    if bounds.low >= 0:
        return None
    # Where JAX wraps negative indices, it has already added the size.
    is_wrapped = any(step.op == "select_n" for step in search.chain(span.start))
    return int(bounds.low - size if is_wrapped else bounds.low)


def _is_beside_an_argmax(span: _IndexedSpan, bounds: Range, program: Program) -> bool:
    """Whether the span reaches past an `argmax`, as in `x[x.argmax() + 1]`.

    Any class can win an `argmax`, so its own range is reached. But the author may know that a match
    is never the last entry.
    """
    for source in bounds.sources or ():
        if isinstance(source.value, Value) and source.value.op in ("argmax", "argmin"):
            own = program.ranges[source.value]
            is_shifted = (own.low, own.high) != (bounds.low, bounds.high)
            return is_shifted or span.length > 1
    return False


def _indexed_spans(access: Value) -> list[_IndexedSpan]:
    """One span for each axis that `access` indexes, or none if they cannot be told apart."""
    array, params = access.inputs[0], access.params
    axes: Any = range(len(array.shape))
    if access.op == "dynamic_slice":
        starts, lengths = access.inputs[1:], access.shape
    elif access.op == "dynamic_update_slice":
        starts, lengths = access.inputs[2:], access.inputs[1].shape
    elif access.op == "gather":
        starts, lengths = _columns(access.inputs[1]), params["slice_sizes"]
        axes = params["dimension_numbers"].start_index_map
    else:
        starts, lengths = _columns(access.inputs[1]), _written_lengths(access)
        axes = params["dimension_numbers"].scatter_dims_to_operand_dims
    if len(starts) != len(axes) or not ops.size(access.shape):
        return []
    return [
        _IndexedSpan(start, axis, lengths[axis]) for start, axis in zip(starts, axes, strict=True)
    ]


def _written_lengths(scatter: Value) -> tuple[Any, ...]:
    """How many entries along each axis of the array one write of a scatter covers."""
    numbers, updates = scatter.params["dimension_numbers"], scatter.inputs[2]
    lengths = iter([updates.shape[axis] for axis in numbers.update_window_dims])
    single = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
    return tuple(1 if axis in single else next(lengths) for axis in range(len(scatter.shape)))


def _columns(indices: Value) -> list[Value]:
    """The index of each axis, which JAX has joined along the last."""
    joined = ops.original(indices)
    if indices.shape[-1] != 1 and joined.op == "concatenate":
        return list(joined.inputs)
    return [indices]


def _is_handled(access: Value, index: Value) -> bool:
    """Whether JAX or the author has provided for an index that is out of range."""
    if not intent.is_plain_indexing(access):
        return True
    return _has_explicit_mode(access) or search.is_guarded(access, index)


def _has_explicit_mode(access: Value) -> bool:
    mode = access.params.get("mode")
    if mode == GatherScatterMode.PROMISE_IN_BOUNDS:
        return False
    if mode == GatherScatterMode.CLIP:
        # JAX clips unasked only where it batches a dynamic slice.
        is_asked_for = versions.CLIPPING_FRAMES.isdisjoint(intent.jax_functions(access))
        if is_asked_for:
            return True
    # Filling and dropping are defaults too, so only the call tells whether they were asked for.
    frame = intent.caller(access)
    if frame is None:
        return False
    # `None` stands for `**options`, which may hold either.
    return bool({"mode", "fill_value", None} & expressions.keywords(frame))
