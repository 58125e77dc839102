import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import jaxguard as jg
from tests.checks.helpers import KEY, alarms, clean, f32, i32, pair

KIND = "discarded_result"
PARAMS = {"body": f32(3, 5), "head": f32(5, 2)}
X = f32(4, 3)
ADAM = optax.adam(0.1)
MOMENTS = jax.eval_shape(ADAM.init, PARAMS)


def loss(params, x):
    return jnp.mean((jnp.tanh(x @ params["body"]) @ params["head"]) ** 2)


def descend(params, grads):
    return jax.tree.map(lambda w, g: w - 0.1 * g, params, grads)


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(use_running_average=False)(nn.Dense(6)(x)))
        return nn.BatchNorm(use_running_average=False)(nn.Dense(3)(x))


VARIABLES = jax.eval_shape(Normalised().init, KEY, X)


@pair(KIND, result="write")
def test_write_as_a_statement(bug):
    def masked(logits):
        if bug:
            logits.at[:, 0].set(-1e9)
        else:
            logits = logits.at[:, 0].set(-1e9)
        return jax.nn.softmax(logits)

    return masked, X


@pair(KIND, result="write")
def test_helper_that_is_called_for_an_effect(bug):
    def ban(logits):
        logits = logits.at[:, 0].set(logits.min(1))  # here
        return logits

    def masked(logits):
        if not bug:
            return ban(logits)
        ban(logits)
        return logits

    return masked, X


@pair(KIND, result="write")
def test_variable_that_nothing_reads(bug):
    def lost(counts, ids):
        counts = counts.at[ids].add(ids)  # here

    def count(ids):
        zeros = jnp.zeros(3, int)
        if not bug:
            return zeros.at[ids].add(ids)
        lost(zeros, ids)
        return zeros

    return count, i32(4)


@pair(KIND, result="write")
def test_write_under_another_name(bug):
    def returns(rewards, last):
        with_last = rewards.at[-1].add(last)  # here
        return jnp.cumsum(rewards if bug else with_last)

    return returns, f32(4), f32()


@pair(KIND, result="write")
def test_buffer_that_a_loop_carries_on_unwritten(bug):
    def fill(xs):
        def body(i, buffer):
            written = buffer.at[i].set(xs[i] * 2)  # here
            return buffer if bug else written

        return lax.fori_loop(0, 4, body, jnp.zeros((4, 3)))

    return fill, X


@pair(KIND, result="write")
def test_write_after_a_loop_counts_only_if_the_old_array_is_kept(bug):
    def solve(y):
        def advance(_, carry):
            return lax.stop_gradient(carry[0]), jnp.sin(carry[1])

        times, y = lax.fori_loop(0, 3, advance, (jnp.full(4, y), y))
        return {"times": times.at[0].set(y), "y": y}, times  # here

    def final_state(y):
        solution, unwritten = solve(y)
        return solution["y"], unwritten if bug else None

    return jax.grad(final_state, has_aux=True), f32()


@pair(KIND, result="write", path="cache['keys']")
def test_cache_that_is_read_and_not_returned(bug):
    def decode(cache, x):
        keys = lax.dynamic_update_slice(cache["keys"], x[None], (cache["cursor"], 0))  # here
        return {"keys": cache["keys"] if bug else keys, "cursor": cache["cursor"] + 1}, keys @ x

    return decode, {"keys": X, "cursor": i32()}, f32(3)


@pair(KIND, result="optimizer_state")
def test_optimizer_state_in_a_scan(bug):
    def epoch(params, state, xs):
        def step(carry, x):
            updates, new = ADAM.update(jax.grad(loss)(carry[0], x), carry[1])  # here
            return (optax.apply_updates(carry[0], updates), carry[1] if bug else new), None

        return lax.scan(step, (params, state), xs)[0]

    return epoch, PARAMS, MOMENTS, f32(2, 4, 3)


@pair("lost_update")
def test_whole_update_is_one_finding(bug):
    def step(params, state, x):
        value, grads = jax.value_and_grad(loss)(params, x)
        updates, new_state = ADAM.update(grads, state)
        new = optax.apply_updates(params, updates)  # here
        return (params, state, value) if bug else (new, new_state, value)

    return step, PARAMS, MOMENTS, X


@pair(KIND, result="parameters")
def test_one_of_two_networks_is_not_returned(bug):
    def step(first, second, x):
        first = descend(first, jax.grad(loss)(first, x))
        new = optax.apply_updates(second, jax.grad(loss)(second, -x))  # here
        return first, second if bug else new

    return step, PARAMS, PARAMS, X


@pair(KIND, result="overwritten")
def test_microbatches_that_overwrite_the_sum(bug):
    def step(params, xs):
        def add(total, x):
            grads = jax.grad(loss)(params, x)  # here
            return grads if bug else jax.tree.map(jnp.add, total, grads), None

        return descend(params, lax.scan(add, jax.tree.map(jnp.zeros_like, params), xs)[0])

    return step, PARAMS, f32(2, 4, 3)


