"""Whether a state, perhaps from a checkpoint, fits the model and the settings."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxguard._core.errors import raise_findings
from jaxguard._core.kinds import AccumulationKind
from jaxguard._core.meta import TensorMeta
from jaxguard._core.paths import named_leaves
from jaxguard._core.source import caller_source
from jaxguard.gradients.leaves import PyTree, dtype_of, is_inexact
from jaxguard.gradients.validation import Mismatch


def require_fit(
    actual: PyTree, expected: PyTree, root: str, remedy: str, *, any_float: bool = False
) -> None:
    """Raise `invalid_state` with every leaf that is missing, extra or of another type."""
    findings = [
        Mismatch(
            kind=AccumulationKind.INVALID_STATE,
            message=f"{path} is {found}, where {wanted} is needed",
            path=path,
            source=caller_source(),
            help=remedy,
            attribute="type",
            expected=wanted,
            actual=found,
        )
        for path, found, wanted in _differences(actual, expected, root, any_float)
    ]
    raise_findings(findings)


def in_types_of(before: PyTree, after: PyTree) -> PyTree:
    """An inner optimizer's new state. Only the width of its floats may differ, and is restored."""
    remedy = "the inner optimizer's update must return the types that its init gave"
    require_fit(after, before, "state.inner_state", remedy, any_float=True)

    def restored(old: jax.Array, new: Any) -> Any:
        aval = jax.typeof(new)
        return jnp.asarray(new, old.dtype) if aval.weak_type or aval.dtype != old.dtype else new

    return jax.tree.map(restored, before, after)


def _differences(
    actual: PyTree, expected: PyTree, root: str, any_float: bool
) -> Iterator[tuple[str, str, str]]:
    treedef: Any = jax.tree.structure(actual)
    if treedef == jax.tree.structure(expected):  # The usual case needs no paths.
        pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
        if all(_fits(*pair, any_float) for pair in pairs):
            return
    found, wanted = dict(named_leaves(actual, root)), dict(named_leaves(expected, root))
    for path in found | wanted:
        if not _fits(found.get(path), wanted.get(path), any_float):
            yield path, _describe(found.get(path)), _describe(wanted.get(path))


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
