"""`infer_shapes`: from a function and specs to its table."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import export

from jaxguard._core.meta import Size, TensorMeta
from jaxguard._core.paths import argument_names, named_arguments
from jaxguard._core.report import Report
from jaxguard._core.source import caller_source
from jaxguard._core.spec import (
    UNKNOWN_PREFIX,
    name_unknown_axes,
    range_conditions,
    size_names,
    stored_size,
)
from jaxguard.shapes._domain import Domain, describe_static, leaves_by_path
from jaxguard.shapes._exporting import Exporter
from jaxguard.shapes._guards.attempts import SymbolicCall
from jaxguard.shapes._guards.search import GuardSearch, Inferred
from jaxguard.shapes._numbering import Numbering
from jaxguard.shapes._sizes.assumptions import Assumptions
from jaxguard.shapes._sizes.conditions import Condition
from jaxguard.shapes._table import ShapeTable


def infer_shapes(
    fn: Callable[..., Any],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Sequence[int] = (),
) -> ShapeTable:
    """The dtype and extents of every value of `fn`, and the sizes for which they hold.

    Nothing is run. The axes of an example array are fixed, and the names of a spec are free.

    A *guard* is here a condition on the names, such as `d % 4 == 0`. The search traces with
    symbolic sizes, assumes what a failure needs, and traces again until nothing more is assumed. It
    also checks the reshapes that JAX takes on trust, keeps divisors from zero, and compares the
    results with a trace at the smallest sizes that it admits. Derivatives count if you pass
    `jax.grad(fn)`. A guard that always holds, or follows from the others, is left out, unless the
    code branches on it.

    Weights may be NumPy arrays. One that `fn` holds, and slices or reshapes by a named size, is
    swapped for a view during the trace. One that `fn` makes itself needs `jnp.asarray` first.

    Raises:
        ShapeGuardError: `constraint_violation` with the line, if no condition on the names lets
            `fn` be traced; `non_exact_shape` if a `require_exact` fails.

    >>> from jaxguard import spec
    >>> table = infer_shapes(lambda x, w: x @ w, spec("batch m"), spec("n 10"))
    >>> table.shape("result"), [str(guard) for guard in table.guards]
    ((batch, 10), ['m == n'])
    >>> table.accepts(spec("32 8"), spec("8 10")), table.accepts(spec("32 8"), spec("9 10"))
    (True, False)
    """
    if not callable(fn):
        raise TypeError(f"the first argument must be the function, not a {type(fn).__name__}")
    args, kwargs = name_unknown_axes(jax.tree.map(_as_spec, (args, dict(kwargs or {}))))
    with contextlib.suppress(ValueError):  # It has no signature.
        # The search would take a missing argument for a failure that some size might mend.
        inspect.signature(fn, follow_wrapped=False).bind(*args, **kwargs)
    call = SymbolicCall(fn, args, kwargs, static_argnums, caller_source())
    specs = [leaf for leaf in jax.tree.leaves((args, kwargs)) if isinstance(leaf, TensorMeta)]
    names = size_names(extent for meta in specs for extent in meta.shape)
    if names:
        # Of two equal names the earlier stays, and that should not be one that we made up.
        names = tuple(sorted(names, key=lambda name: name.startswith(UNKNOWN_PREFIX)))
        ranges = list(map(Condition.parse, range_conditions(specs)))
        return _table(GuardSearch(call, names, ranges).run())
    unconditional = Assumptions((), ())
    return _table(Inferred(call, call.trace({}), unconditional, (), unconditional))


def _as_spec(leaf: Any) -> Any:
    is_symbolic = isinstance(leaf, jax.ShapeDtypeStruct) and any(
        map(export.is_symbolic_dim, leaf.shape)
    )
    return TensorMeta.of(leaf) if is_symbolic else leaf


def _table(inferred: Inferred) -> ShapeTable:
    call, traced = inferred.call, inferred.trace

    def in_user_names(size: Size) -> Size:
        return inferred.traced_with.in_user_names(size).to_size()

    arguments = dict(named_arguments(call.fn, call.args, call.kwargs))
    static = leaves_by_path(arguments)
    inputs = {path: static.pop(path) for path in traced.input_paths}
    graph = Numbering(traced.body, list(inputs.values()), in_user_names)
    Report(graph.findings()).raise_errors()
    specs = {path: leaf for path, leaf in inputs.items() if isinstance(leaf, TensorMeta)}
    domain = Domain(
        positional=tuple(argument_names(call.fn, len(call.args))),
        dynamic=tuple(traced.arguments.names),
        arrays={
            path: (str(TensorMeta.of(var.aval).dtype), _axes(specs.get(path, var.aval)))
            for path, var in zip(inputs, traced.body.jaxpr.invars, strict=True)
        },
        static={path: describe_static(leaf) for path, leaf in static.items()},
        ranges=tuple(dict.fromkeys(limits for meta in specs.values() for limits in meta.ranges)),
        guards=tuple(inferred.guards),
        structure=jax.tree.structure(arguments),
    )
    named = [
        *zip(inputs, graph.values, strict=False),
        *graph.named(),
        *zip(traced.result_paths, graph.results(), strict=True),
    ]
    return ShapeTable._inferred(graph, named, Exporter(call, domain, inferred.assumed))


def _axes(array: Any) -> tuple[int | str, ...]:
    sizes = map(stored_size, array.shape)
    return tuple(size if isinstance(size, int) else str(size) for size in sizes)
