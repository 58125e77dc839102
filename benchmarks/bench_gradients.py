"""`guard` and `microbatched` beside Optax's own stacks, PyTorch, and the memory's bandwidth."""

import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxguard as jg
from benchmarks import updates
from benchmarks.compiled import scanned_loss, with_stacked_blocks
from benchmarks.timing import interleaved, print_ratios
from benchmarks.updates import EVERY, SQUARE, assert_close, compare, compare_on, token_batch
from examples import transformer

# For each parameter: read a bfloat16 gradient and write a sum 8 times, and read the sum 7 times;
# then read the sum, two moments and the parameter, and write the last three.
WINDOW_BYTES = EVERY * (2 + 4) + (EVERY - 1) * 4 + 7 * 4
COPIED_BYTES = 4 * 4 * (4 + 4)


def copying(params):
    """Reads and writes four trees in place, as many as a window keeps, 4 times over."""
    trees = [jax.tree.map(jnp.copy, params) for _ in range(4)]
    negate = jax.jit(functools.partial(jax.tree.map, jnp.negative), donate_argnums=0)

    def run():
        for _ in range(4):
            trees[:] = negate(trees)
        jax.block_until_ready(trees)

    return run


def pytorch(params, grads):
    """Fused AdamW with foreach accumulation and clipping, skipping a window that is not finite."""
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    weights = [torch.tensor(np.asarray(x), device=device) for x in jax.tree.leaves(params)]
    halves = [torch.tensor(np.float32(x), device=device).bfloat16() for x in jax.tree.leaves(grads)]
    sums = [torch.zeros_like(x) for x in weights]
    for weight, total in zip(weights, sums, strict=True):
        weight.grad = total
    optimizer = torch.optim.AdamW(weights, 1e-3, weight_decay=1e-4, fused=True)

    def run():
        torch._foreach_zero_(sums)
        for _ in range(EVERY):
            torch._foreach_add_(sums, halves, alpha=1 / (updates.LOSS_SCALE * EVERY))
        if torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True).isfinite():
            optimizer.step()
        weights[0].flatten()[0].item()  # Waits for a GPU.

    run()
    return run, [x.cpu().numpy().copy() for x in weights]


def compare_with_references():
    params = updates.normal_tree(SQUARE, jnp.float32, 0)
    grads = updates.normal_tree(SQUARE, jnp.bfloat16, 1)
    runs = updates.agreeing_runs(params, updates.unscaled, grads)
    if importlib.util.find_spec("torch"):
        runs["PyTorch, fused AdamW"], result = pytorch(params, grads)
        assert_close(result, runs["guard: apply"].carry[0], params)
    seconds = interleaved(runs | {"floor": copying(params)})
    rate = COPIED_BYTES * optax.tree.size(params) / seconds["floor"]
    seconds["floor"] *= WINDOW_BYTES / COPIED_BYTES
    title = f"16 matrices, beside a floor of {WINDOW_BYTES} bytes each at {rate / 1e9:.1f} GB/s"
    print_ratios(title, seconds, updates.GUARDED)


def compare_whole_steps(title, params, loss_fn):
    """8 microbatches of 64 tokens: in one step, and as a window of 8 steps."""
    mean = optax.microbatching.AccumulationType.MEAN
    rivals = {
        "optax.microbatch": optax.microbatch(jax.value_and_grad(loss_fn), 1, 1, mean),
        "jg.microbatched": jg.microbatched(loss_fn, size=1),
    }
    optimizer = updates.by_update(updates.clipped(updates.ADAMW))
    runs = {
        name: updates.Run(*optimizer, params, lambda *a, fn=fn: fn(*a)[1], token_batch(8, 64), 1)
        for name, fn in rivals.items()
    }
    assert_close(runs["jg.microbatched"](), runs["optax.microbatch"](), params)
    print_ratios(f"{title}, 8 microbatches in one step", interleaved(runs), "optax.microbatch")

    tx, batch = jg.guard(updates.ADAMW, every=EVERY, clip=1.0), token_batch(1, 64)
    runs = {
        "grad, then tx.apply": updates.Run(
            *updates.by_apply(tx), params, jax.grad(loss_fn), batch, EVERY
        ),
        "tx.step": updates.Run(*updates.by_step(tx, loss_fn), params, lambda _, x: x, batch, EVERY),
    }
    assert_close(runs["tx.step"](), runs["grad, then tx.apply"](), params)
    print_ratios(f"{title}, a window of 8 steps", interleaved(runs), "grad, then tx.apply")


def compare_with_dispatch(shapes):
    """Beside a step that has the guard's buffers, and does next to nothing with each."""
    params = updates.normal_tree(shapes, jnp.float32, 0)
    grads = updates.normal_tree(shapes, jnp.bfloat16, 1)
    runs = updates.agreeing_runs(params, updates.unscaled, grads)

    def only_adding(params, state, grads):
        sums = optax.tree.add(state.window.window_sums, grads)
        return params, state._replace(window=state.window._replace(window_sums=sums))

    init = jg.guard(updates.ADAMW, every=EVERY, warn=False).init
    runs["only the additions"] = updates.Run(
        init, only_adding, params, updates.unscaled, grads, EVERY
    )
    print_ratios(f"{len(shapes)} tiny leaves: one window", interleaved(runs, 25), updates.GUARDED)


def main():
    block = [(384, 1152), (1152,), (384, 384), (384,), (384, 1536), (1536,), (1536, 384)]
    block += [(384,)] * 3
    compare_on("16 matrices", SQUARE, unguarded=True)
    compare_with_references()
    compare_on("an embedding and 5 blocks", [(12001, 384), *block * 5], unguarded=True)
    compare_on("every=1, 16 matrices", SQUARE, jnp.float32, every=1, rounds=15)
    compare_on("every=1, 16 matrices", SQUARE, every=1, rounds=15)
    compare_on("300 small leaves", [(256, 256), (256,), (128, 320)] * 100)
    compare_with_dispatch([(64, 64), (64,), (32, 128)] * 100)

    params = transformer.init(jax.random.key(0), width=256, layers=6, length=64)
    loss_fn = functools.partial(transformer.mean_loss, dtype=jnp.float32)
    compare("whole step of a transformer, 64 tokens", params, jax.grad(loss_fn), token_batch(1, 64))
    params = transformer.init(jax.random.key(0), width=512, layers=7, length=64)
    compare_whole_steps("22M parameters, unrolled", params, loss_fn)
    compare_whole_steps("22M parameters, scanned", with_stacked_blocks(params), scanned_loss)


if __name__ == "__main__":
    main()
