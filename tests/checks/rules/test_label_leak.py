from unittest import mock

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training import common_utils
from jax import lax, random
from jax.sharding import PartitionSpec as P

from jaxguard.checks._rules.geometry import label_leak
from tests.checks.helpers import KEY, alarms, clean, f32, flags, i32, on_shards, pair, training

KIND = "label_leak"
B, T, D, V = 2, 8, 4, 11
xent = optax.softmax_cross_entropy_with_integer_labels


def attend(h, mask=None):
    scores = h @ h.mT
    return jax.nn.softmax(scores if mask is None else jnp.where(mask, scores, -1e9)) @ h


def causal(h, k=0):
    return attend(h, jnp.tri(h.shape[-2], k=k, dtype=bool))


def model(mix, table, ids):
    h = table[ids]
    return (h + mix(h)) @ table.T


def leaks(loss, *batch):
    found = alarms(jax.grad(loss), f32(V, D), *(batch or [i32(B, T + 1)]))
    return [finding for finding in found if finding.kind == KIND]


def next_token(mix):
    return lambda table, tokens: xent(model(mix, table, tokens[:, :-1]), tokens[:, 1:]).mean()


@pair(KIND, message="the prediction at [0, 0] reads its own label, tokens[0, 1]")
def test_mask_that_is_off_by_one(bug):
    def loss(table, tokens):
        h = table[tokens[:, :-1]]
        h += causal(h)
        scores = jnp.where(jnp.tri(T, k=int(bug), dtype=bool), h @ h.mT, -jnp.inf)
        weights = jax.nn.softmax(scores)  # here
        return xent(causal(h + weights @ h) @ table.T, tokens[:, 1:]).mean()

    return jax.grad(loss), f32(V, D), i32(B, T + 1)


def test_the_finding_is_the_same_in_a_whole_step():
    step = training(next_token(attend), optax.adam(1e-3), f32(V, D), i32(B, T + 1))
    (finding,) = alarms(*step)
    assert "batch[0][0, 1]" in finding.message
    assert "j <= i" in finding.help


def added(h, bias):
    return jax.nn.softmax(h @ h.mT + bias) @ h


def renormalised(h, bug):
    weights = jax.nn.softmax(h @ h.mT) * jnp.tri(T)
    return (weights if bug else weights / weights.sum(-1, keepdims=True)) @ h


def convolved(h, padding, kernel=1.0):
    kernel = jnp.ones((3, D, D)) * kernel
    return lax.conv_general_dilated(h, kernel, (1,), [padding], None, None, ("NWC", "WIO", "NWC"))


def recurrent(h, reverse):
    def cell(state, x):
        return (jnp.tanh(state + x),) * 2

    return lax.scan(cell, jnp.zeros((B, D)), h.swapaxes(0, 1), reverse=reverse)[1].swapaxes(0, 1)


def counted(h, ahead):
    def cell(i, carry):
        state, out = carry
        state = jnp.tanh(state + h[:, jnp.minimum(i + ahead, T - 1)])
        return state, out.at[:, i].set(state)

    return lax.fori_loop(0, T, cell, (jnp.zeros((B, D)), jnp.zeros_like(h)))[1]


