import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax, random
from jax.sharding import PartitionSpec as P

from tests.checks.helpers import (
    KEY,
    alarms,
    clean,
    f32,
    flags,
    i32,
    on_shards,
    pair,
    u32,
)

KIND = "key_reuse"

RAW = u32(2)


@pair(KIND, path="key")
def test_two_draws(bug):
    def sample(key):
        a, b = (key, key) if bug else random.split(key)
        times = random.randint(a, (4,), 0, 10)
        return times * random.normal(b, (4,))  # here

    return sample, KEY


@pair(KIND)
def test_same_part_of_a_raw_split(bug):
    def sample(key):
        keys = random.split(key, 3)
        first, second, _ = keys
        return (
            random.normal(second) + random.normal(first) + random.uniform(keys[1 if bug else 2])
        )  # here

    return sample, RAW


@pair(KIND)
def test_split_twice(bug):
    def sample(key):
        rest, a = random.split(key)
        _, b = random.split(key if bug else rest)
        return random.normal(a) * random.gumbel(b)

    return sample, KEY


@pair(KIND)
def test_same_data_folded_in(bug):
    return (
        lambda key: [random.normal(random.fold_in(key, 0 if bug else i)) for i in range(3)]
    ), KEY


@pair(KIND)
def test_equinox_dropouts_in_a_shared_jit(bug):
    drop = jax.jit(lambda x, key: eqx.nn.Dropout(0.5)(x, key=key))

    def loss(x, key):
        a, b = (key, key) if bug else random.split(key)
        return drop(jnp.tanh(drop(x, a)), b).sum()

    return jax.grad(loss), f32(4), KEY


@pair(KIND)
def test_key_carried_unchanged_through_a_while_loop(bug):
    def walk(x, key):
        def body(carry):
            x, key = carry
            following, now = random.split(key)
            return x + random.uniform(now), key if bug else following  # here

        return lax.while_loop(lambda c: c[0] < 9, body, (x, key))[0]

    return walk, f32(), RAW


@pair(KIND)
def test_inner_loop_that_only_folds_in_the_outer_index(bug):
    def noise(key):
        def outer(i, x):
            def inner(j, x):
                return x + random.normal(random.fold_in(key, i if bug else 8 * i + j))  # here

            return lax.fori_loop(0, 8, inner, x)

        return lax.fori_loop(0, 8, outer, 0.0)

    return noise, KEY


@pair(KIND)
def test_differentiated_scan_over_layers(bug):
    def loss(ws, x, key):
        def layer(h, inputs):
            w, own = inputs
            return h @ w * random.bernoulli(key if bug else own, 0.9, h.shape), None  # here

        return lax.scan(jax.checkpoint(layer), x, (ws, random.split(random.fold_in(key, 1), 3)))[
            0
        ].sum()

    return jax.grad(loss), f32(3, 4, 4), f32(4), KEY


@pair(KIND, path="key")
def test_split_but_the_old_key_returned(bug):
    def step(w, key):
        following, now = random.split(key)
        return w + random.normal(now, w.shape), key if bug else following  # here

    return step, f32(4), RAW


@pair(KIND)
def test_step_number_that_never_advances(bug):
    def step(state):
        noise = random.normal(random.fold_in(state["key"], state["step"]), (4,))  # here
        return state | {
            "w": state["w"] + noise,
            "step": state["step"] if bug else state["step"] + 1,
        }

    return step, {"w": f32(4), "key": KEY, "step": i32()}


@pair(KIND)
def test_constant_seed_in_a_step(bug):
    def step(w, count):
        key = random.key(0) if bug else random.fold_in(random.key(0), count)
        return w + random.normal(key, w.shape), count + 1  # here

    return step, f32(4), i32()


@pair(KIND)
def test_drawn_from_and_handed_on(bug):
    def step(w, key):
        key, now = random.split(key)
        return w + random.normal(key if bug else now, w.shape), key  # here

    return step, f32(4), KEY


@pair(KIND)
def test_one_key_for_all_rows(bug):
    def augment(x, key):
        def add_noise(row, key):
            return row + random.normal(key, row.shape)  # here

        return jax.vmap(add_noise, (0, None if bug else 0))(x, key if bug else random.split(key, 4))

    return augment, f32(4, 3), KEY


@clean
def test_exclusive_branches():
    def sample(key, which):
        a, b, c = random.split(key, 3)
        switched = lax.switch(which[0], [random.normal, random.uniform, random.gumbel], a)

        def either(which, key):
            return lax.cond(which > 0, random.normal, random.uniform, key)

        chosen = jnp.where(which[1] > 0, random.normal(b), 2 * random.uniform(b))
        return switched + chosen + jax.vmap(either)(which, random.split(c, 4))

    return sample, KEY, i32(4)


