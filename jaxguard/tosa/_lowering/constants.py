"""Computing at export what does not depend on the inputs."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxguard._ir.evaluator import bind
from jaxguard.tosa._lowering.builder import TYPE_NAMES, Tensor
from jaxguard.tosa._lowering.layout import BROADCASTING_RULES

_SMALL_BYTES = 2**14
_NEVER_FOLDED = ("pure_callback", "ffi_call", "shard_map", "dim_as_value")


def stand_in(aval: Any) -> Tensor:
    """A tensor with no contents, for a value that is not lowered. A token's dtype is its aval."""
    is_array = isinstance(aval, jax.core.ShapedArray)
    return Tensor(aval.dtype, aval.shape) if is_array else Tensor(aval, ())


def constant(value: Any, aval: Any) -> Tensor:
    if isinstance(value, jax.core.Tracer) or not isinstance(aval, jax.core.ShapedArray):
        return stand_in(aval)
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended):
        return Tensor(aval.dtype, aval.shape, value=value)
    return Tensor.constant(value, aval.dtype)


def is_empty(x: Tensor) -> bool:
    return x.dtype in TYPE_NAMES and _is_static(x.shape) and 0 in x.shape


def can_fold(eqn: JaxprEqn, operands: Sequence[Tensor]) -> bool:
    if not all(x.is_constant for x in operands) or eqn.effects:
        return False
    if eqn.primitive.name in _NEVER_FOLDED:
        return False
    return all(_is_static_array(atom.aval) for atom in (*eqn.invars, *eqn.outvars))


def is_worth_folding(eqn: JaxprEqn, operands: Sequence[Tensor]) -> bool:
    """Whether the results take little room in the file, or no more than the operands would."""
    name = eqn.primitive.name
    # These have rules that do it in NumPy, sooner than JAX compiles a kernel.
    if name in BROADCASTING_RULES:
        return False
    is_full = [x.shape for x in operands] == [stand_in(atom.aval).shape for atom in eqn.invars]
    if name in ("reshape", "slice") and is_full:
        return False
    results = (stand_in(var.aval) for var in eqn.outvars)
    size = sum(math.prod(x.shape) * x.dtype.itemsize for x in results)
    return bool(size <= max(_SMALL_BYTES, sum(x.value.nbytes for x in operands)))


def fold(eqn: JaxprEqn, operands: Sequence[Tensor]) -> list[Tensor]:
    shapes = (stand_in(atom.aval).shape for atom in eqn.invars)
    values = [
        x.value if x.shape == shape else np.broadcast_to(x.value, shape)
        for x, shape in zip(operands, shapes, strict=True)
    ]
    with eagerly():
        results = bind(eqn, values)
    return [constant(result, var.aval) for result, var in zip(results, eqn.outvars, strict=True)]


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    with jax.ensure_compile_time_eval(), jax.debug_nans(False), jax.debug_infs(False):
        yield


def on_samples(eqn: JaxprEqn, samples: Sequence[Any]) -> Any:
    """Run an elementwise equation on samples: vectors of one length, or single numbers."""
    length, shape = max(each.size for each in samples), stand_in(eqn.outvars[0].aval).shape
    operands = []
    for each, atom in zip(samples, eqn.invars, strict=True):
        # XLA rounds a quotient differently if its divisor is broadcast, so that stays broadcast.
        is_broadcast = each.size == 1 and stand_in(atom.aval).shape != shape
        operands.append(each.reshape(()) if is_broadcast else np.broadcast_to(each.ravel(), length))
    with eagerly():
        return np.asarray(bind(eqn, operands)[0])


def compact(array: Any) -> Any:
    """`array` with size 1 along each axis on which its entries do not depend."""
    array = np.asarray(array)
    for axis in range(array.ndim):
        first = array[(slice(None),) * axis + (slice(1),)]
        if array.strides[axis] == 0 or (array == first).all():
            array = first
    return array


def _is_static_array(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and _is_static(aval.shape)


def _is_static(shape: Sequence[Any]) -> bool:
    return all(isinstance(size, int) for size in shape)
