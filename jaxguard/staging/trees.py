"""`stage`: a pytree of host data becomes a pytree of device arrays."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxguard._core.errors import DecodeError, raise_findings
from jaxguard._core.findings import Finding
from jaxguard._core.kinds import DecodeKind
from jaxguard._core.meta import TensorMeta, is_concrete_array
from jaxguard._core.paths import named_leaves
from jaxguard._core.spec import spec_mismatches
from jaxguard.staging import transfer
from jaxguard.staging.faults import at_path
from jaxguard.staging.hosts import host_view
from jaxguard.staging.narrowing import DType, cast_into, device_dtype
from jaxguard.staging.transfer import MAX_BYTES, Placement

_WEAKLY_TYPED = (int, float, complex)


def stage(
    tree: Any,
    sharding: Any = None,
    *,
    dtype: Any = None,
    exact: bool = False,
    spec: Any = None,
    max_bytes: int = MAX_BYTES,
) -> Any:
    """Put a batch on the device with no value wrapped, and no memory shared with the loader.

    Args:
        tree: A pytree of NumPy arrays, buffers, DLPack producers such as PyTorch tensors, and
            Python numbers, in any byte order and with any strides.
        sharding: A `Sharding`, `PartitionSpec` or device. Where it spans several processes, each
            passes its own part of the global batch.
        dtype: The type to stage as. By default each leaf keeps its own, with 64 bits narrowed to
            32 unless JAX has them turned on.
        exact: Refuse to round floats, too.
        spec: A `jaxguard.spec` or `ShapeDtypeStruct` that the staged leaf must match.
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
    return stage_with(transfer.upload_soon, tree, sharding, dtype, exact, spec, max_bytes)


def stage_with(
    upload: Callable[[Any, Placement], jax.Array],
    tree: Any,
    sharding: Any,
    dtype: Any,
    exact: bool,
    spec: Any,
    max_bytes: int,
) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    placements = _per_leaf(sharding, "sharding", tree, len(leaves), transfer.resolve_placement)
    dtypes = _per_leaf(dtype, "dtype", tree, len(leaves), jax.numpy.dtype)
    done: list[Any] = []  # What the current pass has finished, so its length is the failed leaf.
    try:
        nbytes = 0
        for leaf, wanted in zip(leaves, dtypes, strict=True):
            data, target = _view(leaf, wanted)
            nbytes += data.size * target.itemsize
            transfer.check_size(nbytes, max_bytes)
            done.append((data, target))
        views, done = done, []
        faults = [] if spec is None else list(_spec_faults(spec, tree, views))
        if not faults:
            for leaf, (data, target), wanted, placement in zip(
                leaves, views, dtypes, placements, strict=True
            ):
                copy = data if isinstance(data, jax.Array) else _copy(data, target, exact)
                # A Python number has now been checked too, and keeps its weak type as itself.
                weak = type(leaf) in _WEAKLY_TYPED and wanted is None
                done.append(upload(leaf if weak else copy, placement))
    except DecodeError as error:
        path, _ = named_leaves(tree, "batch")[len(done)]
        raise DecodeError(at_path(error.findings[0], path)) from error.__cause__
    raise_findings(faults)
    return structure.unflatten(done)


def _per_leaf(
    prefix: Any, name: str, tree: Any, count: int, convert: Callable[[Any], Any]
) -> list[Any]:
    """An argument's value for each of the `count` leaves."""
    if prefix is None:
        return [None] * count
    values, structure = jax.tree.flatten(prefix, is_leaf=lambda value: value is None)
    try:
        subtrees = structure.flatten_up_to(tree)
    except ValueError as error:
        raise ValueError(f"`{name}` does not have the structure of the batch: {error}") from None
    converted = [None if value is None else convert(value) for value in values]
    pairs = zip(converted, subtrees, strict=True)
    return [value for value, subtree in pairs for _ in jax.tree.leaves(subtree)]


def _view(leaf: Any, wanted: DType | None) -> tuple[Any, DType]:
    if is_concrete_array(leaf) and (wanted is None or wanted == leaf.dtype):
        return leaf, leaf.dtype
    data = host_view(leaf)
    return data, device_dtype(data.dtype, wanted)


def _copy(data: Any, target: DType, exact: bool) -> Any:
    out = transfer.allocate(data.shape, target)
    cast_into(out, data, exact=exact)
    return out


def _spec_faults(spec: Any, tree: Any, views: list[tuple[Any, DType]]) -> Iterator[Finding]:
    declared = _per_leaf(spec, "spec", tree, len(views), TensorMeta.of)
    rows = zip(named_leaves(tree, "batch"), declared, views, strict=True)
    named = [
        (path, meta, TensorMeta(target, data.shape))
        for (path, _), meta, (data, target) in rows
        if meta is not None
    ]
    fault = functools.partial(Finding, kind=DecodeKind.SAMPLE_TYPE_MISMATCH)
    for path, reason in spec_mismatches(named):
        yield at_path(fault(message=reason, help="mend the loader, or the spec"), path)
