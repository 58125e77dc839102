"""Fine-tune GPT-2 on the lines of a text file, in bfloat16.

Each microbatch is weighted by its tokens. The run is recorded and saved in --folder: stop it at any
time, and the same command goes on from the last checkpoint. Besides jaxguard it needs
huggingface_hub, safetensors, tokenizers 1.0 or later, and orbax-checkpoint.
"""

import argparse
import functools
from pathlib import Path

import gpt2
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import jaxguard as jg


def count(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def make_parser():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("text", type=Path, help="UTF-8, with one example on each line")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or a folder")
    parser.add_argument("--folder", type=Path, default="gpt2-run", help="for checkpoints, traces")
    parser.add_argument("--microbatches", type=count, default=400, help="in the whole run")
    parser.add_argument("--every", type=count, default=4, help="microbatches in a window")
    parser.add_argument("--save-every", type=count, default=50, help="microbatches between saves")
    parser.add_argument("--rows", type=count, default=4, help="lines in a microbatch")
    parser.add_argument("--length", type=count, default=64, help="tokens in a row")
    parser.add_argument("--rate", type=float, default=5e-5, help="the learning rate")
    return parser


def tokenized(lines, tokenizer, end, length):
    """Each line's tokens between two `end` tokens, in pieces of at most `length` targets."""
    rows = [[end, *tokenizer.encode(line).ids, end] for line in lines]
    return [row[i : i + length + 1] for row in rows for i in range(0, len(row) - 1, length)]


def microbatch(pieces, number, rows, length):
    """Depends on nothing but its number, so a resumed run sees the same data."""
    tokens, mask = np.zeros((rows, length + 1), np.int32), np.zeros((rows, length), bool)
    for row, index in enumerate(np.random.default_rng(number).integers(len(pieces), size=rows)):
        piece = pieces[index]
        tokens[row, : len(piece)], mask[row, : len(piece) - 1] = piece, True
    return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "mask": mask}


def make_step(tx, config):
    @functools.partial(jg.jit, donate_argnums=(0, 1))
    def step(params, state, batch):
        return tx.step(gpt2.mean_loss, params, state, batch, config, weight=batch["mask"].sum())

    return step


def train(arguments, config, params, pieces):
    tx = jg.guard(optax.adamw(arguments.rate), every=arguments.every, weighted=True, clip=1.0)
    state, step, folder = tx.init(params), make_step(tx, config), arguments.folder
    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    with ocp.CheckpointManager(folder.absolute() / "checkpoints", options=options) as manager:
        if done := manager.latest_step() or 0:
            params, state = manager.restore(done, args=ocp.args.StandardRestore((params, state)))
            print(f"resuming after microbatch {done}, {jg.status(state).microbatches} in a window")
        numbers = range(done + 1, arguments.microbatches + 1)
        batches = (microbatch(pieces, n, arguments.rows, arguments.length) for n in numbers)
        trace = folder / f"trace{len(list(folder.glob('trace*.jsonl')))}.jsonl"
        with jg.Recorder(trace, values=True, first_step=done + 1) as recorder:
            watched = recorder.watch(step)
            for number, batch in zip(numbers, jg.prefetch(batches), strict=True):
                params, state, loss = watched(params, state, batch)
                print(f"microbatch {number}: loss {loss:.3f} on {batch['mask'].sum()} tokens")
                if number % arguments.save_every == 0 or number == numbers[-1]:
                    manager.save(number, args=ocp.args.StandardSave((params, state)))
    status = jg.status(state)
    print(f"{status.steps} windows applied, {status.skipped_nonfinite} skipped")
    print(f"checks: {step.report()}\nrecorded in {trace}: {recorder.report()}")
    return params, state


def main(argv=None):
    parser = make_parser()
    arguments = parser.parse_args(argv)
    try:
        text = arguments.text.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {str(arguments.text)!r} as UTF-8 text: {error}")
    if not (lines := [line.strip() for line in text.splitlines() if line.strip()]):
        parser.error(f"{str(arguments.text)!r} has no text")
    try:
        config, params, tokenizer = gpt2.load(arguments.model)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load the model {arguments.model!r}: {error}")
    if arguments.length > config.n_positions:
        parser.error(f"this model takes a --length of at most {config.n_positions}")

    # The guard keeps float32 masters of these, in which small updates add up.
    params = optax.tree.cast(params, jnp.bfloat16)
    pieces = tokenized(lines, tokenizer, config.eos_token_id, arguments.length)
    print(f"{optax.tree.size(params):,} parameters, {len(lines):,} lines")
    return train(arguments, config, params, pieces)


if __name__ == "__main__":
    main()