@pair(KIND, result="average")
def test_target_network(bug):
    def step(params, target, x):
        params = descend(params, jax.grad(lambda p: (loss(p, x) - loss(target, x)) ** 2)(params))
        new = optax.incremental_update(params, target, 0.01)  # here
        return params, target if bug else new

    return step, PARAMS, PARAMS, X


@pair(KIND, result="statistics")
def test_statistics_of_all_layers_are_one_finding(bug):
    def objective(params, stats, x):
        variables = dict(params=params, batch_stats=stats)  # noqa: C408
        y, new = Normalised().apply(variables, x, mutable="batch_stats")  # here
        return jnp.mean(y**2), new["batch_stats"]

    def step(params, stats, x):
        grads, new = jax.grad(objective, has_aux=True)(params, stats, x)
        return descend(params, grads), stats if bug else new

    return step, VARIABLES["params"], VARIABLES["batch_stats"], X


@pair(KIND, result="clipping")
def test_clipped_by_norm(bug):
    def step(params, x):
        grads = jax.grad(loss)(params, x)
        clipped, _ = optax.clip_by_global_norm(1.0).update(grads, optax.EmptyState())  # here
        return descend(params, grads if bug else clipped)

    return step, PARAMS, X


@pair(KIND, result="clipping")
def test_clipped_for_each_example(bug):
    def step(params, x):
        grads = jax.vmap(jax.grad(loss), (None, 0))(params, x)
        clipped = jax.tree.map(lambda g: jnp.clip(g, -1, 1), grads)  # here
        return descend(params, jax.tree.map(lambda g: g.mean(0), grads if bug else clipped))

    return step, PARAMS, X


@pair(KIND, result="gradient")
def test_sum_of_two_gradients_is_dropped(bug):
    def step(params, x):
        first = jax.grad(loss)(params, x)
        both = jax.tree.map(jnp.add, first, jax.grad(loss)(params, -x))  # here
        return descend(params, first if bug else both)

    return step, PARAMS, X


@pair(KIND, result="gradient")
def test_second_gradient_overwrites_the_first(bug):
    def step(params, x, other):
        first = jax.grad(loss)(params, x)  # here
        second = jax.grad(loss)(params, other)
        return descend(params, second if bug else jax.tree.map(jnp.add, first, second))

    return step, PARAMS, X, X


@pair(KIND, result="gradient")
def test_gradient_at_a_nearby_point(bug):
    def step(params, x):
        first = jax.grad(loss)(params, x)
        second = jax.grad(loss)(optax.apply_updates(params, first), x)  # here
        return descend(params, first if bug else second)

    return step, PARAMS, X


@pair(KIND, result="gradient")
def test_one_gradient_for_two_networks(bug):
    def step(first, second, x):
        ours, theirs = jax.grad(lambda a, b: loss(a, x) * loss(b, x), (0, 1))(first, second)  # here
        return descend(first, ours), descend(second, ours if bug else theirs)

    return step, PARAMS, PARAMS, X


@clean
def test_frozen_networks_on_either_side_of_a_trained_one():
    def through(variables, x):
        return Normalised().apply(variables, x, mutable="batch_stats")[0]

    def step(params, before, after, x):
        def objective(w):
            return jnp.mean(through(after, through(before, x) @ w) ** 2)

        return params - jax.grad(objective)(params), before, after

    return step, f32(3, 3), VARIABLES, VARIABLES, X


def frozen_by_hand(params, state, x):
    updates, state = ADAM.update(jax.grad(loss)(params, x), state)
    return {**optax.apply_updates(params, updates), "body": params["body"]}, state


def only_the_head(params, state, x):
    grads = jax.grad(loss)(params, x)
    return {**params, "head": params["head"] - grads["head"]}, state


def loss_afterwards(params, state, x):
    both = jax.value_and_grad(loss)
    params = descend(params, both(params, x)[1])
    return params, state, both(params, x)[0]


def line_search(params, state, x):
    value, grads = jax.value_and_grad(loss)(params, x)
    rate = jnp.where(jax.value_and_grad(loss)(descend(params, grads), x)[0] < value, 1, 0.1)
    return descend(params, jax.tree.map(lambda g: rate * g, grads)), state


def local_steps(params, state, x):
    fresh = ADAM.init(params)
    for _ in range(2):
        updates, fresh = ADAM.update(jax.grad(loss)(params, x), fresh)
        params = optax.apply_updates(params, updates)
    return params, state


def given_noise(params, state, x):
    grads = jax.tree.map(lambda g, noise: g + 0.01 * noise, jax.grad(loss)(params, x), state[0].mu)
    return descend(params, grads)


def queue_in_an_evaluation(params, state, x):
    def contrast(queue):
        following = queue.at[:1].set(x[:1] @ queue)
        return (x @ queue).sum(), following

    return contrast(params["body"])[0]


def last_turn(params, state, x):
    def move(board):
        following = board.at[0].add(1)
        return following, board.sum()

    for _ in range(3):
        x, reward = move(x)
    return reward


