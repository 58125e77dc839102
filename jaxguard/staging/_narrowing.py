"""Which type a leaf gets on the device, and the proof that its values survive the cast."""

import functools
from collections.abc import Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxguard._core.errors import DecodeError
from jaxguard.staging._faults import dtype_refusal

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

ENABLE_X64 = "turn on 64-bit types with jax.config.update('jax_enable_x64', True)"

_FINFO: Any = jnp.finfo  # These know JAX's small types too, and have no annotations.
_IINFO: Any = jnp.iinfo
_BLOCK = 1 << 16  # Elements at a time, so that the check reads what the cast left in the cache.
_GLANCE = 16  # A leaf of measurements nearly always has a fraction among this many elements.
_WIDEST = {np.dtype(np.longdouble): np.float64, np.dtype(np.clongdouble): np.complex128}


def has_x64() -> bool:
    return bool(jax.enable_x64.value)


def device_dtype(source: DType, wanted: Any = None) -> DType:
    """The type that data of type `source` is staged as."""
    return _device_dtype(source, wanted, has_x64())


@functools.lru_cache(maxsize=256)
def _device_dtype(source: DType, wanted: Any, x64: bool) -> DType:
    native = source if source.isnative else source.newbyteorder("=")
    if _family(native) is None:
        remedy = "convert it to numbers, or leave it on the host with `passthrough`"
        if source.kind in "mM":
            remedy = (
                "subtract a start and divide by a unit, as in `(t - t0) // np.timedelta64(1, 's')`"
            )
        raise dtype_refusal(source, f"JAX has no type for {source} data", remedy)
    if wanted is None:
        return np.dtype(jax.dtypes.canonicalize_dtype(_WIDEST.get(native, native)))
    target: DType = np.dtype(wanted)
    if target in _WIDEST or not target.isnative or _family(target) is None:
        raise dtype_refusal(target, f"JAX has no type {target}", "ask for a numeric type of JAX's")
    if not x64 and jax.dtypes.canonicalize_dtype(target) != target:
        raise dtype_refusal(target, f"{target} was asked for, and JAX would narrow it", ENABLE_X64)
    if _family(native) == "complex" and _family(target) != "complex":
        raise dtype_refusal(source, f"{target} has no imaginary part", "stage `x.real` or `abs(x)`")
    return target


def is_numeric(dtype: DType) -> bool:
    return _family(dtype if dtype.isnative else dtype.newbyteorder("=")) is not None


@functools.cache
def _family(dtype: DType) -> str | None:
    if dtype.kind in "mM":  # NumPy counts a timedelta as an integer.
        return None
    families = {
        "integer": (jnp.bool_, jnp.integer),
        "float": (jnp.floating,),
        "complex": (jnp.complexfloating,),
    }
    for name, members in families.items():
        if any(jnp.issubdtype(dtype, member) for member in members):
            return name
    return None


def cast_into(out: Array, source: Array, *, exact: bool) -> None:
    """Copy `source` into `out`, or refuse if a value is lost beyond rounding."""
    if out.dtype == source.dtype or not source.size:
        out[...] = source
    elif _family(out.dtype) == "complex":
        cast_into(out.real, source.real, exact=exact)
        cast_into(out.imag, source.imag, exact=exact)
    elif out.dtype.kind in "iu" and source.dtype.kind in "iu":
        _cast_integers(out, source)
    elif exact or not _rounds_plainly(out, source):
        _cast_numbers(out, source, exact=exact)


def _blocks(out: Array, source: Array) -> Iterator[tuple[Array, Array]]:
    """Matching views of both arrays, none larger than a block."""
    if source.size <= _BLOCK:
        yield out, source
    elif rows := _BLOCK * len(source) // source.size:
        for start in range(0, len(source), rows):
            yield out[start : start + rows], source[start : start + rows]
    else:
        for out_row, source_row in zip(out, source, strict=True):
            yield from _blocks(out_row, source_row)


def _cast_integers(out: Array, source: Array) -> None:
    low, high = _whole_range(out.dtype)
    # Read as unsigned, a negative number is huge. Until one comes, one pass tests both ends.
    unsigned = source.dtype.str.replace("i", "u")
    limit = min(high, _whole_range(source.dtype)[1])
    is_one_pass_enough = True
    for staged, block in _blocks(out, source):
        staged[...] = block
        if is_one_pass_enough and _largest(block.view(unsigned)) <= limit:
            continue
        is_one_pass_enough = False
        least, most = _extremes(block)
        if least < low or most > high:
            raise _lost(staged, block, staged != block, "does not fit")


