"""`observe`: a name for a value inside a step."""

from typing import Any, TypeVar, cast

import jax

from jaxguard._core import markers
from jaxguard._core.paths import leaf_path

Tree = TypeVar("Tree")


def observe(x: Tree, name: str) -> Tree:
    """Name an array, or each array of a pytree, and return it."""
    if not isinstance(name, str):
        raise TypeError(f"observe(x, name) takes the name second, not a {type(name).__name__}")
    if not markers.is_listening(markers.Named):
        return x

    def mark(keys: tuple[Any, ...], leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array):
            return leaf
        return markers.mark(leaf, markers.Named(leaf_path(name, keys)))

    return cast(Tree, jax.tree.map_with_path(mark, x))
