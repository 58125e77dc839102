"""`observe`: a name for a value inside a step."""

import contextvars
import dataclasses
from typing import Any, ClassVar, TypeVar, cast

import jax
import numpy as np

from jaxguard._core import markers
from jaxguard._core.findings import Source
from jaxguard._core.meta import TensorMeta
from jaxguard._core.paths import leaf_path
from jaxguard._core.source import caller_source
from jaxguard.recording._store.records import Column, Role

Tree = TypeVar("Tree")

ARRAYS = (jax.Array, jax.core.Tracer, np.ndarray, np.generic)
NUMBERS = (int, float, complex)

sightings: contextvars.ContextVar[dict["Site", set[str]]] = contextvars.ContextVar("sightings")
"""During a watched call: each site that was met, with the phases that reached the program."""


@dataclasses.dataclass(frozen=True)
class Site(markers.Tag):
    """One array in one execution of `observe`. It stays in the program, where it costs nothing."""

    follows_gradient: ClassVar[bool] = True
    name: str
    meta: TensorMeta
    source: Source | None
    identity: object = dataclasses.field(default_factory=object, repr=False)

    def reached(self, phase: str) -> None:
        sightings.get({}).setdefault(self, set()).add(phase)


@dataclasses.dataclass(frozen=True)
class ToMeasure(markers.Tag):
    """A value whose statistics are wanted, and `tree`, the name of the pytree that it is in.

    With `only_if_scalars` it is a vector, wanted only if it holds a scalar of each step or member.
    """

    follows_gradient: ClassVar[bool] = True
    outlives_result: ClassVar[bool] = True
    column: Column
    tree: str | None = None
    only_if_scalars: bool = False


def observe(x: Tree, name: str, *, gradient: bool = False) -> Tree:
    """Name an array, or each array of a pytree, and return it.

    A `Recorder` and `infer_shapes` find the value by that name. Without either, this does nothing.
    Go on with the result, not with `x`, to learn about the gradient that flows through it.

    It works under `jit`, `grad`, `vmap`, `scan` and `remat`.

    Args:
        x: The value. The leaves of a pytree are named as in `name['dense']['kernel']`.
        name: Its id. Values of one name are compared with each other, wherever they are made.
        gradient: Whether `x` holds the parameters' gradients, which the audit should sort.

    >>> observe(jax.numpy.ones(2), "hidden")
    Array([1., 1.], dtype=float32)
    """
    if not isinstance(name, str):
        raise TypeError(f"observe(x, name) takes the name second, not a {type(name).__name__}")
    if not (markers.is_listening(Site) or markers.is_listening(markers.Named)):
        return x
    source, role = caller_source(), Role.GRADIENT if gradient else Role.VALUE

    def mark(keys: tuple[Any, ...], leaf: Any) -> Any:
        if not isinstance(leaf, ARRAYS + NUMBERS):
            return leaf
        site = Site(leaf_path(name, keys), received_meta(leaf), source)
        if markers.is_listening(Site):
            sightings.get({})[site] = set()
        marked = markers.mark(leaf, markers.Named(site.name))
        marked = markers.mark(marked, ToMeasure(Column(site.name, role), tree=name))
        # A number or a NumPy array may yet be used where a tracer would not do.
        return markers.mark(marked, site) if isinstance(leaf, jax.Array) else leaf

    return cast(Tree, jax.tree.map_with_path(mark, x))


def received_meta(x: Any) -> TensorMeta:
    """`x` as a step receives it: JAX narrows NumPy's 64-bit types on the way in."""
    meta = TensorMeta.of(x)
    dtype = jax.dtypes.canonicalize_dtype(meta.dtype, allow_extended_dtype=True)
    return dataclasses.replace(meta, dtype=dtype)
