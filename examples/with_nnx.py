"""Flax NNX: the guard goes into `nnx.Optimizer`, and its `step` changes both in place."""

import optax
from flax import nnx
from regression_data import FEATURES, mean_squared_error, microbatches, print_summary

import jaxguard as jg


class Model(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(FEATURES, 32, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(32, rngs=rngs)
        self.dropout = nnx.Dropout(0.05, rngs=rngs)
        self.head = nnx.Linear(32, 1, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.relu(self.norm(self.hidden(x)))))[:, 0]


def mean_loss(model, batch):
    return mean_squared_error(model(batch["x"]), batch)


@nnx.jit
def step(model, optimizer, batch):
    _, _, loss = optimizer.tx.step(mean_loss, model, optimizer, batch, weight=batch["mask"].sum())
    return loss


def main():
    model = Model(nnx.Rngs(0))
    tx = jg.guard(optax.adam(0.02), every=2, weighted=True, clip=1.0)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    print("checks:", jg.check(step, model, optimizer, next(microbatches())))
    losses = [step(model, optimizer, batch) for batch in microbatches()]
    print_summary(losses, jg.status(optimizer))
    return model


if __name__ == "__main__":
    main()
