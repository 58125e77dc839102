"""What `jg.probe` costs on the step of examples/finetune_gpt2.py, beside compiling and running it.

The weights are random, so that nothing has to be downloaded. Each side has a process of its own,
whose peak memory is the figure. Times are the CPU's, over all threads.
"""

import json
import resource
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxguard as jg
from benchmarks.bench_gpt2 import DISTILGPT2
from examples import gpt2

EVERY, LENGTH, LENGTHS = 4, 64, (64, 23, 41, 12)


def example():
    """The example's step, its first state, and a batch of lines that are padded with zeros."""
    drawn = gpt2.random_params(DISTILGPT2)
    params = {name: jnp.asarray(drawn.pop(name), jnp.bfloat16) for name in list(drawn)}
    tx = jg.guard(optax.adamw(5e-5), every=EVERY, weighted=True, clip=1.0)

    def step(params, state, batch):
        weight = batch["mask"].sum()
        return tx.step(gpt2.mean_loss, params, state, batch, DISTILGPT2, weight=weight)

    tokens = np.random.default_rng(0).integers(1, DISTILGPT2.vocab_size, size=(4, LENGTH + 1))
    is_real = np.arange(LENGTH + 1) <= np.array(LENGTHS)[:, None]
    tokens = (tokens * is_real).astype(np.int32)
    batch = {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "mask": is_real[:, 1:]}
    return (
        jax.jit(step, donate_argnums=(0, 1)),
        *jax.block_until_ready((params, tx.init(params))),
        batch,
    )


def train():
    step, params, state, batch = example()
    start = time.process_time()
    compiled = step.lower(params, state, batch).compile()
    ready = time.process_time()
    for _ in range(EVERY):
        params, state, _ = jax.block_until_ready(compiled(params, state, batch))
    return {"compile": ready - start, "step": (time.process_time() - ready) / EVERY}


def probe():
    step, *args = example()
    start = time.process_time()
    report = jg.probe(step, *args)
    return {"probe": time.process_time() - start, "report": str(report)}


def in_a_process(side):
    command = [sys.executable, "-m", "benchmarks.bench_probes", side]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main():
    plain, probed = in_a_process("train"), in_a_process("probe")
    budget = 5 * plain["compile"] + 100 * plain["step"]
    print(probed["report"])
    print(f"\nthe step compiles in {plain['compile']:.1f} s and runs in {plain['step']:.2f} s")
    share = probed["probe"] / budget
    print(f"jg.probe takes {probed['probe']:.1f} s: {share:.0%} of 5 compiles and 100 steps")
    print(f"peak memory: {plain['peak']:.2f} GiB to train, and {probed['peak']:.2f} GiB to probe")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        figures = {"train": train, "probe": probe}[sys.argv[1]]()
        unit = 1 if sys.platform == "darwin" else 1024
        figures["peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30
        print(json.dumps(figures))
