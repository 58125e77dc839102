"""One equation, as it would be in the same program written for float32."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxguard._core import versions
from jaxguard._ir import primitives
from jaxguard._ir.control import inner_jaxprs
from jaxguard._ir.primitives import Kind
from jaxguard.checks._analyses import ops

Bind = Callable[[JaxprEqn, list[Any]], Sequence[Any]]

_DTYPE_PARAMS = ("new_dtype", "dtype", "preferred_element_type")


def is_narrow(dtype: Any) -> bool:
    """Whether it is a float of 8 or 16 bits. A narrower one is a code, and its error is meant."""
    return ops.is_half(dtype) and jax.dtypes.itemsize_bits(dtype) >= 8


def widened(array: Any) -> Any:
    is_array = not isinstance(jax.typeof(array), jax.ref.AbstractRef)
    if is_array and is_narrow(getattr(array, "dtype", None)):
        return lax.convert_element_type(array, jnp.float32)
    return array


def bind_wide(bind: Bind, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    """The results of `eqn` for operands that have been widened."""
    dtypes = [getattr(atom.aval, "dtype", None) for atom in (*eqn.invars, *eqn.outvars)]
    if not any(map(is_narrow, dtypes)):
        return bind(eqn, operands)
    name = versions.primitive_name(eqn)
    if name == "scatter-add":  # Its jaxpr adds narrow numbers.
        options = {key: eqn.params[key] for key in ("indices_are_sorted", "unique_indices", "mode")}
        operand, indices, updates = operands
        return [
            lax.scatter_add(operand, indices, updates, eqn.params["dimension_numbers"], **options)
        ]
    if name == "reduce_precision":  # Remat puts one on what it saves.
        return operands
    if _needs_its_dtypes(eqn, name):
        narrow = map(_as_typed, operands, dtypes)
        return [widened(result) for result in bind(eqn, list(narrow))]

    params = dict(eqn.params)
    for key in _DTYPE_PARAMS:
        if is_narrow(params.get(key)):
            params[key] = jnp.dtype("float32")
    if isinstance(params.get("precision"), lax.DotAlgorithm | lax.DotAlgorithmPreset):
        params["precision"] = None
    return bind(eqn.replace(params=params), operands)


def _needs_its_dtypes(eqn: JaxprEqn, name: str) -> bool:
    """Whether it reads bits, or runs code that was made for the narrow type."""
    kind = primitives.entry(name).kind
    if kind in (Kind.FOREIGN, Kind.UNKNOWN) or eqn.primitive.name in versions.WRAPPING_PRIMITIVES:
        return True
    return name in ("bitcast_convert_type", "nextafter") or bool(inner_jaxprs(eqn))


def _as_typed(operand: Any, dtype: Any) -> Any:
    return lax.convert_element_type(operand, dtype) if is_narrow(dtype) else operand