@clean
def test_remat_draws_again_on_purpose():
    return jax.grad(jax.checkpoint(lambda x, key: jnp.sin(x * random.normal(key)))), f32(), KEY


@clean
def test_samplers_with_loops_and_splits_of_their_own():
    def sample(key):
        k = iter(random.split(key, 8))
        counts = random.poisson(next(k), 3.0, (4,)) + random.binomial(next(k), 9, 0.5, (4,))
        reals = random.beta(next(k), 1.0, 2.0, (4,)) + random.t(next(k), 3.0, (4,))
        return (
            counts,
            reals,
            random.permutation(next(k), 9),
            random.dirichlet(next(k), jnp.ones(3)),
            random.choice(next(k), 9, (2,), False),
            random.ball(next(k), 2),
        )

    return sample, KEY


@clean
def test_initialising_from_a_seed():
    return (lambda x: nn.Dense(4).init(random.key(0), x)), f32(2, 4)


@clean
def test_keys_looked_up_by_the_counter():
    def walk(key):
        keys = random.split(key, 8)
        return lax.fori_loop(0, 8, lambda i, x: x + random.normal(keys[i]), 0.0)

    return walk, RAW


@pair(KIND)
def test_samplers_that_split_inside(bug):
    return (lambda a, b: random.poisson(a, 2.0) + random.poisson(a if bug else b, 3.0)), KEY, KEY


@clean
def test_parts_of_a_grid_of_keys():
    def sample(key):
        grid = random.split(key, (3, 2))
        return random.normal(grid[0, 1]) + random.normal(grid[1, 0]) + random.normal(grid[1][1])

    return sample, KEY


@pair(KIND)
def test_inner_scan_that_every_outer_turn_repeats(bug):
    def loss(x, key):
        def outer(h, own):
            keys = random.split(key if bug else own, 3)
            return lax.scan(lambda h, k: (h * random.normal(k), None), h, keys)[0], None  # here

        return lax.scan(outer, x, random.split(random.fold_in(key, 1), 4))[0]

    return jax.grad(loss), f32(), KEY


@clean
def test_one_body_in_two_scans():
    def body(h, key):
        return h * random.normal(key), None

    def loss(x, first, second):
        return lax.scan(body, lax.scan(body, x, random.split(first))[0], random.split(second))[0]

    return jax.grad(loss), f32(), KEY, KEY


@pair(KIND)
def test_drawn_from_and_then_carried_into_a_loop(bug):
    def walk(key):
        def body(_, carry):
            key, now = random.split(carry[1])  # here
            return carry[0] + random.normal(now), key

        first, rest = random.split(key)
        return lax.fori_loop(0, 4, body, (random.normal(rest if bug else first), rest))[0]

    return walk, KEY


@pair(KIND)
def test_one_key_stacked_for_all_rows(bug):
    def reset(key):
        return jax.vmap(random.uniform)(jnp.stack([key] * 4) if bug else random.split(key, 4))

    return reset, RAW


@pair(KIND)
def test_one_key_broadcast_to_all_rows(bug):
    def reset(key):
        keys = jnp.broadcast_to(key, (4,))
        return jax.vmap(random.uniform)(
            keys if bug else jax.vmap(random.fold_in)(keys, jnp.arange(4))
        )

    return reset, KEY


@pair(KIND, path="key")
def test_one_dropout_mask_on_all_shards(bug):
    def loss(w, x, key):
        key = key if bug else random.fold_in(key, lax.axis_index("data"))
        keep = random.bernoulli(key, 0.9, x.shape)  # here
        return lax.pmean(jnp.where(keep, x @ w, 0).mean(), "data")

    return jax.grad(on_shards(loss, (P(), P("data"), P()), P())), f32(4, 4), f32(8, 4), KEY


@pair(KIND)
def test_one_action_noise_on_all_shards(bug):
    def act(logits, keys):
        return random.categorical(keys[0], logits)  # here

    specs = P("data"), P() if bug else P("data")
    return on_shards(act, specs, P("data"), check_vma=False), f32(8, 4), u32(2, 2)


@clean
def test_samples_that_the_shards_must_share():
    def step(w, x, key):
        a, b, c = random.split(key, 3)
        x = x * random.uniform(a) * random.bernoulli(b, 0.9, x.shape[1:])
        return w - lax.psum(x.sum(0), "data") + random.normal(c, w.shape)

    return on_shards(step, (P(), P("data"), P()), P()), f32(4), f32(8, 4), KEY


