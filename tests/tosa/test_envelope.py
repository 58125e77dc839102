"""Reading files, also damaged and oversized ones."""

import struct
import tracemalloc

import flatbuffers
import jax.numpy as jnp
import pytest
from hypothesis import given, settings, strategies as st
from jax import lax

import jaxguard as jg
from benchmarks import arm
from jaxguard import tosa
from jaxguard.tosa._format import schema
from jaxguard.tosa._format.graph import (
    Operator,
    Region,
    TosaGraph,
    TosaValue,
    location_source,
    location_text,
)
from jaxguard.tosa._format.reader import read_graph
from jaxguard.tosa._format.writer import write_graph
from tests.tosa.comparing import normal
from tests.tosa.graphs import block, branch, file, leaf, only_finding

VALID = file(leaf("main"))


@pytest.fixture(scope="module")
def model():
    def fn(x):
        y = lax.conv(x, normal(2, 1, 2, 2), (1, 1), "SAME").max(1)
        return lax.cond(y.sum() > 0, jnp.cumsum, jnp.ravel, y)

    return tosa.export(fn, normal(1, 1, 1, 2))


def refusal(data):
    (finding,) = tosa.validate(data).findings
    assert finding.kind == "invalid_envelope"
    return finding


def test_bytes_and_paths(tmp_path):
    path = tmp_path / "model.tosa"
    path.write_bytes(VALID)
    for source in (VALID, bytearray(VALID), memoryview(VALID), path, str(path)):
        assert tosa.validate(source).findings == ()
    path.write_bytes(b"")
    assert "it is empty" in refusal(path).message
    with pytest.raises(FileNotFoundError):
        tosa.validate(tmp_path / "missing.tosa")
    with pytest.raises(OSError, match="not a regular file"):
        tosa.validate(tmp_path)
    with pytest.raises(TypeError, match="bytes or path, not int"):
        tosa.validate(3)


def test_a_name_without_its_zero_byte():
    """Arm's tools abort on it, although the names still match one another."""
    assert "zero byte" in refusal(VALID.replace(b"main\0", b"main!")).message


def test_another_format_is_named_by_its_start():
    assert "it starts with b'module {'" in refusal(b"module {\n}").message


@pytest.mark.parametrize("version", [(0, 80, 0, False), (1, 1, 0, False), (2, 0, 0, True)])
def test_other_versions_are_refused(version):
    message = refusal(file(leaf("main"), version=version)).message
    assert "TOSA {}.{}.{}".format(*version) in message


@pytest.mark.parametrize("version", [(1, 0, 2, True), (1, 1, 0, True)])
def test_a_draft_opens_with_a_note(version):
    report = tosa.validate(file(leaf("main"), version=version))
    assert report.ok
    assert [(f.kind, f.severity) for f in report.findings] == [("draft_version", "note")]


def test_only_a_draft_may_use_the_values_around_a_region():
    blocks = branch("main", "then"), block("SELECT c x:f32[2] x -> y:f32[2]", name="then")
    assert tosa.validate(file(*blocks, version=(1, 0, 0, True))).ok
    assert refusal(file(*blocks)).path == "c"


def test_a_later_operator_is_named_and_the_rest_is_checked():
    graph = block(("MATMUL_T x:f32[2] -> a:f32[2]", None), "CLZ a -> y:f32[2]")
    later, other = tosa.validate(file(graph, version=(1, 1, 0, True))).errors
    assert (later.operator, other.kind) == ("MATMUL_T", "unsupported_type_profile")
    assert "later version" in later.message


@pytest.mark.parametrize(
    ("regions", "message"),
    [
        ([], "has no region"),
        ([Region("main", [])], "there is no block"),
        ([Region("a", [leaf("a")])] * 2, "more than one region is named 'a'"),
        ([Region("a", [leaf("b")] * 2)], "more than one block is named 'b'"),
        ([Region("", [leaf("a")])], "a region has no name"),
        ([Region("a", [block(inputs="x")])], "'x', which the block does not declare"),
        ([Region("a", [block("ABS x:f32[] -> y:f32[]", "EXP x -> y")])], "produced more than once"),
        ([Region("a", [leaf("a")._replace(inputs=["x", "x"])])], "lists the input 'x' twice"),
        ([Region("a", [block()._replace(values=[TosaValue("x", "f32", ())] * 2)])], "is named 'x'"),
    ],
)
def test_names_and_references(regions, message):
    assert message in refusal(write_graph(TosaGraph(regions))).message


