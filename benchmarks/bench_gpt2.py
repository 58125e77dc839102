"""Step time and peak memory of fine-tuning distilgpt2, beside plain Optax.

The weights are random, which changes neither figure, so that nothing has to be downloaded.
"""

import functools

import jax
import jax.numpy as jnp
import optax

import jaxguard as jg
from benchmarks.timing import interleaved, print_ratios
from benchmarks.updates import ADAMW, Run, assert_close, by_step, by_update, clipped
from examples import gpt2

DISTILGPT2 = gpt2.Config(50257, 1024, 768, 12, 6, 1e-5, 50256)
EVERY, ROWS, LENGTH = 4, 2, 64
PLAIN, GUARD = "MultiSteps(chain(clip, adamw)), float32 parameters", "guard, float32 parameters"


def main():
    params = jax.device_put(gpt2.random_params(DISTILGPT2))
    tokens = jax.random.randint(jax.random.key(0), (ROWS, LENGTH + 1), 0, DISTILGPT2.vocab_size)
    mask = jnp.ones((ROWS, LENGTH), bool)
    batch = {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "mask": mask}
    loss_fn = functools.partial(gpt2.mean_loss, config=DISTILGPT2)

    plain = by_update(optax.MultiSteps(clipped(ADAMW), EVERY))
    guarded = by_step(jg.guard(ADAMW, every=EVERY, clip=1.0), loss_fn)
    halves = optax.tree.cast(params, jnp.bfloat16)
    runs = {
        PLAIN: Run(*plain, params, jax.grad(loss_fn), batch, EVERY),
        GUARD: Run(*guarded, params, lambda _, batch: batch, batch, EVERY),
        "guard, bfloat16 parameters": Run(*guarded, halves, lambda _, batch: batch, batch, EVERY),
    }
    assert_close(runs[GUARD](), runs[PLAIN](), params)
    steps = {name: seconds / EVERY for name, seconds in interleaved(runs, rounds=3).items()}
    title = f"one step of {ROWS} x {LENGTH} tokens in bfloat16, averaged over a window of {EVERY}"
    print_ratios(title, steps, PLAIN)
    print("  peak memory, GiB:", *(f"{run.peak_bytes / 2**30:.2f}" for run in runs.values()))
    print(
        "  of which temporaries:", *(f"{run.temporary_bytes / 2**30:.2f}" for run in runs.values())
    )


if __name__ == "__main__":
    main()
