"""Spikes, divergence and stalls: each planted fault is one finding, and healthy runs are quiet."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxguard as jg
from examples import transformer
from jaxguard.recording import compare_runs, read_run

EVENTS = ("spike", "divergence", "stalled")


def events(report):
    return [(f.kind, f.step, f.path) for f in report.findings if f.kind in EVENTS]


def events_of(*curves):
    """The findings of a function that returns these scalars, one step after another."""
    recorder = jg.Recorder(values=True)
    step = recorder.watch(jax.jit(lambda x: tuple(x)))
    for row in np.array(curves, np.float32).T:
        step(row)
    return events(recorder.report())


def noisy_loss(steps=300, noise=0.05):
    rng = np.random.default_rng(0)
    return (3 + 7 * np.exp(-np.arange(steps) / 30)) * rng.lognormal(0, noise, steps)


@pytest.mark.parametrize("shape", [[2000], [3], [2, 8, 50, 20, 9, 4, 2], [100, 1, 1, 100]])
def test_a_spike_is_one_finding_at_its_first_step(shape):
    loss = noisy_loss()
    loss[200 : 200 + len(shape)] *= shape
    assert events_of(loss) == [("spike", 200, "result[0]")]


def test_spikes_far_apart_are_two_and_a_jump_that_stays_is_no_divergence():
    loss = noisy_loss()
    loss[100] *= 50
    loss[200:] *= 2000
    assert [event[:2] for event in events_of(loss)] == [("spike", 100), ("spike", 200)]


@pytest.mark.parametrize("growth", ["exponential", "linear", "saturating", "overflowing"])
def test_growth_is_one_divergence_that_names_what_grew_first(growth):
    def curve(start):
        since = np.maximum(np.arange(300.0) - start, 0)
        logs = {
            "exponential": since * 0.035,
            "linear": np.log1p(since * 3),
            "saturating": np.minimum(since * 0.1, 6.5),
            "overflowing": np.where(since < 80, since, np.inf),
        }
        return 62 * np.exp(logs[growth]) * np.random.default_rng(0).lognormal(0, 0.05, 300)

    [(kind, step, path)] = events_of(curve(130), curve(100))
    assert (kind, path) == ("divergence", "result[1]")
    assert step == pytest.approx(100, abs=8)


def events_beside_a_loss(tensor, loss):
    @jax.jit
    def step(w, size, level):
        return jax.value_and_grad(lambda w: level + 1e-9 * jg.observe(w * size, "h").sum())(w)[0]

    recorder = jg.Recorder(values=True)
    for size, level in np.array([tensor, loss], np.float32).T:
        recorder.watch(step)(np.ones(2, np.float32), size, level)
    return events(recorder.report())


@pytest.mark.parametrize("start", [0, 100])
@pytest.mark.parametrize(("low", "high", "diverges"), [(2, 40, True), (0.05, 6, False)])
def test_slow_growth_is_a_divergence_unless_it_stays_small_or_the_loss_falls(
    start, low, high, diverges
):
    tensor = np.concatenate([np.full(start, low), np.geomspace(low, high, 400 - start)])
    tensor *= np.random.default_rng(0).lognormal(0, 0.05, 400)
    expected = [("divergence", pytest.approx(start, abs=16), "h")] * diverges
    assert events_beside_a_loss(tensor, np.full(400, 3)) == expected
    assert events_beside_a_loss(tensor, np.linspace(5, 3, 400)) == []


def test_growth_to_the_scale_of_large_targets_is_learning_and_far_more_is_not():
    falling = np.geomspace(9000, 500, 50)
    assert events_beside_a_loss(np.linspace(2, 160, 50), falling) == []
    assert events_beside_a_loss(np.geomspace(62, 43_080, 50), falling)[0][0] == "divergence"


def test_noise_of_many_kinds_is_quiet():
    rng, steps = np.random.default_rng(1), np.arange(3000)
    assert not events_of(
        rng.lognormal(0, 1, 3000),
        rng.exponential(1, 3000),
        rng.standard_t(3, 3000),
        rng.random(3000) < 0.02,
        rng.poisson(2, 3000),
        np.cumsum(rng.random(3000)),
        1 + np.cos(steps / 20),
        500 * (1 - np.exp(-steps / 300)),
        np.exp(-steps / 200) * rng.lognormal(0, 0.3, 3000),
    )


# Real training, small enough to run in a moment.


def mlp(key, *sizes):
    keys = jax.random.split(key, len(sizes))
    shapes = zip(keys, sizes, sizes[1:], strict=False)
    return [(jax.random.normal(k, (m, n)) / m**0.5, jnp.zeros(n)) for k, m, n in shapes]


def apply(params, x, name="hidden"):
    for index, (w, b) in enumerate(params[:-1]):
        x = jg.observe(jnp.tanh(x @ w + b), f"{name}{index}")
    return jg.observe(x @ params[-1][0] + params[-1][1], f"{name}.out")


def regression(params, key, rows=32, scale=1.0, noise=0.1):
    x = jax.random.normal(key, (rows, 5))
    target = scale * (jnp.sin(x[:, 0]) + x[:, 1] + noise * x[:, 4])
    return jnp.mean((apply(params, x[:, :4])[:, 0] - target) ** 2)


def classification(params, key, rows=16):
    x = jax.random.normal(key, (rows, 4))
    return optax.softmax_cross_entropy_with_integer_labels(apply(params, x), x.argmax(1)).mean()


def policy_gradient(params, key):
    states, draw, luck = jax.random.split(key, 3)
    x = jax.random.normal(states, (16, 4))
    logits = jax.nn.log_softmax(apply(params, x))
    actions = jax.random.categorical(draw, logits)
    rewards = 10.0 * (actions == x.argmax(1)) + 5 * jax.random.t(luck, 3, (16,))
    return -jnp.mean(logits[jnp.arange(16), actions] * rewards)


def gan(params, key):
    """Both players in one loss: each is frozen in the other's term."""
    (generator, critic), frozen = params, jax.lax.stop_gradient(params)
    noise, real = jax.random.normal(key, (2, 32, 4))
    fake = apply(generator, noise, "generator")
    judged = apply(critic, jnp.stack([2 + real / 2, jax.lax.stop_gradient(fake)]), "critic")
    critics = jax.nn.softplus(-judged[0]).mean() + jax.nn.softplus(judged[1]).mean()
    return critics + jax.nn.softplus(-apply(frozen[1], fake, "fooled")).mean()


