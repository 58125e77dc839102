import jax
import jax.numpy as jnp
import optax
from equinox.internal import while_loop
from jax import lax, random

from tests.checks.helpers import KEY, clean, f32, flags, i32, pair

KIND = "unsafe_gradient"


def _grad(fn):
    return jax.grad(lambda *args: fn(*args).sum())


@pair(KIND, operation="sqrt")
def test_root_behind_where(bug):
    return _grad(lambda x: jnp.where(x > 0, jnp.sqrt(x if bug else jnp.maximum(x, 1e-12)), 0)), f32(
        4
    )


@pair(KIND, operation="div")
def test_mean_of_an_empty_row(bug):
    def pool(x, mask):
        count = mask.sum(-1)
        return jnp.where(
            count > 0, (x * mask).sum(-1) / (count if bug else jnp.maximum(count, 1)), 0
        )  # here

    return _grad(pool), f32(4, 8), f32(4, 8)


@pair(KIND, operation="div")
def test_sinc_under_vmap_and_remat(bug):
    @jax.checkpoint
    def sinc(x):
        return jnp.where(x == 0, 1, jnp.sin(x) / (x if bug else jnp.where(x == 0, 1, x)))  # here

    return _grad(jax.vmap(sinc)), f32(4)


@pair(KIND, operation="exp")
def test_softplus(bug):
    return _grad(
        lambda x: jnp.where(x > 20, x, jnp.log1p(jnp.exp(x if bug else jnp.minimum(x, 20))))
    ), f32(4)


@pair(KIND, operation="exp")
def test_elu_in_a_cond(bug):
    def elu(x):
        return lax.select(x > 0, x, jnp.exp(x if bug else -jnp.abs(x)) - 1)  # here

    return _grad(lambda x, on: lax.cond(on, elu, jnp.tanh, x)), f32(4), flags()


@pair(KIND, operation="log")
def test_log_of_padding(bug):
    def likelihood(w, x, keep):
        return jnp.where(keep, jnp.log(jnp.abs(x @ w) + (0 if bug else 1e-6)), 0)  # here

    return _grad(likelihood), f32(3), f32(4, 3), flags(4)


@pair(KIND, operation="pow")
def test_gamma_curve(bug):
    def encode(x):
        return jnp.where(
            x < 0.003, 12.9 * x, (x if bug else jnp.clip(x, 0.003)) ** (1 / 2.4)
        )  # here

    return _grad(encode), f32(4)


@pair(KIND, operation="sqrt")
def test_epsilon_after_the_norm(bug):
    def normalise(x):
        if bug:
            return x / jnp.maximum(jnp.linalg.norm(x), 1e-6)  # here
        return x * lax.rsqrt(jnp.sum(x * x) + 1e-12)

    return _grad(normalise), f32(4)


@pair(KIND)
def test_epsilon_after_the_deviation(bug):
    return _grad(
        lambda x: x / (x.std(-1, keepdims=True) + 1e-5 if bug else jnp.sqrt(x.var() + 1e-5))
    ), f32(4, 8)


@pair(KIND)
def test_distances_clipped_at_zero(bug):
    return _grad(lambda x: jnp.sqrt(jnp.maximum(2 - 2 * x @ x.T, 0 if bug else 1e-9))), f32(4, 3)


@pair(KIND)
def test_norm_of_a_parameter(bug):
    return jax.grad(lambda b: jnp.linalg.norm(b) if bug else optax.safe_norm(b, 1e-6)), f32(4)


@pair(KIND)
def test_limit_after_the_log(bug):
    return _grad(lambda p: jnp.clip(jnp.log(p), -100) if bug else jnp.log(jnp.clip(p, 1e-30))), f32(
        4
    )


@pair(KIND)
def test_nan_to_num(bug):
    return _grad(lambda a, b: jnp.nan_to_num(a / (b if bug else b * b + 1))), f32(4), f32(4)


@pair(KIND)
def test_missing_labels(bug):
    def loss(pred, y):
        return jnp.where(jnp.isnan(y), 0, (pred - (y if bug else jnp.nan_to_num(y))) ** 2)  # here

    return _grad(loss), f32(4), f32(4)


