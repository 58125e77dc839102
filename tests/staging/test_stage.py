import array
import math
import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as hnp

import jaxguard as jg
from jaxguard.staging import _transfer

OFTEN = 12  # Enough calls for a small shape to take the compiled way.


class Producer:
    """Speaks DLPack and nothing else."""

    def __init__(self, data):
        self.data = data

    def __dlpack__(self, **options):
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.data.__dlpack_device__()


def refusal(tree, *args, **options):
    with pytest.raises(jg.DecodeError) as raised:
        jg.stage(tree, *args, **options)
    return raised.value


def assert_same(staged, expected):
    assert isinstance(staged, jax.Array)
    np.testing.assert_array_equal(np.asarray(staged), expected, strict=True)


def test_a_wrapped_id_is_refused_with_leaf_value_and_remedy():
    error = pickle.loads(pickle.dumps(refusal({"x": np.ones(2), "id": np.array([1, 2**32 + 5])})))
    assert (error.kind, error.path) == ("unsupported_dtype", "batch['id']")
    assert (error.dtype, error.value) == (np.int64, 2**32 + 5)
    assert str(error) == (
        "error[unsupported_dtype]: batch['id']: the int64 value 4294967301 does not fit int32: "
        "it would become 5\n"
        "  help: turn on 64-bit types with jax.config.update('jax_enable_x64', True), or subtract "
        "an offset; if the loss is meant, cast it yourself with `astype('int32')`"
    )


