"""Differentiating a loss function at the guard's loss scale."""

import dataclasses
import functools
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxguard._core import versions
from jaxguard._core.body import Body
from jaxguard._core.errors import GuardError, GuardWarning, refusal
from jaxguard._core.kinds import GradientKind
from jaxguard._ir import primitives
from jaxguard._ir.graph import Graph, reach
from jaxguard._ir.nodes import Value
from jaxguard.gradients._accumulation import Addition
from jaxguard.gradients._devices import (
    Axes,
    axis_tuple,
    made_varying,
    tracked_axes,
    true_along,
    varying_axes,
)
from jaxguard.gradients._leaves import (
    PyTree,
    dtype_of,
    is_inexact,
    is_overwritten,
    is_traced,
    quantized_leaves,
    times,
    to_work_dtype,
    work_dtype,
)
from jaxguard.gradients._models import Model, Variables, all_finite, model_of
from jaxguard.gradients.state import LossScaleState, find_guards, unboxed

_REMEDY = "use tx.step, or pass the step's own state to value_and_grad, inside the step"


def value_and_grad(
    loss_fn: Callable[..., Any],
    state: PyTree,
    has_aux: bool = False,
    *,
    axis_name: Hashable | tuple[Hashable, ...] | None = None,
) -> Callable[..., tuple[Any, PyTree]]:
    """Like `jax.value_and_grad`, but the backward pass runs at the loss scale held in `state`.

    The result is the true loss, and true gradients in float32 or wider. The first argument may be
    an Equinox model or hold NNX models. Its leaves that are not floats get no gradient.

    Call it inside the step, with that step's `state`. A dynamic scale that was closed over would
    never change, so this warns of one, and the guard refuses its gradients.

    Args:
        loss_fn: Gives the mean loss, or `(loss, aux)`.
        state: Anything that holds the current state of a `guard`. If that is an `nnx.Optimizer`,
            its `wrt` says what is differentiated.
        has_aux: Whether `loss_fn` gives a pair.
        axis_name: The guard's own. Under `shard_map`, each device then keeps its own gradient.

    >>> import jaxguard, optax
    >>> w = jnp.float32(1.0)
    >>> state = jaxguard.guard(optax.sgd(0.1), loss_scale="dynamic").init(w)
    >>> tiny = lambda w: w.astype(jnp.float16).astype(jnp.float32) * 2.0**-30
    >>> float(jax.grad(tiny)(w)), float(value_and_grad(tiny, state)(w)[1]) == 2.0**-30
    (0.0, True)
    """
    find_guards(state)
    require_loss_function(loss_fn)

    def differentiate(params: PyTree, /, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        scale, model = ScaleInUse(state), model_of(params, args, kwargs, state)
        objective = Objective.of(model, loss_fn, has_aux, scale.value, axis_tuple(axis_name))
        scaled, (loss, aux, changes) = objective.gradients(model.held, model.args, model.kwargs)
        grads = objective.as_tree(objective.rescaled(scaled, Addition().over(scale.value)))
        model.commit(
            model.screened(
                changes,
                model.held,
                lambda: true_along(all_finite((loss, grads)), objective.axis_names),
            )
        )
        scale.note(grads)
        return (loss, aux) if has_aux else loss, grads

    return differentiate


def require_loss_function(loss_fn: Any) -> None:
    if not callable(loss_fn):
        raise TypeError(f"the loss function comes first, but got a {type(loss_fn).__name__}")


class Evaluation(NamedTuple):
    """What one forward pass gave, and the model's variables that it changed."""

    loss: jax.Array
    aux: PyTree
    changes: Variables


@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss function, and the leaves of its model by which it is differentiated.

    Attributes:
        free: Their positions among the leaves of `model.params`.
        sum_dtypes: For each of them, the dtype in which gradients are summed. It is `None` for
            Flax's fp8 statistics, which are no gradients.
    """

    model: Model
    loss_fn: Callable[..., Any]
    has_aux: bool
    scale: jax.Array | None
    axis_names: Axes
    free: list[int]
    sum_dtypes: list[Any]

    @classmethod
    def of(
        cls,
        model: Model,
        loss_fn: Callable[..., Any],
        has_aux: bool,
        scale: jax.Array | None,
        axis_names: Axes,
        wanted: Sequence[bool] | None = None,
    ) -> "Objective":
        """By all float leaves, or by those that are `wanted`."""
        flat = jax.tree.leaves_with_path(model.params)
        if wanted is None:
            wanted = differentiable_leaves(model.params)
        free = [index for index, flag in enumerate(wanted) if flag]
        sum_dtypes = [_sum_dtype(*flat[index]) for index in free]
        return cls(model, loss_fn, has_aux, scale, axis_names, free, sum_dtypes)

    @property
    def free_leaves(self) -> list[Any]:
        """Under `shard_map`, as each device's own: JAX would otherwise sum their gradients."""
        leaves = jax.tree.leaves(self.model.params)
        return list(made_varying([leaves[index] for index in self.free], self.axis_names))

    def evaluate(self, free: Sequence[Any], held: Variables, args: Any, kwargs: Any) -> Evaluation:
        leaves, treedef = jax.tree.flatten(self.model.params)
        for index, x in zip(self.free, free, strict=True):
            leaves[index] = x
        params = jax.tree.unflatten(treedef, leaves)
        result, changes = self.model.call(self.loss_fn, params, held, args, kwargs)

        is_pair = isinstance(result, tuple | list) and len(result) == 2
        loss, aux = result if self.has_aux and is_pair else (result, None)
        if (self.has_aux and not is_pair) or not is_inexact(loss) or jnp.ndim(loss):
            raise TypeError(
                f"with has_aux={self.has_aux}, the loss function must return "
                f"{'(loss, aux)' if self.has_aux else 'the loss'} with a float scalar as the loss, "
                f"not {jax.tree.map(lambda x: jax.typeof(x).str_short(), result)}"
            )
        for name in tracked_axes(self.axis_names):
            if name not in varying_axes(loss):
                raise _already_reduced(name)
        return Evaluation(loss, aux, changes)

    def gradients(self, held: Variables, args: Any, kwargs: Any) -> tuple[list[Any], Evaluation]:
        """Those of the free leaves, in their own dtypes and still multiplied by the scale."""

        def scaled_loss(free: list[Any]) -> tuple[jax.Array, Evaluation]:
            result = self.evaluate(free, held, args, kwargs)
            if self.scale is None:
                return result.loss, result
            return times(to_work_dtype(result.loss, None), self.scale), result

        self._require_own_loss(held, args, kwargs)
        grads, result = jax.grad(scaled_loss, has_aux=True)(self.free_leaves)
        return grads, result

    def _require_own_loss(self, held: Variables, args: Any, kwargs: Any) -> None:
        """Refuse a loss that is a mean over all devices already, or one device's share of that."""
        if self.axis_names and (axes := self.reduced_axes(self.axis_names, held, args, kwargs)):
            raise _already_reduced(axes[0])

    def reduced_axes(self, axis_names: Axes, held: Variables, args: Any, kwargs: Any) -> Axes:
        """Those of these axes over which the loss is reduced, as its jaxpr tells."""
        forward = jax.make_jaxpr(lambda free: self.evaluate(free, held, args, kwargs).loss)
        graph = Graph(Body.of(forward(self.free_leaves)))
        return tuple(name for name in axis_names if _is_reduced(graph, name))

    def rescaled(self, grads: Sequence[Any], addition: Addition) -> list[Any]:
        pairs = zip(grads, self.sum_dtypes, strict=True)
        return [x if dtype is None else addition.term(x, dtype) for x, dtype in pairs]

    def by_leaf(self, grads: Sequence[Any]) -> list[Any]:
        """An entry for each leaf of the model, which is `None` for one that is not free."""
        leaves: list[Any] = [None] * len(jax.tree.leaves(self.model.params))
        for index, x in zip(self.free, grads, strict=True):
            leaves[index] = x
        return leaves

    def as_tree(self, grads: Sequence[Any]) -> PyTree:
        return self.model.gradients(self.by_leaf(grads))


def _is_reduced(graph: Graph, axis_name: Hashable) -> bool:
    """Whether all data reach the result through a sum over devices, or such a sum divides it."""

    def is_sum(value: Value) -> bool:
        return value.op in primitives.SHARD_SUMS and axis_name in value.params["axes"]

    def scalar_sources(values: Iterable[Value]) -> list[Value]:
        return list(reach(values, lambda value: [x for x in value.inputs if not x.shape]))

    divisors = [value.inputs[1] for value in scalar_sources(graph.outputs) if value.op == "div"]
    if any(map(is_sum, scalar_sources(divisors))):
        return True
    sources = list(reach(graph.outputs, lambda value: () if is_sum(value) else value.inputs))
    own = (value for value in sources if value.op == "input" and value not in graph.inputs)
    return any(map(is_sum, sources)) and not any(own)


def _already_reduced(axis_name: Hashable) -> GuardError:
    return refusal(
        GradientKind.PARAMETER_MISMATCH,
        f"the loss is already reduced over {axis_name!r}, and the guard would do that again",
        "return each device's own mean loss, with no pmean or psum of it or of its count",
    )


def differentiable_leaves(params: PyTree) -> list[bool]:
    leaves = jax.tree.leaves(params)
    # A tree with functions or flags in it is a model, and its Python floats are settings.
    is_model = any(dtype_of(x) is None or type(x) is bool for x in leaves)
    return [
        is_inexact(x) and not is_quantized and not (is_model and type(x) is float)
        for x, is_quantized in zip(leaves, quantized_leaves(params), strict=True)
    ]


def _sum_dtype(keys: Any, leaf: Any) -> Any:
    if is_overwritten(keys):
        return None
    # Narrower floats stay as they are, for `guard` to refuse.
    return (
        dtype_of(leaf) if jax.dtypes.itemsize_bits(dtype_of(leaf)) <= 8 else work_dtype(leaf, None)
    )


class ScaleInUse:
    """The loss scale that `value_and_grad` or `microbatched` took from a state.

    Attributes:
        value: Of several guards' scales the smallest, so that each one's backing off takes effect.
    """

    # The latest gradients that were made at a concrete dynamic scale, and the scales then.
    _latest: tuple[weakref.WeakValueDictionary[int, Any], list[jax.Array]] | None = None

    def __init__(self, state: PyTree) -> None:
        guards = [] if state is None else find_guards(state)
        scalings = [guard.scaling for guard in guards if guard.scaling]
        scales = [unboxed(scaling.loss_scale) for scaling in scalings]
        self.value = functools.reduce(jnp.minimum, scales) if scales else None
        self._dynamic = [unboxed(s.loss_scale) for s in scalings if s.good_windows is not None]

    def note(self, grads: PyTree) -> None:
        """Remember that `grads` were made at this scale, if it is one that can go stale."""
        if not self._dynamic or is_traced(self._dynamic):
            return
        if versions.is_staging():
            message = f"the dynamic loss scale is closed over, so it never changes here: {_REMEDY}"
            warnings.warn(message, GuardWarning, stacklevel=3)
        made = weakref.WeakValueDictionary({id(x): x for x in jax.tree.leaves(grads)})
        ScaleInUse._latest = made, self._dynamic

    @classmethod
    def require_current(cls, gradients: Iterable[Any], scaling: LossScaleState | None) -> None:
        """Refuse gradients that are known to have been made at another scale than the state's."""
        if cls._latest is None or scaling is None or scaling.good_windows is None:
            return
        (made, scales), current = cls._latest, scaling.loss_scale
        if not any(id(x) in made for x in gradients) or any(x is current for x in scales):
            return
        if is_traced(current) or not any(not x.is_deleted() and x == current for x in scales):
            raise refusal(
                GradientKind.STALE_LOSS_SCALE,
                "these gradients were made at the loss scale of an earlier state",
                _REMEDY,
            )
