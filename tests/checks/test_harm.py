"""What each finding says will happen does happen, when the program is compiled and run."""

import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax, random

import jaxguard as jg
from jaxguard.checks import RuleKind
from tests.checks.helpers import findings

CLAIMS = []
HALF_ONES = jnp.ones(4096, jnp.bfloat16)


def claim(kind, fn, *args, says):
    """Make a test that `fn` gets a finding that `says` this, and that its result shows it."""

    def register(shows):
        CLAIMS.append(pytest.param(kind, fn, args, says, shows, id=f"{kind}-{shows.__name__}"))

    return register


@claim(
    "outer_broadcast",
    lambda a, b: jnp.mean((a - b) ** 2),
    np.c_[:4.0],
    np.r_[:4.0],
    says="meets all",
)
def equal_arrays_have_an_error(result):
    return result == 2.5


def _error_of_views(views, targets):
    return jnp.mean((views.reshape(6) - jnp.tile(targets, 2)) ** 2)


@claim(
    "scrambled_axes",
    _error_of_views,
    np.c_[:3.0, :3.0],
    np.r_[:3.0],
    says="meet rows in another order",
)
def exact_predictions_have_an_error(result):
    return result > 0.5


def _weighted_mean(w, x):
    return jnp.sum(jax.nn.softmax(x @ w, axis=0)[..., None] * x, axis=1)


@claim("wrong_axis", _weighted_mean, np.ones(2), np.ones((4, 8, 2)), says="do not add up to 1")
def a_mean_of_ones_is_two(result):
    return (result == 2).all()


_scorer_gradient = jax.grad(lambda w, x: jnp.sum(jnp.sum(jax.nn.softmax(x @ w) * x, axis=0) ** 2))


@claim("wrong_axis", _scorer_gradient, np.ones((2, 1)), np.eye(3, 2), says="no gradient")
def one_entry_learns_nothing(result):
    return not result.any()


def test_an_unrolled_loop_has_the_equations_that_it_is_said_to():
    def decay(x, steps):
        for _ in range(steps):
            x = jnp.sin(x) * x
        return x

    (finding,) = findings(lambda x: decay(x, 120), np.ones(3))
    lowered = jax.jit(decay, static_argnums=1).lower(np.ones(3), 120).as_text()
    assert lowered.count("stablehlo.") == finding.equations == 240


def _next_token_loss(tokens):
    h = jnp.eye(8)[tokens[:-1]]
    logits = 20 * jnp.eye(len(h), k=1) @ h  # Each position attends to the next one.
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:])[:-1].mean()


@claim("label_leak", _next_token_loss, np.array([3, 1, 4, 1, 5, 2, 6]), says="its own label")
def noise_is_predicted_without_training(result):
    return result < 1e-6


def _scanned_sum(xs):
    return lax.scan(lambda total, x: (total + x, None), jnp.zeros((), xs.dtype), xs)[0]


@claim("low_precision_accumulation", _scanned_sum, HALF_ONES, says="about 256 times")
def a_loop_stalls(result):
    return result == 256


@claim("low_precision_accumulation", _scanned_sum, HALF_ONES.astype("float16"), says="2048 times")
def a_float16_loop_stalls_later(result):
    return result == 2048


@claim(
    "low_precision_accumulation",
    lambda x: sum(x + i * 0 for i in range(300)),
    HALF_ONES[:2],
    says="256",
)
def a_python_loop_stalls(result):
    return result[0] == 256


_lookup_gradient = jax.grad(lambda table, ids: table[ids].astype(jnp.float32).sum())


@claim(
    "low_precision_accumulation", _lookup_gradient, HALF_ONES[:2], np.zeros(4096, "i"), says="256"
)
def an_embeddings_gradient_stalls(result):
    return result[0] == 256


@claim(
    "low_precision_accumulation",
    lambda x: nn.avg_pool(x, (64, 64)),
    HALF_ONES.reshape(64, 64, 1),
    says="pooling",
)
def the_mean_of_ones_is_not_one(result):
    return result.item() < 0.5


@claim(
    "low_precision_accumulation", jnp.linalg.norm, np.full(1024, 9, "float16"), says="passes 256"
)
def a_norm_of_288_is_infinite(result):
    return np.isinf(result)


@claim("lost_update", lambda w, g: w - 1e-3 * g, HALF_ONES[:2], HALF_ONES[:2], says="rounded away")
def the_weight_stays(result):
    return result[0] == 1


@claim(
    "constant_out_of_range",
    lambda x: x / (abs(x) + 1e-8),
    np.zeros(2, "float16"),
    says="guards nothing",
)
def zero_over_zero(result):
    return np.isnan(result).all()


def _attend(scores, keep):
    return jax.nn.softmax(jnp.where(keep, scores, -1e9))


@claim("constant_out_of_range", _attend, np.ones(2, "float16"), np.zeros(2, bool), says="is NaN")
def a_masked_row(result):
    return np.isnan(result).all()


@claim("constant_out_of_range", lambda x: x * 0.999, HALF_ONES[:2], says="decays nothing")
def nothing_decays(result):
    return result[0] == 1


