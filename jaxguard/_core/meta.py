"""The one description of an array."""

import dataclasses
import re
from typing import Any, Self, TypeAlias

import jax
import numpy as np
from jax.sharding import Sharding

Size: TypeAlias = Any
"""An `int`, or one of JAX's symbolic sizes, whose class is private."""


@dataclasses.dataclass(frozen=True)
class UpperBound:
    """An axis that is stored at `size`, of which only some leading entries are real."""

    size: Size

    def __repr__(self) -> str:
        return f"<={self.size}"


Extent: TypeAlias = Size | UpperBound | None
"""What is known of an axis: its exact size, a bound, or nothing."""


@dataclasses.dataclass(frozen=True)
class TensorMeta:
    """What is known of an array without reading its values. `None` means not known.

    Attributes:
        dtype: The element type.
        shape: Each axis's extent.
        weak_type: Whether it promotes like a Python scalar.
        sharding: Devices show only on concrete arrays; a tracer knows its Explicit mesh axes.
        committed: Whether JAX leaves the array where it is, instead of moving it to its peers.
        memory_space: `"device"` or `"host"`.
        layout: The order of the axes in memory, major to minor.
        requires_grad: Whether a gradient flows through it.
        ranges: The inclusive limits of names in `shape`, as `(name, lowest, highest)`.
    """

    dtype: Any
    shape: tuple[Extent, ...]
    weak_type: bool = False
    sharding: Sharding | None = None
    committed: bool = False
    memory_space: str | None = None
    layout: tuple[int, ...] | None = None
    requires_grad: bool | None = None
    ranges: tuple[tuple[str, int | None, int | None], ...] = ()

    @classmethod
    def of(cls, x: Any) -> Self:
        """Describe an array, tracer, abstract value, `ShapeDtypeStruct` or Python scalar."""
        if isinstance(x, cls):
            return x
        if isinstance(x, str):
            raise TypeError(f"the string {x!r} describes no array: write `jaxguard.spec({x!r})`")
        if isinstance(x, np.ndarray | np.generic):
            return cls(x.dtype, x.shape)
        if isinstance(x, jax.ShapeDtypeStruct):
            return cls(x.dtype, x.shape, x.weak_type, x.sharding, x.sharding is not None)
        aval = x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)
        known = {"weak_type": aval.weak_type, "memory_space": aval.memory_space.name.lower()}
        if is_concrete_array(x):
            known |= {"sharding": x.sharding, "committed": x.committed, "layout": _layout(x)}
        elif aval.sharding.mesh.explicit_axes:
            known |= {"sharding": aval.sharding, "committed": True}
        return cls(aval.dtype, aval.shape, **known)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_exact(self) -> bool:
        return not any(axis is None or isinstance(axis, UpperBound) for axis in self.shape)

    def __str__(self) -> str:
        axes = ",".join("?" if axis is None else str(axis) for axis in self.shape)
        return f"{short_dtype(self.dtype)}[{axes}]"


def short_dtype(dtype: Any) -> str:
    """A dtype as jaxprs print it.

    >>> short_dtype(jax.numpy.bfloat16), short_dtype("uint8")
    ('bf16', 'u8')
    """
    if jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
        return str(dtype)
    name = "float0" if dtype == jax.dtypes.float0 else np.dtype(dtype).name
    return re.sub(r"(float|uint|int|complex)(?=[1-9])", lambda word: word[0][0], name)


def is_concrete_array(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def _layout(x: Any) -> tuple[int, ...] | None:
    if x.is_deleted() or jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended):
        return None
    layout = x.format.layout
    return None if layout is None else tuple(layout.major_to_minor)