def evaluation(params, state, x):
    return params, state, jax.value_and_grad(loss)(params, x)[0]


def trial_step(params, state, x):
    updates, _ = ADAM.update(jax.grad(loss)(params, x), state)
    updates, state = ADAM.update(jax.grad(loss)(optax.apply_updates(params, updates), x), state)
    return optax.apply_updates(params, updates), state


def inner_step(params, state, x):
    def adapted(params):
        updates, _ = ADAM.update(jax.grad(loss)(params, x), state)
        return loss(optax.apply_updates(params, updates), x)

    return descend(params, jax.grad(adapted)(params)), state


def skipped(params, state, x):
    value, grads = jax.value_and_grad(loss)(params, x)
    updates, new = ADAM.update(grads, state)
    new = optax.apply_updates(params, updates), new
    return jax.tree.map(lambda a, b: jnp.where(jnp.isfinite(value), a, b), new, (params, state))


def dropped_metric(params, state, x):
    grads = jax.grad(loss)(params, x)
    _ = optax.tree.norm(jax.tree.map(jnp.sign, jax.grad(loss)(params, -x)))
    return descend(params, grads), state


def scratch_copy(params, state, x):
    body = params["body"].at[0].set(0)
    return descend(params, jax.grad(loss)({**params, "body": body}, x)), state


def unneeded_result(params, state, x):
    def lookahead(x):
        return x.sum(), x.at[0].set(x[1])

    return lookahead(x)[0] + loss(params, x), state


@pytest.mark.parametrize(
    "step",
    [
        *(frozen_by_hand, only_the_head, loss_afterwards, evaluation, trial_step, inner_step),
        *(last_turn, local_steps, given_noise, queue_in_an_evaluation),
        *(line_search, skipped, dropped_metric, scratch_copy, unneeded_result),
    ],
)
def test_work_that_is_dropped_on_purpose(step):
    assert KIND not in [finding.kind for finding in alarms(step, PARAMS, MOMENTS, X)]


OPTIMIZERS = {
    "momentum": optax.sgd(0.1, 0.9, nesterov=True),
    "schedule": optax.sgd(optax.linear_schedule(0.1, 0, 9)),
    "adagrad": optax.adagrad(0.1),
    "lion": optax.lion(0.1),
    "injected": optax.inject_hyperparams(optax.adamw)(0.1),
    "accumulating": optax.MultiSteps(ADAM, 2),
    "guard": jg.guard(ADAM),
    "if finite": optax.apply_if_finite(ADAM, 2),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_of_each_optimizer(name):
    tx = OPTIMIZERS[name]

    def step(bug, params, state, x):
        updates, new = tx.update(jax.grad(loss)(params, x), state, params)
        return optax.apply_updates(params, updates), state if bug else new

    args = PARAMS, jax.eval_shape(tx.init, PARAMS), X
    assert [f.result for f in alarms(step, True, *args, static_argnums=0)] == ["optimizer_state"]
    assert not alarms(step, False, *args, static_argnums=0)


@pair(KIND, result="clipping")
def test_clipped_gradients_whose_norm_alone_is_used(bug):
    def step(params, x):
        grads = jax.grad(loss)(params, x)
        factor = jnp.minimum(1, 1 / (optax.tree.norm(grads) + 1e-6))
        clipped = jax.tree.map(lambda g: g * factor, grads)
        return descend(params, grads if bug else clipped), optax.tree.norm(clipped)

    return step, PARAMS, X


@clean
def test_a_metric_that_repeats_the_optimizers_clip():
    def step(params, x):
        grads = jax.grad(loss)(params, x)
        shown = jax.tree.map(lambda g: jnp.clip(g, -1, 1), grads)
        updates, _ = optax.clip(1.0).update(grads, optax.EmptyState())
        return descend(params, updates), optax.tree.norm(shown)

    return step, PARAMS, X


@clean
def test_value_and_grad_reused_for_a_validation_batch():
    def step(params, x, held_out):
        evaluate = jax.value_and_grad(loss)
        _, grads = evaluate(params, x)
        validation, _ = evaluate(params, held_out)
        return descend(params, grads), validation

    return step, PARAMS, X, X


@pair(KIND, result="gradient")
def test_one_function_that_trains_in_only_one_branch(bug):
    def update(params, x, learns):
        value, grads = jax.value_and_grad(loss)(params, x)
        return descend(params, grads) if learns else params, value

    def forgetful(params, x):
        value, _ = jax.value_and_grad(loss)(params, -x)  # here
        return params, 2 * value

    def step(params, x):
        explore = forgetful if bug else lambda *args: update(*args, False)
        return lax.cond(x[0, 0] > 0, lambda *args: update(*args, True), explore, params, x)

    return step, PARAMS, X


@pair(KIND, severity="note")
def test_a_last_write_to_a_scratch_array(bug):
    def place(scores):
        taken = jnp.zeros(4).at[0].set(1)
        free = (scores - 9 * taken).argmax()
        if bug:
            taken = taken.at[free].set(1)  # here
        return free

    return place, f32(4)
