"""What a loader yields, as a pytree, and which of its leaves stay on the host."""

import functools
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxguard._core.errors import DecodeError
from jaxguard.staging import _tables
from jaxguard.staging._narrowing import is_numeric

Passthrough: TypeAlias = bool | str | Collection[Any]


@functools.lru_cache(maxsize=256)
def has_named_parts(kind: type) -> bool:
    return issubclass(kind, Mapping) or _tables.is_table(kind)


def as_pytree(tree: Any) -> Any:
    """The tree with a dict for each table, and for each mapping that JAX takes for a leaf."""

    def opened(leaf: Any) -> Any:
        if isinstance(leaf, Mapping):
            return as_pytree(dict(leaf))
        if _tables.is_table(type(leaf)):
            return _tables.columns_of(leaf)
        return leaf

    return jax.tree.map(opened, tree)


def passed_through(tree: Any, passthrough: Passthrough) -> dict[int, Any]:
    """The leaves that stay on the host, by their place among the tree's leaves."""
    if passthrough is True:
        chosen = [not _holds_numbers(leaf) for leaf in jax.tree.leaves(tree)]
    else:
        chosen = _under_keys(tree, passthrough)
    leaves = jax.tree.leaves(tree)
    return {index: _kept(leaf) for index, leaf in enumerate(leaves) if chosen[index]}


def _holds_numbers(leaf: Any) -> bool:
    if isinstance(leaf, str | bytes):  # TensorFlow's and Grain's file names are bytes.
        return False
    if isinstance(leaf, jax.Array | int | float | complex):
        return True
    if _tables.is_column(type(leaf)):
        try:
            return is_numeric(_tables.column_view(leaf).dtype)
        except DecodeError:
            return True  # Numbers with nulls, which staging will refuse by name.
    if isinstance(leaf, np.ndarray | np.generic):
        return is_numeric(leaf.dtype)
    if hasattr(leaf, "__dlpack__"):
        return True
    return _is_numeric_buffer(leaf)


def _is_numeric_buffer(leaf: Any) -> bool:
    if hasattr(leaf, "__array__") or hasattr(leaf, "__array_interface__"):
        return is_numeric(np.asarray(leaf).dtype)
    try:
        memoryview(leaf)
    except TypeError:
        return False
    return True


def _under_keys(tree: Any, passthrough: Any) -> list[bool]:
    wanted = {passthrough} if isinstance(passthrough, str) else set(passthrough)
    if isinstance(passthrough, Mapping):
        raise TypeError("passthrough is True or a list of keys, not a mapping")
    keys_of_leaves = [_keys(path) for path, _ in jax.tree.leaves_with_path(tree)]
    # A key whose value is `None` or an empty list has no leaf, and is no misspelling.
    ends = jax.tree.leaves_with_path(tree, is_leaf=lambda node: not jax.tree.leaves(node))
    if missing := wanted.difference(*(_keys(path) for path, _ in ends)):
        raise ValueError(f"passthrough names {missing.pop()!r}, and the batch has no such key")
    return [not wanted.isdisjoint(keys) for keys in keys_of_leaves]


def _keys(path: tuple[Any, ...]) -> set[Any]:
    """The dict keys and field names on the way to a leaf."""
    keys = set()
    for step in path:
        if isinstance(step, jax.tree_util.DictKey):
            keys.add(step.key)
        elif isinstance(step, jax.tree_util.GetAttrKey):
            keys.add(step.name)
    return keys


def _kept(leaf: Any) -> Any:
    """Arrays are copied, because the loader may refill them."""
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    if _tables.is_column(type(leaf)):
        try:
            return _tables.column_view(leaf).copy()
        except DecodeError:
            return leaf  # No array can hold its nulls.
    return leaf
