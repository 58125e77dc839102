"""The nvImageCodec route. Without a GPU only jaxguard's side of it runs, against a stand-in."""

import sys
import types

import imagecodecs as ic
import jax
import numpy as np
import pytest

import jaxguard as jg
from jaxguard.staging import _cuda
from tests.staging.images import classic, ht, jp2, noise, quietly

HAS_GPU = any("cuda" in str(device).lower() for device in jax.devices())
SCANS = [noise((64, 64), 12, seed=seed) for seed in range(3)]


@pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("encode", [classic, ht])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize(
    ("channels", "depth", "signed"), [(3, 8, False), (1, 12, False), (3, 16, False), (1, 12, True)]
)
def test_the_gpu_is_bit_exact_with_the_cpu(encode, layout, channels, depth, signed):
    pytest.importorskip("nvidia.nvimgcodec")
    files = [encode(noise((96, 80, channels), depth, signed, seed), depth) for seed in range(4)]
    gpu, cpu = (
        jg.decode_batch(files, layout=layout, decoder=decoder, strict=True).groups[0].array
        for decoder in ("cuda", "cpu")
    )
    assert {device.platform for device in gpu.devices()} == {"gpu"}
    np.testing.assert_array_equal(np.asarray(gpu), np.asarray(cpu), strict=True)


@pytest.fixture
def nvimgcodec(monkeypatch):
    """Decodes on the CPU, and like the real one scales to 8 bits unless told not to."""

    def decode(streams, params):
        keep = params["allow_any_depth"] and params["color_spec"] == "unchanged"
        images = [np.atleast_3d(ic.jpeg2k_decode(stream)) for stream in streams]
        return module.spoil([image if keep else (image >> 4).astype("u1") for image in images])

    module = types.SimpleNamespace(
        BackendKind=types.SimpleNamespace(GPU_ONLY=2, HYBRID_CPU_GPU=3),
        ColorSpec=types.SimpleNamespace(UNCHANGED="unchanged"),
        Backend=int,
        CodeStream=bytes,
        DecodeParams=dict,
        Decoder=lambda device_id, backends: types.SimpleNamespace(decode=decode),
        spoil=lambda images: images,
    )
    monkeypatch.setitem(sys.modules, "nvidia.nvimgcodec", module)
    yield module
    _cuda._decoder.cache_clear()


@pytest.fixture
def as_if_on_a_gpu(monkeypatch, nvimgcodec):
    monkeypatch.setattr(_cuda, "find_gpu", lambda: jax.devices("cpu")[0])
    return nvimgcodec


def test_groups_come_from_either_decoder_in_order(as_if_on_a_gpu):
    sources = [ic.png_encode(SCANS[0]), *(jp2(classic(scan, 12)) for scan in SCANS)]
    png, scans = jg.decode_batch(sources, decoder="cuda", layout="NCHW").groups
    np.testing.assert_array_equal(png.array[0, 0], SCANS[0])
    np.testing.assert_array_equal(scans.array[:, 0], SCANS)


def test_an_image_that_the_gpu_refuses_or_retypes_is_decoded_on_the_cpu(as_if_on_a_gpu):
    as_if_on_a_gpu.spoil = lambda images: [None, images[1], images[2].astype("u1")]
    batch = jg.decode_batch([ht(scan, 12) for scan in SCANS], decoder="cuda", strict=True)
    np.testing.assert_array_equal(batch.groups[0].array[..., 0], SCANS)


def test_an_image_that_both_decoders_refuse_costs_only_itself(as_if_on_a_gpu, monkeypatch):
    def refuse(*args, **options):
        raise RuntimeError("a damaged code-block")

    as_if_on_a_gpu.spoil = lambda images: [None, *images[1:]]
    monkeypatch.setattr(ic, "htj2k_decode", refuse)
    batch = quietly([ht(scan, 12) for scan in SCANS], decoder="cuda")
    assert [(e.index, e.kind) for e in batch.errors] == [(0, "invalid_stream")]
    np.testing.assert_array_equal(batch.groups[0].array[..., 0], SCANS[1:])


def test_a_failure_of_the_runtime_is_raised(as_if_on_a_gpu):
    def fail(images):
        raise RuntimeError("nvImageCodec failure: '#700'")

    as_if_on_a_gpu.spoil = fail
    with pytest.raises(jg.DecodeError, match="#700") as raised:
        jg.decode_batch([ht(SCANS[0])], decoder="cuda")
    assert (raised.value.kind, raised.value.backend) == ("cuda", "cuda")


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without an NVIDIA GPU")
def test_without_a_gpu(nvimgcodec):
    with pytest.raises(jg.DecodeError, match=r"error\[cuda\]: JAX has no CUDA device"):
        jg.decode_batch([ht(SCANS[0])], decoder="cuda")


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.nvimgcodec", None)
    with pytest.raises(ModuleNotFoundError, match="'cuda' extra"):
        jg.decode_batch([ht(SCANS[0])], decoder="cuda")
