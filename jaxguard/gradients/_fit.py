"""Whether a state, perhaps from a checkpoint, fits the model and the settings."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxguard._core.errors import raise_findings
from jaxguard._core.kinds import AccumulationKind
from jaxguard._core.meta import TensorMeta
from jaxguard._core.paths import leaf_path, named_leaves
from jaxguard._core.source import caller_source
from jaxguard.gradients._leaves import Keys, PyTree, dtype_of, is_inexact
from jaxguard.gradients._validation import Mismatch

Leaves: TypeAlias = dict[tuple[str, ...], Any]
"""A tree's leaves by their `plain_path`."""


def require_fit(
    actual: PyTree, expected: PyTree, root: str, remedy: str, *, any_float: bool = False
) -> None:
    """Raise `invalid_state` with every leaf that is missing, extra or of another type."""
    treedef: Any = jax.tree.structure(actual)
    if treedef == jax.tree.structure(expected):  # The usual case needs no paths.
        pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
        if all(_fits(*pair, any_float) for pair in pairs):
            return
    found, wanted = dict(named_leaves(actual, root)), dict(named_leaves(expected, root))
    require_fitting_leaves(found, wanted, remedy, any_float=any_float)


def require_fitting_leaves(
    found: Mapping[str, Any], wanted: Mapping[str, Any], remedy: str, *, any_float: bool = False
) -> None:
    """`require_fit` for leaves by their paths."""
    findings = [
        _misfit(path, found.get(path), wanted.get(path), remedy)
        for path in {**found, **wanted}
        if not _fits(found.get(path), wanted.get(path), any_float)
    ]
    raise_findings(findings)


def by_plain_path(tree: PyTree) -> Leaves:
    return {plain_path(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


def in_structure_of(
    saved: PyTree,
    expected: PyTree,
    root: str,
    remedy: str,
    migrate: Callable[[Leaves], Leaves] = dict,
) -> PyTree:
    """The leaves of `saved`, whose nodes a checkpointer may have turned into dicts and lists.

    Leaves that either tree lacks after `migrate` are refused, with any others that do not fit.
    """
    flat = [*jax.tree.leaves_with_path(saved), *jax.tree.leaves_with_path(expected)]
    names = {plain_path(keys): leaf_path(root, keys) for keys, _ in flat}
    found = {names[path]: leaf for path, leaf in migrate(by_plain_path(saved)).items()}
    wanted = dict(named_leaves(expected, root))
    if found.keys() != wanted.keys():
        require_fitting_leaves(found, wanted, remedy)
    return jax.tree.unflatten(jax.tree.structure(expected), [found[path] for path in wanted])


def in_types_of(before: PyTree, after: PyTree) -> PyTree:
    """An inner optimizer's new state. Only the width of its floats may differ, and is restored."""
    remedy = "the inner optimizer's update must return the types that its init gave"
    require_fit(after, before, "state.inner_state", remedy, any_float=True)

    def restored(old: jax.Array, new: Any) -> Any:
        aval = jax.typeof(new)
        return jnp.asarray(new, old.dtype) if aval.weak_type or aval.dtype != old.dtype else new

    return jax.tree.map(restored, before, after)


def plain_path(keys: Keys) -> tuple[str, ...]:
    """A path that is the same whether a node is a tuple, a named tuple or a dict."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def _misfit(path: str, actual: Any, expected: Any, remedy: str) -> Mismatch:
    found, wanted = _describe(actual), _describe(expected)
    return Mismatch(
        kind=AccumulationKind.INVALID_STATE,
        message=f"{path} is {found}, where {wanted} is needed",
        path=path,
        source=caller_source(),
        help=remedy,
        attribute="type",
        expected=wanted,
        actual=found,
    )


def _fits(actual: Any, expected: Any, any_float: bool) -> bool:
    if dtype_of(actual) is None or dtype_of(expected) is None:
        return False
    castable = any_float and is_inexact(expected) and not jnp.iscomplexobj(actual)
    same_shape = jnp.shape(actual) == jnp.shape(expected)
    return same_shape and (castable or dtype_of(actual) == dtype_of(expected))


def _describe(leaf: Any) -> str:
    if dtype_of(leaf) is None:
        return "nothing" if leaf is None else f"a {type(leaf).__name__}"
    return str(TensorMeta.of(leaf))
