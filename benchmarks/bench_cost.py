"""What `jg.cost` adds to a compile, and how near its peak is to a real call's memory."""

import functools
import os
import re
import resource
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import optax

import jaxguard as jg
from examples import fit_7b, transformer

optimizer = optax.adamw(1e-3)
REAL_RUNS = {"long sequences": (128, 4, 512, 8), "wide layers": (1024, 2, 64, 8)}


def train_step(params, opt_state, batch):
    grads = jax.grad(transformer.mean_loss)(params, batch)
    updates, opt_state = optimizer.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state


def unrolled(width, layers, length, batch):
    init = functools.partial(transformer.init, width=width, layers=layers, length=length)
    params = jax.eval_shape(init, jax.random.key(0))
    tokens = jax.ShapeDtypeStruct((batch, length), jnp.int32)
    batch = {"inputs": tokens, "targets": tokens, "mask": tokens.update(dtype=jnp.float32)}
    args = params, jax.eval_shape(optimizer.init, params), batch
    return jax.jit(train_step, donate_argnums=(0, 1)), args


def beside_the_compile(name, step, args, on, rounds):
    """Both trace, lower and compile from nothing."""
    count = max(x.sharding.num_devices if x.sharding else 1 for x in jax.tree.leaves(args))
    mesh = (
        jg.costs.described_mesh(on, count) if on else jax.sharding.Mesh(jax.devices()[:1], "data")
    )

    def place(x):
        return x.update(
            sharding=jax.NamedSharding(mesh, x.sharding.spec if x.sharding else jax.P())
        )

    args = jax.tree.map(place, args)

    def plain():
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            step.lower(*args).compile()

    def cost():
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            jg.cost(step, *args)

    seconds = {plain: [], cost: []}
    for run in [plain, cost] * rounds:
        jax.clear_caches()
        start = processor_seconds()
        run()
        seconds[run].append(processor_seconds() - start)
    base, ours = min(seconds[plain]), min(seconds[cost])
    print(f"  {name:24} {on or 'here':5} {base:6.2f} s, cost takes {ours / base:.2f}x", flush=True)


def processor_seconds():
    """With those of child processes, since the GPU compiler calls ptxas."""
    return sum(os.times()[:4])


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def real_run(name):
    """In a process of its own, whose high-water mark is reset after the compile."""
    step, args = unrolled(*REAL_RUNS[name])
    predicted, compiled = jg.cost(step, *args).peak_bytes, step.lower(*args).compile()
    fill = jax.jit(lambda: optax.tree.ones_like(args)).lower().compile()
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    jax.block_until_ready(compiled(*fill()))
    measured = resident("VmHWM") - before
    print(
        f"  {name:24} {predicted / 2**20:6.0f} MiB predicted, {measured / 2**20:6.0f} MiB measured"
    )


def main():
    cards = ["h100"] if jg.costs.has_cuda_plugin() else []
    if cards:
        start = time.perf_counter()
        subprocess.run([sys.executable, fit_7b.__file__], check=True, stdout=subprocess.DEVNULL)
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
        print(f"\nexamples/fit_7b.py: {time.perf_counter() - start:.0f} s, {peak:.2f} GiB")
    print("\ncost beside jit(step).lower(...).compile(), in processor time, the best of each")
    for on in [None, *cards]:
        beside_the_compile("1 layer", *unrolled(64, 1, 64, 8), on, rounds=5)
        beside_the_compile("12 unrolled layers", *unrolled(256, 12, 128, 8), on, rounds=3)
    for on in cards:
        step = fit_7b.make_step(jax.checkpoint(fit_7b.layer))
        beside_the_compile("7B, scanned, 8 devices", step, fit_7b.arguments(), on, rounds=3)
    if sys.platform == "linux":
        print("\nthe peak beside the resident memory of a real call on the CPU", flush=True)
        for name in REAL_RUNS:
            command = [sys.executable, "-m", "benchmarks.bench_cost", name]
            # Otherwise malloc keeps what the compiler freed, and the call seems to need less.
            settings = {"JAX_PLATFORMS": "cpu", "MALLOC_MMAP_THRESHOLD_": "65536"}
            subprocess.run(command, check=True, env=os.environ | settings)


if __name__ == "__main__":
    real_run(sys.argv[1]) if sys.argv[1:] else main()
