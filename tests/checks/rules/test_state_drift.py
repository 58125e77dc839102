import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import jaxguard as jg
from tests.checks.helpers import (
    assert_clean,
    bf16,
    clean,
    f32,
    i32,
    pair,
    u8,
)

KIND = "state_drift"


def _grad(w, x):
    return jax.grad(lambda w: jnp.sum((x @ w.astype(x.dtype)).astype(jnp.float32) ** 2))(w)


@pair(KIND, attribute="dtype", path="w", before="bfloat16", after="float32")
def test_numpy_rate_widens_a_bare_argument(bug):
    def step(w, x):
        return w - (np.float32(0.1) if bug else 0.1) * _grad(w, x)  # here

    return step, bf16(4), bf16(2, 4)


@pair(KIND, attribute="dtype", paths=("state[0].trace",))
def test_optimizer_state_that_starts_narrow(bug):
    tx = optax.sgd(0.1, 0.9)

    def step(x, w, state):
        updates, state = tx.update(_grad(w, x), state)  # here
        return {"loss": x.sum()}, state, optax.apply_updates(w, updates)

    return step, f32(2, 4), f32(4), jax.eval_shape(tx.init, bf16(4) if bug else f32(4))


@pair(KIND, attribute="shape", path="stats['mean']")
def test_running_mean_gains_an_axis(bug):
    def step(stats, x):
        return {"mean": 0.9 * stats["mean"] + 0.1 * x.mean(0, keepdims=bug), "n": stats["n"] + 1}

    return step, {"mean": f32(4), "n": i32()}, f32(8, 4)


@pair(KIND, attribute="shape")
def test_growing_history(bug):
    def step(w, history, x):
        history = jnp.append(history if bug else history[1:], x.sum())  # here
        return w - _grad(w, x), history

    return step, f32(4), f32(3), f32(2, 4)


@pair(KIND, attribute="dtype", path="state['count']")
def test_integer_count_becomes_a_float(bug):
    def step(state, mask):
        return {"count": state["count"] + mask.sum()}  # here

    return step, {"count": i32() if bug else f32()}, f32(8)


@pair(KIND, attribute="weak type", severity="note", path="state['last']")
def test_replaced_leaf_beside_updated_ones(bug):
    def step(state, x):
        return {"w": state["w"] - _grad(state["w"], x), "last": x.sum()}

    return jax.jit(step), {"w": f32(4), "last": 0.0 if bug else f32()}, f32(2, 4)


@pair(KIND, attribute="structure", path="state['velocity']")
def test_none_becomes_an_array(bug):
    def step(state, x):
        g, old = _grad(state["w"], x), state["velocity"]
        velocity = g if old is None else 0.9 * old + g
        return {"w": state["w"] - velocity, "velocity": velocity}, x.sum()

    return step, {"w": f32(4), "velocity": None if bug else f32(4)}, f32(2, 4)


@pair(KIND, attribute="structure", before="tuple", after="list")
def test_tuple_becomes_a_list(bug):
    def step(params, x):
        return [w - _grad(w, x) for w in params], x.sum()

    return step, (tuple if bug else list)([f32(4), f32(4)]), f32(2, 4)


@pair(KIND, attribute="static value", path="state['step']")
def test_python_counter_under_filter_jit(bug):
    @eqx.filter_jit
    def step(state, x):
        return {"w": state["w"] - _grad(state["w"], x), "step": state["step"] + 1}

    return step, {"w": f32(4), "step": 0 if bug else i32()}, f32(2, 4)


@pair(KIND, attribute="sharding")
def test_constraint_on_an_auto_mesh(bug):
    mesh = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Auto,), devices=jax.devices("cpu")[:2])

    def step(w, x):
        new = w - _grad(w, x)
        return lax.with_sharding_constraint(
            new, NamedSharding(mesh, P("x") if bug else P(None))
        )  # here

    return step, jax.ShapeDtypeStruct((4,), "float32", sharding=NamedSharding(mesh, P())), f32(2, 4)


@pair(KIND, attribute="dtype")
def test_parameters_left_in_the_compute_dtype(bug):
    def step(params, x):
        half = jax.tree.map(lambda p: p.astype(jnp.bfloat16), params)  # here
        return jax.tree.map(lambda p, h: p - 0.1 * _grad(h, x), half if bug else params, half)

    return step, {"a": f32(4), "b": f32(4)}, bf16(2, 4)


@clean
def test_a_layer_is_no_step():
    return (lambda x, bias: x + bias), bf16(4, 4), f32(4)


@clean
def test_preparing_a_batch():
    def prepare(batch, noise):
        return {"image": batch["image"] + noise, "label": batch["label"].astype(jnp.int32)}

    return prepare, {"image": u8(4, 4), "label": u8(4)}, f32(4, 4)


@clean
def test_python_numbers_as_settings_and_metrics_that_echo_the_state():
    def step(state, x, rate, beta):
        new = {"w": state["w"] - rate * _grad(state["w"], x), "step": state["step"] + 1}
        return (
            new,
            {"step": new["step"].astype(jnp.float32), "loss": x.sum() + beta * x.max()},
            rate * x.min(),
        )

    return step, {"w": f32(4), "step": 0}, f32(2, 4), 0.1, 0.5


