"""Whole models in Flax and Equinox give JAX's results."""

import runpy
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import arm
from jaxguard import tosa
from tests.tosa.comparing import assert_matches_jax, integers, normal

IMAGES, TOKENS = normal(2, 16, 16, 3), integers(0, 50, 2, 7)


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        def unit(x, features, size, **options):
            x = nn.Conv(features, (size, size), use_bias=False, **options)(x)
            return nn.BatchNorm(use_running_average=True)(x)

        x = nn.max_pool(nn.relu(unit(x, 8, 7, strides=2, padding=3)), (3, 3), (2, 2), "SAME")
        x = nn.relu(unit(nn.relu(unit(x, 16, 3, strides=2)), 16, 3) + unit(x, 16, 1, strides=2))
        return nn.log_softmax(nn.Dense(10)(x.mean((1, 2))))


class MobileNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.hard_swish(nn.GroupNorm(2)(nn.Conv(8, (1, 1))(x)))
        x = nn.relu6(nn.Conv(8, (3, 3), 2, feature_group_count=8)(x))
        x = x * nn.sigmoid(nn.Dense(8)(x.mean((1, 2), keepdims=True)))
        x = nn.avg_pool(x, (3, 3), (2, 2), "SAME", count_include_pad=False)
        return jax.image.resize(nn.ConvTranspose(2, (2, 2), (2, 2))(x), (2, 16, 16, 2), "bilinear")


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=mask)
        hidden = nn.gelu(nn.Dense(32)(nn.RMSNorm()(x)), approximate=False)
        return x + nn.Dropout(0.1, deterministic=True)(nn.Dense(16)(hidden)), None


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(50, 16)
        x = embed(tokens) + nn.Embed(7, 16)(jnp.arange(7))
        mask = nn.combine_masks(
            nn.make_causal_mask(tokens), nn.make_attention_mask(tokens > 3, tokens >= 0)
        )
        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
        x, _ = nn.scan(Layer, in_axes=nn.broadcast, **options)()(x, mask)
        logits = embed.attend(x)
        return logits, logits.argmax(-1)


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.RNN(nn.OptimizedLSTMCell(4))(x)


def random_like(shapes):
    """Values that hide no mistake, as a bias of 0 or a scale of 1 would. Variances are positive."""

    def fill(path, leaf):
        values = 0.3 * normal(*leaf.shape, seed=len(jax.tree_util.keystr(path)))
        return abs(values) + 0.5 if "var" in jax.tree_util.keystr(path) else values

    return jax.tree.map_with_path(
        lambda path, leaf: jnp.asarray(fill(path, leaf)) if hasattr(leaf, "shape") else leaf, shapes
    )


def equinox_layers(make):
    return random_like(eqx.filter_eval_shape(make, jax.random.key(0)))


@pytest.mark.parametrize(
    ("model", "x"),
    [(ResNet(), IMAGES), (MobileNet(), IMAGES), (Transformer(), TOKENS), (Recurrent(), IMAGES[0])],
    ids=lambda value: type(value).__name__,
)
def test_linen(model, x):
    variables = random_like(jax.eval_shape(model.init, jax.random.key(0), x))
    assert_matches_jax(lambda x: model.apply(variables, x), x, atol=1e-4)


def test_weights_as_inputs():
    variables = random_like(jax.eval_shape(ResNet().init, jax.random.key(0), IMAGES))
    assert_matches_jax(ResNet().apply, variables, IMAGES, atol=1e-4)


def test_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=Exception)
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Conv(3, 4, (3, 3), rngs=rngs),
        nnx.BatchNorm(4, rngs=rngs),
        nnx.silu,
        nnx.Dropout(0.5, rngs=rngs),
    )
    model.eval()
    assert_matches_jax(model, IMAGES)


def test_equinox_mlp():
    mlp = equinox_layers(lambda key: eqx.nn.MLP(3, 2, 8, 2, jax.nn.elu, key=key))
    assert_matches_jax(jax.vmap(mlp), IMAGES[0, 0])


def test_equinox_cnn():
    def make(key):
        return eqx.nn.Sequential(
            [
                eqx.nn.Conv2d(3, 8, 3, stride=2, padding=1, key=key),
                eqx.nn.GroupNorm(2, 8),
                eqx.nn.MaxPool2d(3, 2, padding=1),
                eqx.nn.Conv2d(8, 8, 3, padding="SAME", groups=8, key=key),
                eqx.nn.AvgPool2d(2, 1),
                eqx.nn.AdaptiveAvgPool2d(2),
            ]
        )

    assert_matches_jax(jax.vmap(equinox_layers(make)), IMAGES.transpose(0, 3, 1, 2))


def test_equinox_transformer():
    embed, norm, attention = equinox_layers(
        lambda key: (
            eqx.nn.Embedding(50, 16, key=key),
            eqx.nn.LayerNorm(16),
            eqx.nn.MultiheadAttention(2, 16, key=key),
        )
    )
    rotate = jax.vmap(eqx.nn.RotaryPositionalEmbedding(8), in_axes=1, out_axes=1)

    def model(tokens):
        x = jax.vmap(norm)(jax.vmap(embed)(tokens))
        mask = jnp.tril(jnp.ones((7, 7), bool))
        return x + attention(x, x, x, mask, process_heads=lambda q, k, v: (rotate(q), rotate(k), v))

    assert_matches_jax(jax.vmap(model), TOKENS)


def test_decoding_with_a_cache():
    table = normal(50, 8)

    def generate(first):
        def step(state, position):
            token, cache = state
            x = jnp.asarray(table)[token][None, None, None]
            cache = jax.lax.dynamic_update_slice_in_dim(cache, x, position, 1)
            lengths = position[None] + 1
            y = jax.nn.dot_product_attention(x, cache, cache, key_value_seq_lengths=lengths)
            token = jnp.argmin(table @ y.ravel())
            return (token, cache), token

        return jax.lax.scan(step, (first, jnp.zeros((1, 5, 1, 8))), jnp.arange(5))

    assert_matches_jax(generate, np.int32(4))


@pytest.mark.skipif(not arm.HOME, reason="Arm's tosa-tools is not installed")
def test_mlir_accepts_an_exported_model_and_keeps_its_lines(tmp_path):
    variables = random_like(jax.eval_shape(Transformer().init, jax.random.key(0), TOKENS))
    file = tmp_path / "model.tosa"
    file.write_bytes(tosa.export(lambda x: Transformer().apply(variables, x), TOKENS))
    checked = arm.validate_in_mlir(file, "--mlir-print-debuginfo")
    assert checked.returncode == 0, checked.stderr.decode()[:2000]
    assert Path(__file__).name in file.with_suffix(".mlir").read_text()


def test_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    example = Path(__file__).parents[2] / "examples" / "export_to_tosa.py"
    runpy.run_path(str(example), run_name="__main__")
    assert "TOSA has no operator for sort" in capsys.readouterr().out
    assert tosa.validate("classifier.tosa", "PRO-FP").findings == ()
