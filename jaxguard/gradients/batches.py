"""Cutting a batch into microbatches of consecutive rows."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxguard._core.paths import named_leaves
from jaxguard.gradients.leaves import Keys, PyTree, dtype_of
from jaxguard.gradients.placement import sharded_like, sharding_of


@dataclasses.dataclass(frozen=True)
class Batch:
    """A call's arguments after the parameters. `rows` are the leaves that have a batch axis."""

    args: tuple[PyTree, ...]
    kwargs: Mapping[str, Any]
    rows: list[jax.Array]

    @classmethod
    def of(cls, args: tuple[PyTree, ...], kwargs: Mapping[str, Any]) -> "Batch":
        named = [(path, x) for path, x in named_leaves(args, "batch") if _has_rows(x)]
        lengths = {x.shape[0] for _, x in named}
        if len(lengths) != 1 or 0 in lengths:
            found = ", ".join(f"{path} has {x.shape[0]}" for path, x in named) or "there are none"
            raise ValueError(
                "microbatched cuts the arrays that follow the parameters along their first axis, "
                f"so they need the same number of rows, at least one, but {found}. Pass what is "
                "shared by all microbatches as a keyword, and a random key as key="
            )
        return cls(args, kwargs, [jnp.asarray(x) for _, x in named])

    def __len__(self) -> int:
        return int(self.rows[0].shape[0])

    def arguments(self, rows: list[Any], index: Any) -> tuple[tuple[PyTree, ...], dict[str, Any]]:
        """The arguments of microbatch `index`: its `rows`, and keys of its own."""
        remaining = iter(rows)

        def own_key(keys: Keys, x: Any) -> Any:
            is_single_key = not x.ndim if _is_key(x) else _is_raw_key(keys, x)
            return jax.random.fold_in(x, index) if is_single_key else x

        args = jax.tree.map(
            lambda x: next(remaining) if _has_rows(x) else own_key((), x), self.args
        )
        kwargs = jax.tree.map_with_path(own_key, dict(self.kwargs))
        return args, kwargs


def stacked(x: jax.Array, start: int, count: int, size: int) -> jax.Array:
    """`count` microbatches of `size` rows from `start` on, each spread over devices like `x`."""
    sharding, shape = jax.typeof(x).sharding, (count, size, *x.shape[1:])
    names, *rest = sharding.spec
    rows = slice(start, start + count * size)
    if names:
        whole = jax.reshard(x, sharding.update(spec=PartitionSpec(None, *rest)))
        devices = math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(names))
        spec = PartitionSpec(None, None if size % devices else names, *rest)
        return jax.reshard(whole[rows].reshape(shape), sharding.update(spec=spec))  # type: ignore[no-any-return]
    if not sharding.mesh.are_all_axes_auto or sharding.mesh.empty or _is_key(x):
        return x[rows].reshape(shape)
    # Left alone, every device would work on every row. Rows that are dealt out in turn keep their
    # sharding, so take it from those.
    replicated = NamedSharding(sharding_of(x).mesh, PartitionSpec())
    whole = lax.with_sharding_constraint(x[rows].reshape(shape), replicated)
    return sharded_like(whole, x[rows].reshape(size, count, *x.shape[1:]).swapaxes(0, 1))


def _has_rows(x: Any) -> bool:
    return dtype_of(x) is not None and jnp.ndim(x) > 0


def _is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _is_raw_key(keys: Keys, x: Any) -> bool:
    """`jax.random.PRNGKey` gives plain integers, so only their name tells them from data."""
    return (
        dtype_of(x) == jnp.uint32
        and re.search("key|rng", jax.tree_util.keystr(keys), re.IGNORECASE) is not None
        and x.shape == jax.eval_shape(jax.random.PRNGKey, 0).shape
    )
