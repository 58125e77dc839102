"""The gradient functions on trees, optimizers and ways of calling that they were not tuned to."""

import jax
import jax.numpy as jnp
import optax

import jaxguard as jg
from benchmarks.compiled import scanned_loss, with_stacked_blocks
from benchmarks.timing import interleaved, print_ratios
from benchmarks.updates import assert_close, compare, compare_on, normal_tree, token_batch
from examples import transformer

LAYERS = [(384, 1152), (1152,), (384, 1536), (1536, 384), (384,)] * 4


def compare_calls(title, peer, ours, *args):
    """Both give a tree for `args`. They are timed jitted, and then eagerly."""
    for how, wrap in [("jitted", jax.jit), ("eager", lambda fn: fn)]:
        runs = {
            name: lambda fn=wrap(fn): jax.block_until_ready(fn(*args))  # noqa: B008
            for name, fn in [("peer", peer), ("jaxguard", ours)]
        }
        assert_close(runs["jaxguard"](), runs["peer"]())
        print_ratios(f"{title}, {how}", interleaved(runs, 15), "peer")


def compare_parts(title, shapes):
    params, grads = normal_tree(shapes, jnp.float32, 0), normal_tree(shapes, jnp.float32, 1)

    def updating(*links):
        tx = optax.chain(*links)
        return lambda grads: tx.update(grads, tx.init(params), params)[0]

    def by_hand(grads):
        sums = optax.tree.zeros_like(grads)
        for weight in (1, 2, 3, 4):
            sums = optax.tree.add_scale(sums, weight, grads)
        return optax.tree.scale(1 / 10, sums)

    def accumulating(grads):
        window = jg.Accumulator(grads)
        for weight in (1, 2, 3, 4):
            window = window.add(grads, weight)
        return window.finish().grads

    def loss(params):
        return sum(jnp.sum(jnp.tanh(x)) for x in jax.tree.leaves(params))

    peer = updating(optax.scale(1 / 1024), optax.clip_by_global_norm(1.0))
    ours = updating(jg.check_gradients(), jg.unscale(1024), jg.clip_by_global_norm(1.0))
    compare_calls(f"{title}: check, unscale and clip", peer, ours, grads)
    compare_calls(f"{title}: Accumulator", by_hand, accumulating, grads)
    state = jg.guard(optax.sgd(1.0), loss_scale=1024).init(params)
    ours = jg.value_and_grad(loss, state)
    compare_calls(f"{title}: value_and_grad", jax.value_and_grad(loss), ours, params)


def main():
    compare_on("5 tiny leaves", [(48, 96), (96,), (96, 96), (96,), (96, 10)], rounds=101)
    compare_on("5 leaves", [(3000, 1100), (1100,), (1100, 1500), (1500,), (1500, 777)])
    compare_on(
        "5 leaves, ten times larger",
        [(30000, 1100), (1100,), (11000, 1500), (1500,), (15000, 777)],
        rounds=3,
    )
    compare_on("no donation", LAYERS, donate=False)
    compare_on("eager", LAYERS, jit=False, rounds=3)
    compare_on("Lion", LAYERS, inner=optax.lion(1e-4))
    compare_on("Adafactor", LAYERS, inner=optax.adafactor(1e-3))
    compare_on("Muon", LAYERS, inner=optax.contrib.muon(1e-3), rounds=3)

    params = transformer.init(jax.random.key(0), width=256, layers=6, length=64)
    params = with_stacked_blocks(params)
    compare(
        "whole step of a scanned transformer", params, jax.grad(scanned_loss), token_batch(1, 64)
    )

    compare_parts("5 tiny leaves", [(48, 96), (96,), (96, 96), (96,), (96, 10)])
    compare_parts("20 leaves, 6.5M parameters", LAYERS)


if __name__ == "__main__":
    main()