def _rounds_plainly(out: Array, source: Array) -> bool:
    """Try the usual case in one pass: float64 with a fraction, where only an overflow is a loss."""
    if source.dtype != np.float64 or out.dtype != np.float32:
        return False
    if not any(value % 1 > 0 for value in source.flat[:_GLANCE].tolist()):
        return False
    try:
        with np.errstate(all="ignore", over="raise"):
            out[...] = source
    except FloatingPointError:
        return False
    return True


@np.errstate(all="ignore")
def _cast_numbers(out: Array, source: Array, *, exact: bool) -> None:
    may_round = not exact and _family(out.dtype) == _family(source.dtype) == "float"
    low, high = _whole_range(out.dtype)
    has_fraction = False
    for staged, block in _blocks(out, source):
        staged[...] = block
        least, most = _extremes(staged)
        if may_round and low < least and most < high:
            continue  # Nothing overflowed, and every whole number is still there.
        if not (changed := _changed(staged, block)).any():
            continue
        if not may_round:
            raise _lost(staged, block, changed, "has no exact equal in")
        if (overflowed := changed & _overflowed(staged, block)).any():
            raise _lost(staged, block, overflowed, "overflows")
        # Measurements may be rounded. A leaf with no fraction anywhere may hold ids.
        has_fraction = has_fraction or _has_fraction(source)
        if not has_fraction:
            raise _lost(staged, block, changed, "is one of a leaf of whole numbers, and changes in")


def _extremes(values: Array) -> tuple[Any, Any]:
    """The least and greatest value, or NaN if there is one.

    On a small array this takes a third of the time of `min` and `max`.
    """
    return values.item(values.argmin()), _largest(values)


def _largest(values: Array) -> Any:
    return values.item(values.argmax())


@functools.cache
def _whole_range(dtype: DType) -> tuple[int, int]:
    """The range in which the type has every whole number."""
    if dtype == np.bool_:
        return 0, 1
    if _family(dtype) == "integer":
        return int(_IINFO(dtype).min), int(_IINFO(dtype).max)
    info = _FINFO(dtype)
    high = min(2 ** (int(info.nmant) + 1), int(info.max))
    return -high, high


def _changed(staged: Array, block: Array) -> Array:
    if block.dtype.kind in "iu" and _family(staged.dtype) == "float":
        # Mixed comparisons go through float64, which has lost the low bits of a large integer.
        wide = staged.astype(np.float64)
        low, high = _whole_range(block.dtype)
        fits = (wide >= low) & (wide < float(high + 1))
        return np.asarray(~fits | (wide.astype(block.dtype) != block))
    before, after = _comparable(block), _comparable(staged)
    changed = (after != before) & ((after == after) | (before == before))  # NaN may stay NaN.
    if staged.dtype.kind in "iu":  # A cast that saturates gives a neighbour of 2**63 for it.
        changed |= before >= float(_whole_range(staged.dtype)[1] + 1)
    return np.asarray(changed)


def _comparable(values: Array) -> Array:
    """NumPy cannot promote one of JAX's small types with another."""
    return values if issubclass(values.dtype.type, np.number) else values.astype(np.float32)


def _overflowed(staged: Array, block: Array) -> Array:
    # The types without an infinity turn a value that is too large into NaN, or into their largest.
    info = _FINFO(staged.dtype)
    rounds_to_largest = float(info.max) + 2.0 ** (int(info.maxexp) - int(info.nmant) - 2)
    too_large = np.abs(_comparable(block)) > np.float64(rounds_to_largest)
    return np.asarray(~np.isfinite(staged) | too_large)


def _has_fraction(source: Array) -> bool:
    """NaN counts as a missing id, not as a fraction."""
    return any((np.floor(block) < block).any() for _, block in _blocks(source, source))


def _lost(staged: Array, block: Array, lost: Array, verdict: str) -> DecodeError:
    first = int(np.argmax(lost))
    value, result = block.flat[first].item(), staged.flat[first].item()
    source, target = block.dtype.name, staged.dtype.name
    is_jaxs_choice = device_dtype(block.dtype) == staged.dtype
    widen = ENABLE_X64 if is_jaxs_choice else "ask for a wider dtype"
    cast = f"if the loss is meant, cast it yourself with `astype('{target}')`"
    return dtype_refusal(
        np.dtype(block.dtype.type),
        f"the {source} value {value} {verdict} {target}: it would become {result}",
        f"{widen}, or subtract an offset; {cast}",
        value,
    )
