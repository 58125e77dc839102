"""What the inner optimizer does with each parameter and keyword, read from its jaxpr."""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from enum import Flag, auto
from typing import Any

import jax
import numpy as np
import optax

from jaxguard._core.body import Body
from jaxguard._ir import primitives
from jaxguard._ir.graph import Graph
from jaxguard._ir.nodes import Operation, Value
from jaxguard._ir.solver import Forward
from jaxguard.gradients._leaves import (
    Keys,
    PyTree,
    dtype_of,
    quantized_leaves,
    to_work_dtype,
    work_dtype,
)

_LINE_SEARCHES = {
    optax.ScaleByZoomLinesearchState: "scale_by_zoom_linesearch (part of optax.lbfgs)",
    optax.ScaleByBacktrackingLinesearchState: "scale_by_backtracking_linesearch",
}
_WHOLE_BATCH = "Use every=1, and jaxguard.microbatched if the batch does not fit."


@dataclasses.dataclass(frozen=True)
class LeafRole:
    """How the guard treats one float parameter.

    Attributes:
        dtype: That in which the optimizer sees it and its gradient.
        is_trained: Whether its gradient matters. If not, it has no sum and no share in the norm.
        moves: Whether its update can be other than zero, as that of a decay is without a gradient.
        has_master: Whether the state keeps a copy of it in `dtype`.
    """

    dtype: Any
    is_trained: bool
    moves: bool
    has_master: bool


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Plan:
    """The float parameters, in the order of `jax.tree.leaves`.

    Attributes:
        is_complete: False if the optimizer cannot be traced without keywords of the caller's.
        takes_value: Whether the optimizer lets `value=` be passed to it.
    """

    treedef: Any
    paths: tuple[Keys, ...]
    roles: tuple[LeafRole, ...]
    is_complete: bool
    takes_value: bool

    @property
    def trained(self) -> list[int]:
        return [index for index, role in enumerate(self.roles) if role.is_trained]

    @property
    def moving(self) -> list[int]:
        return [index for index, role in enumerate(self.roles) if role.moves]

    @property
    def slots(self) -> int:
        """The length of the state's vectors with an entry for each leaf. Orbax refuses 0."""
        return max(len(self.roles), 1)

    def listed(self, tree: PyTree) -> list[Any]:
        """The arrays of a copy of the parameters, with `None` where it has none."""
        if tree is None:
            return [None] * len(self.roles)
        entries = self.treedef.flatten_up_to(tree)
        return [None if isinstance(x, optax.MaskedNode) else x for x in entries]

    def tree(self, leaves: Sequence[Any], hole: Any = None) -> PyTree:
        return jax.tree.unflatten(self.treedef, [hole if x is None else x for x in leaves])


class _UpdateSource(Flag):
    """What a value is computed from. One with no source is surely zero."""

    ZERO = 0
    OTHER = auto()
    PARAMETERS = auto()
    GRADIENTS = auto()


_DATA = _UpdateSource.PARAMETERS | _UpdateSource.GRADIENTS
_KEEPING_ZEROS = (
    primitives.of_kind(primitives.Kind.IDENTITY, primitives.Kind.LAYOUT)
    | primitives.SUMS
    | {primitives.CAST, "neg"}
)


class _UpdateSources(Forward[_UpdateSource]):
    """With `trusts_factors`, a gradient times a constant 0 is zero too."""

    def __init__(self, trusts_factors: bool) -> None:
        super().__init__()
        self._trusts_factors = trusts_factors

    def primitive(
        self, operation: Operation, operands: Sequence[_UpdateSource]
    ) -> list[_UpdateSource]:
        return [self._sources(operation, operands)] * len(operation.results)

    def _sources(self, operation: Operation, operands: Sequence[_UpdateSource]) -> _UpdateSource:
        name, joined = operation.name, functools.reduce(operator.or_, operands, _UpdateSource.ZERO)
        if name == "constant":
            return (
                _UpdateSource.ZERO if _uniform(operation.results[0]) == 0 else _UpdateSource.OTHER
            )
        if name in _KEEPING_ZEROS:
            return joined
        if name == "select_n" and (choice := _uniform(operation.inputs[0])) is not None:
            return operands[1 + int(choice)]
        if name == "select_n" and not any(operands[1:]):
            return _UpdateSource.ZERO
        if name == "mul" and not all(operands) and (self._trusts_factors or not joined & _DATA):
            return _UpdateSource.ZERO
        return joined | _UpdateSource.OTHER

    def join(self, first: _UpdateSource, second: _UpdateSource) -> _UpdateSource:
        return first | second

    def decided(self, fact: _UpdateSource, predicate: _UpdateSource) -> _UpdateSource:
        return fact | predicate if fact else fact


def _uniform(value: Value) -> Any:
    """The one number that a constant holds everywhere, or `None`."""
    while value.op in ("broadcast_in_dim", primitives.CAST):
        value = value.inputs[0]
    if value.op != "constant" or jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended):
        return None
    if not getattr(value.data, "is_fully_addressable", True):
        return None
    entries = np.ravel(np.asarray(value.data))
    return entries[0] if entries.size and (entries == entries[0]).all() else None


