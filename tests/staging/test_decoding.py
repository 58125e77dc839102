import inspect
import pickle
import sys
import threading
import tracemalloc
import warnings

import imagecodecs as ic
import jax
import numpy as np
import pytest

import jaxguard as jg
from jaxguard.staging import prepare_batch
from jaxguard.staging._formats.image import codecs
from jaxguard.staging._options import Options
from tests.staging.images import classic, fault_of, ht, noise, patched, quietly

TILES = [noise((20, 24, 3), seed=seed) for seed in range(4)]
FILES = [ht(tile) for tile in TILES]
PNG = bytes(ic.png_encode(TILES[0]))
BAD_CHECKSUM = patched(PNG, len(PNG) - 14, b"??")  # Only the codec finds this.


def test_groups_keep_labels_aligned_across_formats_and_errors():
    scan = noise((20, 24), 12)
    sources = [
        BAD_CHECKSUM,
        classic(scan, 12),
        FILES[0],
        b"",
        ic.png_encode(TILES[1]),
        classic(scan, 16),
        BAD_CHECKSUM,
        classic(TILES[2], codecformat="jp2"),
        ht(scan, 12),
        ic.tiff_encode(TILES[3]),
    ]
    with pytest.warns(jg.GuardWarning, match=r"(?s)3 of the batch's sources.*sources\[6\]"):
        batch = jg.decode_batch(iter(sources))
    assert [g.source_indices.tolist() for g in batch.groups] == [[1, 8], [2, 4, 7, 9], [5]]
    assert [g.bit_depth for g in batch.groups] == [12, 8, 16]
    assert [(e.index, e.kind) for e in batch.errors] == [(i, "invalid_stream") for i in (0, 3, 6)]
    assert all(isinstance(group.array, jax.Array) for group in batch.groups)
    np.testing.assert_array_equal(batch.groups[1].array, TILES)


def test_nothing_in_nothing_out():
    batch = jg.decode_batch([])
    assert batch.groups == batch.errors == ()


def test_each_loss_is_warned_of_at_the_callers_line():
    with warnings.catch_warnings(record=True, action="default") as caught:
        for _ in range(3):
            jg.decode_batch([b"junk"])
    assert [warning.filename for warning in caught] == [__file__] * 3


def test_strict_raises_every_fault_with_the_cause():
    with pytest.raises(jg.DecodeError) as raised:
        jg.decode_batch([FILES[0], BAD_CHECKSUM, b"junk"], strict=True)
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.kind, error.index, len(error.findings)) == ("invalid_stream", 1, 2)
    assert isinstance(raised.value.__cause__, ic.PngError)


def test_paths_and_buffers(tmp_path):
    path = tmp_path / "tile.png"  # The name does not matter.
    path.write_bytes(FILES[0])
    buffers = bytearray(FILES[0]), memoryview(FILES[0]), np.frombuffer(FILES[0], np.uint8)
    batch = quietly([path, str(path), *buffers, tmp_path / "gone.jp2", tmp_path, None, "a\0b"])
    np.testing.assert_array_equal(batch.groups[0].array, [TILES[0]] * 5)
    assert [e.kind for e in batch.errors] == ["infrastructure"] * 2 + ["invalid_stream"] * 2
    assert "gone.jp2): No such file" in batch.errors[0].message


def test_a_file_that_is_replaced_while_the_batch_is_decoded(tmp_path, monkeypatch):
    path, decode = tmp_path / "tile.jph", ic.png_decode
    path.write_bytes(FILES[0])

    def decode_and_replace(data, out):
        path.write_bytes(ht(TILES[0][:10]))
        return decode(data, out=out)

    monkeypatch.setattr(ic, "png_decode", decode_and_replace)
    (fault,) = quietly([PNG, path], workers=1).errors
    assert (fault.index, fault.kind) == (1, "infrastructure")


def test_a_prepared_batch_decodes_again_from_its_own_bytes(tmp_path):
    path, buffer = tmp_path / "tile.jph", bytearray(FILES[1])
    path.write_bytes(FILES[0])
    prepared = prepare_batch([path, buffer, b"junk"], layout="NCHW")
    assert [fault.index for fault in prepared.errors] == [2]
    path.unlink()
    buffer[:] = bytes(len(buffer))
    with pytest.warns(jg.GuardWarning):
        first, second = (prepared.decode().groups[0].array for _ in range(2))
    first.delete()
    np.testing.assert_array_equal(second, np.stack(TILES[:2]).transpose(0, 3, 1, 2))


