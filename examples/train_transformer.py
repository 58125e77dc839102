"""Train a small transformer on the lines of a text, in float16, behind `guard`.

Lines differ in length, so each microbatch is weighted by its tokens. Halfway through, one batch is
poisoned; at the end, a gradient of the wrong shape is offered.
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
from rich.progress import Progress

import jaxguard as jg

LENGTH, ROWS, EVERY = 64, 8, 4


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
    return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "mask": mask}


def make_step(tx):
    @functools.partial(jg.jit, donate_argnums=(0, 1))
    def step(params, state, batch):
        tokens = jnp.count_nonzero(batch["mask"])
        return tx.step(transformer.mean_loss, params, state, batch, weight=tokens)

    return step


def train(step, params, state, lines, windows):
    rng, losses = np.random.default_rng(0), []
    with Progress() as progress:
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
    parser.add_argument("--windows", type=int, default=600, help="optimizer steps (default: 600)")
    arguments = parser.parse_args(argv)
    if arguments.windows < 10:
        parser.error("--windows must be 10 or more")
    lines = read_lines(parser, arguments.text)

    rate = optax.warmup_cosine_decay_schedule(0, 1e-2, arguments.windows // 10, arguments.windows)
    tx = jg.guard(optax.adamw(rate), every=EVERY, weighted=True, clip=1.0, loss_scale="dynamic")
    params = transformer.init(jax.random.key(0), width=96, layers=2, length=LENGTH)
    print(f"{optax.tree.size(params):,} parameters, {len(lines):,} lines of text")
    params, state, losses = train(make_step(tx), params, tx.init(params), lines, arguments.windows)
    status = jg.status(state)
    print(f"loss {losses[0]:.3f} -> {np.mean(losses[-5:]):.3f}", end=": ")
    print(f"{status.steps} windows applied, {status.skipped_nonfinite} skipped")

    print("\nA gradient that would broadcast against its parameter is refused:\n")
    grads = jax.tree.map(jnp.zeros_like, params) | {"head": jnp.zeros(transformer.VOCABULARY)}
    try:
        tx.update(grads, state, params, weight=1)
    except jg.GradientTransformError as error:
        print(error)


if __name__ == "__main__":
    main()
