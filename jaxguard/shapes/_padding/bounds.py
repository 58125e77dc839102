"""`bounded` and `require_exact`: saying that an axis is padded, and that none is."""

import weakref
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import export

from jaxguard._core import markers
from jaxguard._core.errors import raise_findings
from jaxguard._core.findings import Source
from jaxguard._core.kinds import ShapeGuardKind
from jaxguard._core.meta import Size, TensorMeta, UpperBound
from jaxguard._core.paths import leaf_path
from jaxguard._core.source import caller_source
from jaxguard._core.versions import running_derivative_rule
from jaxguard.shapes._findings import KeyFinding, ShapeFinding
from jaxguard.shapes._padding.facts import Bounded, Exact
from jaxguard.shapes._padding.noting import note
from jaxguard.shapes._session import current_session

Tree = TypeVar("Tree")


class _Declaration(NamedTuple):
    """The axes that `bounded` declared outside any check. It is dropped with its array."""

    array: weakref.ref[Any]
    axes: frozenset[int]
    source: Source | None


_declared_by_id: dict[int, _Declaration] = {}


def bounded(x: Tree, length: Any, axis: int = 0, *, zero_padded: bool = False) -> Tree:
    """Return `x`, and say that only its first `length` entries along `axis` are real.

    `check`, `jit` and `infer_shapes` follow the bound from the result on, and report a mean,
    softmax or norm that takes the padding in.

    The results of `jnp.nonzero`, `where`, `argwhere`, `unique`, `compress`, `extract` and the set
    operations are bounded too, whenever they are given `size=`.

    The bound follows the axis through elementwise work, transposes, reshapes, slices, indexing,
    matmuls, convolutions, control flow and the batch axes of any other operation. After one that
    mixes the entries, such as a sort or an FFT along it, the axis is unknown.

    A write of new entries, as into a cache, keeps the bound and leaves the rest of the padding as
    it was. A write of a constant counts as masking. After a loop of writes, or one that reaches the
    axis's end, the padding may be gone, and nothing is warned of.

    Under `jit` the result is `x` itself, so that the compiled program stays as it is. The bound
    then holds for every later use of that array in the same function.

    Args:
        x: An array, or a pytree of arrays that are padded alike.
        length: A number, or an array with one for each example. The axis's own size, as an `int`,
            says that it has no padding.
        axis: The padded axis.
        zero_padded: Whether the padding is known to be zero, so that a sum needs no mask.

    Raises:
        ShapeGuardError: `constraint_violation`, if a known length does not fit the axis.

    >>> bounded(jnp.arange(4), 2).tolist()
    [0, 1, 2, 3]
    """
    _check_length_type(length)
    if not isinstance(axis, int | np.integer):
        raise TypeError(f"axis is the number of one axis, not {axis!r}")
    static = int(length) if isinstance(length, int | np.integer) else None

    def bound(keys: tuple[Any, ...], leaf: Any) -> Any:
        path, shape = leaf_path("x", keys), np.shape(leaf)
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"{path} has the shape {shape}, so it has no axis {axis} to bound")
        index = axis % len(shape)
        _check_length_shape(length, path, shape, index)
        _check_length_fits(length, path, axis, shape[index])
        if not current_session.get():
            _remember(leaf, index, is_padded=static != shape[index])
        return _mark(leaf, Bounded(index, static, zero_padded))

    marked: Tree = jax.tree.map_with_path(bound, x)
    return marked if current_session.get() else x


