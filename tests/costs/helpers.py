"""Small programs, and ways to name their lines."""

import linecache

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec as P

MIB = 2**20
optimizer = optax.adam(1e-3)


def mesh(**sizes):
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))


def array(*shape, dtype=jnp.float32, on=None, spec=()):
    sharding = on and NamedSharding(on, P(*spec))
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def code(entry):
    """The text of an entry's line."""
    source = entry.source
    return linecache.getline(source.file, source.line).strip() if source else ""


def notes(result):
    return {str(finding.kind): finding for finding in result.findings}


def mlp_loss(params, x):
    hidden = jnp.tanh(x @ params["first"])
    return jnp.mean((hidden @ params["second"]) ** 2)


def train_step(params, opt_state, x):
    loss, grads = jax.value_and_grad(mlp_loss)(params, x)
    updates, opt_state = optimizer.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, loss


def train_arguments(on=None, params_spec=(), state_spec=(), batch=64):
    """4 MiB of parameters, and 8 of optimizer state."""

    def placed(tree, spec):
        def place(x):
            return array(*x.shape, dtype=x.dtype, on=on, spec=spec if x.ndim else ())

        return jax.tree.map(place, tree)

    params = {"first": array(512, 1024), "second": array(1024, 512)}
    opt_state = jax.eval_shape(optimizer.init, params)
    x = array(batch, 512, on=on, spec=on.axis_names[:1] if on else ())
    return placed(params, params_spec), placed(opt_state, state_spec), x
