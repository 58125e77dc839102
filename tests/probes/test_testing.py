"""`jaxguard.testing`. A line that must be named ends in a comment with the name of its fault."""

import functools
import linecache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxguard.testing import assert_causal, assert_ignores, assert_independent, assert_matches

RNG = np.random.default_rng(0)
T, HEADS, WIDTH = 6, 2, 8


def normal(*shape):
    return (RNG.normal(size=shape) / np.sqrt(shape[-1])).astype("f")


X, W = 3 * normal(4, T, WIDTH), normal(WIDTH, WIDTH)
LAYERS = {name: normal(2, WIDTH, WIDTH) for name in "qkvo"}
LAYER = {name: stacked[0] for name, stacked in LAYERS.items()}


def fails_at(fault, assertion, *args, **options):
    with pytest.raises(AssertionError) as caught:
        assertion(*args, **options)
    source = caught.value.source
    comment = linecache.getline(source.file, source.line).partition("# ")[2]
    assert fault in comment.split(), str(caught.value)
    return caught.value


def original(p, x):
    """A block of attention on one sequence."""
    h = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
    q, k, v = ((h @ p[name]).reshape(T, HEADS, -1) for name in "qkv")
    scores = jnp.einsum("thd,shd->hts", q, k) / 2
    weights = jax.nn.softmax(jnp.where(np.tril(np.ones((T, T), bool)), scores, -jnp.inf))
    mixed = jnp.einsum("hts,shd->thd", weights, v).reshape(T, -1)
    return x + jax.nn.gelu(mixed @ p["o"], approximate=False)


def port(p, x, fault=None):
    """The same in other words: fused weights, heads first, an early scale and another mask."""

    def heads(y):
        if fault == "reshape":
            return y.reshape(HEADS, T, -1)  # reshape
        return y.reshape(T, HEADS, -1).swapaxes(0, 1)

    centred = x - x.mean(-1, keepdims=True)
    variance = (centred**2).mean(-1, keepdims=True)
    h = centred * lax.rsqrt(variance + (1e-2 if fault == "epsilon" else 1e-5))  # epsilon
    q, k, v = map(heads, jnp.split(h @ jnp.concatenate([p[name] for name in "qkv"], 1), 3, 1))
    q = q * (WIDTH if fault == "scale" else WIDTH // HEADS) ** -0.5  # scale
    mask = jnp.arange(T)[:, None] + (fault == "mask") >= jnp.arange(T)  # mask
    scores = jnp.where(mask, q @ k.swapaxes(1, 2), -1e9)
    weights = jax.nn.softmax(scores, axis=1 if fault == "axis" else 2)  # axis
    mixed = (weights @ v).swapaxes(0, 1).reshape(T, -1)
    mixed = lax.stop_gradient(mixed) if fault == "stop" else mixed  # stop
    out = p["o"].T if fault == "transpose" else p["o"]  # transpose
    projected = mixed @ out
    return x + jax.nn.gelu(projected, approximate=fault == "gelu")  # gelu


def test_a_right_port_matches():
    assert_matches(port, original, LAYER, X[0])


@pytest.mark.parametrize(
    "fault", ["epsilon", "reshape", "scale", "mask", "axis", "stop", "transpose", "gelu"]
)
def test_the_line_of_a_port_that_departs(fault):
    fails_at(fault, assert_matches, functools.partial(port, fault=fault), original, LAYER, X[0])


def test_scanned_layers_against_unrolled_ones():
    def scanned(layers, x):
        return lax.scan(lambda x, p: (port(p, x, "gelu"), None), x, layers)[0]

    def unrolled(layers, x):
        for number in range(2):
            x = original({name: stacked[number] for name, stacked in layers.items()}, x)
        return x

    assert "in loop turn 0" in str(
        fails_at("gelu", assert_matches, scanned, unrolled, LAYERS, X[0])
    )


def attend(p, x):
    positions = jnp.arange(T)[:, None]
    q, k = (jnp.sin(positions + 1.0) * (x @ p[name]) for name in "qk")
    return jax.nn.softmax(jnp.where(positions >= positions.T, q @ k.T, -jnp.inf)) @ (x @ p["v"])


def decode(p, x, fault=None):
    def step(cache, token):
        (keys, values, at), turn = cache, jnp.sin(cache[2] + 1.0)
        q = turn * (token @ p["q"])
        k = (jnp.sin(1.0) if fault == "position" else turn) * (token @ p["k"])  # position
        keys, values = keys.at[at].set(k), values.at[at].set(token @ p["v"])
        is_seen = jnp.arange(T) < (jnp.maximum(at, 1) if fault == "seen" else at + 1)  # seen
        scores = jnp.where(is_seen, keys @ q, -1e30)
        return (keys, values, at + 1), jax.nn.softmax(scores) @ values

    return lax.scan(step, (jnp.zeros_like(x), jnp.zeros_like(x), 0), x)[1]


def test_cached_decoding_against_the_full_pass():
    assert_matches(decode, attend, LAYER, X[0])
    for fault in ("position", "seen"):
        fails_at(fault, assert_matches, functools.partial(decode, fault=fault), attend, LAYER, X[0])


def one_device(w, x):
    return w - 0.1 * jax.grad(lambda w: jnp.mean(jnp.tanh(x @ w) ** 2))(w)


def sharded(fault):
    def step(w, x):
        grads = jax.grad(lambda w: jnp.mean(jnp.tanh(x @ w) ** 2))(w)
        if fault != "missing":
            grads = (lax.psum if fault == "sum" else lax.pmean)(grads, "data")  # sum
        return w - 0.1 * grads  # missing

    mesh = jax.sharding.Mesh(jax.devices()[:2], "data")
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P()}
    return jax.jit(jax.shard_map(step, mesh=mesh, **specs, check_vma=False), donate_argnums=0)


