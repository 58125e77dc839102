"""FLOPs by line, and the least time."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import jaxguard as jg
from tests.costs.helpers import MIB, array, code, mesh


def matrix_flops(result):
    return sum(line.matrix_flops for line in result.flops)


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (lambda a, b: jnp.einsum("bij,bjk->bik", a, b), [(3, 5, 7), (3, 7, 11)]),
        (lambda x, w: jax.lax.conv(x, w, (2, 1), "VALID"), [(2, 3, 17, 9), (5, 3, 3, 2)]),
        (
            lambda x, w: jax.lax.conv_general_dilated(x, w, (1,), "VALID", feature_group_count=2),
            [(2, 6, 20), (8, 3, 5)],
        ),
    ],
)
def test_products_agree_with_xlas_count(fn, shapes):
    args = [array(*shape) for shape in shapes]
    assert jg.cost(fn, *args).total_flops == jax.jit(fn).lower(*args).cost_analysis()["flops"]


def test_a_ragged_product_meets_one_group_for_each_row():
    result = jg.cost(jax.lax.ragged_dot, array(64, 8), array(4, 8, 16), array(4, dtype="int32"))
    assert result.total_flops == 2 * 64 * 8 * 16


def test_loops_multiply_and_a_derivative_counts_at_the_line_that_it_is_of():
    def layer(x, w):
        product = x @ w
        return jnp.tanh(product), None

    def flops(layer):
        gradient = jax.grad(lambda w, x: jax.lax.scan(layer, x, w)[0].sum())
        return jg.cost(gradient, array(5, 64, 64), array(32, 64)).flops[0]

    once = 5 * 2 * 32 * 64 * 64
    assert (code(flops(layer)), flops(layer).matrix_flops) == ("product = x @ w", 3 * once)
    assert flops(jax.checkpoint(layer)).matrix_flops == 4 * once


def test_a_cond_counts_as_its_dearest_branch_and_dead_code_as_nothing():
    def step(x):
        _ = x @ x
        return jax.lax.switch(x.argmax(), [lambda: x, lambda: x @ x @ x, lambda: x @ x])

    assert matrix_flops(jg.cost(step, array(16, 16))) == 2 * 2 * 16**3


def test_a_shard_map_counts_all_its_devices():
    devices = mesh(data=8)
    args = array(64, 32, on=devices, spec=["data"]), array(32, 32, on=devices)
    manual = jax.shard_map(jnp.matmul, in_specs=(P("data"), P()), out_specs=P("data"))
    assert jg.cost(manual, *args).total_flops == jg.cost(jnp.matmul, *args).total_flops


def test_the_least_time_is_that_of_the_scarcer_resource(cuda_plugin):
    card = jg.Card("mine", memory=24e9, compute_capability=(8, 9), flops=1e14, bandwidth=1e12)
    x = array(8192, 8192, dtype="bfloat16")
    product, total = jg.cost(jnp.matmul, x, x, on=card), jg.cost(jnp.add, x, x, on=card)
    assert product.least_seconds == pytest.approx(2 * 8192**3 / 1e14)
    assert total.least_seconds == pytest.approx(3 * 128 * MIB / 1e12)
    assert jg.cost(jnp.add, x, x, on="cpu").least_seconds is None


def test_a_scan_touches_one_slice_of_its_stack_on_each_trip(cuda_plugin):
    result = jg.cost(lambda x: jax.lax.map(jnp.sin, x), array(256, MIB), on="h100")
    passes = result.bandwidth_seconds * jg.costs.CARDS["h100"].bandwidth / (256 * 4 * MIB)
    assert 2 <= passes < 8


def test_cudnn_attention_keeps_no_scores_and_is_sharded_by_example_and_head(cuda_plugin):
    def loss(q, k, v):
        out = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
        return out.astype(jnp.float32).sum()

    devices = mesh(data=2, model=4)
    q, k = (
        array(4, 8192, heads, 64, dtype="bfloat16", on=devices, spec=["data", None, "model"])
        for heads in (16, 4)
    )
    result = jg.cost(jax.grad(loss, (0, 1, 2)), q, k, k, on="h100")
    arguments = 12 * MIB
    assert 2 * arguments <= result.peak_bytes < 4 * arguments
    assert result.collectives == ()
    assert matrix_flops(result) == 7 * 4 * 16 * 8192**2 * 64
