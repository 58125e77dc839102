import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jax.sharding import PartitionSpec as P

from tests.checks.helpers import (
    KEY,
    clean,
    f32,
    flags,
    i32,
    on_shards,
    pair,
    u8,
)

KIND = "index_out_of_bounds"


@pair(KIND, index=15, axis=0, size=12, path="table")
def test_more_positions_than_rows(bug):
    return (lambda table: jnp.take(table, jnp.arange(16 if bug else 12), axis=0)), f32(12, 4)


@pair(KIND)
def test_flax_position_embedding(bug):
    embed = nn.Embed(8, 4)

    def positions(params):
        return embed.apply(params, jnp.broadcast_to(jnp.arange(8) + bug, (2, 8)))  # here

    return positions, jax.eval_shape(embed.init, KEY, i32(1))


@pair(KIND, index=-5)
def test_negative(bug):
    return (lambda x: x[-5 if bug else -4]), f32(4)


@pair(KIND, index=8)
def test_write_in_a_fori_loop(bug):
    def fill(x):
        return lax.fori_loop(0, 8 if bug else 7, lambda i, x: x.at[i + 1].set(x[i] * 2), x)  # here

    return fill, f32(8)


@pair(KIND, index=8)
def test_while_loop_that_runs_once_too_often(bug):
    def total(x):
        def body(carry):
            return carry[0] + 1, carry[1] + x[carry[0]]  # here

        return lax.while_loop(lambda c: c[0] <= 8 if bug else c[0] < 8, body, (0, 0.0))

    return total, f32(8)


@pair(KIND, index=11)
def test_last_window_runs_off_the_end(bug):
    def chunks(x):
        return lax.map(lambda i: lax.dynamic_slice_in_dim(x, i * 4, 4).sum(), jnp.arange(2 + bug))

    return jax.grad(lambda x: chunks(x).sum()), f32(10)


@pair(KIND, axis=1)
def test_second_of_two_index_arrays(bug):
    return (lambda x: x[jnp.arange(4), np.array([0, 1, 2, 3 if bug else -1])]), f32(4, 3)


@pair(KIND)
def test_under_vmap(bug):
    return (lambda x: jax.vmap(lambda i: x[2 * i + bug])(jnp.arange(4))), f32(7)


@pair(KIND)
def test_counting_down(bug):
    return (lambda x: lax.map(lambda t: x[len(x) - t - (not bug)], jnp.arange(len(x)))), f32(8)


@pair(KIND)
def test_randint_includes_no_upper_end(bug):
    return (lambda x, key: x[random.randint(key, (4,), 0, len(x) + bug)]), f32(8), KEY


@pair(KIND)
def test_scatter_without_a_mode(bug):
    def histogram(x):
        bins = jnp.zeros(4).at[jnp.arange(6)]
        return bins.add(x) if bug else bins.add(x, mode="drop")  # here

    return histogram, f32(6)


@pair(KIND)
def test_take_along_axis(bug):
    return (lambda x: jnp.take_along_axis(x, jnp.full((4, 1), 2 + bug), 1)), f32(4, 3)


@clean
def test_handled_ends():
    def shifted(x, ids):
        t = jnp.arange(8)
        inside = x[jnp.minimum(t + 1, 7)] + x[jnp.clip(t - 9, 0, 7)] + x[(t + 1) % 8] + x[t - 1]
        explicit = x.at[t + 1].get(mode="fill", fill_value=0) + jnp.take(x, t + 1, mode="clip")
        masked = (
            jnp.where(t + 1 < 8, x[t + 1], 0) + x[t + 1] * (t < 7) + x[jnp.where(t < 7, t + 1, 0)]
        )
        return (
            inside
            + explicit
            + masked
            + x[ids]
            + x[t + (7 - t)]
            + x[jnp.arange(99)[:8]]
            + x[(2 * t) // 2]
        )

    return shifted, f32(8), u8(8)


@clean
def test_a_cond_skips_the_last_read():
    def ahead(x):
        return lax.map(lambda t: lax.cond(t < 7, lambda: x[t + 1], lambda: 0.0), jnp.arange(8))

    return ahead, f32(8)


@clean
def test_functions_of_jax():
    def fn(x):
        return (
            jnp.roll(x, 9),
            jnp.repeat(x, jnp.arange(8), total_repeat_length=28),
            jnp.median(x),
            jnp.diag(x),
            jnp.interp(x, x, x),
            jnp.unique(x, size=9),
            jax.image.resize(x, (20,), "nearest"),
        )

    return fn, f32(8)


@pair(KIND)
def test_end_of_episode_flags_are_no_guard(bug):
    def targets(values, done):
        return lax.map(lambda t: jnp.where(done[t], 0, values[t + 1]), jnp.arange(8))  # here

    return targets, f32(8 if bug else 9), flags(8)


@pair(KIND)
def test_tiled_shuffled_and_reduced(bug):
    def read(x, key):
        return x[jnp.tile(random.permutation(key, jnp.arange(20) % (5 if bug else 4)), 2)]  # here

    return read, f32(4), KEY


@clean
def test_offsets_that_grow_unevenly():
    def triangle(x):
        return lax.scan(lambda start, row: (start + row, x[start]), 0, jnp.arange(1, 5))[1]

    return triangle, f32(7)


@pair(KIND, index=15)
def test_table_of_relative_positions(bug):
    def bias(table):
        i = jnp.arange(8)
        return table[i[:, None] - i + (8 if bug else 7)], table[i - i + 14]  # here

    return bias, f32(15)


@pair(KIND, index=100)
def test_evenly_spaced_timesteps(bug):
    def noise_levels(sigmas):
        return sigmas[jnp.linspace(0, 100, 10, endpoint=bug, dtype=int)[::-1]]  # here

    return noise_levels, f32(100)


@pair(KIND, index=7, size=4)
def test_global_labels_on_local_scores(bug):
    def positives(z):
        scores = z @ (z if bug else lax.all_gather(z, "data", tiled=True)).T
        return scores[jnp.arange(4), 4 * lax.axis_index("data") + jnp.arange(4)]  # here

    return on_shards(positives, P("data"), P("data")), f32(8, 3)


@clean
def test_two_reads_of_the_shard_index_agree():
    def first(x):
        return x[lax.axis_index("data") - lax.axis_index("data")][None]

    return on_shards(first, P("data"), P("data")), f32(2)


@pair(KIND, index=40)
def test_random_crop(bug):
    def crop(image, key):
        top, left = random.randint(key, (2,), 0, 10 if bug else 9)
        return lax.dynamic_slice(image, (top, left), (32, 32))  # here

    return crop, f32(40, 40), KEY


@clean
def test_indices_that_jaxs_functions_drop_by_contract():
    def fn(x):
        parents = jnp.array([-1, 0, 1, 9])
        return (
            jax.ops.segment_sum(x, parents, 4),
            jnp.tril_indices(4),
            jnp.bincount(parents, length=2),
        )

    return fn, f32(4)


@pair(KIND)
def test_a_read_that_nothing_uses(bug):
    return (lambda x: [x[9], x[0]][not bug]), f32(4)


@pair(KIND, index=8)
def test_a_winning_class_but_not_the_square_after_a_match(bug):
    return (lambda x, names: names[x.argmax()] if bug else x[x.argmax() + 1]), f32(9), f32(8)


@pair(KIND, index=5, size=4)
def test_one_index_that_is_too_large_for_several_arrays(bug):
    def nearest(distances, xs, ys):
        index = (distances if bug else distances[:4]).argmin()
        x = xs[index]  # here
        y = ys[index]
        return x, y

    return nearest, f32(6), f32(4), f32(4)
