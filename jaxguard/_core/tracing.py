"""From a function and example arguments to a jaxpr whose inputs and results have names."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxguard._core.paths import named_arguments, named_leaves
from jaxguard._core.spec import resolve_specs
from jaxguard._core.walker import Body

_TRACEABLE = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic, int, float, complex)


@dataclasses.dataclass(frozen=True)
class Trace:
    """A traced call. `inputs` line up with the jaxpr's `invars`, `result_paths` with `outvars`."""

    body: Body
    inputs: Sequence[Any]
    input_paths: Sequence[str]
    result_paths: Sequence[str]


def trace(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Sequence[int] = (),
) -> Trace:
    """Trace `fn` on arrays, `ShapeDtypeStruct`s or specs, and run nothing.

    Leaves that are no arrays or numbers, such as an Equinox module's activation, stay static.
    """
    args, kwargs = resolve_specs((tuple(args), dict(kwargs or {})))
    positions = [static_argnums] if isinstance(static_argnums, int) else static_argnums
    static = {range(len(args))[position] for position in positions}
    arguments = named_arguments(fn, args, kwargs)
    dynamic = {i: argument for i, argument in enumerate(arguments) if i not in static}
    named = [leaf for name, value in dynamic.values() for leaf in named_leaves(value, name)]
    treedef = jax.tree.structure([value for _, value in dynamic.values()])
    traced = [(path, leaf) for path, leaf in named if isinstance(leaf, _TRACEABLE)]
    result_paths: list[str] = []

    def flat_fn(*tracers: Any) -> list[Any]:
        remaining = iter(tracers)
        leaves = [next(remaining) if isinstance(x, _TRACEABLE) else x for _, x in named]
        rebuilt = dict(zip(dynamic, jax.tree.unflatten(treedef, leaves), strict=True))
        values = [rebuilt.get(i, value) for i, (_, value) in enumerate(arguments)]
        keywords = dict(zip(sorted(kwargs), values[len(args) :], strict=True))
        results = named_leaves(fn(*values[: len(args)], **keywords), "result")
        result_paths.extend(path for path, x in results if isinstance(x, _TRACEABLE))
        return [x for _, x in results if isinstance(x, _TRACEABLE)]

    inputs = [leaf for _, leaf in traced]
    jaxpr = jax.make_jaxpr(flat_fn)(*inputs)
    return Trace(Body.of(jaxpr), inputs, [path for path, _ in traced], result_paths)