def require_exact(x: Tree) -> Tree:
    """Return `x`, and require that none of its axes is bounded or unknown.

    Bounds are followed under `check`, `jit` and `infer_shapes`. Elsewhere it can tell only a spec,
    and the very array that `bounded` returned: eagerly, on the same line.

    Raises:
        ShapeGuardError: `non_exact_shape`.
        ADRuleError: Instead, inside a `custom_jvp` or `custom_vjp` rule.
    """

    def require(keys: tuple[Any, ...], leaf: Any) -> Any:
        path = leaf_path("x", keys)
        meta = leaf if isinstance(leaf, TensorMeta) else _recall(leaf)
        if meta and not meta.is_exact:
            kind, message = ShapeGuardKind.NON_EXACT_SHAPE, f"{path} is {meta}, which is not exact"
            raise_findings(
                [KeyFinding(kind=kind, message=message, key=path, source=caller_source())]
            )
        if not isinstance(leaf, jax.core.Tracer):
            return leaf
        return _mark(leaf, Exact(path, caller_source(), running_derivative_rule()))

    marked: Tree = jax.tree.map_with_path(require, x)
    return marked if current_session.get() else x


def _mark(leaf: Any, tag: markers.Tag) -> Any:
    if current_session.get() is None:
        note(leaf, tag)
        return leaf
    return markers.mark(leaf, tag)


def _remember(leaf: Any, index: int, *, is_padded: bool) -> None:
    if isinstance(leaf, jax.Array | np.ndarray):
        key, known = id(leaf), _padded_axes(leaf)
        array = weakref.ref(leaf, lambda _: _declared_by_id.pop(key, None))
        axes = known | {index} if is_padded else known - {index}
        _declared_by_id[key] = _Declaration(array, axes, caller_source())


def _padded_axes(leaf: Any) -> frozenset[int]:
    declared = _declared_by_id.get(id(leaf))
    if declared is None:
        return frozenset()
    # A tracer ends with its trace. An array may serve as padded on one line and whole on another.
    if isinstance(leaf, jax.core.Tracer) or declared.source == caller_source():
        return declared.axes
    return frozenset()


def _recall(leaf: Any) -> TensorMeta | None:
    if not (axes := _padded_axes(leaf)):
        return None
    shape = (UpperBound(size) if i in axes else size for i, size in enumerate(leaf.shape))
    return TensorMeta(leaf.dtype, tuple(shape))


def _check_length_type(length: Any) -> None:
    if export.is_symbolic_dim(length) or type(length) is int:
        return
    dtype = getattr(length, "dtype", None)
    # The sum of a float mask is a length too.
    if dtype is None or not jnp.issubdtype(dtype, jnp.number):
        found = type(length).__name__ if dtype is None else TensorMeta.of(length)
        raise TypeError(f"length counts the real entries, as in mask.sum(-1), but it is {found}")


def _check_length_shape(length: Any, path: str, shape: tuple[Size, ...], index: int) -> None:
    """Refuse swapped arguments, and a length for each example where `axis` is the batch's."""
    sizes = [size for size in getattr(length, "shape", ()) if size != 1]
    if len(sizes) > len(shape):
        raise ValueError(
            f"bounded(x, length) takes the array first, but the length has the shape "
            f"{length.shape}, and {path} only {shape}"
        )
    if sizes == [shape[index]] and shape.count(shape[index]) == 1:
        raise ValueError(
            f"there is a length for each entry along axis {index} of {path}, whose shape is "
            f"{shape}: pass the padded axis as `axis=`, and one length for each example"
        )


def _check_length_fits(length: Any, path: str, axis: int, size: Size) -> None:
    if isinstance(length, jax.core.Tracer) or export.is_symbolic_dim(length):
        return
    session = current_session.get()
    if export.is_symbolic_dim(size) and not (session and session.strict):
        return  # Only `infer_shapes` can make a guard of the comparison.
    lengths = np.asarray(length)
    shortest, longest = lengths.min(initial=0).item(), lengths.max(initial=0).item()
    if shortest < 0 or int(longest) > size:
        wrong = shortest if shortest < 0 else longest
        message = f"a length of {wrong} does not fit axis {axis} of {path}, which is {size}"
        kind = ShapeGuardKind.CONSTRAINT_VIOLATION
        raise_findings(
            [ShapeFinding(kind=kind, message=message, path=path, source=caller_source())]
        )