def in_blocks(h, bug):
    blocks = h.reshape(B, 2, T // 2, D)
    return (attend if bug else causal)(blocks).reshape(h.shape)


def pooled(h, bug):
    coarse = jnp.repeat(h.reshape(B, -1, 2, D).mean(2), 2, axis=1)
    return coarse if bug else jnp.pad(coarse, ((0, 0), (1, 0), (0, 0)))[:, :-1]


def stacked(h, diagonals):
    layer = jax.checkpoint(lambda h, k: (h + attend(h, AT - AT[:, None] <= k), None))
    return lax.scan(layer, h, np.array(diagonals))[0]


def talking_heads(h, k):
    scores = jnp.where(jnp.tri(T, k=k, dtype=bool), jnp.einsum("bqh,bkh->bhqk", h, h), -1e9)
    return jnp.einsum("bhqk,bkh->bqh", jax.nn.softmax(scores), h)


def fused(h, **options):
    heads = h.reshape(B, T, 2, -1)
    return jax.nn.dot_product_attention(heads, heads, heads, **options).reshape(h.shape)


def dropped(h, k):
    weights = jax.nn.softmax(jnp.where(jnp.tri(T, k=k, dtype=bool), h @ h.mT, -1e9))
    return jnp.where(random.bernoulli(random.key(0), 0.9, weights.shape), weights / 0.9, 0) @ h


AT = np.arange(T)
MIXERS = {
    "no mask": lambda h, bug: attend(h) if bug else causal(h),
    "transposed": lambda h, bug: attend(h, (jnp.triu if bug else jnp.tril)(jnp.ones((T, T)))),
    "numpy mask": lambda h, bug: attend(h, np.tri(T, k=bug, dtype=bool)),
    "additive": lambda h, bug: added(h, -1e4 * (1 - jnp.tri(T, k=int(bug)))),
    "additive, infinite": lambda h, bug: added(h, jnp.triu(jnp.full((T, T), -jnp.inf), 1 + bug)),
    "logarithm": lambda h, bug: added(h, jnp.log(jnp.tri(T, k=int(bug)))),
    "flags added": lambda h, bug: added(h, jnp.tri(T) if bug else (jnp.tri(T) - 1) * 1e9),
    "scores multiplied": lambda h, bug: jax.nn.softmax(h @ h.mT * jnp.tri(T)) @ h if bug else h,
    "masked after the softmax": renormalised,
    "linear": lambda h, bug: jnp.tril(h @ h.mT, int(bug)) @ h,
    "window": lambda h, bug: attend(h, (abs(AT[:, None] - AT) < 3) & (bug | (AT[:, None] >= AT))),
    "positions counted": lambda h, bug: attend(h, jnp.ones(T).cumsum()[:, None] + bug > AT),
    "heads first": lambda h, bug: talking_heads(h, int(bug)),
    "fused": lambda h, bug: fused(h, is_causal=not bug),
    "dropout": lambda h, bug: dropped(h, int(bug)),
    "blocks": in_blocks,
    "one layer of a stack": lambda h, bug: stacked(h, [0, 0, 0, 0, int(bug), 0]),
    "convolution": lambda h, bug: convolved(h, (1, 1) if bug else (2, 0)),
    "masked kernel": lambda h, bug: convolved(h, (1, 1), (np.arange(3) < 2 + bug)[:, None, None]),
    "pooling": pooled,
    "mean": lambda h, bug: h - h.mean(1 if bug else 2, keepdims=True),
    "norm": lambda h, bug: h * lax.rsqrt((h * h).mean((1, 2) if bug else 2, keepdims=True) + 1),
    "norm after a convolution": lambda h, bug: jax.nn.standardize(convolved(h, (2, 0)), 2 - bug),
    "cumulative": lambda h, bug: lax.cumsum(h, 1, reverse=bug),
    "total less the rest": lambda h, bug: (
        h.sum(1, keepdims=True) - (0 if bug else h[:, ::-1].cumsum(1)[:, ::-1])
    ),
    "scan": recurrent,
    "associative": lambda h, bug: lax.associative_scan(jnp.add, h, reverse=bug, axis=1),
    "counter": lambda h, bug: counted(h, int(bug)),
    "token shift": lambda h, bug: jnp.roll(h, -1 if bug else 1, 1).at[:, -1 if bug else 0].set(0),
}


@pytest.mark.parametrize("mixer", MIXERS)
def test_each_way_to_mix_positions(mixer):
    mix = MIXERS[mixer]
    assert len(leaks(next_token(lambda h: mix(h, True)))) == 1
    assert not leaks(next_token(lambda h: mix(h, False)))


def hot(labels):
    return jax.nn.one_hot(labels, V)


def rolled(predict, tokens):
    return xent(predict(tokens), jnp.roll(tokens, -1, 1)) * (jnp.arange(T + 1) < T)


def flattened(predict, tokens):
    logp = jax.nn.log_softmax(predict(tokens[:, :-1])).reshape(-1, V)
    return -logp[jnp.arange(B * T), tokens[:, 1:].ravel()]


LOSSES = {
    "logits cut": lambda predict, x: xent(predict(x)[:, :-1], x[:, 1:]),
    "rolled": rolled,
    "flattened": flattened,
    "inputs delayed": lambda predict, x: xent(predict(jnp.pad(x, ((0, 0), (1, 0)))[:, :-1]), x),
    "one-hot": lambda predict, x: optax.softmax_cross_entropy(predict(x[:, :-1]), hot(x[:, 1:])),
    "smoothed": lambda predict, x: optax.softmax_cross_entropy(
        predict(x[:, :-1]), optax.smooth_labels(hot(x[:, 1:]), 0.1)
    ),
    "Flax's one-hot": lambda predict, x: optax.softmax_cross_entropy(
        predict(x[:, :-1]), common_utils.onehot(x[:, 1:], V, 0.9, 0.01)
    ),
    "rows of an identity": lambda predict, x: optax.softmax_cross_entropy(
        predict(x[:, :-1]), jnp.eye(V)[x[:, 1:]]
    ),
    "einsum": lambda predict, x: jnp.einsum(
        "btv,btv->bt", jax.nn.log_softmax(predict(x[:, :-1])), hot(x[:, 1:])
    ),
    "padding ignored": lambda predict, x: xent(predict(x[:, :-1]), x[:, 1:]) * (x[:, 1:] != 0),
    "mapped": lambda predict, x: jax.vmap(jax.vmap(lambda row, y: jax.nn.log_softmax(row)[y]))(
        predict(x[:, :-1]), x[:, 1:]
    ),
}


@pytest.mark.parametrize("spelling", LOSSES)
def test_each_way_to_score(spelling):
    def loss(mix):
        return lambda table, x: LOSSES[spelling](lambda ids: model(mix, table, ids), x).mean()

    assert len(leaks(loss(attend))) == 1
    assert not leaks(loss(causal))


@pair(KIND)
def test_labels_that_are_not_shifted(bug):
    def loss(table, tokens):
        logits = model(lambda h: added(h, -1e9 * (1 - jnp.tri(T))), table, tokens)
        logits, labels = (logits, tokens) if bug else (logits[:, :-1], tokens[:, 1:])
        return xent(logits, labels).mean()  # here

    return jax.grad(loss), f32(V, D), i32(B, T)


@pair(KIND)
def test_inputs_and_labels_that_are_swapped(bug):
    def loss(table, tokens):
        inputs, labels = (tokens[:, :-1], tokens[:, 1:])[:: -1 if bug else 1]
        return xent(model(causal, table, inputs), labels).mean()  # here

    return jax.grad(loss), f32(V, D), i32(B, T + 1)


@pair(KIND)
def test_loss_inside_a_reversed_scan(bug):
    def loss(table, tokens):
        def cell(state, pair):
            state = jnp.tanh(state + table[pair[0]])
            return state, xent(state @ table.T, pair[1])

        pairs = tokens[:-1], tokens[1:]
        return lax.scan(cell, jnp.zeros((B, D)), pairs, reverse=bug)[1].mean()  # here

    return jax.grad(loss), f32(V, D), i32(T + 1, B)


@pair(KIND)
def test_padding_that_is_read_from_the_tokens(bug):
    def loss(table, tokens):
        mask = (tokens != 0)[:, None] & (bug | jnp.tri(T, dtype=bool))
        delayed = jnp.pad(tokens, ((0, 0), (1, 0)))[:, :-1]
        return xent(model(lambda h: attend(h, mask), table, delayed), tokens).mean()

    return jax.grad(loss), f32(V, D), i32(B, T)


@pair(KIND)
def test_padding_mask_in_place_of_the_causal_one(bug):
    def loss(table, tokens, valid):
        mask = valid[:, None, :-1] & (bug | jnp.tri(T, dtype=bool))
        logits = model(lambda h: attend(h, mask), table, tokens[:, :-1])
        return xent(logits, tokens[:, 1:]).sum(where=valid[:, 1:])

    return jax.grad(loss), f32(V, D), i32(B, T + 1), flags(B, T + 1)


@pair(KIND)
def test_prefix_that_is_scored(bug):
    def loss(table, tokens):
        mask = jnp.tri(T, dtype=bool) | (jnp.arange(T) < 3)
        losses = xent(model(lambda h: attend(h, mask), table, tokens[:, :-1]), tokens[:, 1:])
        return losses[:, 1 if bug else 2 :].mean() + (losses[:, 0].mean() if bug else 0)

    return jax.grad(loss), f32(V, D), i32(B, T + 1)


@pair(KIND)
def test_forecast_of_floats(bug):
    def loss(w, series):
        h = convolved(series[:, :-1] @ w, (1, 1) if bug else (2, 0))
        return optax.huber_loss(h @ w.T, series[:, 1:]).mean()

    return jax.grad(loss), f32(3, D), f32(B, T + 1, 3)


@pair(KIND)
def test_microbatches_on_a_mesh(bug):
    def shard(table, tokens):
        gradient = jax.grad(next_token(lambda h: causal(h, int(bug))))
        return lax.map(lambda rows: gradient(table, rows), tokens.reshape(2, -1, T + 1)).sum(0)

    return on_shards(shard, (P(), P("data")), P()), f32(V, D), i32(8, T + 1)


@pair(KIND)
def test_positions_that_are_split_over_a_mesh(bug):
    def mix(h):
        whole = lax.all_gather(h, "data", axis=1, tiled=True)
        rows = lax.axis_index("data") * h.shape[1] + jnp.arange(h.shape[1])
        seen = jnp.arange(whole.shape[1]) <= rows[:, None] + bug
        return jax.nn.softmax(jnp.where(seen, h @ whole.mT, -1e9)) @ whole

    by_time = P(None, "data")
    return jax.grad(next_token(on_shards(mix, by_time, by_time))), f32(V, D), i32(B, 33)


@clean
def test_classifier_whose_examples_are_split_over_a_mesh():
    def loss(w, x, labels):
        is_counted = lax.axis_index("data") + jnp.arange(len(x)) > 0
        logits = x @ w
        return lax.psum(jnp.where(is_counted, xent(logits, labels), 0).sum(), "data")

    sharded = on_shards(loss, (P(), P("data"), P("data")), P())
    return jax.grad(sharded), f32(D, V), f32(64, D), i32(64)


STACKED, SPLIT = dict(params=0), dict(params=True, dropout=True)  # noqa: C408


@pair(KIND)
def test_flax_attention_scanned_and_rematerialised(bug):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, h, mask):
            attention = nn.MultiHeadAttention(2, dropout_rate=0.1, deterministic=False)
            return h + attention(nn.LayerNorm()(h), mask=mask), None  # here

    stack = nn.scan(
        nn.remat(Block), variable_axes=STACKED, split_rngs=SPLIT, in_axes=nn.broadcast, length=6
    )()

    def loss(params, tokens, key):
        ids = tokens[:, :-1]
        mask = nn.make_attention_mask(ids > 0, ids > 0)
        mask = nn.combine_masks(mask, None if bug else nn.make_causal_mask(ids))
        h, _ = stack.apply(params[0], params[1][ids], mask, rngs=key)
        return xent(h @ params[1].T, tokens[:, 1:]).mean()

    params = jax.eval_shape(stack.init, KEY, f32(B, T, D), f32(B, 1, T, T)), f32(V, D)
    return jax.grad(loss), params, i32(B, T + 1), KEY


