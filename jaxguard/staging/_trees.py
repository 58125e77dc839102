"""`stage`: a pytree of host data becomes a pytree of device arrays."""

import dataclasses
from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp

from jaxguard._core.errors import DecodeError, raise_findings
from jaxguard._core.findings import Finding
from jaxguard._core.kinds import DecodeKind
from jaxguard._core.meta import TensorMeta, is_concrete_array
from jaxguard._core.paths import named_leaves
from jaxguard._core.spec import spec_mismatches
from jaxguard.staging import _transfer
from jaxguard.staging._batches import Passthrough, as_pytree, has_named_parts, passed_through
from jaxguard.staging._hosts import host_view
from jaxguard.staging._narrowing import DType, cast_into, device_dtype
from jaxguard.staging._transfer import MAX_BYTES, Placement

_WEAKLY_TYPED = (int, float, complex)
_flatten: Any = jax.tree.flatten  # mypy cannot see the class of a tree's structure.


def stage(
    tree: Any,
    sharding: Any = None,
    *,
    dtype: Any = None,
    exact: bool = False,
    spec: Any = None,
    passthrough: Passthrough = False,
    max_bytes: int = MAX_BYTES,
) -> Any:
    """Put a batch on the device with no value wrapped, and no memory shared with the loader.

    Host arrays are copied before it returns, and a `jax.Array` is only moved. A tensor on another
    device goes by way of the host. Transfers are started and not waited for, so staging overlaps
    with a running step. These casts are refused:

    - between integers, floats and booleans, or to a narrower integer, if any value would change;
    - to a narrower float, if a value overflows, or if the leaf has only whole numbers, such as ids
      or timestamps, and one would change;
    - from strings, dates, objects, records, or a masked array with masked entries.

    In a table, a null among floats becomes NaN, and one among integers or booleans is refused.
    Arrow's fixed-size lists give a second axis. A pandas index is no column: use `reset_index()`.
    NumPy arrays and columns that pass through come back as NumPy copies.

    A `spec` describes the leaf as it will be on the device, and a name in it means one size in all
    leaves. With several processes it describes one process's part. The parts must have one shape,
    and every process must pass the same values for a replicated leaf.

    Args:
        tree: A pytree of NumPy arrays, buffers, DLPack producers such as PyTorch tensors, and
            Python numbers, in any byte order and with any strides. Any `Mapping` becomes a dict,
            and so does a table of pandas, Arrow or Polars, with an array for each column.
        sharding: A `Sharding`, `PartitionSpec` or device. Where it spans several processes, each
            passes its own part of the global batch.
        dtype: The type to stage as. By default each leaf keeps its own, with 64 bits narrowed to
            32 unless JAX has them turned on.
        exact: Refuse to round floats, too.
        spec: A `jaxguard.spec` or `ShapeDtypeStruct` that the staged leaf must match.
        passthrough: What stays on the host: the keys or field names listed, at any depth, or
            with `True` every leaf that holds no numbers, such as file names.
        max_bytes: The most that the staged batch may take.

    `sharding`, `dtype` and `spec` are each one for all leaves, or a prefix of `tree` with `None`
    for the default.

    Raises:
        DecodeError: With the leaf's path, and before anything is returned.

    >>> import numpy as np
    >>> stage({"id": np.array([7, 8], ">i8")})
    {'id': Array([7, 8], dtype=int32)}
    >>> try:
    ...     stage({"id": np.array([2**32 + 5])})
    ... except DecodeError as error:
    ...     print(error.message)
    batch['id']: the int64 value 4294967301 does not fit int32: it would become 5
    """
    return stage_with(
        _transfer.upload_soon, tree, sharding, dtype, exact, spec, passthrough, max_bytes
    )