def test_a_sharded_step_against_one_device():
    w = jnp.asarray(W)
    assert_matches(sharded(None), one_device, w, X)
    for fault in ("sum", "missing"):
        fails_at(fault, assert_matches, sharded(fault), one_device, w, X)
    assert not w.is_deleted()


@jax.custom_vjp
def soft(x):
    return jnp.tanh(x)


def soft_backward(y, cotangent):
    return (cotangent * (2 - y),)  # rule


soft.defvjp(lambda x: (jnp.tanh(x),) * 2, soft_backward)


def test_a_wrong_derivative_rule_and_the_switch_for_gradients():
    def fn(w, x):
        return soft(x @ w).sum(-1)  # call

    def reference(w, x):
        return jnp.tanh(x @ w).sum(-1)

    # JAX 0.10 keeps no frame of a backward rule, so the call is all that can be named.
    line = "call" if jax.__version_info__ < (0, 11) else "rule"
    error = fails_at(line, assert_matches, fn, reference, W, X)
    assert error.message.startswith("the gradient of w[") and error.path == "w"
    assert_matches(fn, reference, W, X, gradients=False)
    fails_at("call", assert_matches, fn, lambda w, x: np.tanh(x @ w).sum(-1), W, X)


def test_a_wrong_scale_is_blamed_though_the_reference_scales_earlier():
    def fn(w, x):
        scores = x @ w
        scores = scores / 4  # scale
        return jnp.tanh(scores)

    error = fails_at("scale", assert_matches, fn, lambda w, x: jnp.tanh(x / 2 @ w), W, X)
    assert "0.5 times the reference's" in str(error)


def test_a_bias_of_zeros_that_a_port_leaves_out():
    def fn(b, x):  # whole
        return jnp.tanh(x)

    error = fails_at("whole", assert_matches, fn, lambda b, x: jnp.tanh(x + b), 0 * W[0], X)
    assert "no result of the function is computed from that argument" in str(error)


def test_a_reference_in_numpy():
    def reference(w, x):
        hidden = np.maximum(x @ w, 0)
        spread = hidden.std(axis=0, ddof=1)
        return hidden / (spread + 1)

    def fn(w, x, ddof=1):
        hidden = jax.nn.relu(x @ w)
        spread = jnp.sqrt(hidden.var(axis=0, ddof=ddof) + 1e-20)  # ddof
        return hidden / (spread + 1)

    assert_matches(fn, reference, W, X[0])
    fails_at("ddof", assert_matches, functools.partial(fn, ddof=0), reference, W, X[0])


def test_rounding_is_no_mismatch_unless_the_tolerance_says_so():
    def narrow(w, x):
        return jnp.tanh(x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16))

    def wide(w, x):
        return jnp.tanh(x @ w)

    assert_matches(narrow, wide, W, X)
    with pytest.raises(AssertionError, match="it is rounding"):
        assert_matches(narrow, wide, W, X, rtol=1e-5, atol=1e-5)
    # The gradient of the shift is zero in theory, and rounding in practice.
    assert_matches(
        lambda x, shift: jax.nn.softmax(x + shift),
        lambda x, shift: jnp.exp(x + shift) / jnp.exp(x + shift).sum(-1, keepdims=True),
        X,
        0.3,
    )