@pair(KIND)
def test_equinox_attention(bug):
    def loss(layers, tokens):
        attention, table = layers

        def predict(ids):
            h = table[ids]
            mask = jnp.tri(T, dtype=bool)
            return attention(h, h, h, mask=mask.T if bug else mask) @ table.T  # here

        return xent(jax.vmap(predict)(tokens[:, :-1]), tokens[:, 1:]).mean()

    layers = eqx.nn.MultiheadAttention(2, D, key=random.key(0)), jnp.ones((V, D))
    return eqx.filter_grad(loss), layers, jnp.ones((B, T + 1), int)


def test_a_long_context_is_checked_from_shapes():
    def deep(h, k):
        for layer in range(4):
            h += causal(h, k if layer == 2 else 0)
        return h

    assert leaks(next_token(lambda h: deep(h, 1)), i32(B, 32_769))
    assert not leaks(next_token(lambda h: deep(h, 0)), i32(B, 32_769))


def masked_with_shifted_labels(table, tokens, key):
    hidden = random.bernoulli(key, 0.3, tokens.shape)
    h = jnp.where(hidden[..., None], table[0], table[tokens])
    return xent(attend(h)[:, :-1] @ table.T, tokens[:, 1:]).sum(where=hidden[:, 1:])


def noised_frames(table, frames, key):
    noisy = frames[:, 1:] + random.normal(key, (B, T, D))
    h = attend(noisy @ table[:D] + frames[:, :-1])[:, :T]
    return jnp.square(h - frames[:, 1:]).mean()


