"""The one marker primitive: an identity that leaves a tag in the jaxpr.

A marker can change what autodiff saves, so it is bound only while someone listens for its tag.
The listeners are part of JAX's cache key, so a marked trace never serves an unmarked call.

Parameters of the equation:
    tag: What was marked.
    phase: `"value"`, or `"tangent"` and `"cotangent"` for tags that follow gradients, or
        `"aside"` for a marker whose result nothing uses (see `mark_aside`).
    mapped: For each operand, the axes that `vmap` added.
"""

import dataclasses
import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, ClassVar, TypeVar, cast

import jax
from jax.extend.core import JaxprEqn, Primitive, Var, no_effects
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxguard._core import versions

Value = TypeVar("Value")

GUARD_SCOPE = "jaxguard.guard"
"""The name scope of every equation of `guard`, its inner optimizer's included."""
GUARD_UPDATES_SCOPE = "jaxguard.updates"
"""The name scope of the equations that give the updates which `guard` returns."""
GUARD_OPTIMIZER_SCOPE = "jaxguard.optimizer"
"""The name scope of the equations that read a hyperparameter: the inner optimizer's, and `clip`."""
GUARD_SCALE_SCOPE = "jaxguard.loss_scale"
"""The name scope of one addition of 0 to the loss scale that `guard` holds."""
GUARD_WINDOW_SCOPE = "jaxguard.window"
"""The name scope of the addition that counts a window's microbatches."""


@dataclasses.dataclass(frozen=True)
class Tag:
    """The base of all tags. Subclasses add hashable fields.

    Attributes:
        follows_gradient: Whether the value's tangent and cotangent are marked too.
        outlives_result: Whether the marker stays when nothing uses its result. It then has an
            effect, which slows every call: remove such markers before compiling.
    """

    follows_gradient: ClassVar[bool] = False
    outlives_result: ClassVar[bool] = False

    def reached(self, phase: str) -> None:
        """Called when a marker with this tag is compiled, or runs eagerly."""


@dataclasses.dataclass(frozen=True)
class Named(Tag):
    """A value that the user gave a name."""

    follows_gradient: ClassVar[bool] = True
    name: str


@dataclasses.dataclass(frozen=True)
class Gradient(Tag):
    """The gradient of the parameter at `path`, as a transform received it.

    An absent gradient is marked too, on a scalar that stands in for it. With `is_layer`, it is one
    slice of the gradient, in the turn of the scan that makes it.
    """

    path: str
    absent: bool = False
    is_layer: bool = False


# Making a context changes JAX's cache key for good, so it waits until someone listens.
_listeners: Any = None
_listeners_lock = threading.Lock()
on_marker: ContextVar[Callable[[Any, Tag, str], None]] = ContextVar("on_marker")
"""If set, it gets the operand, tag and phase of each marker that runs eagerly, or is compiled."""
marker_p = Primitive("jaxguard_marker")
_ASIDE = "aside"
# JAX allows its debugging effect everywhere: in loops, under remat and in derivative rules.
_KEEP = frozenset({jax.debug.DebugEffect()})


def listening(*tag_types: type[Tag], key: Hashable = None) -> AbstractContextManager[None]:
    """Within this context, tags of these types are bound too.

    Traces made under another `key` are not reused, for a listener that must see them being made.
    """
    expect_listeners()
    return cast(AbstractContextManager[None], _listeners(_listeners.value | {*tag_types, key}))


def expect_listeners() -> None:
    """Change JAX's cache key now, so that traces made from here on outlast the first listener."""
    global _listeners
    with _listeners_lock:
        if _listeners is None:
            _listeners = jax.make_user_context(frozenset())


def is_listening(tag_type: type[Tag]) -> bool:
    return _listeners is not None and tag_type in _listeners.value


def mark(x: Value, tag: Tag, *companions: Any) -> Value:
    """Return the array `x`, marked if anyone listens. `companions` become further operands."""
    if not is_listening(type(tag)):
        return x
    mapped = ((),) * (1 + len(companions))
    return cast(Value, marker_p.bind(x, *companions, tag=tag, phase="value", mapped=mapped))


