"""From a jitted call that JAX has traced to the `Program` that the rules read."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxguard._core import versions
from jaxguard._core.body import Body
from jaxguard._core.findings import Source
from jaxguard._core.paths import named_arguments
from jaxguard._core.source import function_source
from jaxguard._core.tracing import Leaves, Trace, dynamic_places
from jaxguard.checks._program import Program


def is_cacheable(jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether JAX can find this call's trace again. Some pytrees never equal themselves."""
    values = [*args, *(kwargs[name] for name in sorted(kwargs))]
    places = dynamic_places(len(args), kwargs, *versions.static_arguments(jitted))
    trees = [values[place] for place in places]
    try:
        once: Any = jax.tree.structure(trees)
        return bool(once == jax.tree.structure(trees))
    except Exception:  # If that matters to JAX, it will say so itself.
        return False


@dataclasses.dataclass(frozen=True)
class JittedCall:
    """A call, and its trace. Keep none: the arguments may be large, donated or tracers.

    Attributes:
        jitted: The function, as plain `jax.jit` gives it.
        traced: What `jitted.trace(*args, **kwargs)` gave.
        jitted_at: The user's line that jitted it or, if a library did, the line of this call.
    """

    jitted: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    traced: jax.stages.Traced
    jitted_at: Source | None

    def program(self) -> Program:
        fn, body = self.jitted.__wrapped__, Body.of(self.traced.jaxpr)
        is_filtered = versions.is_jitted_by_filter_jit(fn)

        # Only an instance of a pytree tells the paths of its leaves. Its class may check what it
        # is built from, so it gets what jit would give it: tracers.
        def name_results(leaves: list[Any]) -> Leaves:
            result = self.traced.out_tree.unflatten(leaves)
            if is_filtered:
                return _traced_leaves(versions.filter_jit_results(result))
            return Leaves.of([("result", result)])

        results = versions.call_on_tracers(name_results, [v.aval for v in body.jaxpr.outvars])
        fn, leaves, given = self._arguments()
        describe = functools.cache(_description)  # Most leaves have one of a few types.
        inputs = [
            _without_value(leaf, var.aval, describe)
            for leaf, var in zip(given, body.jaxpr.invars, strict=True)
        ]
        pmap = versions.pmap_calling(given)
        return Program(
            Trace(body, inputs, inputs, leaves, results, versions.jit_params(self.traced)),
            function_source(fn) or self.jitted_at,
            donated=versions.donated_inputs(self.traced),
            is_library_wrapper=versions.is_flax_wrapper(fn),
            donates_all=is_filtered,
            examples=pmap.leaves if pmap else given,
            pmap=pmap,
        )

    def inputs(self) -> list[Any]:
        """The value of each input of the jaxpr."""
        _, _, given = self._arguments()
        return given

    def _arguments(self) -> tuple[Any, Leaves, list[Any]]:
        """The user's function, the leaves of its arguments, and those of them that are traced."""
        fn = self.jitted.__wrapped__
        is_filtered = versions.is_jitted_by_filter_jit(fn)
        if is_filtered:
            fn, arguments = versions.filter_jit_arguments(self.args)
        else:
            named = named_arguments(fn, self.args, self.kwargs)
            static = versions.static_arguments(self.jitted)
            arguments = [named[i] for i in dynamic_places(len(self.args), self.kwargs, *static)]

        # JAX passes the tracers of an outer transformation that `fn` closes over as first inputs.
        if closure := versions.closed_over_tracers(self.traced):
            arguments.insert(0, ("closure", closure))
        leaves = _traced_leaves(arguments) if is_filtered else Leaves.of(arguments)
        given = jax.tree.leaves([value for _, value in arguments])
        return fn, leaves, [given[place] for place in leaves.traced]


def _traced_leaves(named: list[tuple[str, Any]]) -> Leaves:
    """The leaves of the trees, of which `equinox.filter_jit` traces only the arrays."""
    leaves = jax.tree.leaves([tree for _, tree in named])
    static = {i: leaf for i, leaf in enumerate(leaves) if not versions.filter_jit_traces(leaf)}
    return Leaves.of(named, static)


def _without_value(leaf: Any, aval: Any, describe: Callable[[Any, Any], Any]) -> Any:
    """The type and the place of an input. Its value must not count, as the next call has others."""
    if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
        return leaf
    if not isinstance(aval, jax.core.ShapedArray):  # A reference, say.
        return leaf
    return describe(aval, leaf.sharding if isinstance(leaf, jax.Array) else None)


def _description(aval: Any, sharding: Any) -> Any:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)
