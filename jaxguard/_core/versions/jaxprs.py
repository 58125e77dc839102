"""Equations and their parameters, as each version and upgrade flag lays them out."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import (
    ClosedJaxpr,
    DebugInfo,
    Jaxpr,
    JaxprEqn,
    Var,
)

# Under JAX's upgrade flags, and for a few of its newest functions, one primitive wraps many.
_WRAPPER = "call_hi_primitive"
WRAPPING_PRIMITIVES = frozenset({_WRAPPER, "vprim"})
_OLDER_NAMES = {
    "CheckpointName": "name",
    "CheckpointNameFwd": "name",
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "PrimalLeftTangentRight": "name",
    "RematTraced": "remat2",
    "Scan3": "scan",
}


def primitive_name(eqn: JaxprEqn) -> str:
    """The name of the primitive. One that replaces an older one goes by that one's name."""
    name = eqn.primitive.name
    params = eqn.params
    while name == "vprim":  # Equinox's, for one of its own under each `vmap`.
        name, params = params["prim"].name, dict(params["params"])
    if name != _WRAPPER:
        return name
    name = type(eqn.params["_prim"]).__name__
    return _OLDER_NAMES.get(name, name)


def primitive_params(eqn: JaxprEqn) -> Mapping[str, Any]:
    params = eqn.params
    return params["_prim"].params if eqn.primitive.name == _WRAPPER else params  # type: ignore[no-any-return]


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    params = primitive_params(eqn)
    if "num_carry" in params:  # 0.10
        return params["num_consts"], params["num_carry"]
    if "extensives" in params:  # Under `jax_scan3` the carry is in references, among the constants.
        return list(params["extensives"]).count(False), 0
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def called_jaxpr(eqn: JaxprEqn) -> Any:
    """The body of a call, whose name differs by primitive, and for a composite by version."""
    params = primitive_params(eqn)
    if "traced" not in params:
        return params.get("jaxpr") or params.get("call_jaxpr") or params["call"]
    closed = params["traced"].jaxpr
    if len(closed.in_avals) == len(eqn.invars):
        return closed
    # Remat gives a `custom_vjp` operands that only its forward rule reads, after its closure.
    start = len(jax.tree.leaves(eqn.params["_prim"].in_avals[0]))
    end = start + len(eqn.invars) - len(closed.in_avals)
    inner, consts = split_consts(closed)
    unread = [Var(atom.aval) for atom in eqn.invars[start:end]]
    invars = [*inner.invars[:start], *unread, *inner.invars[start:]]
    return _closed(inner.constvars, consts, invars, inner.outvars, inner.eqns, inner.effects)


def jaxpr_of(eqn: JaxprEqn) -> Any:
    """A jaxpr of this one equation, with an input for each operand."""
    invars: list[Any] = [Var(atom.aval) for atom in eqn.invars]
    closed = _closed([], [], invars, eqn.outvars, [eqn.replace(invars=invars)], eqn.effects)
    return split_consts(closed)[0]


def _closed(constvars: Any, consts: Any, invars: Any, outvars: Any, eqns: Any, effects: Any) -> Any:
    names = DebugInfo("jaxguard", "<jaxguard>", None, None)
    return ClosedJaxpr(Jaxpr(constvars, invars, outvars, eqns, effects, names), consts)


def bind_again(eqn: JaxprEqn, operands: Sequence[Any]) -> Any:
    """What the primitive of `eqn` gives for other operands, with its parameters and its context."""
    with eqn.ctx.manager:
        return eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))


def held_aval(aval: Any) -> Any:
    """The type of what a reference holds. Any other type stays as it is."""
    return aval.inner_aval if isinstance(aval, jax.ref.AbstractRef) else aval


def split_consts(jaxpr: Any) -> tuple[Any, list[Any]]:
    """The equations of a jaxpr, open or closed, and the values of its `constvars`."""
    # 0.10 has a `ClosedJaxpr` around the `Jaxpr`; later versions have one class for both.
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


# What JAX calls its transformations in a name stack.
FORWARD_PASS, BACKWARD_PASS, RECOMPUTED, MAPPED = "jvp", "transpose", "rematted_computation", "vmap"
_TRANSFORM = type(source_info_util.new_name_stack().transform(MAPPED).stack[0])


def transformations(eqn: JaxprEqn, holder: JaxprEqn | None = None) -> list[str]:
    """Those that made `eqn` inside its own jaxpr, which is one of `holder`'s, outermost first.

    JAX tells them apart from named scopes by their class. Only recomputing is a mere scope, which
    counts where remat can have put it.
    """
    found, stack = [], eqn.source_info.name_stack.stack
    for place, entry in enumerate(stack):
        if type(entry) is _TRANSFORM:
            found.append(entry.name)
        elif entry.name == RECOMPUTED and _can_recompute(eqn, holder, stack[place + 1 :]):
            found.append(RECOMPUTED)
    return found


def _can_recompute(eqn: JaxprEqn, holder: JaxprEqn | None, following: Sequence[Any]) -> bool:
    if holder is not None and holder.params.get("differentiated"):  # The backward half of a remat.
        return True
    # Under `jax_remat3` the scope is around a call, or on 0.10 around the equations of its body.
    if not following:
        return eqn.primitive.name == _WRAPPER
    return [entry.name for entry in following[:2]] == [FORWARD_PASS, FORWARD_PASS]


def scope_names(eqn: JaxprEqn) -> list[str]:
    """The named scopes around `eqn`, inside its own jaxpr."""
    stack = eqn.source_info.name_stack.stack
    return [entry.name for entry in stack if type(entry) is not _TRANSFORM]


@contextlib.contextmanager
def source_context(eqn: JaxprEqn) -> Iterator[None]:
    """Equations made in this context get the traceback, the scopes and the context of `eqn`."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        yield
