import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax, random
from jax.sharding import PartitionSpec as P

from tests.checks.helpers import clean, f32, flags, i8, i16, i32, on_shards, pair, training, u8, u32

KIND = "integer_overflow"


@pair(KIND)
def test_brightness(bug):
    return (lambda image: jnp.clip((image if bug else image.astype(jnp.int32)) + 40, 0, 255)), u8(
        4, 4
    )


@pair(KIND)
def test_difference_of_frames(bug):
    def motion(frames):
        frames = frames if bug else frames.astype(jnp.int16)
        return jnp.abs(frames[1:] - frames[:-1]).mean()  # here

    return motion, u8(4, 8)


@pair(KIND)
def test_quantised_matmul(bug):
    def linear(x, w):
        q = jnp.clip(jnp.round(x * 127), -127, 127).astype(jnp.int8)
        return jnp.dot(q, w, preferred_element_type=None if bug else jnp.int32)  # here

    return linear, f32(4, 64), i8(64, 8)


@pair(KIND)
def test_energy_of_audio(bug):
    return (lambda x: jnp.mean((x if bug else x.astype(jnp.float32)) ** 2)), i16(64)


@pair(KIND)
def test_positions_in_a_narrow_dtype(bug):
    return (lambda keep: jnp.cumsum(keep.astype(jnp.int8 if bug else jnp.int16))), flags(512)


@pair(KIND)
def test_narrowing_cast(bug):
    return ((lambda: jnp.arange(300 if bug else 256).astype(jnp.uint8)),)


