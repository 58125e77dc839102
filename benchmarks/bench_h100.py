"""The guarded update as XLA compiles it for H100s. Nothing runs: these are counts, not times."""

import functools

import jax
import jax.numpy as jnp
import optax

import jaxguard as jg
from benchmarks import updates
from benchmarks.compiled import (
    Compiled,
    scanned_loss,
    scanned_transformer,
    size_of,
    transformer_tree,
)
from benchmarks.updates import ADAMW, EVERY
from jaxguard import costs

# Each microbatch reads a bfloat16 gradient and a sum, and writes the sum.
ADDITION_BYTES = 2 + 4 + 4


def compiled_update(mesh, optimizer, params, gradient_dtype=jnp.bfloat16):
    init, step = optimizer
    grads = jax.tree.map(lambda x: x.update(dtype=gradient_dtype), params)
    return Compiled.of(
        mesh, init, lambda p, s, g: step(p, s, updates.unscaled(p, g)), params, grads
    )


def compare_updates(title, every, inner=ADAMW, dtype=jnp.float32, devices=1):
    mesh, params = costs.described_mesh("h100", devices), transformer_tree(1024, 4, dtype=dtype)
    print(f"\n{title}: bytes for each parameter, kernels, conditionals, seconds to compile")
    for name, optimizer in updates.optimizers(every, inner, unguarded=False).items():
        if name == updates.GUARDED and dtype != jnp.float32:
            continue  # It has no masters, so it would not give the same parameters.
        result = compiled_update(mesh, optimizer, params)
        work, moved = result.work, result.window_bytes(every)
        print(
            f"  {name:15} {moved:7.1f} {work.kernels:5} {work.conditionals:2} {result.seconds:5.1f}"
        )
    if every > 1:
        wide = transformer_tree(1024, 4)
        bare = compiled_update(mesh, updates.by_update(inner), wide, jnp.float32).window_bytes(1)
        # A half-precision parameter is read and written beside its master.
        floor = every * ADDITION_BYTES + bare + 4 * (dtype != jnp.float32)
        print(f"  {'additions and the bare optimizer':15} {floor:7.1f}", flush=True)


def compare_temporaries(dtype):
    mesh, length = costs.described_mesh("h100", 1), 512
    params = jax.tree.map(lambda x: x.update(dtype=dtype), scanned_transformer(2048, 18, length))
    loss_fn = functools.partial(scanned_loss, remat=True)
    tx = jg.guard(ADAMW, every=EVERY, clip=1.0)
    init, update = updates.by_update(updates.clipped(ADAMW))

    def updating(fn):
        return init, lambda params, state, batch: update(params, state, fn(params, batch)[1]), EVERY

    mean = optax.microbatching.AccumulationType.MEAN
    rivals = {
        "optax.microbatch": updating(optax.microbatch(jax.value_and_grad(loss_fn), 1, 1, mean)),
        "jg.microbatched": updating(jg.microbatched(loss_fn, size=1)),
        "grad, then tx.apply": (
            tx.init,
            lambda p, s, b: tx.apply(jax.grad(loss_fn)(p, b), s, p),
            1,
        ),
        "tx.step": (tx.init, lambda *args: tx.step(loss_fn, *args)[:2], 1),
    }
    if dtype != jnp.float32:  # Optax would sum in half precision.
        del rivals["optax.microbatch"], rivals["jg.microbatched"]
    size = size_of(params) / 1e6
    print(f"\na scanned transformer of {size:.0f}M {dtype.__name__} parameters: temporaries, GiB")
    for name, (init, step, rows) in rivals.items():
        batch = jax.eval_shape(functools.partial(updates.token_batch, rows, length))
        result = Compiled.of(mesh, init, step, params, batch)
        print(
            f"  {name:20} {result.temporary_bytes / 2**30:6.2f} {result.seconds:5.1f} s", flush=True
        )


def main():
    if not costs.has_cuda_plugin():
        print('Skipped: the compiler comes with `pip install ".[cost]"`.')
        return
    # The compiler's first use loads it, which is no part of anyone's figure.
    compiled_update(
        costs.described_mesh("h100", 1), updates.by_update(ADAMW), transformer_tree(8, 0)
    )
    compare_updates("AdamW, one step", 1)
    compare_updates("AdamW, a window of 8", EVERY)
    compare_updates("Lion", EVERY, optax.lion(1e-4))
    compare_updates("Adafactor", EVERY, optax.adafactor(1e-3))
    compare_updates("Muon", EVERY, optax.contrib.muon(1e-3))
    compare_updates("bfloat16 parameters", EVERY, dtype=jnp.bfloat16)
    compare_updates("8 devices, fully sharded, one step", 1, devices=8)
    compare_updates("8 devices, fully sharded, a window of 8", EVERY, devices=8)
    compare_temporaries(jnp.float32)
    compare_temporaries(jnp.bfloat16)


if __name__ == "__main__":
    main()