@claim("no_gradient", jax.grad(lambda w: jnp.round(w * 9).sum()), np.r_[:4.0], says="always zero")
def the_gradient_is_zero(result):
    return not result.any()


def _finite_value_and_nan_gradient(fn, at, says):
    @claim("unsafe_gradient", jax.value_and_grad(lambda x: fn(x).sum()), np.float32(at), says=says)
    def only_the_gradient_is_nan(result):
        return np.isfinite(result[0]) and not np.isfinite(result[1]).all()


_finite_value_and_nan_gradient(lambda p: jnp.where(p > 0, p * jnp.log(p), 0), [0, 1], "`log`")
_finite_value_and_nan_gradient(lambda x: jnp.where(x != 0, 1 / x, 0), [0, 1], "a division")
_finite_value_and_nan_gradient(lambda x: jnp.where(x > 9, x, jnp.exp(x)), [99, 1], "`exp`")
_finite_value_and_nan_gradient(lambda p: jnp.maximum(jnp.log(p), -9), [0, 1], "limited afterwards")
_finite_value_and_nan_gradient(lambda x: x / (jnp.linalg.norm(x) + 1e-6), [0, 0], "at zero")
_finite_value_and_nan_gradient(lambda x: jnp.arccos(jnp.clip(x, -1, 1)), [1, 0], "at ±1")


def _two_draws(key):
    return random.normal(key, (500,)), random.uniform(key, (500,))


@claim("key_reuse", _two_draws, random.key(0), says="not independent")
def the_samples_agree(result):
    return np.corrcoef(*result)[0, 1] > 0.9


def _draws_in_a_loop(key):
    return lax.map(lambda _: random.normal(key), jnp.arange(3))


@claim("key_reuse", _draws_in_a_loop, random.key(0), says="every turn")
def the_turns_agree(result):
    return len(set(result.tolist())) == 1


@claim("index_out_of_bounds", lambda x: x[jnp.arange(1, 5)], np.r_[:4.0], says="clamped")
def the_last_entry_comes_twice(result):
    return result.tolist() == [1, 2, 3, 3]


@claim("index_out_of_bounds", lambda x: x.at[4].set(9), jnp.zeros(4), says="dropped")
def the_array_stays_as_it_was(result):
    return not result.any()


@claim("integer_overflow", lambda x: x + 40, np.uint8([250]), says="comes out small")
def a_bright_pixel_turns_dark(result):
    return result[0] == 34


def _twice_normalised(logits):
    return -jax.nn.log_softmax(jax.nn.softmax(logits))[0]


def _written_cross_entropy(logits):
    return -jnp.log(1 - jax.nn.sigmoid(logits))


@claim("unsafe_value", _written_cross_entropy, np.float32([16, 18]), says="about 17")
def a_sigmoid_saturates(result):
    return np.isfinite(result).tolist() == [True, False]


@claim("unsafe_value", lambda x: jnp.log1p(jnp.exp(x)), np.float32([88, 90]), says="above 89")
def an_exponential_overflows(result):
    return np.isfinite(result).tolist() == [True, False]


@claim("unsafe_value", lambda n: jnp.minimum(n / 0, 1), np.int32(0), says="constant 0")
def the_first_rate_is_nan(result):
    return np.isnan(result)


@claim(
    "unsafe_value",
    lambda x: jnp.sqrt(jnp.mean(x * x, -1) - jnp.mean(x, -1) ** 2),
    jnp.asarray(np.random.default_rng(0).normal(100, 1, (64, 8)), jnp.bfloat16),
    says="negative",
)
def a_variance_is_negative(result):
    return jnp.isnan(result).any()


@claim(
    "unused_input",
    lambda x, y, real: jnp.mean((x - y) ** 2),
    np.float32([1, 1]),
    np.float32([1, 9]),
    np.array([True, False]),
    says="affects nothing",
)
def padding_has_an_error(result):
    return result == 32


def _write_in_place(x):
    x.at[0].set(1)
    return x


@claim("discarded_result", _write_in_place, np.zeros(2), says="dropped")
def nothing_is_written(result):
    return result[0] == 0


@claim("double_softmax", _twice_normalised, np.float32([99, 0, 0]), says="used as logits")
def a_sure_guess_still_costs(result):
    return result > 0.5


_decayed = optax.chain(jg.guard(optax.sgd(0.1), every=4), optax.add_decayed_weights(-0.1))


def _first_of_a_window(w, state):
    updates, state = _decayed.update(w, state, w)
    return optax.apply_updates(w, updates), state


@claim(
    "update_after_guard",
    _first_of_a_window,
    jnp.ones(2),
    _decayed.init(jnp.ones(2)),
    says="now move",
)
def the_weights_move_at_once(result):
    return result[0][0] != 1


_scheduled = optax.inject_hyperparams(lambda rate: jg.guard(optax.sgd(rate), every=2))(
    rate=lambda count: 10.0**-count
)


