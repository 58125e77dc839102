"""An index is provably out of range.

JAX raises nothing: a read is clamped or filled, and a write is dropped. The proof comes from
constants, `arange`, `linspace`, `randint`, `argmax`, `axis_index` and loop counters, and sums and
products of them.

Left alone: indices that are data, clipped indices, an explicit `mode` or `fill_value`, and a read
that a condition on the same index skips or masks.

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

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxguard._core import versions
from jaxguard.checks.analyses import expressions, intent, ops
from jaxguard.checks.analyses.graph import Value
from jaxguard.checks.program import Program
from jaxguard.checks.registry import RuleKind, Suspicion, rule

_READS = ("gather", "dynamic_slice")
_INDEXING_FUNCTIONS = ("_take", "take_along_axis", "put_along_axis")


@dataclasses.dataclass(frozen=True, kw_only=True)
class IndexOutOfBounds(Suspicion):
    index: int
    axis: int
    size: int


@rule(RuleKind.INDEX_OUT_OF_BOUNDS)
def find(program: Program) -> Iterator[Suspicion]:
    for access in program.graph.values(*_READS, "dynamic_update_slice", *ops.SCATTERS):
        library, array = access.scope.library, access.inputs[0]
        if access.is_backward or (library and library.name not in _INDEXING_FUNCTIONS):
            continue
        for index, axis, window in _indices(access):
            bounds, size = program.ranges[index], array.shape[axis]
            if not (isinstance(size, int) and isinstance(window, int) and bounds.is_proven):
                continue
            if (bounds.low >= 0 and bounds.high + window <= size) or _is_handled(access, index):
                continue
            # JAX has already added the size to a negative index.
            worst = int(
                bounds.high + window - 1 if bounds.high + window > size else bounds.low - size
            )
            yield IndexOutOfBounds(
                kind=RuleKind.INDEX_OUT_OF_BOUNDS,
                message=f"index {worst} is out of range for axis {axis} of {array}",
                source=access.source,
                path=program.path(array),
                notes=(
                    "the read is clamped or filled, with no error"
                    if access.op in _READS
                    else "the write is dropped or moved, with no error",
                ),
                help="mend the index or the length, or ask for a `mode` through `x.at[i]`",
                index=worst,
                axis=axis,
                size=size,
            )


def _indices(access: Value) -> Iterator[tuple[Value, int, Any]]:
    """Each index, the axis that it indexes, and how many entries it takes from there on."""
    array, params = access.inputs[0], access.params
    if access.op == "dynamic_slice":
        starts, axes, windows = access.inputs[1:], range(len(array.shape)), access.shape
    elif access.op == "dynamic_update_slice":
        starts, axes, windows = access.inputs[2:], range(len(array.shape)), access.inputs[1].shape
    elif access.op == "gather":
        starts, axes = _columns(access.inputs[1]), params["dimension_numbers"].start_index_map
        windows = params["slice_sizes"]
    else:
        numbers = params["dimension_numbers"]
        starts, axes = _columns(access.inputs[1]), numbers.scatter_dims_to_operand_dims
        lengths = iter([access.inputs[2].shape[axis] for axis in numbers.update_window_dims])
        single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        windows = tuple(1 if axis in single else next(lengths) for axis in range(len(array.shape)))
    if len(starts) == len(axes) and ops.size(access.shape):
        yield from ((start, axis, windows[axis]) for start, axis in zip(starts, axes, strict=True))


def _columns(indices: Value) -> Sequence[Value]:
    joined = ops.original(indices)
    return joined.inputs if indices.shape[-1] != 1 and joined.op == "concatenate" else [indices]


def _is_handled(access: Value, index: Value) -> bool:
    frame = intent.caller(access)
    # Filling and dropping are defaults too, so only the source tells whether they were asked for.
    has_mode = frame is not None and bool(
        {"mode", "fill_value", None} & expressions.keywords(frame)
    )
    mode = access.params.get("mode")
    if mode == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        has_mode = False
    elif mode == jax.lax.GatherScatterMode.CLIP:
        has_mode |= intent.jax_functions(access).isdisjoint(versions.CLIPPING_FRAMES)
    return has_mode or ops.is_guarded(access, index)
