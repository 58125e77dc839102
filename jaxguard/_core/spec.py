"""Arguments described by text, on JAX's symbolic sizes."""

import dataclasses
import itertools
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import export
from jax.typing import DTypeLike

from jaxguard._core.meta import Extent, Size, TensorMeta, UpperBound, short_dtype
from jaxguard._core.sizes import Bindings, Claim, expression, malformed, split_axes

Range: TypeAlias = tuple[str, int | None, int | None]

# Sizes compare only within one scope, and a name must mean the same in every spec.
SPEC_SCOPE = export.SymbolicScope()
UNKNOWN_PREFIX = "_"
"""Starts the names that stand in for unknown axes while a function is traced."""


def spec(
    axes: str, dtype: DTypeLike = jnp.float32, **ranges: tuple[int | None, int | None]
) -> TensorMeta:
    """Describe an argument by its axes, with optional inclusive ranges for their names.

    An axis is a number, a name, or an expression of those. `<=n` is stored at size `n` with
    padding at its end, and `?` is unknown. A name means the same in all arguments of a call.

    >>> print(spec("batch 3*heads 784", "bfloat16", batch=(1, 512)))
    bf16[batch,3*heads,784]
    >>> spec("<=128 ?").shape
    (<=128, None)
    """
    shape = tuple(map(_extent, split_axes(axes)))
    if not jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
        dtype = jnp.dtype(dtype)
    names = size_names(shape)
    limits = tuple(_range(name, ranges[name], names) for name in sorted(ranges))
    return TensorMeta(dtype, shape, ranges=limits)


def _extent(axis: re.Match[str]) -> Extent:
    if axis[0] in ("?", "_"):
        return None
    try:
        if axis[0].startswith(("*", "#", "...")):
            raise ValueError("a spec names each axis; *, # and ... belong to contracts")
        if axis[0] == "None":  # As a name, it would make all such axes equal.
            raise ValueError("an unknown size is written ?")
        size = symbolic(axis[0].removeprefix("<="))
        if any(name.startswith(UNKNOWN_PREFIX) for name in size_names([size])):
            raise ValueError("a name starts with a letter")
        if isinstance(size, int) and size < 0:
            raise ValueError("a size cannot be negative")
    except (ValueError, ZeroDivisionError) as problem:
        raise malformed(axis, problem) from None
    return UpperBound(size) if axis[0].startswith("<=") else size


def _range(name: str, limits: Any, names: Sequence[str]) -> Range:
    if name not in names:
        raise ValueError(f"there is a range for {name!r}, but the spec's names are {list(names)}")
    try:
        low, high = (None if limit is None else operator.index(limit) for limit in limits)
    except (TypeError, ValueError):
        raise TypeError(
            f"the range of {name!r} is {limits!r}; write (lowest, highest), with None for no limit"
        ) from None
    lowest = 1 if low is None else low
    if lowest < 1 or (high is not None and high < lowest):
        raise ValueError(f"the range of {name!r} is {limits!r}; it needs 1 <= lowest <= highest")
    return name, low, high


def symbolic(text: str, scope: export.SymbolicScope = SPEC_SCOPE) -> Size:
    """The size that `text` spells."""
    parsed = expression(text)
    sizes = export.symbolic_shape(",".join(parsed.names), scope=scope) if parsed.names else ()
    return parsed.evaluate(dict(zip(parsed.names, sizes, strict=True)))


def stored_size(extent: Extent) -> Size | None:
    """The size at which an axis is stored, padding included."""
    return extent.size if isinstance(extent, UpperBound) else extent


def size_names(extents: Iterable[Extent]) -> tuple[str, ...]:
    """The names in these extents, in the order of their first use."""
    sizes = [x for x in map(stored_size, extents) if x is not None and export.is_symbolic_dim(x)]
    return tuple(dict.fromkeys(name for size in sizes for name in expression(str(size)).names))


def range_conditions(metas: Iterable[TensorMeta]) -> list[str]:
    """The specs' ranges, as constraints for a `SymbolicScope`."""
    conditions = {
        f"{name} {relation} {limit}"
        for meta in metas
        for name, low, high in meta.ranges
        for relation, limit in ((">=", low), ("<=", high))
        if limit is not None
    }
    return sorted(conditions)