def _two_microbatches(w, state):
    for _ in range(2):
        updates, state = _scheduled.update(jnp.ones(2), state, w)
        w += updates
    return w, state


@claim(
    "moves_each_microbatch",
    _two_microbatches,
    jnp.zeros(2),
    _scheduled.init(jnp.zeros(2)),
    says="runs ahead",
)
def the_first_update_has_the_second_rate(result):
    return np.allclose(result[0], -0.1)


_scaled = jg.guard(optax.sgd(1.0), loss_scale="dynamic")


@claim(
    "unused_loss_scale",
    lambda w, state: _scaled.apply(
        jax.grad(lambda w: w.astype("f2").astype("f4").sum() * 1e-9)(w), state, w
    ),
    jnp.zeros(2),
    _scaled.init(jnp.zeros(2)),
    says="underflow",
)
def a_small_gradient_moves_nothing(result):
    return not result[0].any()


@pytest.mark.parametrize(("kind", "fn", "args", "says", "shows"), CLAIMS)
def test_the_result_shows_it(kind, fn, args, says, shows):
    assert any(f.kind == kind and says in str(f) for f in findings(fn, *args))
    assert shows(jax.jit(fn)(*args))


def kinds(fn, *args):
    return [finding.kind for finding in findings(fn, *args)]


def test_silent_upcast_makes_the_compiler_multiply_in_float32():
    def attend(q, v):
        return (q / np.sqrt(2)) @ v

    x = jnp.ones((8, 8), jnp.bfloat16)
    assert kinds(attend, x, x) == ["silent_upcast"]
    (product,) = [
        line for line in jax.jit(attend).lower(x, x).as_text().splitlines() if "dot_g" in line
    ]
    assert product.endswith("-> tensor<8x8xf32>")


@pytest.mark.parametrize(("start", "traces"), [(0.0, 2), (jnp.zeros(1), 4)])
def test_state_drift_traces_again_once_or_for_good(start, traces):
    calls = []

    def step(state):
        calls.append(None)
        x = state["x"]
        return {"x": jnp.append(x, jnp.sin(x[0])) if jnp.ndim(x) else x + np.float32(1)}

    state, jitted = {"x": start}, jax.jit(step)
    for _ in range(4):
        state = jitted(state)
    assert len(calls) == traces
    (finding,) = findings(step, {"x": start})
    assert (finding.kind, finding.severity) == ("state_drift", "note" if traces == 2 else "warning")


def test_a_captured_constant_ignores_later_changes():
    held = {"table": jnp.zeros(2**18)}
    lookup = jax.jit(lambda i: held["table"][i])
    lookup(0)
    assert kinds(lookup, 0) == ["captured_constant"]
    held["table"] = jnp.ones(2**18)
    assert lookup(0) == 0


_donating = jax.jit(lambda x: x + 1, donate_argnums=0)


@pytest.mark.parametrize(
    "jitted",
    [
        _donating,
        jax.jit(lambda x: _donating(x)),
        jax.jit(lambda x: x.view(jnp.int32) * 2, donate_argnums=0),
        jax.jit(lambda x: x.astype(jnp.bfloat16), donate_argnums=0),
        jax.jit(lambda x: jnp.tile(x, 2).astype(jnp.bfloat16), donate_argnums=0),
    ],
)
def test_a_wasted_donation_is_found_just_where_xla_reuses_nothing(jitted):
    x = jnp.ones(1024)
    with warnings.catch_warnings(action="ignore"):
        reused = jitted.lower(x).compile().memory_analysis().alias_size_in_bytes
    assert ("wasted_donation" in kinds(jitted, x)) == (reused == 0)


def _two_devices(step):
    return jax.pmap(step, "data")


@claim(
    "replica_divergence",
    _two_devices(lambda w, x: w - jax.grad(lambda w: lax.pmean(w @ x, "data"))(w)),
    np.ones((2, 2), "float32"),
    np.float32([[1, 1], [0, 0]]),
    says="come out different",
)
def equal_weights_part(result):
    return np.array_equal(result, [[0, 0], [1, 1]])


@claim(
    "mean_of_means",
    _two_devices(lambda x, mask: lax.pmean(jnp.sum(x * mask) / mask.sum(), "data")),
    np.float32([[4, 9, 9], [0, 0, 0]]),
    np.float32([[1, 0, 0], [1, 1, 1]]),
    says="weigh the same",
)
def one_token_outweighs_three(result):
    return np.array_equal(result, [2, 2])  # The four tokens' mean is 1.


def test_sums_that_are_left_alone_do_not_stall():
    def totals(x):
        return jnp.cumsum(x)[-1], lax.reduce(x, jnp.zeros((), x.dtype), lax.add, (0,)), x.sum()

    assert not findings(totals, HALF_ONES)
    assert jax.jit(totals)(HALF_ONES) == (4096,) * 3


def test_every_kind_has_its_harm_run():
    tested = {claimed.values[0] for claimed in CLAIMS}
    tested |= {kind for kind in RuleKind for name in globals() if kind in name}
    assert set(RuleKind) - tested == {"unchecked"}