def test_a_while_loop_is_differentiated_forwards():
    def cube(x, hold=lambda x: x):
        return lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * hold(x)), (0, 1.0))[1]

    assert_matches(cube, lambda x: x**3, 1.5)
    with pytest.raises(AssertionError, match="the derivative of result is"):
        assert_matches(lambda x: cube(x, lambda x: (x + lax.stop_gradient(x)) / 2), cube, 1.5)


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda x: x.sum(0), r"has the shape \(8,\), not \(8, 8\)"),
        (lambda x: (x, x), r"returns result\[0\], result\[1\], and the reference result"),
        (lambda x: 4 * x, "all of it is 4 times the reference's"),
        (jnp.sqrt, "is nan"),
    ],
)
def test_what_the_message_says(fn, words):
    with pytest.raises(AssertionError, match=words):
        assert_matches(fn, lambda x: x, W)


def test_causal_attention_and_a_mask_that_is_off_by_one():
    assert_causal(functools.partial(port, LAYER), X[0], axis=0)
    with pytest.raises(AssertionError, match=r"result\[0, \d\] moves by .* only x\[1\] changes"):
        assert_causal(lambda x: port(LAYER, x, "mask"), X[0], axis=0)


def test_a_leak_between_two_tokens_behind_weights_of_zeros():
    table, zeros, tokens = (
        normal(9, WIDTH),
        jnp.zeros((WIDTH, WIDTH)),
        RNG.integers(9, size=(2, 40)),
    )

    def fn(tokens, source=22):
        x = jnp.asarray(table)[tokens]
        leaked = x.at[:, 21].add(x[:, source])  # leak
        return x + leaked @ zeros

    assert_causal(functools.partial(fn, source=20), tokens, axis=-1)
    assert "only tokens[:, 22] changes" in str(fails_at("leak", assert_causal, fn, tokens, axis=-1))


def test_the_rounding_of_an_fft_is_no_leak():
    def convolve(x):
        spectrum = jnp.fft.rfft(x, 2 * T, axis=1) * jnp.fft.rfft(W[:T], 2 * T, axis=0)
        return jnp.fft.irfft(spectrum, axis=1)[:, :T].T

    assert_causal(convolve, X, axis=1, out_axis=1)


def test_examples_that_mix():
    def fn(batch, axis=-1):
        hidden = batch["x"] @ W + batch["shift"][:, None, None]
        largest = hidden.max(axis, keepdims=True)  # mix
        return hidden - largest

    batch = {"x": X, "shift": np.arange(4.0)}
    assert_independent(fn, batch, axis=0)
    fails_at("mix", assert_independent, functools.partial(fn, axis=None), batch, axis=0)


def test_padding_that_is_read():
    is_real = np.arange(T) < np.array([[6], [4], [2], [5]])

    def pooled(x, where=is_real[..., None]):
        mean = x.mean(1, keepdims=True, where=where)  # pad
        return jnp.where(is_real[..., None], jnp.tanh(x - mean), 0).sum(1)

    assert_ignores(pooled, X, where=~is_real)
    fails_at("pad", assert_ignores, functools.partial(pooled, where=None), X, where=~is_real)


@pytest.mark.parametrize(
    ("assertion", "words"),
    [
        (lambda: assert_causal(lambda x: x * jnp.nan, X, axis=1), "no result moves"),
        (lambda: assert_causal(lambda x: x.T, X, axis=0), "out_axis="),
        (lambda: assert_causal(jnp.sum, X, axis=0), "no axis 0"),
        (lambda: assert_independent(jnp.sin, X[:1]), "at least 2 entries"),
        (lambda: assert_ignores(jnp.sin, X, where=np.zeros(4, bool)), "false everywhere"),
        (lambda: assert_ignores(jnp.sin, X, where=np.ones(5, bool)), r"the shape \(5,\)"),
        (lambda: assert_ignores(jnp.sin, W, where=W[0] > 0), "also its last"),
        (lambda: assert_ignores(jnp.sin, X, where=X), "must be boolean"),
        (lambda: assert_matches(jnp.sin, X, X), "must be a function"),
        (lambda: assert_matches(jnp.sin, jnp.sin, jax.ShapeDtypeStruct((), "f")), "on arrays"),
    ],
)
def test_an_assertion_that_could_show_nothing_is_refused(assertion, words):
    with pytest.raises((ValueError, TypeError), match=words):
        assertion()


def test_data_from_the_seed_0_are_not_only_scaled():
    x = np.random.default_rng(0).standard_normal((2, 64), "d").astype("f")
    with pytest.raises(AssertionError):
        assert_independent(lambda x: jax.nn.standardize(x) + jax.nn.standardize(x)[0], x)
