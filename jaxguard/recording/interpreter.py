"""Running a jaxpr one equation at a time."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from jaxguard._core.walker import Body

Value = TypeVar("Value")


def evaluate(
    body: Body,
    inputs: Sequence[Value],
    equation: Callable[[JaxprEqn, list[Value]], Sequence[Value]],
    constant: Callable[[Any, JaxprEqn | None], Value] = lambda value, _: value,
    unused: Callable[[Value], None] = lambda _: None,
) -> list[Value]:
    """The results of `body`. Each value is dropped after its last use.

    Args:
        body: The jaxpr.
        inputs: A value for each of its inputs.
        equation: Gives an equation's results from its operands.
        constant: Gives the value of a literal or closed-over array, for the equation that reads it.
        unused: Is told of each result of an equation that nothing reads.
    """
    jaxpr = body.jaxpr
    constants = dict(zip(jaxpr.constvars, body.consts, strict=True))
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    last_reader: dict[int, JaxprEqn | None] = {id(v): eqn for eqn in jaxpr.eqns for v in eqn.invars}
    last_reader |= dict.fromkeys(map(id, jaxpr.outvars))

    def read(atom: Any, reader: JaxprEqn | None) -> Value:
        if isinstance(atom, Literal):
            return constant(atom.val, reader)
        return values[atom] if atom in values else constant(constants[atom], reader)

    for eqn in jaxpr.eqns:
        results = equation(eqn, [read(atom, eqn) for atom in eqn.invars])
        for var, result in zip(eqn.outvars, results, strict=True):
            if id(var) in last_reader:
                values[var] = result
            else:
                unused(result)
        for atom in eqn.invars:
            if last_reader[id(atom)] is eqn and not isinstance(atom, Literal):
                values.pop(atom, None)
    return [read(atom, None) for atom in jaxpr.outvars]


def bind(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Apply an equation's primitive to other operands."""
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def as_written(eqn: JaxprEqn) -> AbstractContextManager[Any]:
    """Equations made in this context keep the line and scope of `eqn`, for profiles and errors."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    return source_info_util.user_context(eqn.source_info.traceback, name_stack=names)


def manual_axes(shard_map: JaxprEqn) -> tuple[Any, ...]:
    params = shard_map.params
    return tuple(axis for axis in params["mesh"].axis_names if axis in params["newly_manual_axes"])


def where_leading(active: jax.Array, new: Any, old: Any, trailing: int = 0) -> jax.Array:
    """The next carry of a `while` under `vmap`: examples that are done keep the old one.

    The last `trailing` axes of `active` go with those of the carry.
    """
    added = range(active.ndim - trailing, jnp.ndim(new) - trailing)
    return jnp.where(jnp.expand_dims(active, added), new, old)
