"""The optimizers of Optax that need something other than one gradient for each parameter."""

from collections.abc import Mapping
from typing import Any

import jax
import optax

from jaxguard.gradients.leaves import PyTree

_LINE_SEARCHES = {
    optax.ScaleByZoomLinesearchState: "scale_by_zoom_linesearch (part of optax.lbfgs)",
    optax.ScaleByBacktrackingLinesearchState: "scale_by_backtracking_linesearch",
}
_WHOLE_BATCH = "Use every=1, and jaxguard.microbatched if the batch does not fit."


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