WARM_UP = optax.warmup_cosine_decay_schedule(0, 1e-2, 100, 600)
RESTARTS = optax.join_schedules([optax.cosine_decay_schedule(1e-2, 150)] * 4, [150, 300, 450])
HEALTHY = {
    "sgd": (regression, optax.sgd(0.05, 0.9)),
    "warm-up and decay": (classification, optax.adamw(WARM_UP)),
    "restarts": (regression, optax.adam(RESTARTS)),
    "one example a step": (functools.partial(regression, rows=1), optax.sgd(0.01)),
    "overfitting": (lambda p, _: classification(p, jax.random.key(0)), optax.adam(3e-2)),
    "converging to zero": (lambda p, _: regression(p, jax.random.key(0), 4), optax.adam(1e-2)),
    "large targets": (functools.partial(regression, scale=100.0), optax.adam(0.3)),
    "accumulation": (classification, optax.MultiSteps(optax.lion(1e-2), 4)),
    "policy gradient": (policy_gradient, optax.adam(1e-2)),
    "gan": (gan, optax.adam(3e-3, 0.5)),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_training_is_quiet(name):
    loss, optimizer = HEALTHY[name]
    tx, key = optax.chain(jg.check_gradients(), optimizer), jax.random.key(0)
    params = (mlp(key, 4, 16, 4), mlp(key, 4, 16, 1)) if name == "gan" else mlp(key, 4, 16, 4)

    @jax.jit
    def step(params, state, number):
        value, grads = jax.value_and_grad(loss)(params, jax.random.fold_in(key, number))
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value, RESTARTS(number), number * 1e3

    recorder, state = jg.Recorder(values=True), tx.init(params)
    watched = recorder.watch(step)
    for number in range(600):
        params, state, *_ = watched(params, state, number)
    report = recorder.report()
    assert (events(report), bool(report.audit.gradients)) == ([], True)


def test_each_fault_planted_in_the_demo_is_one_finding(tmp_path):
    tx = jg.guard(optax.adam(1e-3), clip=1.0, loss_scale="dynamic", warn=False)
    params = transformer.init(jax.random.key(0), width=32, layers=1, length=8)

    def loss(params, tokens, gain, root):
        logits = transformer.logits(params, tokens[:, :-1], jnp.float16).astype(jnp.float32)
        logits = jg.observe(gain * logits, "logits")
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return losses.mean() + 1e-3 * jnp.sqrt(root * jnp.sum(params["head"] ** 2))

    @jax.jit
    def step(params, state, *batch):
        value, grads = jg.value_and_grad(loss, state)(params, *batch)
        return *tx.apply(grads, state, params), value

    recorder, rng = jg.Recorder(tmp_path / "run", values=True), np.random.default_rng(0)
    watched, state = recorder.watch(step), tx.init(params)
    for number in range(400):
        gain = 100.0 if number == 100 else 1.08 ** np.clip(number - 200, 0, 90)
        tokens = rng.integers(64, size=(8, 9))
        params, state, _ = watched(params, state, tokens, float(gain), float(number < 350))
        if number == 99:
            assert events(recorder.report()) == []  # Its loss scale has settled too.
    spike, divergence, stall = sorted(events(recorder.report()), key=lambda event: event[1])
    assert (spike, stall) == (("spike", 100, "logits"), ("stalled", 350, "params['head']"))
    assert divergence == ("divergence", pytest.approx(200, abs=8), "logits")
    assert read_run(tmp_path / "run").report() == recorder.report()


def guarded_run(path, gradients, **options):
    tx, w = jg.guard(optax.sgd(0.1), warn=False, **options), jnp.ones(())
    with jg.Recorder(path, values=True) as recorder:
        step, state = recorder.watch(jax.jit(tx.apply)), tx.init(w)
        for gradient in gradients:
            w, state = step(np.float32(gradient), state, w)
    return recorder.report()


@pytest.mark.parametrize(
    ("gradients", "stalls"),
    [
        ([np.inf] * 14 + [1] * 30 + [np.inf] + [1] * 30, []),
        ([1, np.inf] + [1] * 18 + [np.inf] * 40, [20]),
        ([1] * 20 + [np.inf, np.inf, np.inf, 1] * 15, [20]),
        ([1] * 20 + [0] * 40, [20]),
    ],
    ids=["backing off", "all skipped", "mostly skipped", "no gradient"],
)
def test_a_stall_is_an_error_and_a_back_off_is_not(gradients, stalls, tmp_path):
    report = guarded_run(tmp_path / "run", gradients, loss_scale="dynamic")
    assert [(f.kind, f.step) for f in report.errors] == [("stalled", step) for step in stalls]
    guarded_run(tmp_path / "good", [1] * 60, loss_scale="dynamic")
    difference = compare_runs(read_run(tmp_path / "good"), read_run(tmp_path / "run"))
    assert difference.errors == report.errors


def test_a_window_that_is_left_open_is_noted():
    assert [f.kind for f in guarded_run(None, [1] * 7, every=4).findings] == ["open_window"]
    assert guarded_run(None, [1] * 8, every=4).findings == ()


@pytest.mark.parametrize(("until", "every", "stalls"), [(96, 1, [96]), (290, 1, []), (300, 64, [])])
def test_parameters_that_stop_moving_are_a_stall_and_a_pause_is_not(until, every, stalls):
    @jax.jit(donate_argnums=0)
    def step(w, x, rate):
        value, gradient = jax.value_and_grad(lambda w: jnp.sum((w * x) ** 2) / 2)(w)
        return w - rate * gradient, value

    recorder, w, x = jg.Recorder(values=True), jnp.ones((50, 40)), jnp.ones(40)
    for number in range(300):
        w, _ = recorder.watch(step)(w, x, 1e-3 * (number < until and number % every == 0))
    report = recorder.report()
    assert [(f.kind, f.step, f.path) for f in report.errors] == [
        ("stalled", n, "w") for n in stalls
    ]
    assert report.totals.recompiles == 0
    if every == 1:
        assert recorder.series("w", "update").value[1] == pytest.approx(1e-3, rel=0.01)
