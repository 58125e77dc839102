import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

from tests.checks.helpers import KEY, alarms, assert_clean, clean, f32, i32, pair

KIND = "scrambled_axes"
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def states_by_step(w, x):
    def cell(h, drive):
        h = jnp.tanh(h @ w + drive)
        return h, h

    return lax.scan(cell, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[1]


def convolve(x, kernel, stride=1):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", dimension_numbers=numbers)


def attention(fault, time, heads, width):
    def layer(w, x):
        q = x @ w
        if fault == "split":
            q = q.reshape(2, heads, time, width)
        else:
            q = q.reshape(2, time, heads, width).swapaxes(1, 2)
        out = (q @ q.mT) @ q
        return x + (out if fault == "merge" else out.swapaxes(1, 2)).reshape(x.shape) @ w

    return layer, f32(heads * width, heads * width), f32(2, time, heads * width)


@pytest.mark.parametrize("sizes", [(7, 2, 5), (8, 4, 4), (4, 4, 4), (4, 8, 2), (2, 2, 2)])
def test_heads_at_any_sizes(sizes):
    assert_clean(*attention(None, *sizes))
    for fault in ("split", "merge"):
        assert [finding.kind for finding in alarms(*attention(fault, *sizes))] == [KIND]


def test_the_finding_tells_the_path():
    def loss(w, views, labels):
        logits = views.reshape(12, 5) @ w
        tiled = jnp.tile(labels, 3)
        return cross_entropy(logits, tiled).mean()

    (finding,) = alarms(loss, f32(5, 2), f32(4, 3, 5), i32(4))
    start = loss.__code__.co_firstlineno
    assert finding.source.line == start + 2
    assert "(3 copies, 4 along axis 0 of labels)" in finding.message
    met, merged = finding.notes
    assert f":{start + 3} " in met
    assert "(4 along axis 0 of views, 3 along axis 1 of views)" in met
    assert f":{start + 1} " in merged
    assert "jnp.repeat" in finding.help


@pair(KIND)
def test_heads_split_and_merged_alike_with_no_transpose(bug):
    def layer(w, x):
        q = x @ w
        q = q.reshape(2, 6, 4) if bug else q.reshape(6, 2, 4).swapaxes(0, 1)  # here
        out = (q @ q.mT) @ q
        return x + (out if bug else out.swapaxes(0, 1)).reshape(6, 8)

    return layer, f32(8, 8), f32(6, 8)


@pair(KIND)
def test_steps_of_a_scan_reshaped_to_meet_labels(bug):
    def loss(w, x, labels):
        h = states_by_step(w, x)
        h = h.reshape(4, 8, 3) if bug else h.swapaxes(0, 1)  # here
        return cross_entropy(h, labels).mean()

    return jax.grad(loss), f32(3, 3), f32(4, 8, 3), i32(4, 8)


@pair(KIND)
def test_as_many_steps_as_examples(bug):
    def layer(w, x):
        h = states_by_step(w, x @ w)
        return x + (h.reshape(x.shape) if bug else h.swapaxes(0, 1))

    return layer, f32(3, 3), f32(4, 4, 3)


@pair(KIND)
def test_equal_sizes_flattened_in_two_orders(bug):
    def loss(table, tokens):
        logits = (table[tokens[:, :-1].T] @ table.T).reshape(16, 5)
        labels = (tokens[:, 1:] if bug else tokens[:, 1:].T).reshape(16)  # here
        return -jax.nn.log_softmax(logits)[jnp.arange(16), labels].mean()

    return loss, f32(5, 3), i32(4, 5)


@pair(KIND)
def test_equal_sizes_split_in_the_other_order(bug):
    def layer(w, x):
        h = (x.reshape(16, 3) @ w).reshape(4, 4, 3)  # here
        return x + (h.swapaxes(0, 1) if bug else h)

    return layer, f32(3, 3), f32(4, 4, 3)


@pair(KIND)
def test_samples_tiled_and_then_grouped_by_example(bug):
    def loss(w, x, y):
        out = jnp.tile(x, (8, 1)) @ w
        out = out.reshape(4, 8).mean(1) if bug else out.reshape(8, 4).mean(0)  # here
        return jnp.mean((out - y) ** 2)

    return loss, f32(3), f32(4, 3), f32(4)


@pair(KIND)
def test_concatenated_views_with_repeated_labels_under_vmap(bug):
    def loss(w, first, second, labels):
        labels = jnp.repeat(labels, 2) if bug else jnp.concatenate([labels, labels])  # here
        return cross_entropy(jnp.concatenate([first, second]) @ w, labels).mean()

    return jax.vmap(loss, (None, 0, 0, 0)), f32(3, 4), f32(2, 5, 3), f32(2, 5, 3), i32(2, 5)


@pair(KIND)
def test_baseline_of_each_group(bug):
    def advantages(rewards):
        means = rewards.reshape(3, 4).mean(1)
        means = jnp.tile(means, 4) if bug else jnp.repeat(means, 4)  # here
        return rewards - means

    return advantages, f32(12)


@pair(KIND)
def test_one_shuffle_of_rows_in_two_orders(bug):
    def minibatches(observations, returns, order):
        returns = (returns.T if bug else returns).reshape(24)  # here
        return observations.reshape(24, 3)[order].reshape(4, 6, 3), returns[order].reshape(4, 6)

    return minibatches, f32(6, 4, 3), f32(6, 4), i32(24)


@pair(KIND)
def test_windows_put_back_with_no_transpose(bug):
    def layer(w, x):
        h = x.reshape(2, 2, 2, 2, 3).swapaxes(1, 2).reshape(4, 4, 3) @ w
        h = h.reshape(2, 2, 2, 2, 3)
        h = (h if bug else h.swapaxes(1, 2)).reshape(4, 4, 3)  # here
        return x + h

    return layer, f32(3, 3), f32(4, 4, 3)


@pair(KIND)
def test_pixel_shuffle_with_no_transpose(bug):
    def loss(kernel, small, large):
        h = convolve(small, kernel).reshape(1, 4, 4, 2, 2, 3)
        h = (h if bug else h.swapaxes(2, 3)).reshape(large.shape)  # here
        return jnp.mean((h - large) ** 2)

    return loss, f32(3, 3, 3, 12), f32(1, 4, 4, 3), f32(1, 8, 8, 3)


@pair(KIND)
def test_channels_first_reshaped_for_a_convolution(bug):
    def layer(kernel, x):
        x = x.reshape(2, 8, 8, 3) if bug else x.transpose(0, 2, 3, 1)  # here
        return convolve(x, kernel)

    return layer, f32(3, 3, 3, 5), f32(2, 3, 8, 8)


@pair(KIND)
def test_tied_embedding_reshaped(bug):
    def logits(table, tokens):
        return table[tokens] @ (table.reshape(4, 16) if bug else table.T)  # here

    return logits, f32(16, 4), i32(2, 5)


@pair(KIND)
def test_rotary_angles_in_pairs_for_a_rotation_by_halves(bug):
    def rotate(w, x):
        q, angles = x @ w, jnp.arange(5.0)[:, None] * jnp.arange(4.0)
        angles = jnp.repeat(angles, 2, -1) if bug else jnp.tile(angles, 2)  # here
        first, second = jnp.split(q, 2, -1)
        return q * jnp.cos(angles) + jnp.concatenate([-second, first], -1) * jnp.sin(angles)

    return rotate, f32(3, 8), f32(5, 3)


@pair(KIND)
def test_segments_of_a_scatter(bug):
    def totals(x):
        ids = jnp.tile(jnp.arange(4), 3) if bug else jnp.repeat(jnp.arange(4), 3)  # here
        return jax.ops.segment_sum(x.reshape(12), ids, 4)

    return totals, f32(4, 3)


@pair(KIND)
def test_channels_first_logits_flattened_to_pixels(bug):
    def loss(w, images, classes):
        logits = jnp.einsum("bdhw,dc->bchw", images, w)
        logits = (logits if bug else jnp.moveaxis(logits, 1, -1)).reshape(-1, 3)  # here
        return cross_entropy(logits, classes.reshape(-1)).mean()

    return loss, f32(5, 3), f32(2, 5, 4, 4), i32(2, 4, 4)


@pair(KIND)
def test_copies_keep_their_order_beside_noise(bug):
    def penalty(w, x, key):
        noise = jax.random.normal(key, (6, 4, 3)).reshape(24, 3)
        many = jnp.tile(x, (4, 1)) if bug else jnp.repeat(x, 4, 0)
        return ((many + noise) @ w).reshape(6, 4).max(1) - x @ w

    return penalty, f32(3), f32(6, 3), KEY


@pair(KIND, severity="note")
def test_separate_square_arguments_are_a_note(bug):
    def loss(w, x, actions, gains):
        logits = x.swapaxes(0, 1).reshape(16, 3) @ w
        gains = (gains if bug else gains.T).reshape(16)  # here
        return cross_entropy(logits, actions.T.reshape(16)) * gains

    return loss, f32(3, 2), f32(4, 4, 3), i32(4, 4), f32(4, 4)


@pair(KIND)
def test_environments_known_only_by_their_keys(bug):
    def advantages(w, key):
        draw = jax.vmap(lambda each: jax.random.normal(each, (3,)))
        world = draw(jax.random.split(key, 4))
        rewards = jnp.stack([world[:, 0], world[:, 1]]).reshape(8)
        states = jnp.repeat(world, 2, 0) if bug else jnp.tile(world, (2, 1))  # here
        return rewards - states @ w

    return advantages, f32(3), KEY


@pair(KIND)
def test_arrays_of_several_ranks_placed_together(bug):
    def error(views, y):
        views, y = jax.device_put((views, y))
        y = jnp.tile(y, 3) if bug else jnp.repeat(y, 3)  # here
        return views.reshape(12) - y

    return error, f32(4, 3), f32(4)


@clean
def test_anchors_and_groups_of_channels_at_sizes_that_coincide():
    def heads(w, scales, x, classes):
        h = x @ w
        groups = jnp.moveaxis(h, -1, 1).reshape(3, 2, 16) * scales[:, None]
        return cross_entropy(h.reshape(3, 8, 4), classes), groups

    return heads, f32(5, 8), f32(2), f32(3, 2, 2, 5), i32(3, 8)


@clean
def test_all_pairs_and_their_transpose():
    def layer(w, nodes, edges):
        ends = [jnp.repeat(nodes, 4, 0), jnp.tile(nodes, (4, 1)), edges.reshape(16, 3)]
        pairs = (jnp.concatenate(ends, -1) @ w).reshape(4, 4, 3)
        return nodes + (pairs + pairs.swapaxes(0, 1) + edges * nodes[:, None]).sum(1)

    return layer, f32(9, 3), f32(4, 3), f32(4, 4, 3)


@clean
def test_relative_attention_skews_on_purpose():
    def scores(w, x, near, far):
        q = x @ w
        padded = jnp.pad(q @ near.T, ((0, 0), (1, 0))).reshape(6, 5)[1:]
        unpadded = lax.dynamic_slice((q @ far.T).reshape(10, 5), (1, 0), (9, 5))
        return q @ q.T + padded + unpadded.reshape(5, 9)[:, :5]

    return scores, f32(3, 3), f32(5, 3), f32(5, 3), f32(10, 3)


@clean
def test_stacked_frames_and_blocks_whose_sizes_look_swapped():
    def loss(w, table, bias, frames, labels):
        stacked = (frames.reshape(4, 4, 8) + table) @ w
        blocks = frames.reshape(8, 4, 4)
        out = (blocks @ blocks.mT + bias) @ blocks
        return cross_entropy(stacked, labels).mean() + (out.reshape(frames.shape) * frames).sum()

    return loss, f32(8, 3), f32(4, 8), f32(4, 4), f32(4, 8, 4), i32(4, 4)


@clean
def test_groups_of_tokens_for_experts():
    def layer(router, experts, x):
        groups = x.reshape(7, 5, 3)
        gates = groups @ router
        out = jnp.einsum("egm,emn->egn", jnp.einsum("gse,gsm->egm", gates, groups), experts)
        return x + jnp.einsum("gse,egm->gsm", gates, out).reshape(x.shape)

    return layer, f32(3, 2), f32(2, 3, 3), f32(5, 7, 3)


@clean
def test_noise_and_learned_heads_have_no_order():
    def layer(queries, keys, x, key):
        x += jax.random.normal(key, (7, 5)).reshape(5, 7)
        q = jnp.einsum("td,dgs->tgs", x, queries).reshape(5, 6)
        return q * jnp.tile(x @ keys, 3)

    return layer, f32(7, 2, 3), f32(7, 2), f32(5, 7), KEY


@clean
def test_scans_of_an_image_by_rows_and_by_columns():
    def layer(w, x):
        both = jnp.stack([x.reshape(15, 2), x.swapaxes(0, 1).reshape(15, 2)]) @ w
        by_rows, by_columns = jnp.cumsum(both, 1)
        return x + by_rows.reshape(3, 5, 2) + by_columns.reshape(5, 3, 2).swapaxes(0, 1)

    return layer, f32(2, 2), f32(3, 5, 2)


@clean
def test_channel_shuffle_and_kronecker_sums():
    def mix(x, small, large):
        shuffled = x.reshape(5, 2, 3).swapaxes(1, 2).reshape(5, 6)
        return x + shuffled, jnp.kron(small, large) + jnp.kron(large, small)

    return mix, f32(5, 6), f32(2, 2), f32(4, 4)


@clean
def test_upsampling_meets_a_skip_of_two_joined_halves():
    def unet(kernel, top, bottom):
        x = convolve(jnp.concatenate([top, bottom], 1), kernel)
        small = convolve(x, kernel, 2) + x.reshape(1, 4, 2, 2, 2, 3).mean((2, 4))
        return x + jnp.repeat(jnp.repeat(small, 2, 1), 2, 2)

    return unet, f32(3, 3, 3, 3), f32(1, 4, 4, 3), f32(1, 4, 4, 3)


@pair(KIND)
def test_samples_of_each_example_are_pooled_across_examples(bug):
    def loss(w, x):
        repeated = jnp.repeat(x, 5, 0)
        scores = -((jnp.tanh(repeated @ w) - repeated) ** 2).sum(-1)
        grouped = scores.reshape(5, 3).T if bug else scores.reshape(3, 5)  # here
        return -jax.nn.logsumexp(grouped, 1).mean()

    return jax.grad(loss), f32(8, 8), f32(3, 8)


@pair(KIND)
def test_crops_are_averaged_across_images(bug):
    def predict(w, crops):
        logits = jnp.tanh(crops.reshape(15, 8) @ w)
        grouped = logits.reshape(5, 3, 4) if bug else logits.reshape(3, 5, 4).swapaxes(0, 1)  # here
        return grouped.mean(0)

    return predict, f32(8, 4), f32(3, 5, 8)


@clean
def test_minibatches_that_happen_to_have_the_sizes_of_the_rollout():
    def normalised(advantages):
        minibatches = advantages.reshape(-1).reshape(4, 16)
        return minibatches - minibatches.mean(1, keepdims=True)

    return normalised, f32(16, 4)


@pair(KIND)
def test_patches_without_their_transpose(bug):
    def embed(w, images):
        grid = images.reshape(2, 8, 4, 8, 4, 3)
        patches = (grid if bug else grid.swapaxes(2, 3)).reshape(2, 64, 48)  # here
        return patches @ w

    return embed, f32(48, 5), f32(2, 32, 32, 3)


@pair(KIND)
def test_patches_that_are_put_back_without_their_transpose(bug):
    def loss(w, tokens, images):
        grid = (tokens @ w).reshape(2, 8, 8, 4, 4, 3)
        drawn = (grid if bug else grid.swapaxes(2, 3)).reshape(images.shape)  # here
        return jnp.mean((drawn - images) ** 2)

    return jax.grad(loss), f32(5, 48), f32(2, 64, 5), f32(2, 32, 32, 3)


@clean
def test_pieces_that_are_merged_with_their_neighbours():
    return lambda w, x: x.reshape(2, 8, 4, 8, 4).reshape(16, 32, 4) @ w, f32(4, 5), f32(2, 32, 32)


@pair(KIND)
def test_inputs_in_blocks_and_labels_in_strides(bug):
    def loss(w, x, y):
        labels = y.reshape(3, 4).T if bug else y.reshape(4, 3)
        errors = jax.lax.map(lambda part: part[0] @ w - part[1], (x.reshape(4, 3, 8), labels))
        return jnp.mean(errors**2)

    return loss, f32(8), f32(12, 8), f32(12)


@clean
def test_ghost_batches_that_happen_to_have_the_sizes_of_the_batch():
    def normalised(w, x):
        ghosts = (x.reshape(8, 5) @ w).reshape(4, 2, 3)
        return ghosts - ghosts.mean(1, keepdims=True)

    return normalised, f32(5, 3), f32(2, 4, 5)


@clean
def test_rows_that_are_cut_for_devices_and_again_for_microbatches():
    return lambda x: x.reshape(2, 3, 4, 5).reshape(3, 8, 5), f32(24, 5)
