"""Wrapped, each optimizer of Optax follows its own path on the full batch."""

import inspect

import jax
import optax
import pytest

import jaxguard as jg
from tests.gradients.helpers import assert_close, by_update, mean_loss, regression, rows_of

NEEDS_THE_OBJECTIVE = {"lbfgs", "sophia"}


def takes_only_a_rate(factory):
    parameters = inspect.signature(factory).parameters
    required = {name for name, p in parameters.items() if p.default is p.empty}
    return "learning_rate" in parameters and required <= {"learning_rate"}


def without_keywords(tx):
    return optax.GradientTransformation(tx.init, tx.update)


OPTIMIZERS = {
    name: lambda factory=factory: factory(learning_rate=0.05)
    for module in (optax, optax.contrib)
    for name, factory in inspect.getmembers(module, inspect.isfunction)
    if takes_only_a_rate(factory) and name not in {"optimistic_adam", *NEEDS_THE_OBJECTIVE}
} | {
    "noisy_sgd": lambda: optax.noisy_sgd(0.05, key=0),
    "polyak_sgd": optax.polyak_sgd,
    "lookahead": lambda: optax.lookahead(optax.adam(0.05), 2, 0.5),
    "mechanize": lambda: optax.contrib.mechanize(optax.adam(1.0), s_init=1e-2),
    "sam": lambda: without_keywords(optax.contrib.sam(optax.sgd(0.05), optax.sgd(0.01))),
    "reduce_on_plateau": lambda: optax.chain(optax.sgd(0.05), optax.contrib.reduce_on_plateau()),
    "injected": lambda: optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.1, 0, 5)),
    "partition": lambda: optax.partition(
        {0: optax.adam(0.1), 1: optax.set_to_zero()}, {"w": 0, "b": 1}
    ),
}


def trained(tx, params, pieces, extra_of):
    """The parameters after three passes over `pieces`, a stack of batches."""

    def step(carry, batch):
        params, state = carry
        loss, grads = jax.value_and_grad(mean_loss)(getattr(params, "fast", params), batch)
        return by_update(tx)(grads, state, params, value=loss, **extra_of(batch, grads)), None

    # A scan would refuse the plain optimizers whose state changes type.
    carry, step = (params, tx.init(params)), jax.jit(step)
    for batch in pieces * 3:
        carry, _ = step(carry, batch)
    return carry[0]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_uneven_microbatches_give_the_full_batchs_path(name):
    params, batch = regression()
    if name == "lookahead":
        params = optax.LookaheadParams.init_synced(params)
    inner = optax.with_extra_args_support(OPTIMIZERS[name]())
    expected = trained(inner, params, [batch], lambda *_: {})
    every = 1 if name in ("adafactor", "lookahead", "muon", "noisy_sgd", "polyak_sgd") else None
    for count in filter(None, [3, every]):
        pieces = [rows_of(batch, start, start + 12 // count) for start in range(0, 12, 12 // count)]
        tx = jg.guard(inner, every=count, weighted=True, warn=False)
        actual = trained(tx, params, pieces, lambda batch, _: {"weight": batch["mask"].sum()})
        assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", sorted(NEEDS_THE_OBJECTIVE))
def test_an_objective_works_on_one_batch_and_is_refused_over_several(name):
    params, batch = regression()
    inner = optax.lbfgs() if name == "lbfgs" else optax.contrib.sophia(0.05)

    def extra_of(batch, grads):
        key = "value_fn" if name == "lbfgs" else "obj_fn"
        return {key: lambda params: mean_loss(params, batch)} | (
            {"grad": grads} if name == "lbfgs" else {}
        )

    expected = trained(inner, params, [batch], extra_of)
    assert_close(trained(jg.guard(inner), params, [batch], extra_of), expected, 1e-3, 1e-4)
    with pytest.raises(ValueError, match="lbfgs" if name == "lbfgs" else "obj_fn"):
        trained(jg.guard(inner, every=2), params, [batch], extra_of)


def test_per_example_gradients_are_refused_by_name():
    with pytest.raises(ValueError, match="dpsgd"):
        jg.guard(optax.contrib.dpsgd(0.1, 1.0, 1.0, 0)).init(regression()[0])