@clean
def test_state_returned_flat():
    return (
        (lambda state, x: (state[0] - _grad(state[0], x), state[1] + 1, x.sum())),
        (f32(4), i32()),
        f32(2, 4),
    )


@pair(KIND, attribute="dtype", path="carry", declared={"state": "carry"})
def test_recurrent_state_that_is_replaced_whole(bug):
    return (lambda carry, x: (jnp.tanh(carry * x), x.sum())), bf16(8) if bug else f32(8), f32(8)


@pair(KIND, attribute="weak type", severity="note", path="rate")
def test_decaying_rate(bug):
    def step(w, rate, x):
        return w - rate * _grad(w, x), rate * np.float32(0.99)

    return step, f32(4), 0.1 if bug else f32(), f32(2, 4)


@clean
def test_an_optimizers_init_is_no_step():
    return jg.guard(optax.adam(0.1), every=2).init, {"w": bf16(4), "b": bf16(4)}


@clean
def test_a_bias_is_no_old_version_of_the_logits():
    def loss(params, gain, x):
        logits = x @ params["w"] + params["b"]
        return logits.sum(), (
            logits,
            jnp.tanh(x) + gain,
            x[0].astype("float32") @ params["w"] + gain,
        )

    return jax.value_and_grad(loss, has_aux=True), {"w": f32(4, 4), "b": f32(4)}, bf16(4), f32(2, 4)


@clean
def test_a_class_token_and_metrics_with_a_key_of_the_state():
    def evaluate(params, state, x):
        return jnp.concatenate([params["token"], x]), {"loss": x.sum(), "step": state["step"] + 1}

    return evaluate, {"token": f32(1, 4), "w": f32(4)}, {"mean": f32(4), "step": i32()}, f32(3, 4)


@pytest.mark.parametrize("combine", [jnp.add, jnp.subtract, jnp.maximum])
def test_a_setting_that_only_joins_a_returned_scalar(combine):
    def step(w, x, offset):
        return w - _grad(w, x), combine(offset, x.mean())

    def with_metrics(w, discount, x):
        return w - _grad(w, x), {"loss": combine(discount, x.mean())}

    assert_clean(lambda x, offset: combine(offset, x.mean()), f32(4), 1.0)
    assert_clean(step, f32(4), f32(2, 4), 1.0)
    assert_clean(with_metrics, f32(4), 1.0, f32(2, 4))


@pair(KIND, attribute="weak type", severity="note", path="regret")
def test_bare_scalar_that_follows_the_state(bug):
    def step(w, regret, x):
        return w - _grad(w, x), regret + x.mean()

    return step, f32(4), 0.0 if bug else f32(), f32(2, 4)


@pair(KIND, attribute="weak type", severity="note", path="total", declared={"state": "total"})
def test_bare_scalar_that_is_declared(bug):
    return (lambda x, total: total + x.mean()), f32(4), 0.0 if bug else f32()


@clean
def test_one_state_against_a_batch_of_actions():
    return (lambda state, actions: (jnp.tanh(actions * state), actions @ state)), f32(4), f32(8, 4)


@pair(KIND, attribute="weak type", severity="note", path="log_alpha")
def test_bare_scalar_that_is_trained(bug):
    def step(log_alpha, entropy):
        return log_alpha - 0.1 * entropy * jax.grad(jnp.exp)(log_alpha)

    return step, 0.0 if bug else f32(), f32()


@pair(KIND, attribute="structure", path="run[1][1]")
def test_list_that_grows_beside_the_weights(bug):
    def step(run, x):
        w, losses = run
        return w - _grad(w, x), [*losses, x.sum()] if bug else losses

    return step, (f32(4), [f32()]), f32(2, 4)


@pair(KIND, attribute="dtype", after="complex64")
def test_a_tree_that_is_only_added_to(bug):
    return (lambda tree: {"w": tree["w"] + (1j if bug else 1)}), {"w": f32(4)}


@pair(KIND, attribute="dtype", path="batch_stats['mean']")
def test_statistics_whose_name_begins_like_a_batch(bug):
    def update(batch_stats, x):
        return {"mean": 0.9 * batch_stats["mean"] + 0.1 * x.mean(0)}  # here

    return update, {"mean": bf16(4) if bug else f32(4)}, f32(8, 4)


@pair(KIND, severity="note", paths=("state['best']", "state['width']"))
def test_all_numbers_that_start_a_state_are_one_note(bug):
    def step(state, score):
        return {"best": jnp.minimum(state["best"], score), "width": state["width"] * score}

    return step, dict.fromkeys(["best", "width"], 1.0 if bug else f32()), f32()


@clean
def test_a_state_that_the_caller_splits_in_two():
    def step(donated, shared, x):
        return {name: w - _grad(w, x) for name, w in (donated | shared).items()}

    return step, {"a": f32(4), "b": f32(4)}, {"c": f32(4)}, f32(2, 4)


