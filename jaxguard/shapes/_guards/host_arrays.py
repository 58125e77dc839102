"""Letting the NumPy arrays that a function holds be sliced by symbolic sizes.

A checkpoint loads as NumPy arrays, and `positions[:time]` works on those only where `time` is a
number. While such a function is traced, its arrays are swapped for views that hand the job to JAX.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import export

from jaxguard._core.files import is_user_file
from jaxguard._core.versions.sizes import needs_a_number

_MOST_OBJECTS = 200_000
_DEEPEST = 60
_INDEX_COMPLAINTS = ("slice indices must be integers", "only integers, slices")
_OPAQUE = (types.ModuleType, jax.Array, str, bytes, int, float)


def refuses_an_index(error: Exception) -> bool:
    """Whether it is what NumPy or a list says to a symbolic size in brackets."""
    return str(error).startswith(_INDEX_COMPLAINTS)


def may_come_from_numpy(error: Exception) -> bool:
    return refuses_an_index(error) or (isinstance(error, TypeError) and needs_a_number(error))


def _with_symbols_in_jax(name: str) -> Callable[..., Any]:
    def method(array: Any, *args: Any, **kwargs: Any) -> Any:
        if _has_symbols((args, tuple(kwargs.values()))):
            return getattr(jnp.asarray(np.asarray(array)), name)(*args, **kwargs)
        return getattr(np.ndarray, name)(array, *args, **kwargs)

    return method


class _Sliceable(np.ndarray[Any, Any]):
    """The same array in every way, but for the methods that take sizes."""

    __getitem__ = _with_symbols_in_jax("__getitem__")
    reshape = _with_symbols_in_jax("reshape")
    repeat = _with_symbols_in_jax("repeat")


def _has_symbols(value: Any) -> bool:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, tuple | list):
        return any(map(_has_symbols, value))
    return export.is_symbolic_dim(value)


@contextlib.contextmanager
def sliceable_arrays(roots: Sequence[Any]) -> Iterator[int]:
    """Swap each NumPy array reachable from `roots` for a sliceable view, and give their number."""
    with contextlib.ExitStack() as undo:
        swap = _Swap(undo)
        for root in roots:
            swap.within(root, _DEEPEST)
        yield swap.count


class _Swap:
    def __init__(self, undo: contextlib.ExitStack) -> None:
        self.count = 0
        self._undo = undo
        self._seen: dict[int, Any] = {}

    def within(self, value: Any, depth: int) -> Any:
        """What should stand for `value`. Whatever can be changed in place stands for itself."""
        if type(value) is np.ndarray:
            self.count += 1
            return value.view(_Sliceable)
        if isinstance(value, _OPAQUE) or depth == 0 or len(self._seen) > _MOST_OBJECTS:
            return value
        if isinstance(value, tuple):
            items = [self.within(item, depth - 1) for item in value]
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else tuple.__new__(type(value), items)
        if id(value) not in self._seen:
            self._seen[id(value)] = value
            for old, read, write in _slots(value):
                new = self.within(old, depth - 1)
                if new is not old:
                    write(new)
                    self._undo.callback(_put_back, read, write, old, new)
        return value


def _put_back(read: Callable[[], Any], write: Callable[[Any], None], old: Any, new: Any) -> None:
    with contextlib.suppress(LookupError, AttributeError, ValueError):
        if read() is new:  # What the function itself has stored there stays.
            write(old)


def _slots(holder: Any) -> Iterator[tuple[Any, Callable[[], Any], Callable[[Any], None]]]:
    """Each thing that `holder` refers to, with the ways to read and to replace it."""

    def entries(table: Any, keys: Any) -> Iterator[Any]:
        for key in list(keys):
            read, write = table.__getitem__, table.__setitem__
            yield table[key], functools.partial(read, key), functools.partial(write, key)

    def attributes(owner: Any, *names: str) -> Iterator[Any]:
        # `object` gets past the frozen dataclasses of Flax and Equinox.
        for name in names:
            read = functools.partial(getattr, owner, name)
            with contextlib.suppress(AttributeError, ValueError):  # An empty slot or cell.
                yield read(), read, functools.partial(object.__setattr__, owner, name)

    def fixed(*parts: Any) -> Iterator[Any]:
        # These are searched, but cannot themselves be replaced.
        for part in parts:
            yield part, lambda: None, lambda _: None

    if isinstance(holder, dict):
        yield from entries(holder, holder)
    elif isinstance(holder, list):
        yield from entries(holder, range(len(holder)))
    elif isinstance(holder, types.CellType):
        yield from attributes(holder, "cell_contents")
    elif isinstance(holder, types.MethodType):
        yield from fixed(holder.__self__, holder.__func__)
    elif isinstance(holder, functools.partial):
        yield from fixed(holder.func, holder.keywords)
        yield holder.args, lambda: holder.args, functools.partial(_set_arguments, holder)
    elif isinstance(holder, types.FunctionType):
        yield from fixed(*holder.__closure__ or ())
        if is_user_file(holder.__code__.co_filename):
            yield from attributes(holder, "__defaults__", "__kwdefaults__")
            used = _global_names(holder.__code__) & holder.__globals__.keys()
            yield from entries(holder.__globals__, used)
    elif isinstance(holder, type):
        yield from fixed(*(x for base in holder.__mro__ for x in _methods(base)))
    else:
        yield from fixed(getattr(holder, "__dict__", None), type(holder))
        yield from attributes(holder, *_slot_names(type(holder)))


def _set_arguments(partial: Any, args: tuple[Any, ...]) -> None:
    partial.__setstate__((partial.func, args, partial.keywords, vars(partial)))


def _methods(kind: type) -> list[Any]:
    return [value for value in vars(kind).values() if isinstance(value, types.FunctionType)]


def _slot_names(kind: type) -> list[str]:
    members = (
        item for base in kind.__mro__ if hasattr(base, "__slots__") for item in vars(base).items()
    )
    return [name for name, value in members if isinstance(value, types.MemberDescriptorType)]


def _global_names(code: types.CodeType) -> set[str]:
    nested = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*map(_global_names, nested))
