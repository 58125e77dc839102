"""Guards of vision models, held against `jax.eval_shape` at concrete sizes."""

import collections
import functools
import random

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jaxguard as jg
from jaxguard._core.sizes import expression
from tests.shapes import layers, programs

IMAGES = jg.spec("b h w 1")


def guards(table):
    return [f"{guard}{' suffices' * guard.sufficient_only}" for guard in table.guards]


def images(height, width, batch=2):
    return jax.ShapeDtypeStruct((batch, height, width, 1), "float32")


def resnet(x):
    x = layers.pool(layers.conv(x, 7, 2, [(3, 3)] * 2), 3, 2, "SAME")
    for _ in range(4):
        y = jnp.concatenate([layers.conv(x, 3, 2)] * 2, -1)
        if x.shape != y.shape:  # The channels differ at any size.
            x = layers.conv(x, 1, 2)
        x = (x + y).sum(-1, keepdims=True)
    return x


def resize_where_needed(x, skip):
    if x.shape != skip.shape:
        x = jax.image.resize(x, skip.shape, "nearest")
    return x + skip


def windows(x):
    x = layers.conv(x, 4, 4)
    return layers.patches(layers.patches(x, 2), 7)


def vit(x):
    tokens = layers.tokens(layers.conv(x, 16, 16, "VALID"))
    return jnp.concatenate([jnp.ones((x.shape[0], 1, 1)), tokens], 1) + jnp.ones((197, 1))


