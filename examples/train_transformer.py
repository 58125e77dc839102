"""A tour of jaxguard on a small transformer, which learns the lines of a text in float16.

The checker finds a planted leak, `jg.cost` gives the mended step's memory, and `jg.guard` trains it
through a poisoned batch. Lines differ in length, so each microbatch is weighted by its tokens.
"""

import argparse
import functools
import pydoc_data.topics
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformer
from rich.console import Console
from rich.progress import Progress

import jaxguard as jg

LENGTH, ROWS, EVERY = 64, 8, 4
console = Console()


def leaky_mix(scores, values):
    """`transformer.causal_mix` with the planted mistake: `k=1` shows each position the next one."""
    return jax.nn.softmax(scores, where=jnp.tri(LENGTH, k=1) > 0).astype(values.dtype) @ values


def read_lines(parser, path):
    """The text's lines as UTF-8, with long ones cut into pieces that the model can take."""
    try:
        text = path.read_text("utf-8-sig") if path else "\n".join(pydoc_data.topics.topics.values())
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {str(path)!r} as UTF-8 text: {error}")
    lines = [line.strip().encode() for line in text.splitlines()]
    pieces = [line[i : i + LENGTH + 1] for line in lines for i in range(0, len(line) - 1, LENGTH)]
    return pieces or parser.error(f"{str(path)!r} has no line of two characters or more")


def sample(lines, rng):
    tokens, mask = np.zeros((ROWS, LENGTH + 1), np.int32), np.zeros((ROWS, LENGTH), np.float32)
    for row, index in enumerate(rng.integers(len(lines), size=ROWS)):
        line = lines[index]
        tokens[row, : len(line)], mask[row, : len(line) - 1] = list(line), 1
    return {"tokens": tokens, "mask": mask}


def shifted(batch):
    tokens = batch["tokens"]
    return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "mask": batch["mask"]}


def next_byte_loss(params, batch, mix=transformer.causal_mix):
    # Shifting inside the step shows the checker which label is which token.
    return transformer.mean_loss(params, shifted(batch), mix=mix)


def make_step(tx, loss_fn):
    @functools.partial(jg.jit, donate_argnums=(0, 1))
    def step(params, state, batch):
        tokens = jnp.count_nonzero(batch["mask"])
        return tx.step(loss_fn, params, state, batch, weight=tokens)

    return step


def train(step, params, state, lines, windows):
    rng, losses = np.random.default_rng(0), []
    with Progress(console=console) as progress:
        bar = progress.add_task("compiling", total=windows)
        for window in range(windows):
            batches = [sample(lines, rng) for _ in range(EVERY)]
            if window == windows // 2:
                batches[1]["mask"][0, 0] = np.nan
                print(f"window {window}: one batch is poisoned with a NaN")
            for batch in batches:
                params, state, _ = step(params, state, batch)
            status = jg.status(state)
            if status.skipped:
                first, *others = status.nonfinite_leaves
                print(f"window {window}: skipped; not finite: {first} and {len(others)} more")
            else:
                losses.append(float(status.loss))
                text = f"loss {np.mean(losses[-10:]):.3f}, loss scale {status.loss_scale:.0f}"
                progress.update(bar, description=text)
            progress.advance(bar)
    return params, state, losses


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's own documentation")
    parser.add_argument("--windows", type=int, default=400, help="optimizer steps (default: 400)")
    arguments = parser.parse_args(argv)
    if arguments.windows < 10:
        parser.error("--windows must be 10 or more")
    lines = read_lines(parser, arguments.text)

    rate = optax.warmup_cosine_decay_schedule(0, 1e-2, arguments.windows // 10, arguments.windows)
    tx = jg.guard(optax.adamw(rate), every=EVERY, weighted=True, clip=1.0, loss_scale="dynamic")
    params = transformer.init(jax.random.key(0), width=96, layers=2, length=LENGTH)
    print(f"{optax.tree.size(params):,} parameters, {len(lines):,} lines of text")
    state, batch = tx.init(params), sample(lines, np.random.default_rng(0))

    console.rule("1. Is the step right?")
    leaky_step = make_step(tx, functools.partial(next_byte_loss, mix=leaky_mix))
    console.print(jg.check(leaky_step, params, state, batch), soft_wrap=True)
    step = make_step(tx, next_byte_loss)
    print("\nWith the mask mended:", jg.check(step, params, state, batch))

    console.rule("2. Will it fit?")
    console.print(jg.cost(step, params, state, batch))

    console.rule("3. Will it survive a bad batch?")
    params, state, losses = train(step, params, state, lines, arguments.windows)
    status = jg.status(state)
    print(f"loss {losses[0]:.3f} -> {np.mean(losses[-5:]):.3f}", end=": ")
    print(f"{status.steps} windows applied, {status.skipped_nonfinite} skipped")


if __name__ == "__main__":
    main()