def test_data_behind_the_tables(model, tmp_path):
    graph = read_graph(model)
    data = write_graph(graph, inline_bytes=0)
    assert read_graph(data) == graph
    assert "cut short" in refusal(data[:-1]).message
    if arm.HOME:
        x = normal(1, 1, 1, 2)
        inline, behind = (arm.run_reference_model(d, [x], tmp_path)[0] for d in (model, data))
        assert (inline == behind).all()


def test_every_cut_is_refused(model):
    for length in range(0, len(model) - 8, 37):
        refusal(model[:length])


WORDS = st.sampled_from([0, 1, 4, 2**31 - 1, 2**31, 2**32 - 4, 2**32 - 1]) | st.integers(0, 300)


@settings(max_examples=400)
@given(st.lists(st.tuples(st.floats(0, 1), WORDS | st.binary(min_size=1, max_size=2)), max_size=4))
def test_a_damaged_file_gives_a_report(model, changes):
    data = bytearray(model)
    for fraction, new in changes:
        at = int(fraction * (len(data) - 4))
        at, new = (at, new) if isinstance(new, bytes) else (at & ~3, struct.pack("<I", new))
        data[at : at + len(new)] = new
    report = tosa.validate(data)
    assert all(isinstance(finding.kind, jg.SemanticKind) for finding in report.errors)
    assert report.ok or changes
    assert str(report)
    assert report.to_json()


def repeated(regions, blocks, operators):
    """A file whose lists each hold one table many times over."""
    builder = flatbuffers.Builder()

    def table(slots, **offsets):
        builder.StartObject(len(slots))
        for name, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(slots[name], offset, 0)
        return builder.EndObject()

    def vector(offset, count):
        builder.StartVector(4, count, 4)
        for _ in range(count):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    one_block = table(schema.BlockSlot, OPERATORS=vector(table(schema.OperatorSlot), operators))
    one_region = table(schema.RegionSlot, BLOCKS=vector(one_block, blocks))
    builder.StartObject(2)
    builder.PrependInt32Slot(0, 1, -1)
    builder.PrependInt32Slot(1, 0, -1)
    version = builder.EndObject()
    root = table(schema.GraphSlot, VERSION=version, REGIONS=vector(one_region, regions))
    builder.Finish(root, b"TOSA")
    return bytes(builder.Output())


def test_a_small_file_cannot_unpack_to_a_huge_graph():
    data = repeated(100, 100, 20_000)
    tracemalloc.start()
    finding = refusal(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "overlap" in finding.message
    assert peak < 10 * len(data)


def test_limits(monkeypatch):
    finding = refusal(repeated(schema.MAX_REGIONS + 1, 0, 0))
    assert (finding.actual, finding.limit) == (2**16 + 1, 2**16)
    assert refusal(file(leaf("n" * 20_000))).limit == schema.MAX_NAME_BYTES
    assert (
        refusal(file(block(values=[TosaValue("x", "f32", (1,) * 2000)]))).limit == schema.MAX_AXES
    )
    for limit, what in [("OPERATORS", "operators"), ("VALUES", "tensors"), ("FILE_BYTES", "bytes")]:
        with monkeypatch.context() as patch:
            patch.setattr(schema, f"MAX_{limit}", 0)
            assert f"{what}, and jaxguard reads at most 0" in refusal(VALID).message


def test_weights_are_not_read_into_memory(tmp_path):
    weights = TosaValue("w", "i8", (2**24,), bytes(2**24))
    (tmp_path / "big.tosa").write_bytes(file(block("CONST -> w", values=[weights])))
    tracemalloc.start()
    assert tosa.validate(tmp_path / "big.tosa").ok
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20


def test_locations():
    source = jg.Source('C:\\my "net"\\modèle.py', 7, "<lambda>")
    assert location_source(location_text(source)) == source
    operator = Operator("CLZ", ["x"], ["y"], location='loc("notes.txt":1:0)')
    finding = only_finding(leaf("main")._replace(operators=[operator]))
    assert finding.source is None
    assert "notes.txt" in finding.notes[0]