def mark_aside(x: Any, tag: Tag) -> None:
    """Mark `x` with no listener, in a way that leaves the compiled program as it is.

    The marker reads `x` and nothing reads the marker, so autodiff saves what it would have saved.
    """
    marker_p.bind(x, tag=tag, phase=_ASIDE, mapped=((),))


def is_aside(eqn: JaxprEqn) -> bool:
    return eqn.primitive is marker_p and eqn.params["phase"] == _ASIDE


def _keep_if_needed(used_results: list[bool], *others: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn = others[-1]  # Later versions of JAX put the live operands before it.
    is_needed = any(used_results) or bool(eqn.effects) or is_aside(eqn)
    return [is_needed] * len(eqn.invars), eqn if is_needed else None


def _stage(trace: Any, *operands: Any, **params: Any) -> Any:
    result = trace.default_process_primitive(marker_p, operands, params)
    if params["phase"] == _ASIDE:
        versions.keep_when_split(trace, operands, result)
    return result


def _split_for_remat(_policy: Any, unknown: Any, in_backward: Any, eqn: JaxprEqn) -> Any:
    """The equation in the forward and in the backward pass, where its result is, and what is saved.

    A marker that stood aside in the backward pass would have its operand computed again.
    """
    if not any(unknown) and (is_aside(eqn) or eqn.effects):
        return eqn, None, [False], [False], []
    operands = zip(eqn.invars, in_backward, strict=True)
    saved = [x for x, is_there in operands if isinstance(x, Var) and not is_there]
    return None if any(unknown) else eqn, eqn, [any(unknown)], [True], saved


def _jvp(primals: Any, tangents: Any, *, tag: Tag, phase: str, mapped: Any) -> tuple[Any, Any]:
    result, tangent = marker_p.bind(*primals, tag=tag, phase=phase, mapped=mapped), tangents[0]
    if tag.follows_gradient and not isinstance(tangent, ad.Zero):
        tangent = marker_p.bind(tangent, tag=tag, phase="tangent", mapped=mapped[:1])
    return result, tangent


def _transpose(cotangent: Any, *operands: Any, tag: Tag, phase: str, mapped: Any) -> list[Any]:
    if tag.follows_gradient and not isinstance(cotangent, ad.Zero):
        cotangent = marker_p.bind(cotangent, tag=tag, phase="cotangent", mapped=mapped[:1])
    return [cotangent] + [None] * (len(operands) - 1)


def _batch(operands: Any, axes: Any, *, tag: Tag, phase: str, mapped: Any) -> tuple[Any, Any]:
    mapped = tuple(
        old if new is None else tuple(sorted([new, *(axis + (axis >= new) for axis in old)]))
        for old, new in zip(mapped, axes, strict=True)
    )
    return marker_p.bind(*operands, tag=tag, phase=phase, mapped=mapped), axes[0]


def _identity(x: Value, *_: Any, tag: Tag, phase: str, mapped: Any) -> Value:
    tag.reached(phase)
    if receive := on_marker.get(None):
        receive(x, tag, phase)
    return x


def _abstract_eval(x: Any, *_: Any, tag: Tag, phase: str, mapped: Any) -> tuple[Any, Any]:
    return x, _KEEP if tag.outlives_result and phase == "value" else no_effects


marker_p.def_impl(_identity)
marker_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(marker_p, lambda _context, *xs, **params: [_identity(*xs, **params)])
partial_eval.custom_partial_eval_rules[marker_p] = _stage
partial_eval.partial_eval_jaxpr_custom_rules[marker_p] = _split_for_remat
partial_eval.dce_rules[marker_p] = _keep_if_needed
ad.primitive_jvps[marker_p] = _jvp
ad.primitive_transposes[marker_p] = _transpose
batching.primitive_batchers[marker_p] = _batch