def test_a_region_for_each_source():
    regions = [np.s_[0:8, 1:9], np.s_[12:, 16:], np.s_[15:23, :8]]
    batch = quietly([FILES[0], PNG, FILES[2]], region=regions)
    expected = [TILES[0][regions[0]], TILES[0][regions[1]]]
    np.testing.assert_array_equal(batch.groups[0].array, expected)
    assert "rows 15:23, and the image has 20" in batch.errors[0].message


def test_groups_are_sharded_and_pass_through_prefetch():
    mesh = jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    (prefetched,) = jg.prefetch([jg.decode_batch(FILES)], sharding)
    for batch in jg.decode_batch(FILES, sharding), prefetched:
        assert batch.groups[0].array.sharding == sharding
        np.testing.assert_array_equal(batch.groups[0].array, TILES)


@pytest.mark.parametrize("encode", [ht, classic, ic.tiff_encode])
def test_peak_memory_stays_near_the_batch(encode, tmp_path):
    path = tmp_path / "tile"
    path.write_bytes(encode(noise((128, 128), 12)))
    jg.decode_batch([path])
    tracemalloc.start()
    try:
        array = jg.decode_batch([path] * 48, jax.devices("cpu")[0], workers=2).groups[0].array
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert array.nbytes <= peak <= 1.2 * array.nbytes


def test_the_cpu_device_adopts_the_buffer_that_was_decoded_into(monkeypatch):
    file, decode, addresses = ht(noise((256, 256))), ic.htj2k_decode, []

    def spy(data, out, **options):
        addresses.append(out.ctypes.data)
        return decode(data, out=out, **options)

    monkeypatch.setattr(ic, "htj2k_decode", spy)
    array = jg.decode_batch([file], jax.devices("cpu")[0]).groups[0].array
    assert [array.unsafe_buffer_pointer()] == addresses


def test_a_codec_that_gives_another_type(monkeypatch):
    monkeypatch.setattr(ic, "png_decode", lambda data, out: out.astype(np.int8))
    assert fault_of(PNG).kind == "sample_type_mismatch"


def test_a_batch_too_large_in_all():
    with pytest.raises(jg.DecodeError, match="5,760 bytes") as raised:
        jg.decode_batch(FILES, max_bytes=5759)
    assert raised.value.kind == "size_overflow"


def test_ctrl_c_stops_the_threads(monkeypatch):
    def interrupted(data, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(ic, "htj2k_decode", interrupted)
    with pytest.raises(KeyboardInterrupt):
        jg.decode_batch(FILES, workers=3)
    assert "jaxguard-decode" not in [thread.name for thread in threading.enumerate()]


def test_no_thread_to_be_had(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    for call in lambda: jg.decode_batch(FILES, workers=2), lambda: jg.prefetch([]):
        with pytest.raises(jg.DecodeError) as raised:
            call()
        assert raised.value.kind == "infrastructure"
        assert isinstance(raised.value.__cause__, RuntimeError)


def test_a_missing_extra_is_named(monkeypatch):
    codecs.cache_clear()
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(ModuleNotFoundError, match="'codecs' extra"):
        jg.decode_batch(FILES)


@pytest.mark.parametrize("sources", [PNG, "tile.png", {"a": PNG}], ids=["bytes", "path", "dict"])
def test_one_source_is_no_batch(sources):
    with pytest.raises(TypeError, match="must be a list"):
        jg.decode_batch(sources)


@pytest.mark.parametrize(
    "options",
    [
        {"layout": "nchw"},
        {"color": "lab"},
        {"decoder": "gpu"},
        {"reduce": -1},
        {"workers": 0},
        {"region": (0, 0, 8, 8)},
        {"region": np.s_[-4:, :]},
        {"region": np.s_[::2, :]},
        {"region": np.s_[4:4, :]},
        {"region": [np.s_[:, :]]},
    ],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        jg.decode_batch(FILES, **options)


def test_sources_without_an_order_are_refused():
    with pytest.raises(TypeError, match="a set has no order"):
        jg.decode_batch({"a.png", "b.png"})


@pytest.mark.parametrize("function", [jg.decode_batch, prepare_batch])
def test_both_ways_to_decode_take_every_option_with_its_default(function):
    parameters = inspect.signature(function).parameters
    assert Options.among({name: each.default for name, each in parameters.items()}) == Options()