def sentence_autoencoder(table, tokens):
    embedded = table[tokens]
    h = causal(embedded[:, :-1] + embedded.mean(1, keepdims=True))
    return xent(h @ table.T, tokens[:, 1:]).mean()


def separate_encoder(table, tokens):
    code = table[tokens].mean(1, keepdims=True)
    return xent(model(lambda h: causal(h + code), table, tokens)[:, :-1], tokens[:, 1:]).mean()


def sentence_vae(table, tokens, key):
    def mix(h):
        return causal(h + (h.mean(1, keepdims=True) + random.normal(key, (B, 1, D))))

    return next_token(mix)(table, tokens)


def prefix_with_weights_as_data(table, tokens, weights):
    mask = jnp.tri(T, dtype=bool) | (jnp.arange(T) < 3)
    logits = model(lambda h: attend(h, mask), table, tokens[:, :-1])
    return jnp.sum(xent(logits, tokens[:, 1:]) * weights)


def heads_mixed_after_the_softmax(h):
    scores = jnp.where(jnp.tri(T)[..., None], jnp.einsum("bqh,bkh->bqkh", h, h), -1e9)
    return jnp.einsum("bqkh,bkh->bqh", jax.nn.softmax(scores, 2) @ jnp.ones((D, D)), h)


def with_data(mix):
    return lambda table, tokens, data: next_token(lambda h: mix(h, data))(table, tokens)