MODELS = {
    "strided unet": (
        lambda x: layers.unet(x, 3, lambda x: layers.conv(x, 3, 2), layers.transposed),
        ["h % 8 == 0", "w % 8 == 0"],
    ),
    "unet behind a stem": (
        lambda x: layers.unet(layers.conv(x, 3, 2), 2),
        ["(h + 1) % 8 <= 1", "(w + 1) % 8 <= 1"],
    ),
    # A transposed convolution makes one row of none, so that 4 traces too.
    "transposing unet": (
        lambda x: layers.unet(x, 3, up=layers.transposed),
        ["h % 8 == 0 suffices", "w % 8 == 0 suffices"],
    ),
    "stacking unet": (
        lambda x: layers.unet(x, 2, join=lambda *pair: jnp.stack(pair).sum(0)),
        ["h % 4 == 0", "w % 4 == 0"],
    ),
    "resizing unet": (
        lambda x: layers.unet(x, 3, join=resize_where_needed),
        ["h % 8 == 0 suffices", "w % 8 == 0 suffices"],
    ),
    # JAX wants a number for the padding of a strided convolution's derivative.
    "gradient": (
        jax.grad(lambda x: layers.residual(layers.residual(x)).sum()),
        ["h % 4 == 0 suffices", "w % 4 == 0 suffices"],
    ),
    "gradient of patches": (
        jax.grad(lambda x: layers.conv(x, 4, 4, "VALID").sum()),
        ["h % 4 == 0 suffices", "w % 4 == 0 suffices"],
    ),
    "cropping unet": (lambda x: layers.unet(x, 3, join=layers.crop), []),
    "pool and dense": (lambda x: layers.dense(layers.pool(x), 196), ["(h//2)*(w//2) == 196"]),
    # Below 16 there is no patch, and the class token alone broadcasts against the positions.
    "vit": (vit, ["(h//16)*(w//16) == 196 suffices"]),
    "patches": (lambda x: layers.patches(x, 4), ["h % 4 == 0", "w % 4 == 0"]),
    "windows": (windows, ["(h + 3) % 56 <= 3", "(w + 3) % 56 <= 3"]),
    "resnet": (resnet, []),
    "global maximum": (lambda x: layers.pool(layers.pool(x)).max((1, 2)), ["h >= 4", "w >= 4"]),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_guards_are_those_that_people_would_write(name):
    fn, expected = MODELS[name]
    assert guards(jg.infer_shapes(fn, IMAGES)) == expected


@pytest.mark.parametrize("depth", [1, 3, 7])
def test_a_unet_takes_as_few_traces_at_any_depth(depth):
    calls = []

    def model(x):
        calls.append(x.shape)
        return layers.unet(x, depth)

    table = jg.infer_shapes(model, IMAGES)
    assert guards(table) == [f"h % {2**depth} == 0", f"w % {2**depth} == 0"]
    assert table.shape("result") == IMAGES.shape and len(calls) <= 4


def test_sizes_stay_short_in_a_deep_network():
    assert jg.infer_shapes(resnet, IMAGES).shape("result")[1] == jg.spec("(h+63)//64").shape[0]


def test_one_name_for_both_sides_gets_limits():
    assert guards(jg.infer_shapes(MODELS["pool and dense"][0], jg.spec("b s s 1"))) == [
        "s >= 28",
        "s <= 29",
    ]


def test_a_branch_on_shapes_that_can_be_equal_is_still_a_guard():
    def block(x):
        y = layers.conv(x, 3, 2)
        return y if x.shape != y.shape else x.sum()

    table = jg.infer_shapes(block, IMAGES)
    assert table.accepts(images(2, 2)) and not table.accepts(images(1, 1))


def test_a_reshape_of_what_may_be_empty_needs_a_divisor():
    table = jg.infer_shapes(layers.network(["valid"], "groups"), IMAGES)
    assert guards(table) == ["h >= 3"]


@pytest.mark.parametrize("seed", range(16))
def test_accepts_agrees_with_eval_shape(seed):
    chance = random.Random(seed)
    bodies = chance.choices(list(layers.BODIES), k=chance.randint(1, 3))
    model = layers.network(bodies, chance.choice(list(layers.HEADS)))
    grid = [(height, width) for height in range(1, 33) for width in range(1, 33)]
    try:
        table = jg.infer_shapes(model, IMAGES)
    except jg.ShapeGuardError:
        assert not any(programs.traces(model, images(*s)) for s in chance.sample(grid[33:], 8))
        return
    accepted = [sizes for sizes in grid if table.accepts(images(*sizes))]
    for height, width in accepted[:2] + chance.sample(accepted, min(len(accepted), 4)):
        values = {"b": 2, "h": height, "w": width}
        inferred = tuple(expression(str(n)).evaluate(values) for n in table.shape("result"))
        assert jax.eval_shape(model, images(height, width)).shape == inferred
    if not any(guard.sufficient_only for guard in table.guards):
        refused = sorted({sizes for sizes in grid if min(sizes) > 1} - set(accepted))
        for sizes in chance.sample(refused, min(len(refused), 6)):
            assert programs.traces(model, images(*sizes)) is None


@pytest.mark.parametrize(
    ("model", "good", "bad"),
    [
        (layers.residual, (5, 6), None),
        (lambda x: layers.dense(x[:, ::2, 1::2], 6), (3, 7), (4, 4)),
        (lambda x: layers.unet(x[:, ::2], 1, lambda x: x[:, 1::2, 1::2]), (3, 2), (5, 2)),
    ],
)
def test_both_ways_to_export_serve_the_admitted_sizes_alone(model, good, bad):
    table, x = jg.infer_shapes(model, IMAGES), np.random.default_rng(0).random((2, *good, 1), "f4")
    own = export.export(jax.jit(model))(*table.symbolic_args())
    stored = export.deserialize(table.export().exported.serialize())
    np.testing.assert_allclose(stored.call(x), jax.jit(model)(x), rtol=1e-5)
    assert jax.eval_shape(own.call, x).shape == jax.eval_shape(model, x).shape
    if bad:
        with pytest.raises(ValueError, match=r"do not match|refining shapes"):
            stored.call(np.ones((2, *bad, 1), "f4"))


class Head(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(nn.avg_pool(x, (2, 2), (2, 2)).reshape(x.shape[0], -1))


@pytest.mark.parametrize(
    ("layer", "shape", "axes", "expected"),
    [
        (nn.Dense(3), (2, 4), "b d", "d == 4"),
        (nn.Conv(3, (3, 3)), (2, 5, 5, 6), "b h w c", "c == 6"),
        (nn.Conv(6, (3, 3), feature_group_count=3), (2, 5, 5, 6), "b h w c", "c == 6"),
        (nn.Dense(3), (2, 137), "b d", "d == 137"),
        (nn.LayerNorm(), (2, 4), "b d", "d == 4"),
        (nn.MultiHeadDotProductAttention(2, qkv_features=4), (2, 3, 6), "b t d", "d == 6"),
        (Head(), (2, 6, 6, 3), "b h w 3", "(h//2)*(w//2) == 9"),
    ],
)
def test_linens_weights_fix_a_named_feature_axis(layer, shape, axes, expected):
    params = jax.eval_shape(layer.init, jax.random.key(0), jnp.ones(shape))
    assert guards(jg.infer_shapes(layer.apply, params, jg.spec(axes))) == [expected]


POSITIONS = np.arange(64, dtype="f4").reshape(32, 2)
Weights = collections.namedtuple("Weights", "positions")


def embed(weights, x):
    return x + weights["embedding"].positions[: x.shape[0]]


class Embedding(eqx.Module):
    positions: np.ndarray

    def __call__(self, x):
        return x + self.positions[None, : x.shape[0]][0]


def closure(positions):
    return jax.jit(lambda x: x + positions[: x.shape[0], :])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + POSITIONS[: x.shape[0]],
        closure(POSITIONS),
        functools.partial(embed, {"embedding": Weights(POSITIONS)}),
        functools.partial(lambda positions, x: x + positions[: x.shape[0]], POSITIONS),
        Embedding(POSITIONS),
    ],
)
def test_numpy_weights_give_the_guards_of_jaxs(fn):
    table = jg.infer_shapes(fn, jg.spec("t 2"))
    assert guards(table) == ["t <= 32"]
    exported = table.export()
    assert jax.eval_shape(exported.call, jnp.ones((5, 2))).shape == (5, 2)


def test_numpy_weights_are_left_as_they_were():
    weights = {"embedding": Weights(POSITIONS)}
    before = weights["embedding"]
    served = jg.infer_shapes(lambda x: embed(weights, x), jg.spec("t 2")).export()
    assert weights["embedding"] is before and type(POSITIONS) is np.ndarray
    np.testing.assert_array_equal(served.call(np.zeros((3, 2), "f4")), POSITIONS[:3])


def test_a_numpy_array_that_the_function_makes_gets_the_remedy():
    with pytest.raises(jg.ShapeGuardError) as caught:
        jg.infer_shapes(lambda x: x + np.arange(32)[: x.shape[0]], jg.spec("t"))
    assert "jnp.asarray(table)[:n]" in caught.value.help
