import jax
import jax.numpy as jnp
import optax

import jaxguard as jg
from tests.checks.helpers import clean, f32, pair, training

KIND = "moves_each_microbatch"
PARAMS = {"w": f32(4, 4)}
SCHEDULE = optax.warmup_cosine_decay_schedule(0.0, 1e-3, 10, 100)


def _loss(params, x):
    return jnp.sum((x @ params["w"]) ** 2)


@pair(KIND)
def test_injected_around_the_guard(bug):
    around = optax.inject_hyperparams(lambda rate: jg.guard(optax.adam(rate), every=4))
    inside = jg.guard(optax.inject_hyperparams(optax.adam)(SCHEDULE), every=4)
    return training(_loss, around(rate=SCHEDULE) if bug else inside, PARAMS, f32(2, 4))


@pair(KIND)
def test_a_schedule_in_a_later_link(bug):
    rate = optax.scale_by_learning_rate(SCHEDULE)
    tx = optax.chain(jg.guard(optax.scale_by_adam(), every=4 if bug else 1), rate)
    return training(_loss, tx, PARAMS, f32(2, 4))


@pair(KIND)
def test_a_rate_from_the_loops_own_count(bug):
    def step(params, state, count, x):
        tx = jg.guard(optax.sgd(SCHEDULE(count if bug else count // 4)), every=4)
        return *tx.step(_loss, params, state, x)[:2], count + 1

    state = jax.eval_shape(jg.guard(optax.sgd(0.1), every=4).init, PARAMS)
    return step, PARAMS, state, jnp.int32(0), f32(2, 4)


def _averaging(train, blend):
    tx = jg.guard(optax.adam(1e-3), every=4)

    def step(params, state, average, x):
        params, state = train(tx, params, state, x)
        return params, state, blend(optax.incremental_update(params, average, 0.01), average, state)

    return step, PARAMS, jax.eval_shape(tx.init, PARAMS), PARAMS, f32(2, 4)


def _by_update(tx, params, state, x):
    updates, state = tx.update(jax.grad(_loss)(params, x), state, params)
    return optax.apply_updates(params, updates), state


def _when_updated(new, old, state):
    return optax.tree.where(jg.status(state).updated, new, old)


@pair(KIND, path="average['w']")
def test_an_average_beside_update(bug):
    return _averaging(_by_update, (lambda new, *_: new) if bug else _when_updated)


@pair(KIND, path="average['w']")
def test_an_average_beside_step(bug):
    def train(tx, params, state, x):
        return tx.step(_loss, params, state, x)[:2]

    return _averaging(train, (lambda new, *_: new) if bug else _when_updated)


@clean
def test_a_count_for_keys_and_flushing_and_an_average_of_the_norm():
    tx = jg.guard(optax.adam(SCHEDULE), every=4, average=0.99)

    def noisy_loss(params, x, count):
        noise = jax.random.normal(jax.random.fold_in(jax.random.key(0), count), x.shape)
        return _loss(params, x + noise) * jnp.minimum(count / 100, 1)

    def step(params, state, count, norm, x):
        params, state, _ = tx.step(noisy_loss, params, state, x, count, flush=count == 99)
        return params, state, count + 1, 0.9 * norm + 0.1 * jg.status(state).grad_norm

    return step, PARAMS, jax.eval_shape(tx.init, PARAMS), jnp.int32(0), f32(), f32(2, 4)
