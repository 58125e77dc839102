"""Flax Linen: a `TrainState` with batch statistics, and a layer that multiplies in fp8."""

import flax.linen as nn
import jax
import optax
from flax.training import train_state
from regression_data import mean_squared_error, microbatches, print_summary

import jaxguard as jg


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(32, use_bias=False, dot_general_cls=nn.Fp8DirectDotGeneralOp)(x)
        x = nn.BatchNorm(use_running_average=False)(x)
        return nn.Dense(1)(nn.relu(x))[:, 0]


class TrainState(train_state.TrainState):
    batch_stats: dict


@jg.jit
def step(state, batch):
    def mean_loss(variables):
        variables = variables | {"batch_stats": state.batch_stats}
        predicted, changed = state.apply_fn(variables, batch["x"], mutable="batch_stats")
        return mean_squared_error(predicted, batch), changed

    (loss, changed), grads = jg.value_and_grad(mean_loss, state, has_aux=True)(state.params)
    return jg.apply_gradients(state, grads, weight=batch["mask"].sum(), **changed), loss


def main():
    model = Model()
    variables = model.init(jax.random.key(0), next(microbatches())["x"])
    batch_stats = variables.pop("batch_stats")  # The parameters and the fp8 statistics remain.
    tx = jg.guard(optax.adam(0.02), every=2, weighted=True, clip=1.0)
    state = TrainState.create(
        apply_fn=model.apply, params=variables, tx=tx, batch_stats=batch_stats
    )
    losses = []
    for batch in microbatches():
        state, loss = step(state, batch)
        losses.append(loss)
    print("checks:", step.report())
    print_summary(losses, jg.status(state))
    return state


if __name__ == "__main__":
    main()