TOKENS = i32(B, T + 1)
RIGHT = {
    "token autoencoder": (lambda table, x: xent(model(attend, table, x), x).mean(), TOKENS),
    "no mixing": (lambda table, x: xent(model(jnp.tanh, table, x), x).mean(), TOKENS),
    "leave one out": (
        lambda table, x: xent((table[x].cumsum(1) - table[x]) @ table.T, x).mean(),
        TOKENS,
    ),
    "masked": (masked_with_shifted_labels, TOKENS, KEY),
    "diffusion": (noised_frames, f32(B, T + 1, D), KEY),
    "sentence autoencoder": (sentence_autoencoder, TOKENS),
    "separate encoder": (separate_encoder, TOKENS),
    "sentence VAE": (sentence_vae, TOKENS, KEY),
    "prefix, weights as data": (prefix_with_weights_as_data, TOKENS, f32(B, T)),
    "mask as data": (with_data(attend), TOKENS, flags(T, T)),
    "bias as data": (with_data(added), TOKENS, f32(T, T)),
    "adjacency as data": (with_data(lambda h, a: a @ h), TOKENS, f32(T, T)),
    "prefix as data": (
        with_data(lambda h, n: attend(h, jnp.tri(T, dtype=bool) | (jnp.arange(T) < n))),
        TOKENS,
        i32(),
    ),
    "talking heads": (next_token(heads_mixed_after_the_softmax), TOKENS),
    "global maximum": (next_token(lambda h: jnp.exp(h - h.max()).cumsum(1)), TOKENS),
}


