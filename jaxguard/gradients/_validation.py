"""The checks of gradients and of states against the parameters. They read only metadata."""

import dataclasses
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from jaxguard._core import markers
from jaxguard._core.errors import raise_findings
from jaxguard._core.findings import Finding
from jaxguard._core.kinds import AccumulationKind, GradientKind
from jaxguard._core.meta import TensorMeta, is_concrete_array
from jaxguard._core.paths import leaf_path, named_leaves
from jaxguard._core.source import caller_source
from jaxguard.gradients._leaves import (
    Keys,
    PyTree,
    Untrained,
    dtype_of,
    float_leaves,
    is_absent,
    is_inexact,
    is_overwritten,
    is_quantized_container,
)

Leaves: TypeAlias = dict[tuple[str, ...], Any]
"""A tree's leaves by their `plain_path`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mismatch(Finding):
    """An `attribute` (shape, dtype, device, ...) that is `actual` and has to be `expected`."""

    attribute: str
    expected: str
    actual: str


@dataclasses.dataclass(frozen=True)
class Gradients:
    """A valid gradient tree, taken apart. `leaves` include the absent ones."""

    leaves: Mapping[Keys, Any]
    treedef: Any

    def get(self, keys: Keys) -> Any:
        """The gradient at `keys`, or `None` if it is absent."""
        leaf = self.leaves.get(keys)
        return None if is_absent(leaf) else leaf

    def proper(self) -> dict[Keys, Any]:
        """The leaves that arithmetic applies to."""
        items = self.leaves.items()
        return {keys: x for keys, x in items if not is_absent(x) and not is_overwritten(keys)}

    def replace(self, new: Mapping[Keys, Any]) -> "Gradients":
        """Exchange some leaves. An absent one stays absent."""
        leaves = {k: x if is_absent(x) else new.get(k, x) for k, x in self.leaves.items()}
        return Gradients(leaves, self.treedef)

    def map(self, fn: Callable[[Any], Any]) -> "Gradients":
        return self.replace({keys: fn(x) for keys, x in self.proper().items()})

    def marked(self, params: PyTree, frozen: Container[Keys] = ()) -> "Gradients":
        """Show a recorder, if one is watching, the gradients and the arrays that have none."""
        if not markers.is_listening(markers.Gradient):
            return self
        for keys, x in jax.tree.leaves_with_path(float_leaves(params)):
            if self.get(keys) is None and type(x) is not float and keys not in frozen:
                markers.mark(jnp.zeros(()), markers.Gradient(_path(keys), absent=True))
        shown = {keys: x for keys, x in self.proper().items() if keys not in frozen}
        return self.replace({keys: mark_gradient(keys, x) for keys, x in shown.items()})

    def tree(self) -> PyTree:
        return jax.tree.unflatten(self.treedef, self.leaves.values())


def mark_gradient(keys: Keys, gradient: Any, *, is_layer: bool = False) -> Any:
    return markers.mark(gradient, markers.Gradient(_path(keys), is_layer=is_layer))


def validated(grads: PyTree, params: PyTree | None) -> Gradients:
    """Raise one error with every leaf that is at fault. Without `params`, only dtypes are known."""
    flat, treedef = jax.tree.flatten_with_path(grads, is_leaf=_is_whole)
    leaves = dict(flat)
    present = {keys: x for keys, x in flat if not is_absent(x)}
    unusable = {keys: f for keys, x in present.items() if (f := _dtype_fault(keys, x))}
    findings = list(unusable.values())
    if params is not None:
        owners = dict(jax.tree.leaves_with_path(params))
        usable = {keys: x for keys, x in present.items() if keys not in unusable}
        findings += [f for keys, x in usable.items() for f in _owner_faults(keys, x, owners)]
        findings += _missing_gradients(leaves, owners)
    if findings:
        source = caller_source()
        raise_findings([dataclasses.replace(finding, source=source) for finding in findings])
    return Gradients(leaves, treedef)


def _is_whole(x: Any) -> bool:
    if is_quantized_container(x):
        # Without quantized values it is what differentiating a quantized parameter gives.
        return not is_absent(x.qvalue)
    return x is None or isinstance(x, optax.MaskedNode | Untrained)


def _path(keys: Keys) -> str:
    return leaf_path("params", keys)


def _dtype_fault(keys: Keys, gradient: Any) -> Finding | None:
    path, dtype = _path(keys), dtype_of(gradient)
    if is_quantized_container(gradient):
        found = f"a quantized {type(gradient).__name__}"
    elif dtype is None:
        return Finding(
            kind=GradientKind.INVALID_DTYPE,
            message=f"the gradient of {path} is a {type(gradient).__name__}, not an array",
            path=path,
            help="pass the gradients first, with None for each leaf that has none",
        )
    elif is_inexact(gradient) and jax.dtypes.itemsize_bits(dtype) > 8:
        return None
    else:
        found = str(dtype)
    return Finding(
        kind=GradientKind.QUANTIZED_GRADIENT,
        message=f"the gradient of {path} is {found}",
        path=path,
        help="dequantize it yourself, with its scale, to a float of 16 bits or more",
    )


def _owner_faults(keys: Keys, gradient: Any, owners: Mapping[Keys, Any]) -> Iterator[Finding]:
    path = _path(keys)
    if keys not in owners:
        yield Finding(
            kind=GradientKind.UNKNOWN_PARAMETERS,
            message=f"there is a gradient for {path}, but no such parameter",
            path=path,
            help="differentiate with respect to the tree that you pass as params",
        )
    elif difference := _difference(gradient, owners[keys]):
        attribute, actual, expected, remedy = difference
        yield Mismatch(
            kind=GradientKind.PARAMETER_MISMATCH,
            message=f"the gradient of {path} has {attribute} {actual}, not {expected}",
            path=path,
            help=remedy,
            attribute=attribute,
            expected=str(expected),
            actual=str(actual),
        )


def _difference(gradient: Any, parameter: Any) -> tuple[str, Any, Any, str] | None:
    """The attribute that differs, the gradient's value, the parameter's, and the remedy."""
    if not is_inexact(parameter):
        own = dtype_of(parameter) or type(parameter).__name__
        return "dtype", dtype_of(gradient), own, "only float parameters have gradients: pass None"
    concrete = is_concrete_array(gradient) and is_concrete_array(parameter)
    if concrete and (gradient.aval, gradient.sharding) == (parameter.aval, parameter.sharding):
        return None  # An eager loop comes here for every leaf of every call.
    ours, theirs = TensorMeta.of(gradient), TensorMeta.of(parameter)
    if ours.shape != theirs.shape:
        return "shape", ours.shape, theirs.shape, "give it the parameter's shape; none is broadcast"
    if jnp.iscomplexobj(gradient) and not jnp.iscomplexobj(parameter):
        return "dtype", ours.dtype, theirs.dtype, "take its real part"
    remedy = "put it where the parameter is, with jax.device_put or jax.reshard"
    if ours.memory_space and theirs.memory_space and ours.memory_space != theirs.memory_space:
        return "memory space", ours.memory_space, theirs.memory_space, remedy
    if not (ours.committed and theirs.committed):
        return None
    if concrete:
        a, b = gradient.sharding, parameter.sharding
        if a.device_set != b.device_set:
            return "device", _devices(a), _devices(b), remedy
        return None if a.is_equivalent_to(b, ours.ndim) else ("sharding", a, b, remedy)
    a, b = jax.typeof(gradient).sharding, jax.typeof(parameter).sharding
    known = a.mesh.explicit_axes and b.mesh.explicit_axes
    return ("sharding", a.spec, b.spec, remedy) if known and _split(a) != _split(b) else None


def _devices(sharding: Any) -> str:
    return ", ".join(sorted(map(str, sharding.device_set)))


def _split(sharding: Any) -> list[list[str]]:
    """The mesh axes that really divide each axis of the array."""
    entries = [e if isinstance(e, tuple) else (e,) for e in sharding.spec.partitions]
    return [[name for name in e if name and sharding.mesh.shape[name] > 1] for e in entries]


def _missing_gradients(leaves: Mapping[Keys, Any], owners: Mapping[Keys, Any]) -> Iterator[Finding]:
    for keys, parameter in owners.items():
        # An absent gradient may stand for a whole subtree, as a refused container does.
        covered = keys in leaves or any(
            _is_whole(leaves.get(keys[:n], 0)) for n in range(len(keys))
        )
        if not covered and is_inexact(parameter):
            yield Mismatch(
                kind=GradientKind.PARAMETER_MISMATCH,
                message=f"the gradients have no entry for {_path(keys)}",
                path=_path(keys),
                help="if it has no gradient, say so with None",
                attribute="structure",
                expected=str(TensorMeta.of(parameter)),
                actual="nothing",
            )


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
