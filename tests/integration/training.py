"""A run that the checkpoint tests stop and resume. As a script, it saves and is then killed."""

import os
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax import P

import jaxguard as jg

STOP, END = 7, 12  # Windows have 3 microbatches. The second is skipped, and the third is cut.


def data():
    rng = np.random.default_rng(0)
    params = {"w": rng.standard_normal((12, 3), "f"), "b": rng.standard_normal(3, "f")}
    batches = [
        {"x": rng.standard_normal((8, 12), "f"), "mask": rng.integers(1, 9, 8).astype("f")}
        for _ in range(END)
    ]
    batches[4]["x"][0, 0] = np.nan
    return params, batches


def mean_loss(params, batch):
    errors = jnp.mean((batch["x"] @ params["w"] + params["b"]) ** 2, axis=1)
    return jnp.average(errors, weights=batch["mask"])


class Run:
    """float16 parameters on a mesh: fully sharded under `jit`, or replicated under `shard_map`."""

    def __init__(self, devices, axis_name=None, weighted=True):
        self.mesh = jax.sharding.Mesh(jax.devices("cpu")[:devices], ("data",))
        scale = jg.DynamicLossScale(initial=64.0, growth_interval=2)
        settings = {"weighted": weighted, "loss_scale": scale, "axis_name": axis_name}
        self.tx = tx = jg.guard(optax.adamw(0.01), every=3, clip=1.0, **settings)
        params, self.batches = data()
        layout = {"w": self.sharding(P() if axis_name else P("data")), "b": self.sharding(P())}
        self.params = jg.stage(params, layout, dtype=jnp.float16)
        if not weighted:  # Then the mean of the devices' means does not depend on their number.
            self.batches = [batch | {"mask": np.ones(8, "f")} for batch in self.batches]

        def step(params, state, batch):
            wide = optax.tree.cast(params, jnp.float32)
            _, grads = jg.value_and_grad(mean_loss, state, axis_name=axis_name)(wide, batch)
            return tx.apply(grads, state, params, weight=batch["mask"].sum() if weighted else None)

        if axis_name:
            specs = P(), tx.state_specs
            step = jax.shard_map(
                step, mesh=self.mesh, in_specs=(*specs, P("data")), out_specs=specs
            )
        self.step = jax.jit(step)

    def sharding(self, spec):
        return jax.NamedSharding(self.mesh, spec)

    def start(self):
        return self.params, self.tx.init(self.params)

    def train(self, carry, start, stop):
        for batch in self.batches[start:stop]:
            carry = self.step(*carry, jg.stage(batch, self.sharding(P("data"))))
        return carry


def accumulated(window, start, stop):
    params, batches = data()
    for batch in batches[start:stop]:
        grads = {"w": np.nan_to_num(batch["x"][:3].T), "b": params["b"]}
        window = window.add(grads, weight=batch["mask"].sum())
    return window


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    runs = {"jit": Run(4), "shard_map": Run(4, "data")}
    saved = {name: run.train(run.start(), 0, STOP) for name, run in runs.items()}
    saved["accumulator"] = accumulated(jg.Accumulator(data()[0], loss_scale=8), 0, STOP)
    with ocp.StandardCheckpointer() as checkpointer:
        for name, tree in saved.items():
            checkpointer.save(Path(sys.argv[1], name), tree)
    os.kill(os.getpid(), signal.SIGKILL)
