"""Data-parallel training over several processes, whose shares of the tokens are uneven.

Start it once for each process, here or on the machines of a cluster:

    python train_distributed.py --coordinator 127.0.0.1:7355 --processes 2 --index 0 &
    python train_distributed.py --coordinator 127.0.0.1:7355 --processes 2 --index 1

With no arguments it is one process, and prints the same losses.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P

import jaxguard as jg

VOCABULARY, ROWS, LENGTH, EVERY, WINDOWS = 8, 16, 16, 2, 5


def microbatch(number):
    """All processes' rows. The first has one token and the last has sixteen."""
    inputs = np.random.default_rng(number).integers(VOCABULARY, size=(ROWS, LENGTH))
    return {"inputs": inputs, "targets": (inputs + 1) % VOCABULARY, "mask": np.tri(ROWS) > 0}


def own_rows(batch):
    """Stands for a loader that reads only this process's part."""
    return jax.tree.map(lambda x: np.split(x, jax.process_count())[jax.process_index()], batch)


def mean_loss(table, batch):
    logits = jax.nn.one_hot(batch["inputs"], VOCABULARY) @ table
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    return jnp.mean(losses, where=batch["mask"])


def train(mesh, axis_name):
    """With an `axis_name` the step sees one device's rows, and without one it sees all of them."""
    inner = optax.sgd(4.0, momentum=0.5)
    tx = jg.guard(inner, every=EVERY, weighted=True, clip=1.0, axis_name=axis_name)

    def step(table, state, batch):
        return tx.step(mean_loss, table, state, batch, weight=batch["mask"].sum())[:2]

    if axis_name:
        specs = P(), tx.state_specs
        step = jax.shard_map(step, mesh=mesh, in_specs=(*specs, P("data")), out_specs=specs)
    step = jg.jit(step, donate_argnums=(0, 1))

    table = jg.stage(np.zeros((VOCABULARY, VOCABULARY)), jax.NamedSharding(mesh, P()))
    state = tx.init(table)
    for number in range(WINDOWS * EVERY):
        batch = jg.stage(own_rows(microbatch(number)), jax.NamedSharding(mesh, P("data")))
        table, state = step(table, state, batch)
    return np.asarray(table)


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--index", type=int, default=0, help="this process's number, from 0")
    parser.add_argument("--gpus", type=int, nargs="+", default=[0], help="those of this process")
    arguments = parser.parse_args(argv)
    if arguments.processes > 1:
        if not arguments.coordinator:
            parser.error("several processes need a --coordinator")
        jax.distributed.initialize(
            arguments.coordinator,
            num_processes=arguments.processes,
            process_id=arguments.index,
            local_device_ids=arguments.gpus,
            cluster_detection_method="deactivate",
            coordinator_bind_address=arguments.coordinator,
        )
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    if ROWS % mesh.size:
        parser.error(f"{ROWS} rows cannot be divided among {mesh.size} devices")
    for name, axis_name in ("jit", None), ("shard_map", "data"):
        loss = mean_loss(train(mesh, axis_name), microbatch(WINDOWS * EVERY))
        print(f"{name}: loss {np.log(VOCABULARY):.6f} -> {loss:.6f}", flush=True)


if __name__ == "__main__":
    main()