def stage_with(
    upload: Callable[[Any, Placement], jax.Array],
    tree: Any,
    sharding: Any,
    dtype: Any,
    exact: bool,
    spec: Any,
    passthrough: Passthrough,
    max_bytes: int,
) -> Any:
    """`stage`, with the way to the device left open. Nothing is allocated until all is sized."""
    if not isinstance(max_bytes, int | float):
        raise TypeError(f"max_bytes must be a number, not {max_bytes!r}")
    leaves, structure = _flatten(tree)
    if any(map(has_named_parts, set(map(type, leaves)))):
        tree = as_pytree(tree)
        leaves, structure = _flatten(tree)
    on_host = passed_through(tree, passthrough) if passthrough else {}
    placements = _per_leaf(sharding, "sharding", tree, len(leaves), _transfer.resolve_placement)
    dtypes = _per_leaf(dtype, "dtype", tree, len(leaves), jnp.dtype)
    views = _sized_views(tree, leaves, dtypes, on_host, max_bytes)
    if spec is not None:
        _check_spec(spec, tree, len(leaves), views)
    staged = [on_host.get(index) for index in range(len(leaves))]
    for index, (data, target) in views.items():
        try:
            private = data if isinstance(data, jax.Array) else _copy(data, target, exact)
            # A Python number has now been checked too, and keeps its weak type as itself.
            weak = type(leaves[index]) in _WEAKLY_TYPED and dtypes[index] is None
            staged[index] = upload(leaves[index] if weak else private, placements[index])
        except DecodeError as error:
            raise _at_leaf(error, tree, index) from error.__cause__
    return structure.unflatten(staged)


def _per_leaf(
    prefix: Any, name: str, tree: Any, count: int, convert: Callable[[Any], Any]
) -> list[Any]:
    """An argument's value for each of the `count` leaves."""
    if prefix is None:
        return [None] * count
    values, structure = _flatten(prefix, is_leaf=lambda value: value is None)
    try:
        subtrees = structure.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(f"`{name}` does not have the structure of the batch: {error}") from None
    converted = [None if value is None else convert(value) for value in values]
    pairs = zip(converted, subtrees, strict=True)
    return [value for value, subtree in pairs for _ in jax.tree.leaves(subtree)]


def _sized_views(
    tree: Any,
    leaves: list[Any],
    dtypes: list[DType | None],
    on_host: Container[int],
    max_bytes: int,
) -> dict[int, tuple[Any, DType]]:
    """Each staged leaf's data, still where it was, and the type that it will get."""
    views, nbytes = {}, 0
    for index, (leaf, wanted) in enumerate(zip(leaves, dtypes, strict=True)):
        if index in on_host:
            continue
        if is_concrete_array(leaf) and (wanted is None or wanted == leaf.dtype):
            views[index] = leaf, leaf.dtype
            continue
        try:
            data = host_view(leaf)
            target = device_dtype(data.dtype, wanted)
            nbytes += data.size * target.itemsize
            _transfer.check_size(nbytes, max_bytes)
        except DecodeError as error:
            raise _at_leaf(error, tree, index) from error.__cause__
        views[index] = data, target
    return views


def _copy(data: Any, target: DType, exact: bool) -> Any:
    out = _transfer.allocate(data.shape, target)
    cast_into(out, data, exact=exact)
    return out


def _check_spec(spec: Any, tree: Any, count: int, views: dict[int, tuple[Any, DType]]) -> None:
    declared = _per_leaf(spec, "spec", tree, count, TensorMeta.of)
    paths = [path for path, _ in named_leaves(tree, "batch")]
    named = [
        (paths[index], declared[index], TensorMeta(target, data.shape))
        for index, (data, target) in views.items()
        if declared[index] is not None
    ]
    kind, remedy = DecodeKind.SAMPLE_TYPE_MISMATCH, "mend the loader, or the spec"
    raise_findings(
        [
            _at_path(Finding(kind=kind, message=reason, help=remedy), path)
            for path, reason in spec_mismatches(named)
        ]
    )


def _at_leaf(error: DecodeError, tree: Any, index: int) -> DecodeError:
    """Paths are worked out only for an error: they would cost more than staging a small leaf."""
    path, _ = named_leaves(tree, "batch")[index]
    return DecodeError(_at_path(error.findings[0], path))


def _at_path(finding: Finding, path: str) -> Finding:
    return dataclasses.replace(finding, path=path, message=f"{path}: {finding.message}")
