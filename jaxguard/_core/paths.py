"""Names for the leaves of pytrees, as a user would write them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax


def leaf_path(root: str, keys: tuple[Any, ...]) -> str:
    return root + jax.tree_util.keystr(keys)


def named_leaves(
    tree: Any, root: str, is_leaf: Callable[[Any], bool] | None = None
) -> list[tuple[str, Any]]:
    """Each leaf with its path.

    >>> named_leaves({"dense": {"kernel": 1}}, "params")
    [("params['dense']['kernel']", 1)]
    """
    leaves = jax.tree.leaves_with_path(tree, is_leaf=is_leaf)
    return [(leaf_path(root, keys), leaf) for keys, leaf in leaves]


def argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    """What `fn` calls its first `count` positional arguments."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):  # Builtins have no signature.
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "args")
    return names[:count] + [f"{rest}[{i}]" for i in range(count - len(names))]


def named_arguments(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[tuple[str, Any]]:
    """Each argument of a call with its name, in the order in which JAX flattens them."""
    positional = zip(argument_names(fn, len(args)), args, strict=True)
    return [*positional, *((name, kwargs[name]) for name in sorted(kwargs))]