def test_what_is_declared_as_data_is_no_state():
    def augment(run, noise):
        return {"batch": {"image": run["batch"]["image"] + noise}}

    args = {"batch": {"image": bf16(4)}}, f32(4)
    assert jg.check(augment, *args).warnings
    assert not jg.check(augment, *args, data="run['batch']").findings
    checked = jg.jit(data="run")(augment)
    checked.trace(*args)
    assert not checked.report().findings


def test_a_declaration_that_cannot_be_used():
    with pytest.raises(jg.checks.SettingsError, match=r"'cary' is no traced .* did you mean carry"):
        jg.check(lambda carry: carry, f32(), state="cary")
    with pytest.raises(TypeError, match="names of arguments"):
        jg.jit(state=0)
    with pytest.raises(ValueError, match="both as state and as data"):
        jg.jit(state="x", data=["x"])


@pair(KIND, attribute="structure", severity="note")
def test_an_empty_field_of_a_sampler_is_filled_once(bug):
    def move(state, x):
        momentum = _grad(state["at"], x)
        at = jnp.where(momentum.sum() > 0, state["at"] + momentum, state["at"])
        return {"at": at, "momentum": momentum}

    return move, {"at": f32(4), "momentum": None if bug else f32(4)}, f32(2, 4)


@clean
def test_a_sampler_that_also_returns_its_proposal():
    def move(state, x):
        proposal = {name: w + _grad(w, x) for name, w in state.items()}
        new = {name: jnp.where(x[0] > 0, proposal[name], w) for name, w in state.items()}
        return new, proposal | {"momentum": x[0]}

    return move, {"at": f32(4), "slope": f32(4)}, f32(2, 4)


def test_clipping_padding_and_converting_are_no_updates():
    assert_clean(lambda tree: {"g": jnp.clip(tree["g"].astype("float32"), -1, 1)}, {"g": bf16(4)})
    assert_clean(lambda tree: {"x": jnp.concatenate([tree["x"], tree["x"][:1]])}, {"x": f32(4)})
    assert_clean(lambda count: count + 0.5, i32())
    assert_clean(lambda x, w: x + jnp.sign(_grad(x.astype("float32"), w)), u8(4), f32(2, 4))


def test_a_merge_is_told_from_an_update_only_by_a_declaration():
    def add(weights, factors):
        return {name: w + factors[name][0] @ factors[name][1] for name, w in weights.items()}

    # Called in a loop this is a low-rank update that widens the weights. Called once it is a merge.
    args = {"q": bf16(4, 4)}, {"q": (f32(4, 2), f32(2, 4))}
    assert [finding.kind for finding in jg.check(add, *args).warnings] == [KIND]
    assert not jg.check(add, *args, data="weights").findings


@clean
def test_a_sum_of_two_trees_is_a_new_version_of_the_one_with_its_dtype():
    def merge(weights, deltas):
        return jax.tree.map(jnp.add, weights, deltas)

    return merge, {"q": bf16(4, 4), "k": bf16(4, 4)}, {"q": f32(4, 4), "k": f32(4, 4)}


@pair(KIND, attribute="dtype", path="weights['q']", declared={"state": "weights"})
def test_a_sum_of_two_trees_is_a_new_version_of_the_declared_one(bug):
    def step(weights, deltas):
        return {"q": weights["q"] + deltas["q"]}

    return step, {"q": bf16(4) if bug else f32(4)}, {"q": f32(4)}


@pair(KIND, path="a['rows']", attribute="shape")
def test_a_history_that_grows_but_not_the_blocks_of_a_larger_matrix(bug):
    def combine(a, b):
        rows = jnp.concatenate([a["rows"], 2 * b["rows"]])  # here
        zeros = jnp.zeros_like(a["core"])
        blocks = jnp.block([[a["core"], zeros], [zeros, 2 * b["core"]]])
        return {"rows": rows, "core": a["core"] + 2 * b["core"] if bug else blocks}

    operand = {"rows": f32(4, 3), "core": f32(2, 2)}
    return combine, operand, operand


@clean
def test_the_first_point_of_a_trajectory_that_a_training_step_returns():
    def loss(rate, start):
        _, later = lax.scan(lambda u, _: (jnp.sin(rate * u),) * 2, start["u"], length=5)
        return later[-1], {"u": jnp.concatenate([start["u"][None], later])}

    def step(rate, start):
        gradient, solution = jax.grad(loss, has_aux=True)(rate, start)
        return rate - 0.1 * gradient, solution

    return step, f32(), {"u": f32()}


@clean
def test_two_lists_that_share_only_their_numbering():
    def solve(operands, shift):
        matrix, _, right = operands
        matrix += shift
        solution = jax.grad(lambda x: jnp.sum((matrix @ x - right) ** 2))(jnp.ones(3))
        return solution, [matrix, matrix.sum(0), jnp.sin(matrix)]

    return solve, [f32(2, 3), f32(2, 3), f32(2)], f32(2, 3)