@pair(KIND)
def test_one_key_for_all_devices_of_a_pmap(bug):
    def add_noise(x, key):
        key = key if bug else random.fold_in(key, lax.axis_index("data"))
        return x + random.normal(key, x.shape)  # here

    return jax.pmap(add_noise, "data", in_axes=(0, None)), f32(2, 8), KEY


@pair(KIND)
def test_one_side_of_a_where_is_also_used_elsewhere(bug):
    def reset_if_done(key, seen, done):
        action = random.normal(key, seen.shape)
        seen = jnp.where(done, random.normal(key, seen.shape), seen + action)  # here
        return seen, action if bug else None

    return reset_if_done, KEY, f32(4), flags(4)


@pair(KIND)
def test_draws_that_are_only_made_for_their_shapes(bug):
    def allocate(key):
        example = random.randint(key, (), 0, 2), random.uniform(key, (4,))  # here
        return example if bug else jax.tree.map(jnp.zeros_like, example)

    return allocate, KEY


@pair(KIND)
def test_one_shuffle_for_all_leaves_but_not_one_noise(bug):
    def shuffle(key, batch):
        first, second, third = random.split(key, 3)
        batch = [random.permutation(first, x) for x in batch]
        batch = [random.choice(second, x, (6,)) for x in batch]
        batch = [x[random.randint(third, (4,), 0, 6)] for x in batch]
        return [x + random.normal(random.fold_in(key, 7), (4,)) for x in batch] if bug else batch

    return shuffle, KEY, [f32(8), f32(8)]


def test_a_helper_that_draws_twice_is_blamed_on_its_second_call():
    def noise(key):
        return random.normal(key) + random.uniform(random.fold_in(key, 1))

    def sample(key):
        first = noise(key)
        return first * noise(key)

    (finding,) = alarms(sample, KEY)
    line = sample.__code__.co_firstlineno
    assert finding.source.line == line + 2
    assert f"already used at {__file__}:{line + 1} " in finding.message


@pair(KIND)
def test_a_fixed_key_may_define_a_problem_but_not_a_batch(bug):
    def step(state, data):
        rows = random.permutation(random.key(0), 8)[:4]  # here
        if bug:
            return {"w": state["w"] - jax.grad(lambda w: (data[rows] @ w).sum())(state["w"])}
        return {"evaluations": state["evaluations"] + 1}, data[rows].sum()

    return step, {"w": f32(3)} if bug else {"evaluations": i32()}, f32(8, 3)


@pair(KIND)
def test_one_random_path_at_two_times(bug):
    def path(key, t):
        return random.normal(key) * jnp.sqrt(t)

    return (
        (lambda key, t: (jnp.add if bug else jnp.subtract)(path(key, t + 1), path(key, t))),
        KEY,
        f32(),
    )


@pair(KIND)
def test_one_flip_for_an_image_and_its_mask_but_not_two_flips_of_one(bug):
    def flip(key, x, axis):
        return jnp.where(random.bernoulli(key), jnp.flip(x, axis), x)

    def augment(key, image, mask):
        return (
            flip(key, flip(key, image, 0), 1) if bug else (flip(key, image, 0), flip(key, mask, 0))
        )

    return augment, KEY, f32(4, 4), i32(4, 4)


@pair(KIND)
def test_draws_for_their_shapes_in_a_forward_pass(bug):
    def loss(w, key):
        noise = random.normal(key, (4,)) + random.uniform(key, (4,))  # here
        return (w + (noise if bug else jnp.zeros_like(noise))).sum()

    return jax.grad(loss), f32(4), KEY


@pair(KIND)
def test_a_solver_that_takes_increments_of_one_path(bug):
    def path(key, t):
        return random.normal(key) * jnp.sqrt(t)

    def solve(key, times):
        return lax.map(lambda t: path(key, t + 1) - (0 if bug else path(key, t)), times)

    return solve, KEY, f32(4)


@clean
def test_a_layer_that_is_initialised_under_vmap():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            plain, orthogonal = nn.Dense(4), nn.Dense(4, kernel_init=nn.initializers.orthogonal())
            return jax.vmap(orthogonal)(jax.vmap(plain)(x))

    return Model().init, KEY, f32(8, 4)


@pair(KIND)
def test_noise_that_each_row_reduces_to_one_number(bug):
    def score(key, x):
        return x @ random.normal(key, (16,))  # here

    def scores(key, xs):
        if bug:
            return jax.vmap(score, (None, 0))(key, xs)
        return jax.vmap(score)(random.split(key, 2), xs)

    return scores, KEY, f32(2, 16)


@pair(KIND)
def test_estimates_that_are_all_the_same(bug):
    def estimates(key):
        def estimate(own):
            return random.normal(key if bug else own, (100,)).mean()  # here

        return jax.vmap(estimate)(random.split(key, 4))

    return estimates, KEY
