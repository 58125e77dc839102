"""Rival optimizers as compiled steps, and trees to run them on."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxguard as jg
from benchmarks.timing import interleaved, print_ratios
from examples import transformer

EVERY, LOSS_SCALE = 8, 1024.0
ADAMW = optax.adamw(1e-3)
GUARDED = "Optax, guarded"
SQUARE = [(1024, 1024)] * 16


def clipped(inner):
    return optax.chain(optax.clip_by_global_norm(1.0), inner)


def by_update(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return tx.init, step


def by_apply(tx):
    return tx.init, lambda params, state, grads: tx.apply(grads, state, params)


def by_step(tx, loss_fn):
    """It takes a batch in place of the gradients."""
    return tx.init, lambda params, state, batch: tx.step(loss_fn, params, state, batch)[:2]


def optimizers(every, inner, unguarded):
    peer = optax.apply_if_finite(clipped(inner), 100)
    rivals = {GUARDED: by_update(peer if every == 1 else optax.MultiSteps(peer, every))}
    if unguarded:
        rivals["Optax, unguarded"] = by_update(optax.MultiSteps(clipped(inner), every))
    ours = jg.guard(inner, every=every, clip=1.0)
    return rivals | {"guard: update": by_update(ours), "guard: apply": by_apply(ours)}


class Run:
    """A step that is called for one window at a time."""

    def __init__(self, init, step, params, gradient_of, inputs, every, *, jit=True, donate=True):
        def whole(params, state, inputs):
            return step(params, state, gradient_of(params, inputs))

        params = jax.tree.map(jnp.copy, params)
        self.carry, self.inputs, self.every = (params, init(params)), inputs, every
        self.step = jax.jit(whole, donate_argnums=(0, 1) if donate else ()) if jit else whole
        if jit:
            start = time.perf_counter()
            memory = self.step.lower(*self.carry, inputs).compile().memory_analysis()
            self.compile_seconds = time.perf_counter() - start
            size = sum(x.nbytes for x in jax.tree.leaves(params))
            held = memory.argument_size_in_bytes + memory.output_size_in_bytes
            self.temporary_bytes = memory.temp_size_in_bytes
            self.temporaries = memory.temp_size_in_bytes / size
            self.peak_bytes = held - memory.alias_size_in_bytes + memory.temp_size_in_bytes

    def __call__(self):
        for _ in range(self.every):
            self.carry = self.step(*self.carry, self.inputs)
        return jax.block_until_ready(self.carry)[0]


def agreeing_runs(params, gradient_of, inputs, every=EVERY, inner=ADAMW, unguarded=False, **how):
    """A `Run` of each rival, after a first window has shown that they give the same parameters."""
    runs = {
        name: Run(*optimizer, params, gradient_of, inputs, every, **how)
        for name, optimizer in optimizers(every, inner, unguarded).items()
    }
    expected, *others = (run() for run in runs.values())
    for actual in others:
        assert_close(actual, expected, params)
    return runs


def compare(title, params, gradient_of, inputs, rounds=7, **options):
    runs = agreeing_runs(params, gradient_of, inputs, **options)
    title = f"{title}, {optax.tree.size(params) / 1e6:.1f}M parameters: one window"
    print_ratios(title, interleaved(runs, rounds), GUARDED)
    if options.get("jit", True):
        print("  compile, s:", *(f"{run.compile_seconds:.1f}" for run in runs.values()))
        print("  temporaries / parameters:", *(f"{run.temporaries:.3f}" for run in runs.values()))
        print("  peak, MB:", *(f"{run.peak_bytes / 1e6:.1f}" for run in runs.values()), flush=True)


def compare_on(title, shapes, dtype=jnp.bfloat16, **options):
    params, grads = normal_tree(shapes, jnp.float32, 0), normal_tree(shapes, dtype, 1)
    compare(f"{title}, {dtype.__name__} gradients", params, unscaled, grads, **options)


def unscaled(_, grads):
    return jax.tree.map(lambda x: x if x.dtype == "f4" else x.astype("f4") / LOSS_SCALE, grads)


def assert_close(actual, expected, start=None):
    """Within 1% of the distance from `start`, or from zero."""

    def distance(a, b):
        pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
        return sum(np.sum(np.square(np.float32(x) - np.float32(y))) for x, y in pairs) ** 0.5

    start = jax.tree.map(np.zeros_like, expected) if start is None else start
    assert distance(actual, expected) <= 0.01 * distance(expected, start)


def normal_tree(shapes, dtype, seed):
    rng = np.random.default_rng(seed)
    arrays = (rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes)
    return {f"leaf{index}": jnp.array(array) for index, array in enumerate(arrays)}


def token_batch(rows, length):
    tokens = jax.random.randint(jax.random.key(1), (rows, length + 1), 0, transformer.VOCABULARY)
    return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "mask": jnp.ones((rows, length))}
