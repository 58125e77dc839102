"""What `find_nonfinite` takes on a whole PPO run in one jit, beside that call's own time.

A hunt is run once, so tracing and compiling count on both sides. The times are the processor's.
"""

import functools
import time

import jax
import jax.numpy as jnp
import optax

import jaxguard as jg

ENVIRONMENTS, HORIZON, EPOCHS, MINIBATCHES = 8, 64, 4, 4
TX = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(3e-4))


def network(key, outputs):
    sizes, keys = (4, 64, 64, outputs), jax.random.split(key, 3)
    shapes = zip(keys, sizes[:-1], sizes[1:], strict=True)
    return [(jax.random.normal(k, (m, n)) / m**0.5, jnp.zeros(n)) for k, m, n in shapes]


def apply(layers, x):
    for w, b in layers[:-1]:
        x = jnp.tanh(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]


def balance(state, action, key):
    """One step of a pole on a cart, which starts again when it falls."""
    _, speed, angle, spin = state.T
    push = 10.0 * (2 * action - 1) + 0.05 * spin**2 * jnp.sin(angle)
    turn = (9.8 * jnp.sin(angle) - jnp.cos(angle) * push) / (0.67 - 0.05 * jnp.cos(angle) ** 2)
    state += 0.02 * jnp.stack([speed, push - 0.05 * turn * jnp.cos(angle), spin, turn], 1)
    fell = (abs(state[:, 0]) > 2.4) | (abs(state[:, 2]) > 0.2)
    fresh = jax.random.uniform(key, state.shape, minval=-0.05, maxval=0.05)
    return jnp.where(fell[:, None], fresh, state), 1.0 - fell


def log_probability(logits, action):
    return jnp.take_along_axis(jax.nn.log_softmax(logits), action[:, None], 1)[:, 0]


def rollout(params, state, key):
    def act(state, key):
        choosing, starting = jax.random.split(key)
        logits, value = apply(params["actor"], state), apply(params["critic"], state)[:, 0]
        action = jax.random.categorical(choosing, logits)
        following, goes_on = balance(state, action, starting)
        return following, (state, action, log_probability(logits, action), value, goes_on)

    def look_back(later, now):
        (advantage, next_value), (value, goes_on) = later, now
        advantage = 1 + 0.99 * goes_on * (next_value + 0.95 * advantage) - value
        return (advantage, value), advantage

    state, (*seen, values, goes_on) = jax.lax.scan(act, state, jax.random.split(key, HORIZON))
    last = jnp.zeros(ENVIRONMENTS), apply(params["critic"], state)[:, 0]
    _, advantages = jax.lax.scan(look_back, last, (values, goes_on), reverse=True)
    return state, jax.tree.map(jnp.concatenate, (*seen, advantages, advantages + values))


def loss(params, batch, spread):
    states, actions, old, advantages, returns = batch
    advantages = (advantages - advantages.mean()) / (spread(advantages) + 1e-8)
    ratio = jnp.exp(log_probability(apply(params["actor"], states), actions) - old)
    gain = jnp.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)
    return 0.5 * jnp.mean((apply(params["critic"], states)[:, 0] - returns) ** 2) - gain.mean()


def train(key, updates):
    def update(carry, inputs):
        (learner, state), (number, key) = carry, inputs
        acting, *shuffling = jax.random.split(key, 1 + EPOCHS)
        state, batch = rollout(learner[0], state, acting)

        def spread(x):  # The fault: three quarters through, the variance goes negative.
            return jnp.sqrt(x.var() - 1e9 * (number == 3 * updates // 4))

        def learn(learner, rows):
            params, opt = learner
            grads = jax.grad(loss)(params, jax.tree.map(lambda x: x[rows], batch), spread)
            changes, opt = TX.update(grads, opt)
            return (optax.apply_updates(params, changes), opt), None

        def epoch(learner, key):
            order = jax.random.permutation(key, ENVIRONMENTS * HORIZON)
            return jax.lax.scan(learn, learner, order.reshape(MINIBATCHES, -1))

        return (jax.lax.scan(epoch, learner, jnp.stack(shuffling))[0], state), None

    actor, critic, key = jax.random.split(key, 3)
    params = {"actor": network(actor, 2), "critic": network(critic, 1)}
    start = (params, TX.init(params)), jnp.zeros((ENVIRONMENTS, 4))
    return jax.lax.scan(update, start, (jnp.arange(updates), jax.random.split(key, updates)))[0][0]


def seconds_of(run):
    jax.clear_caches()
    start = time.process_time()
    result = jax.block_until_ready(run())
    return time.process_time() - start, result


def main():
    key = jax.random.key(0)
    for updates in (40, 2000):
        fn = functools.partial(train, updates=updates)
        own, _ = seconds_of(functools.partial(jax.jit(fn), key))
        hunt, report = seconds_of(functools.partial(jg.find_nonfinite, fn, key))
        (found,) = report.findings
        assert (found.operation, found.turns) == ("sqrt", (3 * updates // 4, 0, 0))
        times = f"the call {own:.1f} s, the hunt {hunt:.1f} s"
        print(f"PPO, {updates} updates: {times}, {hunt / own:.1f} times as long")


if __name__ == "__main__":
    main()
