"""Arguments described by text, on JAX's symbolic sizes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import export
from jax.typing import DTypeLike

from jaxguard._core.meta import TensorMeta

# Sizes compare only within one scope, and a name must mean the same in every spec.
_SCOPE = export.SymbolicScope()


def spec(
    axes: str, dtype: DTypeLike = jnp.float32, **ranges: tuple[int | None, int | None]
) -> TensorMeta:
    """Describe an argument by its axes, with optional inclusive ranges for their names.

    >>> print(spec("batch 3*heads 784", "bfloat16", batch=(1, 512)))
    bf16[batch,3*heads,784]
    """
    shape = export.symbolic_shape(",".join(axes.split()), scope=_SCOPE)
    limits = tuple((name, low, high) for name, (low, high) in sorted(ranges.items()))
    return TensorMeta(jnp.dtype(dtype), tuple(shape), ranges=limits)


def resolve_specs(tree: Any, constraints: Sequence[str] = ()) -> Any:
    """Replace each spec by a `ShapeDtypeStruct`, all in one scope that holds their ranges."""
    specs = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, TensorMeta)]
    if not specs:
        return tree
    limits = {
        f"{name} {relation} {limit}"
        for meta in specs
        for name, low, high in meta.ranges
        for relation, limit in ((">=", low), ("<=", high))
        if limit is not None
    }
    scope = export.SymbolicScope([*sorted(limits), *constraints])

    def resolve(leaf: Any) -> Any:
        if not isinstance(leaf, TensorMeta):
            return leaf
        shape = export.symbolic_shape(",".join(map(str, leaf.shape)), scope=scope)
        return jax.ShapeDtypeStruct(
            shape, leaf.dtype, sharding=leaf.sharding, weak_type=leaf.weak_type
        )

    return jax.tree.map(resolve, tree)
