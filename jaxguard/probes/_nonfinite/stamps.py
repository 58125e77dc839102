"""The stamps of an array's entries, and what each primitive does to them.

A stamp is the time at which an entry's NaN or infinity began, or `NONE` for a finite entry. Where
entries meet, the least stamp wins. But a mask's infinity is harmless until something spoils it, so
minus infinity yields to whatever it meets, and so does an infinity that was written as a constant.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxguard._core import versions
from jaxguard._ir import links, primitives
from jaxguard._ir.evaluator import bind
from jaxguard._ir.primitives import Kind
from jaxguard.probes._nonfinite.timing import END_OF_TIME

YIELDS = END_OF_TIME + 1
NONE = np.int32(YIELDS + END_OF_TIME)

# These only move entries, so the same primitive moves their stamps.
_MOVES = primitives.of_kind(Kind.LAYOUT) | primitives.IDENTITIES - {"create_linear"}
_MOVES |= {"select_n", "dynamic_slice", "dynamic_update_slice", "scatter", "select_if_vmap"}
_MOVES |= {"all_gather", "all_gather_invariant", "all_to_all"}
# These leave each entry as finite as it was.
_PRESERVING = frozenset({"neg", "abs", "conj", "floor", "ceil", "round"})
# From finite operands these give finite results.
_BOUNDED = frozenset({"max", "min", "clamp", "sign", "tanh", "logistic", "sin", "cos", "erf"})
_BOUNDED |= {"reduce_max", "reduce_min", "sort", "top_k", "iota", "atan2", "ppermute"}


class Stamped(NamedTuple):
    """An array and its stamps, which are `None` if it is known to be finite."""

    value: Any
    stamps: Any = None


def has_stamps(aval: Any) -> bool:
    """Whether it holds floats. A sum that is left unreduced cannot be looked at."""
    if not isinstance(aval, jax.core.ShapedArray) or not jnp.issubdtype(aval.dtype, jnp.inexact):
        return False
    kinds = aval.sharding.spec, aval.manual_axis_type
    return not any(kind.unreduced or kind.reduced for kind in kinds)


def filled(array: Stamped) -> Stamped:
    """With stamps, if it can have any."""
    if array.stamps is not None or not has_stamps(jax.typeof(array.value)):
        return array
    return Stamped(array.value, jnp.full_like(array.value, NONE, jnp.int32))


@jax.jit
def stamped(value: Any, inherited: Any, now: Any, only_nans: Any) -> Any:
    """The stamps of a result, given the least of those that each of its entries has read."""
    stamps = jnp.where(inherited == NONE, now, inherited)
    is_nan = jnp.isnan(value)
    stamps = jnp.where(is_nan, stamps & END_OF_TIME, stamps)
    stamps = jnp.where(value == -jnp.inf, stamps | YIELDS, stamps)
    return jnp.where(is_nan | (jnp.isinf(value) & ~only_nans), stamps, NONE)


def earliest(stamps: Any) -> Any:
    """The least time among them. `END_OF_TIME` if there is none."""
    return jnp.min(stamps & END_OF_TIME, initial=END_OF_TIME)


def moved(eqn: JaxprEqn, operands: Sequence[Stamped]) -> Sequence[Any] | None:
    """The stamps of the results, if the operation can neither make nor mend a NaN."""
    name = versions.primitive_name(eqn)
    if all(operand.stamps is None for operand in operands):
        is_safe = name in _MOVES or name in _PRESERVING or name in _BOUNDED
        return [None] * len(eqn.outvars) if is_safe or _widens(eqn) else None
    if name in _PRESERVING or _widens(eqn):
        return [operands[0].stamps]
    return _bound_to_stamps(eqn, operands) if name in _MOVES and _has_stamps(eqn) else None


def _has_stamps(eqn: JaxprEqn) -> bool:
    avals: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    floats = [x for x in avals if jnp.issubdtype(getattr(x, "dtype", bool), jnp.inexact)]
    return all(map(has_stamps, floats))


def _widens(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != primitives.CAST or eqn.params.get("sharding") is not None:
        return False
    old, new = (atom.aval.dtype for atom in (*eqn.invars, *eqn.outvars))  # type: ignore[attr-defined]
    if not jnp.issubdtype(new, jnp.floating) or jnp.issubdtype(old, jnp.complexfloating):
        return False
    largest = jnp.finfo(old).max if jnp.issubdtype(old, jnp.floating) else 2**64
    return float(largest) <= float(jnp.finfo(new).max)


def _bound_to_stamps(eqn: JaxprEqn, operands: Sequence[Stamped], **params: Any) -> list[Any]:
    """Indices and conditions stay as they are."""
    arrays = [x.value if x.stamps is None else x.stamps for x in map(filled, operands)]
    return bind(eqn.replace(params=eqn.params | params), arrays)


def inherited(eqn: JaxprEqn, operands: Sequence[Stamped], result: int) -> Any:
    """For each entry of a result, the least stamp among the entries that it can read."""
    name, aval = versions.primitive_name(eqn), eqn.outvars[result].aval
    marked = {i: x.stamps for i, x in enumerate(operands) if x.stamps is not None}
    if not marked:
        return NONE
    if name in primitives.ELEMENTWISE:
        return functools.reduce(jnp.minimum, marked.values())
    if name == "gather":
        return _bound_to_stamps(eqn, operands, fill_value=int(NONE))[0]
    if name == "ppermute":  # A device that gets nothing has zeros, which lose their stamps.
        return _bound_to_stamps(eqn, operands)[result]
    if name in primitives.SCATTERS:
        into, indices, updates = map(filled, operands)
        numbers, mode = eqn.params["dimension_numbers"], eqn.params["mode"]
        return lax.scatter_min(into.stamps, indices.value, updates.stamps, numbers, mode=mode)
    known = primitives.links_of(eqn, result)
    parts = [_along_links(stamps, place, known, aval) for place, stamps in marked.items()]
    return functools.reduce(jnp.minimum, parts)


def _along_links(stamps: Any, place: int, known: Sequence[links.Link], aval: Any) -> Any:
    """The least stamp over all axes that the operation does not keep, in the result's shape."""
    own = [link for link in known if isinstance(link, links.Move) and link.operand == place]
    kept = {
        int(link.source): int(link.target)
        for link in own
        if type(link) is links.Kept
        and links.is_array_axis(link.source)
        and links.is_array_axis(link.target)
    }
    if not math.prod(stamps.shape):
        return NONE
    least = jnp.min(stamps, [axis for axis in range(stamps.ndim) if axis not in kept])
    named = (link.source for link in own if not isinstance(link, links.Kept))
    if mesh_axes := tuple(x for x in named if x is not None and not links.is_array_axis(x)):
        least = lax.pmin(least, mesh_axes)
    targets = [kept[axis] for axis in sorted(kept)]
    least = jnp.transpose(least, np.argsort(targets).tolist())
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    return lax.broadcast_in_dim(least, aval.shape, sorted(targets), out_sharding=sharding)
