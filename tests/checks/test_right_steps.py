"""No warning on right steps from several fields, which do much that looks like a mistake."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training import dynamic_scale, train_state
from jax import lax, random
from jax.experimental.ode import odeint
from jax.sharding import AxisType, PartitionSpec as P

from tests.checks.helpers import KEY, bf16, clean, f16, f32, flags, i32, training, u8

N = 8
TX = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))
MLP = {"w": f32(N, N), "b": f32(N), "out": f32(N, N)}


def mlp(p, x):
    return jnp.tanh(x @ p["w"] + p["b"]) @ p["out"]


@clean
def test_ppo_with_advantages_from_a_reverse_scan():
    def loss(p, obs, actions, old_logp, rewards, done):
        out = mlp(p, obs)
        values, logp = out[:, 0], jnp.take_along_axis(jax.nn.log_softmax(out), actions[:, None], 1)

        def back(carry, step):
            gae, following = carry
            reward, value, ended = step
            delta = reward + 0.99 * following * (1 - ended) - value
            gae = delta + 0.99 * 0.95 * (1 - ended) * gae
            return (gae, value), gae

        steps = rewards, lax.stop_gradient(values), done
        advantage = lax.scan(back, (0.0, 0.0), steps, reverse=True)[1]
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        ratio = jnp.exp(logp[:, 0] - old_logp)
        gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)
        return -gain.mean() + optax.huber_loss(values, rewards).mean()

    return training(loss, TX, MLP, f32(N, N), i32(N), f32(N), f32(N), flags(N))


@clean
def test_soft_actor_critic_with_a_target_and_a_temperature():
    def step(params, target, log_alpha, key, obs):
        key, now = random.split(key)

        def loss(params, log_alpha):
            mean, log_std = jnp.split(mlp(params, obs), 2, -1)
            raw = mean + jnp.exp(jnp.clip(log_std, -5, 2)) * random.normal(now, mean.shape)
            logp = -jnp.log(1 - jnp.tanh(raw) ** 2 + 1e-6).sum(-1)
            goal = lax.stop_gradient(mlp(target, obs).max(-1))
            return (jnp.exp(log_alpha) * logp - goal * raw[:, 0]).mean()

        grads, alpha_grad = jax.grad(loss, (0, 1))(params, log_alpha)
        params = jax.tree.map(lambda p, g: p - 3e-4 * g, params, grads)
        return (
            params,
            optax.incremental_update(params, target, 0.005),
            log_alpha - 3e-4 * alpha_grad,
            key,
        )

    return step, MLP, MLP, f32(), KEY, f32(N, N)


@clean
def test_diffusion_on_bytes():
    def loss(p, images, key):
        when, what = random.split(key)
        x, kept = images / 127.5 - 1, jnp.cumprod(1 - jnp.linspace(1e-4, 0.02, 1000))
        t, noise = random.randint(when, (N,), 0, 1000), random.normal(what, x.shape)
        noisy = jnp.sqrt(kept[t])[:, None] * x + jnp.sqrt(1 - kept[t])[:, None] * noise
        clock = jnp.sin(t[:, None] * jnp.exp(-jnp.arange(N)))
        return jnp.mean((mlp(p, noisy + clock) - noise) ** 2)

    return training(loss, TX, MLP, u8(N, N), KEY)


@clean
def test_gan_with_a_gradient_penalty():
    def step(state, real, key):
        z, mix = random.split(key)
        z = random.normal(z, real.shape)

        def critic_loss(critic):
            fake = mlp(state["generator"], z)
            between = fake + random.uniform(mix, (N, 1)) * (real - fake)
            slopes = jax.vmap(jax.grad(lambda x: mlp(critic, x).sum()))(between)
            penalty = (jnp.sqrt((slopes**2).sum(-1) + 1e-12) - 1) ** 2
            return (mlp(critic, fake) - mlp(critic, real)).mean() + 10 * penalty.mean()

        grads = {
            "critic": jax.grad(critic_loss)(state["critic"]),
            "generator": jax.grad(lambda g: -mlp(state["critic"], mlp(g, z)).mean())(
                state["generator"]
            ),
        }
        return jax.tree.map(lambda p, g: p - 1e-4 * g, state, grads)

    return step, {"critic": MLP, "generator": MLP}, f32(N, N), KEY


@clean
def test_meta_learning_and_second_derivatives():
    def task(p, x):
        curvature = jax.vmap(jax.hessian(lambda x: mlp(p, x)[0]))(x)
        return jnp.mean(jnp.trace(curvature, axis1=1, axis2=2) ** 2) + jnp.mean(mlp(p, x) ** 2)

    def loss(p, xs):
        def adapted(x):
            return task(jax.tree.map(lambda p, g: p - 0.01 * g, p, jax.grad(task)(p, x)), x)

        return jax.vmap(adapted)(xs).mean()

    return training(loss, TX, MLP, f32(N, N, N))


@clean
def test_vector_quantising_and_routing_to_experts():
    def loss(p, x):
        h = x @ p["encoder"]
        distances = (h**2).sum(1, keepdims=True) - 2 * h @ p["codes"].T + (p["codes"] ** 2).sum(1)
        code = p["codes"][distances.argmin(1)]
        commit = jnp.mean((code - lax.stop_gradient(h)) ** 2 + (lax.stop_gradient(code) - h) ** 2)
        gates, chosen = lax.top_k(
            jax.nn.softmax((h + lax.stop_gradient(code - h)) @ p["router"]), 2
        )
        routed = jnp.einsum(
            "bk,bkde,bd->be", gates / gates.sum(-1, keepdims=True), p["experts"][chosen], h
        )
        return commit + jnp.mean(routed**2)

    params = {name: f32(N, N) for name in ("encoder", "codes", "router")} | {
        "experts": f32(N, N, N)
    }
    return training(loss, TX, params, f32(N, N))


@clean
def test_decoding_with_a_cache_in_bfloat16():
    def generate(p, cache, prompt, key):
        def body(carry):
            t, tokens, cache, key = carry
            key, now = random.split(key)
            h = p["embedding"][tokens[t]]
            angle = t * 1e4 ** (-jnp.arange(N) / N)
            h = (h * jnp.cos(angle) + jnp.roll(h, 1) * jnp.sin(angle)).astype(h.dtype)
            cache = lax.dynamic_update_slice(cache, (h @ p["w"])[None], (t, 0))
            scores = jnp.where(jnp.arange(N) <= t, (cache @ h).astype(jnp.float32), -1e30)
            logits = jax.nn.softmax(scores).astype(h.dtype) @ cache @ p["embedding"].T
            return t + 1, tokens.at[t + 1].set(random.categorical(now, logits / 0.7)), cache, key

        return lax.while_loop(lambda c: c[0] < N - 1, body, (0, prompt, cache, key))[1:3]

    params = {"embedding": bf16(N, N), "w": bf16(N, N)}
    return jax.jit(generate, donate_argnums=1), params, bf16(N, N), i32(N), KEY


@clean
def test_flax_train_state_with_a_dynamic_scale():
    class State(train_state.TrainState):
        scale: dynamic_scale.DynamicScale
        key: jax.Array

    model = nn.Sequential([nn.Dense(N, dtype="float16"), nn.Dropout(0.1, deterministic=False)])

    def step(state, x):
        key = random.fold_in(state.key, state.step)

        def loss(p):
            return jnp.mean(model.apply(p, x, rngs=key).astype("float32") ** 2)

        scale, finite, _, grads = state.scale.value_and_grad(loss)(state.params)
        new = state.apply_gradients(grads=grads, scale=scale)
        return new.replace(
            params=jax.tree.map(lambda a, b: jnp.where(finite, a, b), new.params, state.params)
        )

    def create(key, x):
        scale = dynamic_scale.DynamicScale(fin_steps=jnp.int32(0), scale=jnp.float32(2**15))
        return State.create(apply_fn=None, params=model.init(key, x), tx=TX, scale=scale, key=key)

    return step, jax.eval_shape(create, KEY, f16(N, N)), f16(N, N)


@clean
def test_metropolis_chains():
    def run(xs, key):
        def move(x, key):
            propose, accept = random.split(key)
            y = x + 0.1 * random.normal(propose, x.shape)
            return jnp.where(jnp.log(random.uniform(accept)) < x @ x - y @ y, y, x), None

        return jax.vmap(lambda x, key: lax.scan(move, x, random.split(key, 500))[0])(
            xs, random.split(key, N)
        )

    return run, f32(N, N), KEY


@clean
def test_gaussian_process_and_an_ode():
    def loss(p, x, y):
        kernel = jnp.exp(-((x[:, None] - x) ** 2) / jax.nn.softplus(p["length"])) + 1e-3 * jnp.eye(
            N
        )
        root = jnp.linalg.cholesky(kernel)
        path = odeint(lambda y, t, rate: -rate * y, y, jnp.arange(2.0), p["rate"])[-1]
        return path @ jnp.linalg.solve(kernel, y) + jnp.log(jnp.diag(root)).sum()

    return training(loss, TX, {"length": f32(), "rate": f32()}, f32(N), f32(N))


@clean
def test_data_parallel_shard_map():
    mesh = jax.make_mesh(
        (2,), ("data",), axis_types=(AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data"), P()), out_specs=P())
    def loss(p, x, key):
        keep = random.bernoulli(random.fold_in(key, lax.axis_index("data")), 0.9, x.shape)
        return lax.pmean(jnp.mean(mlp(p, x * keep) ** 2), "data")

    return training(loss, TX, MLP, f32(N, N), KEY)