def name_unknown_axes(tree: Any) -> Any:
    """Give each unknown axis of the specs in `tree` a name of its own."""
    fresh = (symbolic(f"{UNKNOWN_PREFIX}{i}") for i in itertools.count(1))

    def named(leaf: Any) -> Any:
        if not isinstance(leaf, TensorMeta):
            return leaf
        shape = tuple(next(fresh) if extent is None else extent for extent in leaf.shape)
        return dataclasses.replace(leaf, shape=shape)

    return jax.tree.map(named, tree)


def resolve_specs(tree: Any, constraints: Sequence[str] = ()) -> Any:
    """Replace each spec by a `ShapeDtypeStruct`, all in one scope that holds their ranges."""
    if not any(isinstance(leaf, TensorMeta) for leaf in jax.tree.leaves(tree)):
        return tree
    tree = name_unknown_axes(tree)
    specs = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, TensorMeta)]
    scope = export.SymbolicScope([*range_conditions(specs), *constraints])
    names = size_names(extent for meta in specs for extent in meta.shape)
    return with_sizes(tree, {name: symbolic(name, scope) for name in names})


def with_sizes(tree: Any, values: Mapping[str, Size]) -> Any:
    """Replace each spec, which has no unknown axis, by a `ShapeDtypeStruct` at these values."""

    def resolve(leaf: Any) -> Any:
        if not isinstance(leaf, TensorMeta):
            return leaf
        shape = [expression(str(stored_size(extent))).evaluate(values) for extent in leaf.shape]
        return jax.ShapeDtypeStruct(
            shape, leaf.dtype, sharding=leaf.sharding, weak_type=leaf.weak_type
        )

    return jax.tree.map(resolve, tree)


def spec_mismatches(named: Sequence[tuple[str, TensorMeta, TensorMeta]]) -> list[tuple[str, str]]:
    """Hold arrays against their specs. Takes `(path, declared, actual)`; gives `(path, reason)`.

    >>> x, y = TensorMeta.of(jnp.ones((2, 6))), TensorMeta.of(jnp.ones(3))
    >>> spec_mismatches([("x", spec("batch 3*heads"), x), ("y", spec("batch"), y)])
    [('y', 'axis 0 is 3, but batch is 2 (batch is set by axis 0 of x)')]
    """
    mismatches = [
        (path, f"the dtype is {short_dtype(actual.dtype)}, not {short_dtype(declared.dtype)}")
        for path, declared, actual in named
        if declared.dtype != actual.dtype
    ]
    shapes = [(path, declared.shape, actual.shape) for path, declared, actual in named]
    ranges = [limits for _, declared, _ in named for limits in declared.ranges]
    return mismatches + match_shapes(shapes, ranges)[1]


def match_shapes(
    shapes: Iterable[tuple[str, Sequence[Extent | str], Sequence[Size]]], ranges: Sequence[Range]
) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """Takes `(path, declared, actual)`; gives the value of each name, and `(path, reason)`."""
    bindings: Bindings[tuple[str, int]] = Bindings(lowest=1)
    mismatches = []
    for path, declared, actual in shapes:
        if len(declared) != len(actual):
            mismatches.append((path, f"the shape {tuple(actual)} should have rank {len(declared)}"))
            continue
        for axis, (extent, size) in enumerate(zip(declared, actual, strict=True)):
            if extent is not None:
                bindings.add(Claim(expression(str(stored_size(extent))), size, (path, axis)))
    bindings.complete({name: low for name, low, _ in ranges if low})
    mismatches += [_broken_claim(claim, bindings) for claim in bindings.broken]
    for name, low, high in dict.fromkeys(ranges):
        value = bindings.values.get(name)
        if value is not None and not (low or 1) <= value <= (high or value):
            path, axis = bindings.origins[name].place
            limit = f"at least {low}" if value < (low or 1) else f"at most {high}"
            mismatches.append((path, f"axis {axis} makes {name} {value}, which must be {limit}"))
    return bindings.values, mismatches


def _broken_claim(
    claim: Claim[tuple[str, int]], bindings: Bindings[tuple[str, int]]
) -> tuple[str, str]:
    path, axis = claim.place
    origins = {n: bindings.origins[n].place for n in claim.declared.names if n in bindings.origins}
    causes = ", ".join(f"{name} is set by axis {a} of {p}" for name, (p, a) in origins.items())
    return path, f"axis {axis} {bindings.explain(claim)}" + (f" ({causes})" if causes else "")
