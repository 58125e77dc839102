"""`guard` and `microbatched` beside Optax's own stacks."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxguard as jg
from benchmarks.timing import interleaved, print_ratios
from examples import transformer

EVERY, LOSS_SCALE = 8, 1024.0
GUARDED = "MultiSteps(apply_if_finite(chain(clip, adamw)))"


def clipped_adamw():
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))


def by_update(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return tx.init, step


def by_apply(tx):
    return tx.init, lambda params, state, grads: tx.apply(grads, state, params)


def optimizers(every):
    peer = optax.apply_if_finite(clipped_adamw(), 100)
    ours = jg.guard(optax.adamw(1e-3), every=every, clip=1.0)
    if every == 1:
        rivals = {"apply_if_finite(chain(clip, adamw))": by_update(peer)}
    else:
        rivals = {
            GUARDED: by_update(optax.MultiSteps(peer, every)),
            "MultiSteps(chain(clip, adamw))": by_update(optax.MultiSteps(clipped_adamw(), every)),
        }
    return rivals | {"guard: update": by_update(ours), "guard: apply": by_apply(ours)}


class Run:
    """A compiled step that donates its parameters and state, called for one window at a time."""

    def __init__(self, init, step, params, gradient_of, inputs, every):
        def whole(params, state, inputs):
            return step(params, state, gradient_of(params, inputs))

        params = jax.tree.map(jnp.copy, params)
        self.carry, self.inputs, self.every = (params, init(params)), inputs, every
        self.step = jax.jit(whole, donate_argnums=(0, 1))
        start = time.perf_counter()
        compiled = self.step.lower(*self.carry, inputs).compile()
        self.compile_seconds = time.perf_counter() - start
        size = sum(x.nbytes for x in jax.tree.leaves(params))
        self.temporaries = compiled.memory_analysis().temp_size_in_bytes / size

    def __call__(self):
        for _ in range(self.every):
            self.carry = self.step(*self.carry, self.inputs)
        return jax.block_until_ready(self.carry)


def compare(title, params, gradient_of, inputs, every=EVERY, rounds=7):
    runs = {
        name: Run(*optimizer, params, gradient_of, inputs, every)
        for name, optimizer in optimizers(every).items()
    }
    baseline, *others = runs
    expected = runs[baseline]()[0]
    for name in others:
        assert_close(runs[name]()[0], expected, params)
    print_ratios(f"{title}: one window", interleaved(runs, rounds), baseline)
    print("  temporaries, in parameter sizes:", *(f"{r.temporaries:.3f}" for r in runs.values()))
    return {name: run.compile_seconds for name, run in runs.items()}


def assert_close(actual, expected, start=None):
    """Within 1% of the distance from `start`, or from zero."""
    error = optax.tree.norm(optax.tree.sub(actual, expected))
    moved = expected if start is None else optax.tree.sub(expected, start)
    assert error <= 0.01 * optax.tree.norm(moved), error


def normal_tree(shapes, dtype, seed):
    rng = np.random.default_rng(seed)
    arrays = (jnp.asarray(rng.standard_normal(shape, np.float32), dtype) for shape in shapes)
    return {f"leaf{index}": array for index, array in enumerate(arrays)}


def compare_on(title, shapes, dtype=jnp.bfloat16, **options):
    def unscaled(_, grads):
        if dtype == jnp.float32:
            return grads
        return jax.tree.map(lambda x: x.astype(jnp.float32) / LOSS_SCALE, grads)

    params, grads = normal_tree(shapes, jnp.float32, 0), normal_tree(shapes, dtype, 1)
    title = f"{title}, {optax.tree.size(params) / 1e6:.1f}M parameters, {dtype.__name__} gradients"
    return compare(title, params, unscaled, grads, **options)


def token_batch(rows, length):
    tokens = jax.random.randint(jax.random.key(1), (rows, length + 1), 0, transformer.VOCABULARY)
    return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "mask": jnp.ones((rows, length))}


def compare_microbatching(params, loss_fn):
    batch, mean = token_batch(8, 64), optax.microbatching.AccumulationType.MEAN
    rivals = {
        "optax.microbatch": optax.microbatch(jax.value_and_grad(loss_fn), 1, 1, mean),
        "jg.microbatched": jg.microbatched(loss_fn, size=1),
    }
    runs = {
        name: Run(*by_update(clipped_adamw()), params, lambda *a, fn=fn: fn(*a)[1], batch, 1)
        for name, fn in rivals.items()
    }
    assert_close(runs["jg.microbatched"]()[0], runs["optax.microbatch"]()[0], params)
    print_ratios("transformer, 8 microbatches in one step", interleaved(runs), "optax.microbatch")


def main():
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    square = [(1024, 1024)] * 16
    layer = [(640, 1920), (1920,), (640, 640), (640,), (640, 2560), (2560,), (2560, 640), (640,)]
    compare_on("16 matrices", square)
    compare_on("an embedding and 3 layers", [(10007, 640), *layer * 3])
    compare_on("every=1, 16 matrices", square, jnp.float32, every=1, rounds=15)
    compare_on("every=1, 16 matrices", square, every=1, rounds=15)
    compare_on("300 tiny leaves", [(64, 64), (64,), (32, 128)] * 100)
    compiles = compare_on("300 small leaves", [(256, 256), (256,), (128, 320)] * 100)
    print_ratios("300 small leaves: trace and compile", compiles, GUARDED)

    params = transformer.init(jax.random.key(0), width=256, layers=6, length=64)
    loss_fn = functools.partial(transformer.mean_loss, dtype=jnp.float32)
    title = f"whole step of a {optax.tree.size(params) / 1e6:.1f}M transformer, 64 tokens"
    compare(title, params, jax.grad(loss_fn), token_batch(1, 64))
    compare_microbatching(params, loss_fn)


if __name__ == "__main__":
    main()
