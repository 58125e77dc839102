"""Equinox: the whole model is the parameters, with its functions and settings left in."""

import equinox as eqx
import jax
import optax
from regression_data import FEATURES, ROWS, mean_squared_error, microbatches, print_summary

import jaxguard as jg


class Model(eqx.Module):
    dropout: eqx.nn.Dropout
    mlp: eqx.nn.MLP

    def __init__(self, key):
        self.dropout = eqx.nn.Dropout(0.01)
        self.mlp = eqx.nn.MLP(FEATURES, "scalar", width_size=32, depth=1, key=key)

    def __call__(self, x, key):
        return self.mlp(self.dropout(x, key=key))


def mean_loss(model, batch, key):
    return mean_squared_error(jax.vmap(model)(batch["x"], jax.random.split(key, ROWS)), batch)


@eqx.filter_jit
def step(model, tx, state, batch, key):
    key, subkey = jax.random.split(key)
    model, state, loss = tx.step(mean_loss, model, state, batch, subkey, weight=batch["mask"].sum())
    return model, state, key, loss


def main():
    model_key, key = jax.random.split(jax.random.key(0))
    model = Model(model_key)
    tx = jg.guard(optax.adam(0.02), every=2, weighted=True, clip=1.0)
    state = tx.init(eqx.filter(model, eqx.is_inexact_array))
    print("checks:", jg.check(step, model, tx, state, next(microbatches()), key))
    losses = []
    for batch in microbatches():
        model, state, key, loss = step(model, tx, state, batch, key)
        losses.append(loss)
    print_summary(losses, jg.status(state))
    return model


if __name__ == "__main__":
    main()