def vae_with_a_learned_scale(table, tokens, key):
    def mix(h):
        code = h.mean(1, keepdims=True)
        return causal(h + (code + jnp.exp(code) * random.normal(key, code.shape)))

    return next_token(mix)(table, tokens)


def forecast_from_an_autoencoder(table, series):
    z = attend(series @ table[:D])
    return jnp.square(z[:, :-1] @ table[:D] - series[:, 1:]).mean() + jnp.square(z - series).mean()


def autoencoder_without_its_warm_up(table, series):
    decoded = convolved(series @ table[:D], (2, 2))[:, :T]
    return jnp.square(decoded[:, 2:] - series[:, 2:]).mean()


def both_directions(table, tokens):
    forward, backward = (recurrent(table[tokens], reverse) @ table.T for reverse in (False, True))
    return (xent(forward[:, :-1], tokens[:, 1:]) + xent(backward[:, 1:], tokens[:, :-1])).mean()


RIGHT |= {
    "VAE with a learned scale": (vae_with_a_learned_scale, TOKENS, KEY),
    "forecast from an autoencoder": (forecast_from_an_autoencoder, f32(B, T, D)),
    "autoencoder without its warm-up": (autoencoder_without_its_warm_up, f32(B, T, D)),
    "both directions": (both_directions, TOKENS),
}


def decays(h):
    total = lax.cumsum(h[..., 0], 1, reverse=True)
    return (jnp.exp(total[:, None] - total[:, :, None]) * jnp.tri(T)) @ h


def softmax_over_time(h):
    weights = jax.nn.softmax(h, 1)
    return (weights * h).cumsum(1) / weights.cumsum(1)


def triangle(h):
    return jnp.tril(h @ h.mT)


CAUSAL = {
    "differences of sums": decays,
    "a divisor that cancels": softmax_over_time,
    "a mild fill": lambda h: added(h, -50 * (1 - jnp.tri(T))),
    "a scattered fill": lambda h: (
        jax.nn.softmax((h @ h.mT).at[:, *np.triu_indices(T, 1)].add(-1e9)) @ h
    ),
    "a mask in an einsum": lambda h: jnp.einsum("bqk,qk->bqk", h @ h.mT, jnp.tri(T)) @ h,
    "a product of triangles": lambda h: (lambda a: a @ a @ h)(triangle(h)),
    "a triangle from a loop": lambda h: lax.fori_loop(0, 2, lambda _, a: 2 * a, triangle(h)) @ h,
    "flipped twice": lambda h: recurrent(h[:, ::-1], True)[:, ::-1],
}
RIGHT |= {name: (next_token(mix), TOKENS) for name, mix in CAUSAL.items()}


@pytest.mark.parametrize("name", RIGHT)
def test_what_is_meant_or_unknown_is_left_alone(name):
    assert not leaks(*RIGHT[name])


@clean
def test_mask_kept_among_the_parameters():
    def loss(params, tokens):
        table, mask = params
        return next_token(lambda h: attend(h, mask == 1) + lax.stop_gradient(mask) @ h)(
            table, tokens
        )

    return training(loss, optax.adamw(1e-3), (f32(V, D), f32(T, T)), TOKENS)


def test_few_turns_of_a_python_loop_over_time_are_followed():
    def loss(w, tokens):
        h, total = jnp.zeros((2, 8)), 0
        for t in range(40):
            h = jnp.tanh(h @ w + w[tokens[:, t]])
            total += optax.softmax_cross_entropy_with_integer_labels(h @ w.T, tokens[:, t + 1])
        return total.sum()

    with mock.patch.object(label_leak, "Dependence", wraps=label_leak.Dependence) as follow:
        assert not alarms(loss, f32(8, 8), i32(2, 41))
    assert 1 < follow.call_count < 10