def plan_of(inner: Any, params: PyTree, dtype: Any, extra: Mapping[str, Any] | None = None) -> Plan:
    """The plan for these float parameters. Without `extra`, the keywords are not known yet."""
    flat, treedef = jax.tree.flatten_with_path(params)
    # Some optimizers need the loss, and a few refuse it.
    attempts = [{"value": 0.0}, {}] if extra is None else [extra]
    graph, takes_value = None, True
    for keywords in attempts:
        if graph := _traced_update(inner, params, dtype, keywords):
            takes_value = "value" in keywords
            break
    sources = [_DATA] * len(flat)
    if graph:
        sources = _update_sources(graph, len(flat), trusts_factors=True)
    if graph and not any(sources):
        # A rate of 0 for all leaves is no way to freeze some, but a warm-up that Python computes.
        sources = _update_sources(graph, len(flat), trusts_factors=False)
    roles = []
    for index, is_quantized in enumerate(quantized_leaves(params)):
        source = _UpdateSource.ZERO if is_quantized else sources[index]
        is_read = graph is None or graph.inputs[index].is_live
        own = dtype_of(flat[index][1])
        work = work_dtype(flat[index][1], dtype) if source & _DATA else own
        is_trained = is_read and bool(source & _UpdateSource.GRADIENTS)
        roles.append(LeafRole(work, is_trained, bool(source), own.itemsize < work.itemsize))
    paths = tuple(keys for keys, _ in flat)
    return Plan(treedef, paths, tuple(roles), graph is not None, takes_value)


def unread_keywords(inner: Any, params: PyTree, dtype: Any, extra: Mapping[str, Any]) -> list[str]:
    """The numbers and arrays among `extra` that make no difference to the optimizer."""
    graph = _traced_update(inner, params, dtype, extra)
    if graph is None:
        return []
    names = sorted(name for name, x in extra.items() if dtype_of(x) is not None)
    inputs = graph.inputs[len(graph.inputs) - len(names) :]
    return [name for name, value in zip(names, inputs, strict=True) if not value.is_live]


def _traced_update(
    inner: Any, params: PyTree, dtype: Any, extra: Mapping[str, Any]
) -> Graph | None:
    """The graph of an update, or `None` if it cannot be traced with these keywords.

    It takes the gradients, the parameters, the state and the numbers among the keywords. It gives
    an update for each parameter, and the state.
    """
    treedef: Any = jax.tree.structure(params)
    numbers = {name: x for name, x in extra.items() if dtype_of(x) is not None}

    def start(params: PyTree) -> tuple[PyTree, PyTree]:
        working = jax.tree.map(lambda x: to_work_dtype(x, dtype), params)
        return working, inner.init(working)

    def update(grads: PyTree, params: PyTree, state: PyTree, numbers: Any) -> Any:
        updates, state = inner.update(shaped_for_inner(grads), state, params, **extra | numbers)
        return [0.0 if x is None else x for x in treedef.flatten_up_to(updates)], state

    working, state = jax.eval_shape(start, params)
    try:
        return Graph(Body.of(jax.make_jaxpr(update)(working, working, state, numbers)))
    except Exception:  # If the fault is the optimizer's own, the real call raises it again.
        return None


def _update_sources(graph: Graph, leaves: int, trusts_factors: bool) -> list[_UpdateSource]:
    """What each update comes from, in this step or by way of the state in an earlier one."""
    given = [_UpdateSource.GRADIENTS] * leaves + [_UpdateSource.PARAMETERS] * leaves
    state = [_UpdateSource.OTHER] * (len(graph.outputs) - leaves)
    keywords = [_UpdateSource.OTHER] * (len(graph.inputs) - len(given) - len(state))
    if len(given) + len(state) > len(graph.inputs):  # The real call refuses a state that grows.
        return [_DATA] * leaves
    while True:
        results = _UpdateSources(trusts_factors).run(graph, [*given, *state, *keywords])
        later = list(map(operator.or_, state, results[leaves:]))
        if later == state:
            return results[:leaves]
        state = later


def refuse_unsupported(inner_state: PyTree, accumulates: bool) -> None:
    private = optax.contrib.DifferentiallyPrivateAggregateState
    known = (private, *_LINE_SEARCHES)
    for node in jax.tree.leaves(inner_state, is_leaf=lambda node: isinstance(node, known)):
        if isinstance(node, private):
            raise ValueError(
                "guard cannot wrap differentially_private_aggregate (part of dpsgd), which takes a "
                "gradient for each example. Chain it before guard."
            )
        if accumulates and type(node) in _LINE_SEARCHES:
            raise ValueError(
                f"guard cannot run the line search {_LINE_SEARCHES[type(node)]} over several "
                f"microbatches: it would see only the last one. {_WHOLE_BATCH}"
            )


def refuse_objectives(extra: Mapping[str, Any]) -> None:
    """Sophia's `obj_fn`, SAM's `grad_fn` and the like evaluate the loss on their own batch."""
    if names := [name for name, value in extra.items() if callable(value)]:
        raise ValueError(
            f"guard cannot pass {names[0]}= on over several microbatches: the optimizer would "
            f"evaluate only the last one. {_WHOLE_BATCH}"
        )


def shaped_like_params(grads: PyTree, params: PyTree) -> PyTree:
    """`optax.lookahead` takes gradients of the fast parameters, and updates both kinds."""
    if isinstance(params, optax.LookaheadParams) and not isinstance(grads, optax.LookaheadParams):
        return optax.LookaheadParams(grads, optax.tree.zeros_like(grads))
    return grads


def shaped_for_inner(grads: PyTree) -> PyTree:
    return grads.fast if isinstance(grads, optax.LookaheadParams) else grads
