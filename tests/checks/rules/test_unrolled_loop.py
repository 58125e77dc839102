import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from tests.checks.helpers import KEY, clean, f32, pair

KIND = "unrolled_loop"


@pair(KIND, turns=100)
def test_time_steps_under_grad(bug):
    def loss(w, xs):
        h = xs[0]
        for t in range(100 if bug else 99):
            h = w @ h + xs[t]  # here
        return h.sum()

    return jax.grad(loss), f32(2, 2), f32(100, 2)


@pair(KIND, turns=100, equations=300)
def test_jitted_body_is_copied_too(bug):
    def relax(x):
        once = jax.jit(lambda x: jnp.sin(x) * x + x)
        for _ in range(100 if bug else 12):
            x = once(x)  # here
        return x

    return relax, f32(2)


@pair(KIND)
def test_examples_one_by_one(bug):
    def predict(w, xs):
        def one(x):
            return jnp.tanh(w @ x)

        return jnp.stack([one(x) for x in xs]) if bug else jax.vmap(one)(xs)

    return predict, f32(2, 2), f32(100, 2)


@pair(KIND, severity="note", equations=100)
def test_short_body_is_a_note(bug):
    def iterate(x):
        for _ in range(100 if bug else 3):
            x = jnp.cos(x)  # here
        return x

    return iterate, f32(2)


@clean
def test_initialising_layers_on_the_way_through_them():
    def init(key, h):
        weights = []
        for each in jax.random.split(key, 100):
            weights.append(jax.random.bits(each, (2, 2)) * 1.0)
            h = h @ weights[-1]
        return weights

    return init, KEY, f32(2)


@clean
def test_a_number_that_is_moved_by_a_hundred_steps():
    def lowered(end):
        for _ in range(100):
            end = jnp.nextafter(end, 0.0) * 1
        return end

    return lowered, f32()


@clean
def test_layers_with_their_own_parameters():
    def forward(listed, stacked, h):
        for w in listed:
            h = jnp.tanh(h @ w)
        for index in range(100):
            h = h @ stacked[index]
        return h

    return forward, [f32(2, 2)] * 100, f32(100, 2, 2), f32(2)


@clean
def test_maps_over_leaves():
    def update(leaves, rate, key):
        flat, unravel = ravel_pytree(leaves)
        noise = [jax.random.bits(each) * rate for each in jax.random.split(key, len(leaves))]
        return jax.tree.map(lambda leaf: leaf * rate + 1, unravel(flat)), noise

    return update, [f32(2)] * 100, f32(), KEY


@clean
def test_prefixes_that_grow():
    return (lambda x: [x[: end + 1].sum() for end in range(100)]), f32(100)
