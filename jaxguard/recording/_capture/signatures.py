"""What JAX compiles a call for, and why a call does not fit an earlier compilation."""

import dataclasses
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax

from jaxguard._core.meta import TensorMeta
from jaxguard._core.paths import leaf_path, named_arguments, named_leaves
from jaxguard._core.versions import dispatch_cache_size, is_filter_jit, is_nnx_jit, static_arguments
from jaxguard.recording._capture.observing import ARRAYS, NUMBERS, received_meta
from jaxguard.recording._capture.placements import placement_of
from jaxguard.recording._report.conflicts import shapes_agree, varying_axes
from jaxguard.recording._store.records import Cause

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 200


@dataclasses.dataclass(frozen=True)
class Static:
    """A static argument, as a single leaf."""

    value: Any


class Convention:
    """Which arguments of a function are traced. `is_compiled` if it is a jit that JAX caches."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self.is_compiled = dispatch_cache_size(fn) is not None
        self.is_nnx = is_nnx_jit(fn)
        self._positions, self._names = static_arguments(fn.jitted_fn if self.is_nnx else fn)  # type: ignore[attr-defined]

    def traces(self, leaf_type: type) -> bool:
        if issubclass(leaf_type, ARRAYS) or is_filter_jit(self.fn):
            return issubclass(leaf_type, ARRAYS)
        # To plain Python a flag or an enum is more likely a setting than data.
        is_jit = self.is_compiled or self.is_nnx
        return issubclass(leaf_type, NUMBERS) if is_jit else leaf_type in NUMBERS

    def boxed(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The arguments, with each static one in a `Static`."""
        return boxed(args, kwargs, self._positions, self._names)


def boxed(
    args: Sequence[Any], kwargs: Mapping[str, Any], positions: Sequence[int], names: Sequence[str]
) -> tuple[Any, dict[str, Any]]:
    if not (positions or names):
        return args, dict(kwargs)
    static = {position + len(args) * (position < 0) for position in positions}
    return (
        [Static(x) if position in static else x for position, x in enumerate(args)],
        {name: Static(x) if name in names else x for name, x in kwargs.items()},
    )


def unboxed(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, Static) else leaf


@dataclasses.dataclass(frozen=True)
class Signature:
    """The arguments of one call, without their data.

    Attributes:
        structures: The pytree structure of each argument.
        traced: The leaves that are traced.
        static: The leaves that are compiled in.
        numbers: The Python numbers given to a plain function, which may pass them on either way.
    """

    structures: Mapping[str, Any]
    traced: Mapping[str, TensorMeta]
    static: Mapping[str, Any]
    numbers: Mapping[str, Any]

    @classmethod
    def of(cls, convention: Convention, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Self:
        arguments = named_arguments(convention.fn, *convention.boxed(args, kwargs))
        return cls.of_named(arguments, convention.traces, is_compiled=convention.is_compiled)

    @classmethod
    def of_named(
        cls,
        arguments: Sequence[tuple[str, Any]],
        traces: Callable[[type], bool],
        *,
        is_compiled: bool = True,
    ) -> Self:
        leaves = [leaf for name, value in arguments for leaf in named_leaves(value, name)]
        return cls(
            {name: jax.tree.structure(value) for name, value in arguments},
            {path: received_meta(x) for path, x in leaves if traces(type(x))},
            {path: unboxed(x) for path, x in leaves if not traces(type(x))},
            {path: x for path, x in leaves if type(x) in NUMBERS and not is_compiled},
        )


def explain(
    new: Signature, earlier: Iterable[Signature], may_vary: Mapping[str, tuple[int, ...]]
) -> tuple[list[Cause], bool]:
    """How `new` differs from the nearest signature, and whether only in axes that may vary."""
    causes, old = min(((_causes(old, new), old) for old in earlier), key=lambda pair: len(pair[0]))

    def is_expected(cause: Cause) -> bool:
        if cause.attribute != "shape":
            return False
        before, after = old.traced[cause.path].shape, new.traced[cause.path].shape
        return shapes_agree(before, after, varying_axes(may_vary, cause.path, len(after)))

    return causes, bool(causes) and all(map(is_expected, causes))


def _causes(old: Signature, new: Signature) -> list[Cause]:
    causes = [*_structure_causes(old, new), *_value_causes(old.static, new.static)]
    for path, after in new.traced.items():
        if (before := old.traced.get(path, after)) != after:
            causes.extend(_array_causes(path, before, after))
    return causes or list(_value_causes(old.numbers, new.numbers))


def _structure_causes(old: Signature, new: Signature) -> Iterator[Cause]:
    def describe(signature: Signature, path: str) -> str:
        if path in signature.static:
            return f"the static value {_BRIEF.repr(signature.static[path])}"
        return str(signature.traced.get(path, "nothing"))

    moved = (old.traced.keys() ^ new.traced.keys()) | (old.static.keys() ^ new.static.keys())
    for path in sorted(moved):
        yield Cause(path, "structure", describe(old, path), describe(new, path))
    if not moved:
        for name in {**old.structures, **new.structures}:
            yield from _node_causes(name, old.structures.get(name), new.structures.get(name))


def _node_causes(path: str, old: Any, new: Any) -> Iterator[Cause]:
    """Nodes that differ though their leaves do not: in their type, or in a static field."""
    if (
        old is None
        or new is None
        or old.node_data() != new.node_data()
        or len(old.children()) != len(new.children())
    ):
        yield Cause(path, "structure", _describe_node(old), _describe_node(new))
    elif old != new:
        for key, *children in zip(_child_keys(new), old.children(), new.children(), strict=True):
            yield from _node_causes(leaf_path(path, key), *children)


def _child_keys(structure: Any) -> list[tuple[Any, ...]]:
    node = structure.unflatten([object()] * structure.num_leaves)
    return [key for key, _ in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node)]


def _describe_node(structure: Any) -> str:
    if structure is None or structure.node_data() is None:
        return "nothing" if structure is None else "a leaf"
    node_type, static = structure.node_data()
    return str(node_type.__name__) + ("" if static is None else f" with {_BRIEF.repr(static)}")


def _value_causes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[Cause]:
    for path, after in new.items():
        before = old.get(path, after)
        if before is not after and (type(before) is not type(after) or before != after):
            was, now = _BRIEF.repr(before), _BRIEF.repr(after)
            yield Cause(path, "static value", was, now if now != was else f"an unequal {now}")


def _array_causes(path: str, old: TensorMeta, new: TensorMeta) -> list[Cause]:
    def differences(**attributes: tuple[Any, Any]) -> list[Cause]:
        return [
            Cause(path, name.replace("_", " "), str(before), str(after))
            for name, (before, after) in attributes.items()
            if before is not None and after is not None and before != after
        ]

    causes = differences(
        dtype=(old.dtype, new.dtype),
        shape=(old.shape, new.shape),
        weak_type=(old.weak_type, new.weak_type),
        layout=(old.layout, new.layout if old.shape == new.shape else None),
    )
    # JAX also tells apart arrays that lie in the same place. Give the plainest reason that holds.
    return causes + (
        differences(device=(placement_of(old), placement_of(new)))
        or differences(commitment=(_commitment(old), _commitment(new)))
        or ([] if causes else differences(sharding=(old.sharding, new.sharding)))
    )


def _commitment(meta: TensorMeta) -> str:
    return "committed" if meta.committed else "uncommitted"