@pair(KIND, operation="acos")
def test_angle_clipped_to_one(bug):
    limit = 1 if bug else 1 - 1e-6
    return _grad(lambda c: jnp.arccos(jnp.clip(c, -limit, limit))), f32(4)


@clean
def test_what_is_not_differentiated():
    def loss(w, p):
        return w * jnp.where(p > 0, jnp.log(p), 0) + lax.stop_gradient(
            jnp.where(w > 0, jnp.sqrt(w), 0)
        )

    return _grad(loss), f32(4), f32(4)


@clean
def test_masked_attention_and_likelihood():
    def loss(p, x, keep, counts):
        scores = jnp.where(keep, x @ p["w"] / p["temperature"], -1e9)
        return jnp.where(counts, -jax.nn.log_softmax(scores) / jax.nn.softplus(x), 0)

    return _grad(loss), {"w": f32(4, 4), "temperature": f32()}, f32(4, 4), flags(4, 4), flags(4, 4)


@clean
def test_root_mean_square_and_plain_normalising():
    def loss(w, x, key):
        h = x @ w
        h = jax.nn.leaky_relu(h / jnp.linalg.norm(h, axis=-1, keepdims=True))
        return jnp.sqrt(jnp.mean(jnp.where(random.bernoulli(key, 0.9, h.shape), h / 0.9, 0) ** 2))

    return jax.grad(loss), f32(4, 4), f32(2, 4), KEY


@clean
def test_a_cond_runs_one_branch_even_under_vmap():
    return _grad(jax.vmap(lambda x: lax.cond(x > 0, jnp.log, jnp.zeros_like, x))), f32(4)


@clean
def test_functions_with_their_own_rules():
    def loss(p):
        entropy = jax.scipy.special.xlogy(p, p) + jax.scipy.special.entr(p)
        return jnp.where(p > 0, entropy + jax.nn.softplus(p) + jnp.sinc(p), jax.nn.elu(p))

    return _grad(loss), f32(4)


@pair(KIND, operation="exp")
def test_decay_matrix_masked_by_position(bug):
    def decays(a):
        lower, gaps = jnp.tri(4, dtype=bool), a[:, None] - a
        return jnp.where(lower, jnp.exp(gaps if bug else jnp.where(lower, gaps, 0)), 0)  # here

    return _grad(decays), f32(4)


@pair(KIND)
def test_distance_from_the_start(bug):
    return (
        jax.grad(lambda w, w0: jnp.linalg.norm(w - w0) if bug else jnp.sum((w - w0) ** 2)),
        f32(4),
        f32(4),
    )


@clean
def test_a_mask_added_to_make_it_safe():
    def fn(x, n):
        distances = jnp.sqrt(((x[:, None] - x) ** 2) + jnp.eye(4))
        return distances + jnp.where(n > 0, x / (n + (n == 0)), 0)

    return _grad(fn), f32(4), f32(4)


@clean
def test_a_where_after_the_gradient_was_taken():
    def fn(w, mask):
        loss, grad = jax.value_and_grad(lambda w: (w * mask).sum() / mask.sum())(w)
        return jnp.where(mask.sum() > 0, loss, 0), jnp.where(mask.sum() > 0, grad, 0)

    return fn, f32(4), f32(4)


@pair(KIND, operation="exp")
def test_padding_hides_an_exp_but_a_ratio_of_probabilities_is_safe(bug):
    def weight(logits, old, keep):
        exponent = logits[:, 0] if bug else jax.nn.log_softmax(logits)[:, 0] - old
        return jnp.mean(jnp.exp(exponent), where=keep)  # here

    return jax.grad(weight), f32(8, 4), f32(8), flags(8)


@pair(KIND, operation="log")
def test_divergence_from_a_target_with_zeros(bug):
    def divergence(logits, target):
        safe = target if bug else jnp.where(target > 0, target, 1)
        return jnp.where(target > 0, target * jnp.log(safe / (logits**2 + 1)), 0)  # here

    return _grad(divergence), f32(4), f32(4)


