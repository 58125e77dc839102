"""From a function and example arguments to a jaxpr whose inputs and results have names."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jaxguard._core.body import Body
from jaxguard._core.paths import leaf_path, named_arguments
from jaxguard._core.spec import resolve_specs
from jaxguard._core.versions import is_filter_jit, split_compiler_options, static_arguments

Keys: TypeAlias = tuple[Any, ...]
"""A key path, as `jax.tree.flatten_with_path` gives it."""

_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic)
_NUMBERS = (int, float, complex)


@dataclasses.dataclass(frozen=True)
class Leaves:
    """The leaves of a list of named pytrees: a call's dynamic arguments, or its results.

    Attributes:
        names: What each pytree is called.
        structure: That of the list.
        keys: Each leaf's key path, starting with its pytree's place in the list.
        static: The leaves that the jaxpr does not have, by their place among all leaves.
    """

    names: Sequence[str]
    structure: PyTreeDef
    keys: Sequence[Keys]
    static: Mapping[int, Any]

    @classmethod
    def of(cls, named: Iterable[tuple[str, Any]], static: Mapping[int, Any] | None = None) -> Self:
        # Names may repeat: `filter_jit` of a method has its function and its `self`.
        pairs = list(named)
        flat, structure = jax.tree.flatten_with_path([tree for _, tree in pairs])
        return cls([name for name, _ in pairs], structure, [keys for keys, _ in flat], static or {})

    @functools.cached_property
    def traced(self) -> list[int]:
        """The places of the leaves that the jaxpr has."""
        return [place for place in range(len(self.keys)) if place not in self.static]

    def path(self, keys: Keys) -> str:
        return leaf_path(self.names[keys[0].idx], keys[1:])


@dataclasses.dataclass(frozen=True)
class Trace:
    """A traced call. `inputs` line up with the jaxpr's `invars`, `result_paths` with `outvars`.

    `declared` holds the inputs as the caller gave them, before specs were resolved. If `body` is
    the inside of a jit, `jit_params` are that jit's shardings, donations and other options.
    """

    body: Body
    inputs: Sequence[Any]
    declared: Sequence[Any]
    arguments: Leaves
    results: Leaves
    jit_params: Mapping[str, Any] | None = None

    @functools.cached_property
    def input_paths(self) -> list[str]:
        return [self.arguments.path(self.arguments.keys[i]) for i in self.arguments.traced]

    @property
    def result_paths(self) -> list[str]:
        return [self.results.path(self.results.keys[i]) for i in self.results.traced]


def trace(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Sequence[int] = (),
    *,
    with_mutations: bool = False,
) -> Trace:
    """Trace `fn` on arrays, `ShapeDtypeStruct`s or specs, and run nothing.

    What `fn` itself holds static, if it is jitted, stays static. So do leaves that are no arrays
    or numbers, and the Python numbers of an Equinox module, such as a dropout's `inference`.
    `with_mutations` adds the arguments that `fn` changes in place, as NNX does, to the results.
    """
    if not callable(fn):
        raise TypeError(f"the first argument must be the function, not a {type(fn).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs is a dict of keyword arguments, not a {type(kwargs).__name__}")
    fn, kwargs = split_compiler_options(fn)[0], kwargs or {}
    arguments = named_arguments(fn, args, kwargs)
    numbers, names = static_arguments(fn)
    numbers += _positions(static_argnums, len(args))
    places = dynamic_places(len(args), kwargs, numbers, names)
    declared = [arguments[place][1] for place in places]
    resolved, traceable = resolve_specs(declared), _ARRAYS + _NUMBERS * (not is_filter_jit(fn))
    leaves, static = jax.tree.leaves(resolved), _static_leaves(resolved, traceable)
    dynamic = Leaves.of((arguments[place] for place in places), static)
    results: list[Leaves] = []

    def flat_fn(*tracers: Any) -> list[Any]:
        remaining = iter(tracers)
        filled = [static[i] if i in static else next(remaining) for i in range(len(leaves))]
        rebuilt = dict(zip(places, dynamic.structure.unflatten(filled), strict=True))
        values = [rebuilt.get(place, value) for place, (_, value) in enumerate(arguments)]
        keywords = dict(zip(sorted(kwargs), values[len(args) :], strict=True))
        returned = {"result": fn(*values[: len(args)], **keywords)}
        if with_mutations:
            returned |= _mutated(
                zip(dynamic.names, rebuilt.values(), strict=True), filled, returned
            )
        trees = list(returned.values())
        untraced = _static_leaves(trees, traceable)
        results.append(Leaves.of(returned.items(), untraced))
        return [leaf for i, leaf in enumerate(jax.tree.leaves(trees)) if i not in untraced]

    given, inputs = jax.tree.leaves(declared), [leaves[i] for i in dynamic.traced]
    body = Body.of(jax.make_jaxpr(flat_fn)(*inputs))
    return Trace(body, inputs, [given[i] for i in dynamic.traced], dynamic, results[0])


def dynamic_places(
    count: int, kwargs: Iterable[str], static_numbers: Iterable[int], static_names: Iterable[str]
) -> list[int]:
    """Which of a call's `named_arguments` are not static, given `count` positional ones."""
    static = {number + count * (number < 0) for number in static_numbers}
    keywords = [i for i, name in enumerate(sorted(kwargs), count) if name not in static_names]
    return [i for i in range(count) if i not in static] + keywords


def _positions(static_argnums: Any, count: int) -> tuple[int, ...]:
    numbers = tuple(static_argnums) if isinstance(static_argnums, Iterable) else (static_argnums,)
    if any(number not in range(-count, count) for number in numbers):
        raise ValueError(
            f"static_argnums is {static_argnums!r}, but takes positions among the {count} "
            "positional argument(s)"
        )
    return numbers


def _mutated(arguments: Iterable[tuple[str, Any]], before: Any, result: Any) -> dict[str, Any]:
    """The arguments that hold a new leaf, which is not among the results either."""
    known = {id(leaf) for leaf in jax.tree.leaves([before, result])}
    return {
        f"new {name}": tree
        for name, tree in arguments
        if not known.issuperset(map(id, jax.tree.leaves(tree)))
    }


def _static_leaves(tree: Any, traceable: tuple[type, ...]) -> dict[int, Any]:
    module = getattr(sys.modules.get("equinox"), "Module", ())
    flags = [
        (leaf, isinstance(leaf, _ARRAYS if isinstance(part, module) else traceable))
        for part in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, module))
        for leaf in jax.tree.leaves(part)
    ]
    return {place: leaf for place, (leaf, traced) in enumerate(flags) if not traced}
