import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import lax

from tests.checks.helpers import (
    KEY,
    bf16,
    clean,
    f16,
    f32,
    i32,
    pair,
)

KIND = "low_precision_accumulation"


@pair(KIND, terms=4096)
def test_fori_loop(bug):
    def total(xs):
        zero = jnp.zeros((), jnp.float16 if bug else jnp.float32)
        return lax.fori_loop(0, len(xs), lambda i, total: total + xs[i], zero)  # here

    return total, f16(4096)


@pair(KIND, terms=2000)
def test_while_loop_with_a_counter(bug):
    def total(x):
        def body(carry):
            return carry[0] + 1, carry[1] + x * x  # here

        return lax.while_loop(lambda c: c[0] < (2000 if bug else 8), body, (0, jnp.zeros_like(x)))

    return total, bf16(4)


@pair(KIND)
def test_widened_sum_that_is_stored_narrow(bug):
    def total(xs):
        def body(total, x):
            return (total.astype(jnp.float32) + x).astype(total.dtype), None  # here

        return lax.scan(body, jnp.zeros(4, jnp.bfloat16 if bug else jnp.float32), xs)[0]

    return total, f32(512, 4)


@pair(KIND, terms=32 * 32)
def test_nested_short_loops(bug):
    def total(xs):
        def outer(total, rows):
            return lax.scan(lambda t, x: (t + x, None), total, rows)[0], None  # here

        return lax.scan(outer, jnp.zeros((), jnp.bfloat16 if bug else jnp.float32), xs)[0]

    return total, bf16(32, 32)


@pair(KIND, terms=2048)
def test_embedding_gradient(bug):
    def loss(table, ids):
        rows = table.astype(jnp.bfloat16)[ids] if bug else table[ids].astype(jnp.bfloat16)  # here
        return rows.astype(jnp.float32).sum()

    return jax.grad(loss), f32(50, 8), i32(16, 128)


@pair(KIND)
def test_flax_embedding_under_vmap(bug):
    embed = nn.Embed(50, 8, dtype=jnp.bfloat16 if bug else jnp.float32)

    def loss(params, ids):
        return jax.vmap(lambda row: embed.apply(params, row))(ids).astype(jnp.float32).sum()

    return jax.grad(loss), jax.eval_shape(embed.init, KEY, i32(4)), i32(16, 128)


@pair(KIND)
def test_segment_sum(bug):
    def pool(x, ids):
        return jax.ops.segment_sum(x if bug else x.astype(jnp.float32), ids, 4)  # here

    return pool, bf16(4096, 8), i32(4096)


@pair(KIND)
def test_float16_norm(bug):
    return (lambda g: g / jnp.linalg.norm(g if bug else g.astype(jnp.float32))), f16(32, 32)


@pair(KIND)
def test_float16_vdot(bug):
    return (lambda g: jnp.vdot(g, g, preferred_element_type=None if bug else "float32")), f16(1024)


@pair(KIND)
def test_python_loop(bug):
    return (lambda xs: sum(xs if bug else xs[:8])), [bf16(4)] * 300


@pair(KIND, terms=None, path="metrics['total']")
def test_running_total_in_the_state(bug):
    def step(metrics, losses):
        return {"total": metrics["total"] + losses.mean(), "count": metrics["count"] + 1}  # here

    return step, {"total": bf16() if bug else f32(), "count": i32()}, bf16(8)


@pair(KIND)
def test_gradient_of_a_weight_that_a_long_scan_shares(bug):
    def loss(w, xs):
        half = w.astype(jnp.bfloat16)

        def cell(h, x):
            return jnp.tanh(h @ (half if bug else w.astype(h.dtype) + 0 * x[0]) + x), None

        return lax.scan(cell, xs[0], xs)[0].astype(jnp.float32).sum()

    return (
        (jax.grad(loss), f32(4, 4), bf16(1024, 4))
        if bug
        else (jax.grad(loss), f32(4, 4), bf16(16, 4))
    )


@clean
def test_sums_that_jax_widens_and_biases():
    def loss(b, x):
        return jnp.sum(x + b) + jnp.mean(jnp.square(x * b)) + jnp.var(x) + jnp.sum(x * x)

    return jax.grad(loss), bf16(8), bf16(4096, 8)


@clean
def test_compensated_sum_and_maximum():
    def total(xs):
        def body(carry, x):
            total, lost, peak = carry
            new = total + (x - lost)
            return (new, (new - total) - (x - lost), jnp.maximum(peak, x)), None

        return lax.scan(body, (xs[0],) * 3, xs)[0]

    return total, bf16(4096)


@clean
def test_deep_residual_stream():
    return (
        (lambda ws, x: lax.scan(lambda h, w: (h + jnp.tanh(h @ w), None), x, ws)[0]),
        bf16(96, 4, 4),
        bf16(4),
    )


@clean
def test_lookups_that_cannot_collide():
    def loss(table, logits, labels):
        picked = jnp.take_along_axis(logits, labels[:, None], 1).sum()
        return picked + logits[jnp.arange(512), labels].sum() + table[jnp.arange(512)].sum()

    return jax.grad(loss, (0, 1)), bf16(512, 8), bf16(512, 10), i32(512)


@pair(KIND, terms=None)
def test_adagrad(bug):
    tx = optax.scale_by_rss(eps=1e-3)
    grads = bf16(4) if bug else f32(4)
    return tx.update, grads, jax.eval_shape(tx.init, grads)


@pair(KIND)
def test_histogram_in_a_loop(bug):
    def histogram(ids):
        zeros = jnp.zeros(4, jnp.bfloat16 if bug else jnp.int32)
        return lax.fori_loop(0, len(ids), lambda t, bins: bins.at[ids[t]].add(1), zeros)  # here

    return histogram, i32(4096)


@clean
def test_newton_iteration():
    def root(a):
        return lax.while_loop(
            lambda x: abs(x * x - a) > 0.1, lambda x: x - (x * x - a) / (2 * x), a
        )

    return root, bf16()


@clean
def test_sums_that_xla_does_not_add_one_by_one():
    def totals(x):
        return jnp.cumsum(x), lax.reduce(x, jnp.zeros((), x.dtype), lambda a, b: a + b, (0,))

    return totals, bf16(4096)


@pair(KIND, terms=56 * 56)
def test_average_pooling(bug):
    return (lambda x: nn.avg_pool(x, (56, 56) if bug else (7, 7))), bf16(2, 56, 56, 4)


@pair(KIND, terms=4096)
def test_memory_of_linear_attention(bug):
    def attend(q, k, v):
        def read(memory, x):
            memory = memory + jnp.outer(x[1], x[2])  # here
            return memory, x[0] @ memory.astype(q.dtype)

        return lax.scan(read, jnp.zeros((4, 4), q.dtype if bug else jnp.float32), (q, k, v))[1]

    return attend, *[bf16(4096, 4)] * 3


@clean
def test_the_gradients_of_sorting():
    def loss(x):
        return jnp.median(x) + x[jnp.argsort(x)].sum() + lax.top_k(x, 512)[0].sum()

    return jax.grad(loss), bf16(1024)


@clean
def test_a_scan_of_no_steps():
    def total(start, xs):
        return lax.scan(lambda total, x: (total + x, None), start * 2, xs)[0]

    return total, bf16(4), bf16(0, 4)
