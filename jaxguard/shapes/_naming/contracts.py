"""`expect`: shapes promised in the code, held against each other while it is traced."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from jaxguard._core.errors import raise_findings
from jaxguard._core.meta import Size, TensorMeta
from jaxguard._core.paths import leaf_path
from jaxguard._core.source import caller_source
from jaxguard._core.versions import outermost_trace
from jaxguard.shapes._naming.names import Contract, Names
from jaxguard.shapes._naming.notation import parse_axes
from jaxguard.shapes._session import current_names, current_session, using

Tree = TypeVar("Tree")

_SHAPED = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, TensorMeta, int, float, complex)
_names_of_traces: weakref.WeakKeyDictionary[object, Names] = weakref.WeakKeyDictionary()


def expect(x: Tree, axes: Any, /, **sizes: Size) -> Tree:
    """Return `x`, and require its axes to be `axes`. A name has one size in a whole trace.

    - `8`, `time` and `2*d+1` match that size. In `rows=8` the label is a comment.
    - `_` matches any one axis, and `...` or `*batch` any number of axes.
    - `#time` and `*#batch` also match a size that broadcasts to theirs.
    - `?n` is a size of its own for each leaf, shared by trees of one structure.

    Under `check`, a disagreement is a finding with both lines, and under `infer_shapes` it becomes
    a guard. Under `jit` and JAX's transformations it raises, and names are not bound across a
    nested function that JAX has cached. In eager code they are bound within one call. Under `vmap`
    a contract sees one example. Code that is annotated with jaxtyping keeps its own names.

    Args:
        x: An array, or a pytree of them.
        axes: In jaxtyping's notation. One string holds for every leaf, and a pytree of strings
            that is a prefix of `x` gives each part its own.
        **sizes: Values for names.

    Raises:
        ShapeGuardError: `constraint_violation`. Under `check` it is a finding instead.

    >>> batch = {"tokens": np.ones((4, 9)), "label": np.ones(4)}
    >>> expect(batch, {"tokens": "batch time", "label": "batch"}, time=9) is batch
    True
    """
    source, names = caller_source(), _names()
    findings = [f for name, size in sizes.items() for f in names.give(name, size, source)]
    for path, leaf, text in _promises(x, axes):
        findings += names.hold(Contract(path, TensorMeta.of(leaf), text, source))
    session = current_session.get()
    if session is None:
        raise_findings(findings)
    else:
        session.hear_contract(findings)
    return x


@contextlib.contextmanager
def local_names() -> Iterator[None]:
    """Give the contracts within names of their own. It also decorates a function.

    Use it on a layer that is called with several widths. Eagerly, it makes contracts share names.
    """
    with using(current_names, Names()):
        yield


def _names() -> Names:
    if names := current_names.get():
        return names
    trace = outermost_trace()
    return Names() if trace is None else _names_of_traces.setdefault(trace, Names())


def _promises(x: Any, axes: Any) -> Iterator[tuple[str, Any, str]]:
    texts = jax.tree.leaves(axes)
    if not texts or not all(isinstance(text, str) for text in texts):
        raise TypeError(
            "expect(x, axes) takes the array first and then a string such as 'batch time d', "
            f"but axes is {type(axes).__name__}"
        )
    for text in texts:
        parse_axes(text)
    prefix: Any = jax.tree.structure(axes)
    try:
        parts = prefix.flatten_up_to(x)
    except ValueError:  # Its message would print the arrays.
        raise ValueError(
            f"the tree of axes is no prefix of x: it is {prefix}, and x is "
            f"{jax.tree.structure(x)!s:.200}; the axes of one array are one string, as in 'b t d'"
        ) from None
    for (outer, text), part in zip(jax.tree.leaves_with_path(axes), parts, strict=True):
        for inner, leaf in jax.tree.leaves_with_path(part):
            path = leaf_path("x", (*outer, *inner))
            if isinstance(leaf, _SHAPED):
                yield path, leaf, text
            elif not inner:  # A module's other leaves, such as its activation, have no shape.
                raise TypeError(f"{path} is {type(leaf).__name__}, which has no axes")
