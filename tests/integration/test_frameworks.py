"""Flax NNX, Linen and Equinox: the examples, and what a model keeps beside its weights."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax.training.train_state import TrainState

import jaxguard as jg
from tests.gradients.helpers import assert_close, assert_equal, mean_loss, regression, rows_of
from tests.integration.helpers import example


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)  # It lags behind JAX.


@pytest.mark.parametrize("framework", ["nnx", "linen", "equinox"])
def test_the_example_learns_and_outlives_a_nan(framework, request, capsys):
    if framework == "nnx":
        request.getfixturevalue("nnx")
    trained = example(f"with_{framework}").main()
    printed = capsys.readouterr().out
    assert "checks: no findings" in printed and "39 windows applied, 1 skipped" in printed
    first, last = map(float, re.search(r"loss (\S+) -> (\S+):", printed).groups())
    assert last < first / 3
    floats = [x for x in jax.tree.leaves(trained) if getattr(x, "dtype", None) == np.dtype("f")]
    assert floats and all(np.isfinite(x).all() for x in floats)


def test_the_lora_example_trains_its_adapters_alone(capsys):
    start, params = example("lora").main()
    first, last = map(float, re.search(r"loss (\S+) -> (\S+):", capsys.readouterr().out).groups())
    assert last < first / 10
    assert_equal(params["base"], start["base"])


def test_a_train_state_weighs_its_microbatches():
    params, batch = regression()
    tx = jg.guard(optax.sgd(0.1), every=8, weighted=True)
    state = TrainState.create(apply_fn=None, params=params, tx=tx)
    for rows, last in (rows_of(batch, 0, 3), False), (rows_of(batch, 3, 12), True):
        grads = jax.grad(mean_loss)(state.params, rows)
        state = jg.apply_gradients(state, grads, weight=rows["mask"].sum(), flush=last)
    plain = TrainState.create(apply_fn=None, params=params, tx=optax.sgd(0.1))
    expected = plain.apply_gradients(grads=jax.grad(mean_loss)(params, batch))
    assert_close(state.params, expected.params)
    assert (state.step, state.tx) == (2, tx)

    with pytest.raises(jg.WeightedAccumulationError, match=r"jaxguard\.apply_gradients"):
        state.apply_gradients(grads=grads)
    with pytest.raises(TypeError, match="TrainState comes first"):
        jg.apply_gradients(grads, state)
    with pytest.raises(TypeError, match="no state of jaxguard"):
        jg.apply_gradients(plain, grads, weight=1)


def test_fp8_statistics_are_those_of_flax_unless_they_are_not_finite():
    model, x = nn.Dense(2, dot_general_cls=nn.Fp8DirectDotGeneralOp), jnp.full((4, 3), 5.0)
    variables, name = model.init(jax.random.key(0), x), "_overwrite_with_gradient"
    tx = jg.guard(optax.sgd(0.1), every=2, clip=1e-3)
    state = TrainState.create(apply_fn=model.apply, params=variables, tx=tx)
    gradient = jax.jit(jax.grad(lambda variables, x: model.apply(variables, x).sum()))
    state = jg.apply_gradients(state, gradient(variables, x))
    assert_equal(state.params[name], gradient(variables, x)[name])

    poisoned = gradient(state.params, x * jnp.inf)
    assert not np.isfinite(optax.tree.sum(poisoned[name]))
    assert np.isfinite(optax.tree.sum(jg.apply_gradients(state, poisoned).params))


@pytest.mark.parametrize("every", [1, 2])
def test_a_batch_that_is_skipped_stays_out_of_linens_running_statistics(every):
    class State(TrainState):
        batch_stats: dict

    model = nn.BatchNorm(use_running_average=False, momentum=0.5)
    tx = jg.guard(optax.sgd(0.1), every=every, warn=False)
    state = State.create(apply_fn=None, tx=tx, **model.init(jax.random.key(0), jnp.ones((2, 1))))

    def trained(x, gain):
        def loss_fn(params):
            variables = {"params": params, "batch_stats": state.batch_stats}
            y, new = model.apply(variables, x, mutable=["batch_stats"])
            return (gain * y).mean(), new

        (_, new), grads = jg.value_and_grad(loss_fn, state, has_aux=True)(state.params)
        return jg.apply_gradients(state, grads, **new).batch_stats["mean"].tolist()

    x = jnp.array([[1.0], [3.0]])
    assert [trained(x, 1.0), trained(x, jnp.nan), trained(x * 1e25, 1.0)] == [[1], [0], [0]]


def test_keep_finite_passes_on_what_is_no_float():
    new = {"count": jnp.int32(2), "name": "new", "mean": jnp.array([jnp.inf, 2], "f2")}
    kept = jg.keep_finite(new, {"count": jnp.int32(1), "name": "old", "mean": jnp.ones(2)})
    assert (kept["count"], kept["name"], kept["mean"].dtype) == (2, "new", "f2")
    assert kept["mean"].tolist() == [1, 2]


def test_microbatched_carries_an_nnx_models_state_from_one_microbatch_to_the_next(nnx):
    module, batch = example("with_nnx"), next(example("regression_data").microbatches())
    batch["mask"][:] = True
    ours, theirs = module.Model(nnx.Rngs(0)), module.Model(nnx.Rngs(0))

    def with_rows(model, batch):
        return module.mean_loss(model, batch), batch["y"]

    fn = jg.microbatched(with_rows, size=6, weight=lambda b: b["mask"].sum(), has_aux=True)
    (_, rows), grads = nnx.jit(fn)(ours, batch)
    parts = [rows_of(batch, start, start + 6) for start in (0, 6, 12)]
    gradient = nnx.jit(nnx.grad(module.mean_loss))
    each = [gradient(theirs, part) for part in parts]
    assert_close(grads, jax.tree.map(lambda a, b, c: (6 * a + 6 * b + 4 * c) / 16, *each))
    changing = nnx.Any(nnx.BatchStat, nnx.RngCount)
    assert_close(nnx.state(ours, changing), nnx.state(theirs, changing))
    assert ours.dropout.rngs.count[...] == 3
    assert_equal(rows, batch["y"])


def test_check_sees_into_an_nnx_step_and_leaves_the_model_alone(nnx):
    module, batch = example("with_nnx"), next(example("regression_data").microbatches())
    model = module.Model(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, jg.guard(optax.sgd(0.1), weighted=True), wrt=nnx.Param)
    report = jg.check(module.step, model, optimizer, batch | {"y": batch["y"][:, None]})
    assert [finding.kind for finding in report.findings] == ["outer_broadcast"]
    assert optimizer.step[...] == model.dropout.rngs.count[...] == 0


def test_an_nnx_optimizer_is_adopted_and_then_saved_in_the_middle_of_a_window(nnx, tmp_path):
    ours, theirs = (nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for _ in range(2))
    grads = jax.tree.map(jnp.ones_like, nnx.state(ours))
    old, plain = (nnx.Optimizer(m, optax.adam(0.1), wrt=nnx.Param) for m in (ours, theirs))
    old.update(ours, optax.tree.scale(-3, grads))
    plain.update(theirs, optax.tree.scale(-3, grads))
    plain.update(theirs, grads)

    tx = jg.guard(optax.adam(0.1), every=2)
    first, second = (nnx.Optimizer(ours, tx, wrt=nnx.Param) for _ in range(2))
    nnx.update(first.opt_state, nnx.state(tx.adopt(old.opt_state, nnx.state(ours, nnx.Param))))
    first.update(ours, grads)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", nnx.state(first))
        checkpointer.wait_until_finished()
        nnx.update(second, checkpointer.restore(tmp_path / "saved", nnx.state(second)))
    second.update(ours, grads)
    assert_close(nnx.state(ours), nnx.state(theirs))
    assert jg.status(second).steps == 2
