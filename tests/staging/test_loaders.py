"""Tables, mappings, leaves that stay on the host, and a loader's position."""

import collections
import pathlib
import types

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxguard as jg

COLUMNS = {"id": [20000001, 20000003], "x": [0.5, 0.25], "ok": [True, False]}


@pytest.mark.parametrize("table", [pd.DataFrame, pa.table, pa.record_batch, pl.DataFrame])
def test_each_column_keeps_its_type(table):
    for staged in jg.stage(table(COLUMNS)), next(jg.prefetch([{"rows": table(COLUMNS)}]))["rows"]:
        assert {name: column.tolist() for name, column in staged.items()} == COLUMNS
        assert [staged[name].dtype for name in COLUMNS] == ["int32", "float32", "bool"]


def test_columns_take_their_own_options_and_are_named_in_errors():
    frame = pd.DataFrame(COLUMNS)
    assert jg.stage(frame, dtype={"id": None, "x": "f2", "ok": None})["x"].dtype == "float16"
    with pytest.raises(jg.DecodeError, match=r"batch\['id'\].*does not fit int32"):
        jg.stage(frame.assign(id=2**40))
    with pytest.raises(ValueError, match="2 columns named 'id'"):
        jg.stage(frame[["id", "id"]])
    with pytest.raises(ValueError, match="names of mixed types"):
        jg.stage(frame.rename(columns={"x": 0}))
    with pytest.raises(TypeError, match="for one batch use `stage`"):
        jg.prefetch(frame)


@pytest.mark.parametrize(
    "column",
    [
        pa.array([1, None]),
        pa.array([True, None]),
        pa.chunked_array([[1], [None, 2]]),
        pa.array([7, None]).dictionary_encode(),
        pa.chunked_array([pa.array([7, None]).dictionary_encode()]),
        pa.array([[1, None]], pa.list_(pa.int32(), 2)),
        pa.array([[1.0, 2.0], None], pa.list_(pa.float32(), 2)),
        pd.Series([1, None], dtype="Int64"),
        pd.Series([1, None], dtype="int8[pyarrow]"),
        pd.Series([True, None], dtype="boolean"),
        pd.Series(pd.Categorical([1, None])),
        pd.array([1, None]),
        pl.Series([1, None]),
        pl.Series([True, None]),
        pl.Series([[1, None]], dtype=pl.Array(pl.Int32, 2)),
    ],
    ids=lambda column: type(column).__name__,
)
@pytest.mark.parametrize("passthrough", [False, True])
def test_nulls_are_refused(column, passthrough):
    with pytest.raises(jg.DecodeError, match=r"batch\['n'\]: this column of \w+ has nulls"):
        jg.stage({"n": column}, passthrough=passthrough)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([0.5, None]), np.array([0.5, np.nan], "f4")),
        (pd.Series([0.5, None], dtype="Float64"), np.array([0.5, np.nan], "f4")),
        (pd.Series([1, 2], dtype="Int16"), np.array([1, 2], "i2")),
        (pa.array([None, 1, 2])[1:], np.array([1, 2], "i4")),
        (pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2))[1:], np.array([[3, 4]], "i1")),
        (pa.chunked_array([[[1]], [[2]]], pa.list_(pa.int8(), 1)), np.array([[1], [2]], "i1")),
    ],
)
def test_columns_that_an_array_can_hold(column, expected):
    np.testing.assert_array_equal(np.asarray(jg.stage(column)), expected, strict=True)


def test_polars_records_are_refused_before_their_ids_are_rounded():
    records = pl.DataFrame(COLUMNS).select(row=pl.struct("id", "x"))
    nested = records["row"].implode().list.to_array(2).to_frame()
    for frame in (records, nested):
        with pytest.raises(jg.DecodeError, match=r"batch\['row'\]: a column of records"):
            jg.stage(frame)
    assert jg.stage(records.unnest("row"))["id"].tolist() == COLUMNS["id"]
    assert jg.stage(records, passthrough="row")["row"].equals(records["row"])


@pytest.mark.parametrize("mapping", [collections.UserDict, types.MappingProxyType])
def test_any_mapping_is_a_batch(mapping):
    staged = jg.stage(mapping({"inner": mapping({"ids": np.arange(2)})}))
    assert jax.tree.map(lambda leaf: leaf.tolist(), staged) == {"inner": {"ids": [0, 1]}}


def test_leaves_without_numbers_pass_through():
    names, path = np.array(["a", "b"]), pathlib.Path("c")
    batch = {"x": np.ones(2), "names": names, "rest": ["a", b"b", path], "n": memoryview(b"a")}
    staged = jg.stage(batch, passthrough=True, dtype="f4")
    names[:] = "?"
    assert staged["names"].tolist() == ["a", "b"]
    assert staged["rest"] == ["a", b"b", path]
    assert isinstance(staged["x"], jax.Array)
    assert isinstance(staged["n"], jax.Array)


def test_listed_keys_pass_through_whatever_they_hold():
    table = pa.table({"id": [2**40], "file": ["a.png"], "x": [0.5]})
    options = {"passthrough": ["id", "file", "notes"], "spec": jg.spec("1", "float32")}
    (staged,) = jg.prefetch([{"rows": table, "notes": None}], **options)
    rows = staged["rows"]
    assert (rows["id"].tolist(), rows["file"].tolist()) == ([2**40], ["a.png"])
    assert isinstance(rows["x"], jax.Array)
    with pytest.raises(ValueError, match="names 'flie', and the batch has no such key"):
        jg.stage(table, passthrough="flie")


class Counter:
    """An iterator with Grain's `get_state`, which it goes on changing."""

    def __init__(self):
        self.state = {"next": 0}

    def __iter__(self):
        return self

    def __next__(self):
        self.state["next"] += 1
        return 2**40 if self.state["next"] == 3 else self.state["next"]

    def get_state(self):
        return self.state


def test_the_position_is_that_of_the_batch_last_taken():
    with jg.prefetch(Counter(), size=4) as batches:
        for taken in range(2):
            assert batches.get_state() == {"next": taken}
            next(batches)
        with pytest.raises(jg.DecodeError):
            next(batches)
    assert batches.get_state() == {"next": 3}
    with pytest.raises(TypeError, match="has no `get_state`"):
        jg.prefetch([1]).get_state()


def test_a_transfer_is_not_waited_for(monkeypatch):
    in_flight = object()  # It has no `block_until_ready`.
    monkeypatch.setattr(jax, "device_put", lambda *_: in_flight)
    assert jg.stage(np.ones(3), jax.devices()[0]) is in_flight


def test_a_full_device_is_no_misfit(monkeypatch):
    def fail(*_):
        raise ValueError("RESOURCE_EXHAUSTED: Error allocating device buffer")

    monkeypatch.setattr(jax, "device_put", fail)
    with pytest.raises(jg.DecodeError) as raised:
        jg.stage(np.ones(3), jax.NamedSharding(jax.make_mesh((1,), ("d",)), jax.P("d")))
    assert raised.value.kind == "infrastructure"