@pair(KIND, step=2**31 // 2**16 - 1, path="state['tokens']")
def test_token_counter(bug):
    def step(state, keep):
        return {"tokens": state["tokens"] + keep.sum()}  # here

    return step, {"tokens": i32() if bug else f32()}, flags(64, 1024)


@pair(KIND, step=32767)
def test_narrow_step_counter(bug):
    return (lambda w, count: (w - 1, count + 1)), f32(4), i16() if bug else i32()


@pair(KIND, step=46341)
def test_square_of_the_count_of_an_optax_schedule(bug):
    def schedule(count):
        return 1 / (1 + (count if bug else count.astype(jnp.float32)) ** 2)  # here

    return training(jnp.sum, optax.sgd(schedule), f32(4))


@pair(KIND, step=2148, declared={"state": "step"})
def test_step_as_a_plain_argument(bug):
    return (lambda step: (step if bug else step.astype(jnp.float32)) * 1_000_000 / 1e9), i32()


@pair(KIND)
def test_counter_advanced_in_a_scan(bug):
    def epoch(seen, xs):
        return lax.scan(lambda seen, x: (seen + (x.size if bug else 1), None), seen, xs)[0]  # here

    return epoch, i32(), f32(100, 64, 8)


@pair(KIND)
def test_flat_index(bug):
    def offsets():
        return jnp.arange(70_000 if bug else 30_000)[:, None] * 50_000 + jnp.arange(8)  # here

    return (offsets,)


@pair(KIND)
def test_carry_of_a_long_loop(bug):
    return ((lambda: lax.fori_loop(0, 5000 if bug else 1000, lambda _, n: n + 2**20, 0)),)


@clean
def test_hashes():
    def step(state, ids):
        count = state["count"].astype(jnp.uint32)
        mixed = (count * np.uint32(0x9E3779B9)) ^ (ids.astype(jnp.uint32) * 31 + 7)
        seed = random.key(state["count"] * 100_003)
        return (
            {"count": state["count"] + 1, "lcg": state["lcg"] * 1664525 + 1013904223},
            mixed,
            random.key_data(seed),
        )

    return step, {"count": i32(), "lcg": u32()}, i32(4)


@clean
def test_counters_that_are_small_reduced_or_reset():
    def step(s):
        full = s["window"] == 3
        return {
            "examples": s["examples"] + 128,
            "cursor": (s["cursor"] + 2**20) % 2**26,
            "window": jnp.where(full, 0, s["window"] + 1).astype(jnp.int8),
        }

    return step, {"examples": i32(), "cursor": i32(), "window": i8()}


@clean
def test_narrow_arithmetic_that_fits():
    def fn(a, b, mask, labels):
        distance = jnp.where(a > b, a - b, b - a), jnp.maximum(a, b) - jnp.minimum(a, b)
        return 255 - a, a // 2 + b // 2, (a >> 4) * 16, a * mask, labels + 1, a.sum(), distance

    return fn, u8(4), u8(4), u8(4), u8(4)


@pair(KIND, step=2**31 // 4096)
def test_offset_into_a_data_set(bug):
    def offset(state):
        start = state["step"] * 4096 % 1_000_000 if bug else state["step"] % 244 * 4096  # here
        return {"step": state["step"] + 1}, start

    return offset, {"step": i32()}


@pair(KIND)
def test_crossed_features(bug):
    buckets = 100_000 if bug else 10_000
    return (lambda a, b: a % buckets * buckets + b % buckets), i32(4), i32(4)


@pair(KIND)
def test_confusion_matrix(bug):
    def confusion(labels, guesses):
        return jnp.zeros((4, 4), jnp.uint8).at[labels, guesses].add(1)  # here

    return confusion, *[i32(4096 if bug else 1024)] * 2


@pair(KIND)
def test_segment_sizes(bug):
    def sizes(ids):
        return jax.ops.segment_sum(jnp.ones_like(ids, jnp.int8 if bug else jnp.int16), ids, 4)

    return sizes, i32(1024)


@pair(KIND)
def test_histogram_filled_by_a_loop(bug):
    def histogram(ids):
        zeros = jnp.zeros(4, jnp.uint8 if bug else jnp.int16)
        return lax.scan(lambda bins, i: (bins.at[i].add(1), None), zeros, ids)[0]  # here

    return histogram, i32(2048)


@pair(KIND, step=2**15 * 2 - 2, path="state['usage']")
def test_usage_of_a_codebook(bug):
    def step(state, codes):
        return {"usage": state["usage"].at[codes].add(1)}  # here

    return step, {"usage": i16(512) if bug else i32(512)}, i32(256)


@clean
def test_a_move_on_a_board():
    def play(state, column):
        return {"heights": state["heights"].at[column].add(1)}

    return jax.vmap(play), {"heights": i8(64, 7)}, i32(64)


@pair(KIND)
def test_two_ids_packed_into_one(bug):
    return (lambda high, low: high << (32 if bug else 16) | low), i32(4), i32(4)


@pair(KIND)
def test_bytes_joined_before_they_are_widened(bug):
    return (lambda high, low: ((high if bug else high.astype(int)) << 8) + low), u8(4), u8(4)


@pair(KIND)
def test_one_bit_for_each_square(bug):
    return ((lambda: 1 << jnp.arange(64 if bug else 32)),)


@pair(KIND, step=2**11, declared={"state": "step"})
def test_counter_that_is_shifted(bug):
    return (lambda step: step << (20 if bug else 8)), i32()


@clean
def test_flags_summed_into_a_word():
    return (lambda bits: (bits.astype("uint32") << jnp.arange(32, dtype="uint32")).sum()), flags(32)


@clean
def test_shifts_that_pack_extend_and_rotate():
    return (lambda a, b, c: (a << 4 | a & 15, b << 4 >> 4, c << 7 | c >> 25)), u8(4), i8(4), u32(4)


@pair(KIND, step=2**31 // 2**16 - 1)
def test_tokens_summed_over_the_shards(bug):
    def step(state, keep):
        return {"tokens": state["tokens"] + lax.psum(keep.sum(), "data")}  # here

    state = {"tokens": i32() if bug else f32()}
    return on_shards(step, (P(), P("data")), P()), state, flags(64, 1024)


@pair(KIND, step=2148, path="t")
def test_integer_that_a_training_step_is_given(bug):
    def step(w, t):
        tokens = (t if bug else t.astype(jnp.float32)) * 1_000_000  # here
        return w - jnp.minimum(tokens / 1e9, 1) * jax.grad(jnp.sum)(w)

    return step, f32(4), i32()


@pair(KIND)
def test_a_power_is_judged_by_its_result(bug):
    return (lambda depth: 2 ** jnp.clip(depth, 0, 40 if bug else 10)), i32()


@clean
def test_an_environment_with_narrow_state():
    def move(state):
        left, time = state["left"] - state["demand"], state["time"] + 1
        return state | {"left": left, "time": time}, time >= 100

    return move, {"left": i16(4), "demand": i16(4), "time": i16()}


@pair(KIND, severity="note")
def test_int8_arguments_may_be_spins(bug):
    return (lambda rows, columns: (rows if bug else rows.astype(float)) + columns), i8(4), i8(4)


@pair(KIND, severity="warning")
def test_a_residual_sum_of_quantised_numbers(bug):
    def residual(x, skip):
        q = jnp.clip(jnp.round(x), -127, 127).astype(jnp.int8)
        return (q if bug else q.astype(jnp.int32)) + skip  # here

    return residual, f32(4), i8(4)


@pair(KIND)
def test_an_unsigned_difference_that_is_read_as_signed(bug):
    def left_of(key):
        left = random.randint(key, (2,), 0, 9, jnp.uint32) - 2  # here
        return left.astype(float if bug else jnp.int32)

    return left_of, u32(2)
