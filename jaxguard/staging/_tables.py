"""The tables and columns of pandas, Arrow and Polars, read without importing any of them."""

import collections
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxguard.staging._faults import dtype_refusal


def is_table(kind: type) -> bool:
    return hasattr(kind, "columns") and hasattr(kind, "__array__")


def columns_of(table: Any) -> dict[Any, Any]:
    """As one array, a table would give all its columns one type, and round ids through floats."""
    names = table.column_names if hasattr(type(table), "column_names") else table.columns
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise ValueError(f"a table has {count} columns named {name!r}: rename them")
    try:
        sorted(names)
    except TypeError:  # JAX sorts a dict's keys.
        raise ValueError(
            f"a table's columns have names of mixed types, {list(names)!s:.200}: rename them"
        ) from None
    return {name: table[name] for name in names}


def is_column(kind: type) -> bool:
    can_hold_nulls = hasattr(kind, "null_count") or hasattr(kind, "isna")
    return can_hold_nulls and hasattr(kind, "__array__")


def column_view(column: Any) -> NDArray[Any]:
    """The column in its own type. Only floats have a value that can stand for a null."""
    if width := getattr(getattr(column, "type", None), "list_size", None):
        return _fixed_size_lists(column, width)
    if _holds_records(getattr(column, "dtype", None)):
        # Polars would give all fields one type, as it does for a table.
        raise dtype_refusal(None, "a column of records has no one type", "unnest it first")
    values = np.asarray(column)
    # Each library turns integers into floats if one is null. An empty slice has no null, and so
    # shows the column's own type.
    declared = np.asarray(getattr(column, "iloc", column)[:0]).dtype
    if declared.kind in "biu" and (values.dtype.kind != declared.kind or _has_nulls(column)):
        raise _null_refusal(declared)
    return values


def _holds_records(dtype: Any) -> bool:
    while hasattr(dtype, "inner"):  # Polars's arrays and lists.
        dtype = dtype.inner
    return bool(getattr(dtype, "fields", None))


def _fixed_size_lists(column: Any, width: int) -> NDArray[Any]:
    """Arrow's type for embeddings and token windows, which NumPy would read as objects."""
    if hasattr(column, "combine_chunks"):
        column = column.combine_chunks()
    entries = column_view(column.flatten())
    if _has_nulls(column):
        raise _null_refusal(entries.dtype)
    return entries.reshape(len(column), width, *entries.shape[1:])


def _has_nulls(column: Any) -> bool:
    if hasattr(type(column), "isna"):  # pandas
        return bool(column.isna().any())
    count = column.null_count  # A method in Polars, and a number in Arrow.
    return bool(count() if callable(count) else count)


def _null_refusal(dtype: np.dtype[Any]) -> Exception:
    return dtype_refusal(
        dtype,
        f"this column of {dtype} has nulls, and an array has no place for them",
        "fill them (`fillna`, `fill_null`) and stage a mask beside the column, or drop those rows",
    )
