"""Cutting a batch into microbatches of consecutive rows, each with random keys of its own."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxguard._core.errors import refusal
from jaxguard._core.kinds import GradientKind
from jaxguard._core.paths import named_leaves
from jaxguard._ir import primitives
from jaxguard._ir.graph import reach
from jaxguard._ir.nodes import Value
from jaxguard.gradients._leaves import PyTree, dtype_of
from jaxguard.gradients._sharding import sharded_like, sharding_of

_KINDS_THAT_MOVE = primitives.Kind.IDENTITY, primitives.Kind.LAYOUT, primitives.Kind.INDEXING
_MOVES = primitives.of_kind(*_KINDS_THAT_MOVE) | {"scan_in", "carry", "exit", "shard"}


@dataclasses.dataclass(frozen=True)
class Batch:
    """A call's arguments after the parameters, as leaves.

    Attributes:
        row_places: The positions of the leaves that have a batch axis.
        key_places: Those of the shared leaves that are random keys, or by their dtype may be.
    """

    leaves: list[Any]
    treedef: Any
    names: list[str]
    row_places: list[int]
    key_places: list[int]

    @classmethod
    def of(cls, args: tuple[PyTree, ...], kwargs: Mapping[str, Any]) -> "Batch":
        leaves, treedef = jax.tree.flatten((args, kwargs))
        positional = named_leaves(args, "batch")
        names = [path for path, _ in (*positional, *named_leaves(kwargs, "keywords"))]
        row_places = [index for index, (_, x) in enumerate(positional) if _has_rows(x)]
        lengths = {leaves[index].shape[0] for index in row_places}
        if len(lengths) != 1 or 0 in lengths:
            found = ", ".join(f"{names[i]} has {leaves[i].shape[0]}" for i in row_places)
            raise ValueError(
                "microbatched cuts the arrays that follow the parameters along their first axis, "
                "so they need the same number of rows, at least one, but "
                f"{found or 'there are none'}. Pass what is shared by all microbatches as a "
                "keyword, and a random key as key="
            )
        shared = (index for index in range(len(leaves)) if index not in row_places)
        return cls(
            leaves, treedef, names, row_places, [i for i in shared if _may_be_key(leaves[i])]
        )

    def __len__(self) -> int:
        return int(self.rows[0].shape[0])

    @property
    def rows(self) -> list[jax.Array]:
        return [jnp.asarray(self.leaves[index]) for index in self.row_places]

    @property
    def keys(self) -> list[Any]:
        return [self.leaves[index] for index in self.key_places]

    def arguments(self, rows: Sequence[Any], keys: Sequence[Any]) -> tuple[Any, Any]:
        """The positional and keyword arguments, with other rows and keys."""
        leaves = list(self.leaves)
        for index, x in zip([*self.row_places, *self.key_places], [*rows, *keys], strict=True):
            leaves[index] = x
        args, kwargs = jax.tree.unflatten(self.treedef, leaves)
        return args, kwargs


def key_implementation(value: Value, name: str) -> Any:
    """What names the generator whose key an input is, or `None` if it is data.

    `jax.random.PRNGKey` gives plain integers, so only their use tells them from data.
    """
    if _is_typed_key(value):
        return value.dtype

    def moved(x: Value) -> Iterator[Value]:
        return (user for user in x.users if user.op in _MOVES and user.dtype == value.dtype)

    places = set(reach([value], moved))
    uses = [user for x in places for user in x.users if user not in places and user.is_live]
    wrapped = [user for user in uses if user.op == "random_wrap"]
    if wrapped and len(wrapped) < len(uses):
        raise refusal(
            GradientKind.INSEPARABLE_BATCH,
            f"{name} is used both as a random key and as data",
            "pass the key on its own, as jax.random.key(seed)",
        )
    return wrapped[0].params["impl"] if wrapped else None


def own_key(key: Any, implementation: Any, index: Any) -> Any:
    """Microbatch `index`'s version of each key in an array."""
    if implementation is None:
        return key
    if not _is_typed_key(key):
        typed = jax.random.wrap_key_data(key, impl=implementation)
        return jax.random.key_data(own_key(typed, implementation, index))
    folded = jax.vmap(jax.random.fold_in, (0, None))(key.ravel(), index)
    return folded.reshape(key.shape)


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
    if not sharding.mesh.are_all_axes_auto or sharding.mesh.empty or _is_typed_key(x):
        return x[rows].reshape(shape)
    # Left alone, every device would work on every row. Rows that are dealt out in turn keep their
    # sharding, so take it from those.
    replicated = NamedSharding(sharding_of(x).mesh, PartitionSpec())
    whole = lax.with_sharding_constraint(x[rows].reshape(shape), replicated)
    return sharded_like(whole, x[rows].reshape(size, count, *x.shape[1:]).swapaxes(0, 1))


def _has_rows(x: Any) -> bool:
    return dtype_of(x) is not None and jnp.ndim(x) > 0


def _is_typed_key(x: Any) -> bool:
    return bool(jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key))


def _may_be_key(x: Any) -> bool:
    return (
        dtype_of(x) is not None
        and hasattr(x, "dtype")
        and (_is_typed_key(x) or x.dtype == "uint32")
    )