@clean
def test_root_mean_square_of_each_model_of_an_ensemble():
    return (
        jax.vmap(jax.grad(lambda w, x: jnp.sqrt(jnp.mean((x @ w) ** 2)))),
        f32(3, 4),
        f32(3, 8, 4),
    )


@pair(KIND)
def test_entropy_in_bits(bug):
    return _grad(lambda p: jnp.where(p > 0, p * jnp.log2(p if bug else p + 1e-9), 0)), f32(4)


@pair(KIND, operation="log")
def test_a_where_far_from_what_it_hides(bug):
    def fn(p):
        y = jnp.log(p if bug else jnp.where(p > 0, p, 1))  # here
        for _ in range(100):
            y = y * 1.01
        return jnp.where(p > 0, y, 0)

    return _grad(fn), f32(4)


@pair(KIND)
def test_a_density_is_not_finite_outside_its_support(bug):
    return _grad(lambda x: jnp.where(x > 0, jnp.log(x) - x, 0 if bug else -jnp.inf)), f32(4)


@pair(KIND)
def test_a_cutoff_does_not_hide_the_pole(bug):
    return _grad(lambda r: jnp.where(r > 0.1 if bug else r < 3.0, 1 / r, 0)), f32(4)


@pair(KIND)
def test_the_spread_of_activations_but_not_of_weights(bug):
    def standardise(v):
        return (v - v.mean(0)) / (v.std(0) + 1e-5)  # here

    return _grad(lambda w, x: standardise(x @ w) if bug else x @ standardise(w)), *[f32(8, 8)] * 2


@clean
def test_divisions_that_a_backward_rule_only_recomputes():
    def loss(y, count):
        def body(carry):
            i, y = carry
            share = jnp.where(count == 0, 1.0, i.astype(float) / count.astype(float))
            return i + 1, y * share + jnp.where(y == 0, 1.0, lax.stop_gradient(1 / y))

        return while_loop(lambda c: c[0] < count, body, (0, y), max_steps=8, kind="checkpointed")[1]

    return jax.grad(loss), f32(), i32()


@clean
def test_a_softmax_written_out_before_a_mask():
    def loss(logits, keep):
        weights = jnp.exp(logits - logits.max(-1, keepdims=True))
        return jnp.where(keep, weights / weights.sum(-1, keepdims=True), 0)

    return _grad(loss), f32(4, 4), flags(4, 4)


@pair(KIND)
def test_the_distance_of_two_embeddings_but_not_an_error(bug):
    def loss(w, x, y):
        return jnp.linalg.norm(x @ w - (y @ w if bug else y), axis=-1)  # here

    return _grad(loss), f32(4, 4), f32(8, 4), f32(8, 4)


@clean
def test_the_insides_of_jaxs_functions_that_are_not_jitted():
    return _grad(jax.scipy.special.betaln), f32(4), f32(4)


@clean
def test_a_norm_whose_zero_is_moved_by_a_flag():
    def safe_norm(x):
        is_zero = jnp.allclose(x, 0)
        return jnp.linalg.norm(x + is_zero * 1.0) * (1 - is_zero)

    return _grad(safe_norm), f32(3)


@clean
def test_functions_that_are_defined_in_pieces():
    def density(scale, x, edge, power, keep):
        inside = jnp.where(x > edge, -x / scale - jnp.log(scale), -x)
        curve = jnp.where(x < edge, x**power, 1 - (1 - x) ** power)
        return inside + curve + jnp.where(keep, jnp.ones((8, 4)) * x / scale, 0)

    return _grad(density), f32(4), f32(4), f32(4), f32(4), flags(8, 4)


@pair(KIND, operation="cbrt")
def test_cube_root(bug):
    return _grad(
        lambda x: jnp.where(x != 0, jnp.cbrt(x), 0 if bug else -jnp.inf * jnp.ones(4))
    ), f32(4)


@pair(KIND, operation="sqrt")
def test_a_distance_is_left_alone_if_the_value_has_a_pole_there(bug):
    def energy(x, y):
        r = jnp.linalg.norm(x - y, axis=-1)  # here
        s = jnp.linalg.norm(x + y, axis=-1)
        return (r**3 if bug else 4 / r**6) + s**-2

    return _grad(energy), f32(4, 3), f32(4, 3)