INTEGER_TYPES = st.sampled_from(["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
FLOAT_TYPES = st.sampled_from(["f2", "f4", "f8"])


def near_powers_of_two(dtype):
    limits = (np.iinfo if dtype.kind in "iu" else np.finfo)(dtype)
    numbers = st.builds(
        lambda sign, power, offset: sign * 2**power + offset,
        st.sampled_from([1, -1]),
        st.sampled_from([0, 7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64]),
        st.integers(-1, 1),
    )
    return numbers.map(lambda n: dtype.type(min(max(n, int(limits.min)), int(limits.max))))


@st.composite
def leaves(draw, types):
    dtype = np.dtype(draw(types))
    values = draw(st.lists(near_powers_of_two(dtype) | hnp.from_dtype(dtype), max_size=3))
    return np.array(values, dtype).astype(dtype.newbyteorder(draw(st.sampled_from("<>"))))


def cast_and_changed(leaf, target):
    """Python compares an int with a float exactly."""
    with np.errstate(all="ignore"):
        cast = leaf.astype(target)
    pairs = zip(leaf.tolist(), cast.tolist(), strict=True)
    return cast, [(a, b) for a, b in pairs if a != b and (a == a or b == b)]


@settings(max_examples=400)
@given(
    leaves(INTEGER_TYPES | FLOAT_TYPES), INTEGER_TYPES | FLOAT_TYPES | st.sampled_from(["?", "c8"])
)
def test_exact_staging_succeeds_just_when_every_value_survives(leaf, target):
    cast, changed = cast_and_changed(leaf, target)
    with jax.enable_x64(True):
        if changed:
            assert refusal(leaf, dtype=target, exact=True).kind == "unsupported_dtype"
        else:
            assert_same(jg.stage(leaf, dtype=target, exact=True), cast)


@settings(max_examples=200)
@given(leaves(st.just("f8")))
def test_float64_rounds_unless_it_overflows_or_is_whole(leaf):
    cast, changed = cast_and_changed(leaf, "f4")
    whole = all(value.is_integer() for value in leaf.tolist() if math.isfinite(value))
    if any(math.isinf(after) for _, after in changed) or (changed and whole):
        assert refusal(leaf).dtype == np.float64
    else:
        assert_same(jg.stage(leaf), cast)


@pytest.mark.parametrize(
    ("leaf", "options", "words"),
    [
        (np.array([1.7e9 + 1, np.nan]), {}, "whole numbers"),
        (np.array([0.5, 1e39]), {}, "overflows float32"),
        (np.array([0.5 + 1e39j]), {}, "overflows float32"),
        (np.array([0.1]), {"exact": True}, "no exact equal"),
        (np.array([-(2**31) - 1]), {}, "does not fit int32"),
        (np.array([2**32], np.uint64), {}, "does not fit uint32"),
        (2**32 + 5, {}, "does not fit int32"),
        (np.int64(2**32 + 5), {}, "does not fit int32"),
        (2**70, {}, "no type for object"),
        (np.array([0.5, 7e4], "f4"), {"dtype": "f2"}, "overflows float16"),
        (np.array([0.5, 500]), {"dtype": jnp.float8_e4m3fn}, "overflows"),
        (np.array([0.5, 9]), {"dtype": jnp.float4_e2m1fn}, "overflows"),
        (np.array([4095], "u2"), {"dtype": jnp.bfloat16}, "no exact equal"),
        (np.array([8]), {"dtype": jnp.int4}, "int4"),
        (np.array([1e5], jnp.bfloat16), {"dtype": "f2"}, "overflows"),
        (np.array([1]), {"dtype": "i8"}, "jax_enable_x64"),
        (np.array([1j]), {"dtype": "f4"}, "imaginary"),
        (np.array(["2020-01-01"], "M8[ns]"), {}, "subtract a start"),
        (np.array([5], "m8[s]"), {}, "subtract a start"),
        (np.zeros(2, "i4,f4"), {}, "no type"),
        (np.ma.array([1, 2], mask=[0, 1]), {}, "mask"),
        ("cat.png", {}, "leave it on the host with `passthrough`"),
        (object(), {}, "no array"),
    ],
)
def test_refusals(leaf, options, words):
    error = refusal(
        [np.zeros(1, "i1"), leaf], dtype=[None, options.get("dtype")], exact="exact" in options
    )
    assert (error.kind, error.path) == ("unsupported_dtype", "batch[1]")
    assert words in str(error)


@pytest.mark.parametrize("shape", [(300_000,), (3, 100_000), (1000, 300)])
def test_every_block_of_a_large_leaf_is_checked(shape):
    ids = np.arange(300_000).reshape(shape)
    assert_same(jg.stage(ids.T), ids.T.astype("i4"))
    ids.flat[-1] = 2**40 + 1
    assert (
        refusal(ids).value == refusal(ids.T).value == refusal(ids.astype("f8")).value == 2**40 + 1
    )
    measured = ids.astype("f8")
    measured.flat[0] = 0.5
    assert_same(jg.stage(measured), measured.astype("f4"))


def test_64_bits_stay_where_jax_has_them():
    with jax.enable_x64(True):
        for _ in range(OFTEN):
            assert_same(jg.stage(np.array([2**32 + 5])), np.array([2**32 + 5]))


def test_buffers_producers_byte_orders_and_strides():
    grid = np.arange(24, dtype="u2").reshape(4, 6)
    bfloat = jax.device_put(grid.astype(jnp.bfloat16), jax.devices("cpu")[0])
    pairs = [
        (grid.astype(">u2"), grid),
        (grid[::-1, ::2], grid[::-1, ::2]),
        (np.broadcast_to(grid[0], (3, 6)), grid[[0, 0, 0]]),
        (np.frombuffer(b"\0" + grid.tobytes(), "u2", offset=1), grid.ravel()),
        (memoryview(grid.astype(">u2")), grid),
        (array.array("q", [1, 2]), np.array([1, 2], "i4")),
        (b"ab", np.array([97, 98], "u1")),
        (Producer(grid.astype("i8").T), grid.T.astype("i4")),
        (Producer(bfloat), np.asarray(bfloat)),
        (np.zeros((0, 3)), np.zeros((0, 3), "f4")),
        (np.longdouble(0.5), np.float32(0.5)),
    ]
    for _ in range(OFTEN):
        for leaf, expected in pairs:
            assert_same(jg.stage(leaf), expected)
    assert refusal(Producer(np.array([2**32 + 5]))).value == 2**32 + 5


def test_pytorch_tensors():
    torch = pytest.importorskip("torch")
    grid = torch.arange(6.0).reshape(2, 3)
    expected = grid.numpy()
    assert_same(jg.stage(grid.T.long()), expected.T.astype("i4"))
    assert_same(jg.stage(grid.clone().requires_grad_()), expected)
    assert_same(jg.stage(grid.bfloat16()[:, ::2]), expected[:, ::2].astype(jnp.bfloat16))
    assert_same(jg.stage((grid * 1j).conj().imag), -expected)
    assert refusal(torch.tensor([2**32 + 5])).value == 2**32 + 5


def test_numbers_stay_weak_and_device_arrays_stay_as_they_are():
    key, ones = jax.random.key(0), jnp.ones(3)
    staged = jg.stage({"rate": 0.5, "key": key, "ones": ones, "nothing": None})
    assert staged["rate"].weak_type
    assert staged["key"] == key
    assert staged["ones"].unsafe_buffer_pointer() == ones.unsafe_buffer_pointer()
    assert refusal(jnp.array([300]), dtype="u1").value == 300


@pytest.mark.parametrize("size", [16, 1 << 14, 1 << 20])
@pytest.mark.parametrize("wrap", [np.asarray, memoryview, Producer])
def test_later_writes_never_reach_the_result(size, wrap):
    # Aligned, so JAX would share it.
    buffer = _transfer.allocate((1 << 20,), np.dtype("f4"))[:size]
    staged = []
    for value in range(OFTEN):
        buffer[:] = value
        staged.append(jg.stage(wrap(buffer)))
    buffer[:] = -1
    assert [set(np.asarray(x)[:: size // 16]) for x in staged] == [{v} for v in range(OFTEN)]


@pytest.mark.parametrize(
    "context",
    [jax.disable_jit, lambda: jax.debug_nans(True), lambda: jax.transfer_guard("disallow")],
)
def test_a_recurring_shape_is_staged_alike_under_jaxs_debugging_modes(context):
    with context():
        staged = [jg.stage(np.array([np.nan], "f4")) for _ in range(OFTEN)]
    assert_same(staged[-1], np.array([np.nan], "f4"))


def test_a_spec_is_held_against_the_staged_batch():
    spec = {"x": jg.spec("batch 4"), "y": jg.spec("batch", "int32"), "extra": None}
    batch = {"x": np.ones((3, 4)), "y": np.arange(3), "extra": [1, 2]}
    assert jg.stage(batch, spec=spec)["y"].shape == (3,)
    error = refusal(batch | {"x": np.ones((3, 4), "u2"), "y": np.arange(2)}, spec=spec)
    assert [(f.kind, f.path) for f in error.findings] == [
        ("sample_type_mismatch", "batch['x']"),
        ("sample_type_mismatch", "batch['y']"),
    ]
    assert refusal(np.ones(3), spec=jax.ShapeDtypeStruct((4,), "f4")).kind == "sample_type_mismatch"


def test_sizes_are_computed_before_anything_is_allocated():
    batch = {"a": np.zeros(1 << 20, "u1"), "b": np.broadcast_to(np.int64(0), (1 << 25, 1 << 25))}
    tracemalloc.start()
    try:
        error = refusal(batch)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (error.kind, error.path) == ("size_overflow", "batch['b']")
    assert peak < 1 << 20


def test_a_failed_allocation():
    error = refusal(np.broadcast_to(np.uint8(0), (1 << 30, 1 << 30)), max_bytes=1 << 62)
    assert error.kind == "infrastructure"
    assert isinstance(error.__cause__, MemoryError)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes", "infrastructure"),
        ("INTERNAL: failed to enqueue async memcpy: CUDA_ERROR_ILLEGAL_ADDRESS", "cuda"),
        ("INTERNAL: MTLCommandBufferErrorDomain code 2", "metal"),
        ("UNAVAILABLE: the link is down", "accelerator_interop"),
    ],
)
def test_a_failed_transfer_is_classified_and_keeps_its_cause(text, kind, monkeypatch):
    cause, device = jax.errors.JaxRuntimeError(text), jax.devices("cpu")[0]

    def fail(*_):
        raise cause

    monkeypatch.setattr(jax, "device_put", fail)
    error = refusal({"x": np.ones(3)}, device)
    assert (error.kind, error.backend, error.path) == (kind, "cpu", "batch['x']")
    assert text in error.message
    assert error.__cause__ is cause


def test_a_producer_that_will_not_export():
    error = refusal(Producer(np.zeros(2, ">f4")))
    assert (error.kind, error.backend) == ("accelerator_interop", "dlpack")


def test_misuse_is_named():
    batch = {"x": np.ones(4)}
    with pytest.raises(TypeError, match="max_bytes must be a number"):
        jg.stage(batch, max_bytes=None)
    with pytest.raises(TypeError, match=r"sharding, must be a Sharding.*float32"):
        jg.stage(batch, np.float32)
    with pytest.raises(ValueError, match="`dtype` does not have the structure"):
        jg.stage(batch, dtype={"y": "f4"})
    with pytest.raises(ValueError, match=r"needs jax\.set_mesh"):
        jg.stage(batch, jax.P("data"))
    with pytest.raises(TypeError, match="inside jit"):
        jax.jit(jg.stage)(batch)


@pytest.mark.parametrize("step", [1, -3])
@pytest.mark.parametrize("place", [3, 100_002, -1])
@pytest.mark.parametrize(
    ("usual", "odd", "source", "wanted"),
    [
        (0.5, -1e39, "f8", None),
        (7, 2**31, ">i8", None),
        (-100, -(2**31) - 1, "i8", None),
        (7, -1, "i1", "u4"),
    ],
)
def test_one_lost_value_is_found_wherever_it_lies(usual, odd, source, wanted, place, step):
    data = np.full(600_000, usual, source)[::step]
    data[place] = odd
    with pytest.raises(jg.DecodeError) as caught:
        jg.stage(data, dtype=wanted)
    assert caught.value.value == odd


def test_x64_is_not_advised_where_it_would_not_help():
    with pytest.raises(jg.DecodeError) as caught:
        jg.stage(np.array([300]), dtype="u1")
    assert caught.value.help.startswith("ask for a wider dtype")


def test_a_bare_string_is_no_spec():
    with pytest.raises(TypeError, match=r"write `jaxguard.spec\('batch'\)`"):
        jg.stage(np.ones(3), spec="batch")
