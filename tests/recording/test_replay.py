"""A recorder that replays the call that went wrong."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxguard as jg
from jaxguard._core.body import Body
from jaxguard.recording import read_run
from jaxguard.recording._capture.keeping import Keeper, MarkedStep
from tests.recording.helpers import line_of, of_kind

GOOD, NEGATIVE, ZERO = (np.full(4, x, np.float32) for x in (1, -1, 0))


def loss(w, x):
    return jnp.sqrt(w[:4] * x).sum()


def train(tx, batches, loss=loss, path=None, **options):
    @jax.jit(donate_argnums=(0, 1))
    def step(w, state, x):
        value, grads = jax.value_and_grad(loss)(w, x)
        updates, state = tx.update(grads, state, w)
        return optax.apply_updates(w, updates), state, value

    w, buffer = jnp.ones(1000), np.empty(4, np.float32)
    with jg.Recorder(path, **{"values": True, "replay": True} | options) as recorder:
        state = tx.init(w)
        for batch in batches:
            buffer[:] = batch
            w, state, _ = jax.block_until_ready(recorder.watch(step)(w, state, buffer))
    [finding] = of_kind(recorder.report(), "nonfinite")
    return finding


def guarded():
    return jg.guard(optax.sgd(0.01), every=2, warn=False)


def unguarded():
    return optax.chain(jg.check_gradients(), optax.sgd(0.01))


@pytest.mark.parametrize(("tx", "replay"), [(guarded, True), (guarded, 1000), (unguarded, True)])
def test_the_report_names_the_operation_and_its_line(tx, replay, tmp_path):
    found = train(tx(), [GOOD, GOOD, NEGATIVE, GOOD, GOOD], path=tmp_path / "run", replay=replay)
    assert (found.step, found.operation) == (2, "sqrt")
    assert "jnp.sqrt" in line_of(found.source)
    assert any("as step 2 left them" in note for note in found.notes) == (replay == 1000)
    assert found in read_run(tmp_path / "run").report().findings
    assert [file.name for file in tmp_path.iterdir()] == ["run"]


def test_a_fault_of_the_backward_pass_in_the_last_call_and_its_window_on_request(tmp_path):
    batches = [GOOD, 2 * GOOD, 3 * GOOD, ZERO]
    found = train(guarded(), batches, save_replays=tmp_path, replay=1000)
    assert "in the backward pass" in found.notes[0]
    saved = [dict(np.load(file))["x"].tolist() for file in sorted(tmp_path.iterdir())]
    assert saved == [batch.tolist() for batch in batches[2:]]


def test_a_nan_that_shows_only_after_its_window_is_followed_back_to_its_call():
    tx = optax.MultiSteps(optax.sgd(0.01), 4)  # Nothing measures these gradients.
    found = train(tx, [GOOD] * 5 + [ZERO] + [GOOD] * 4)
    assert found.step > 5 and "a replay of step 5" in found.notes[0]
    assert "jnp.sqrt" in line_of(found.source)


@pytest.mark.parametrize("most_bytes", [500, 4100, 10_000, 10**6])
def test_the_calls_that_are_kept_stay_within_their_bytes_and_batches_come_first(most_bytes):
    def step(w, x):
        return w + x[0]

    keeper, w = Keeper(most_bytes), jnp.ones(1000)
    marked = MarkedStep(Body.of(jax.make_jaxpr(step)(w, GOOD)), ("w", "x"))
    for number in range(40):
        before, inputs = w, keeper.before([w, number * GOOD], donated={0})
        w = step(w, number * GOOD)
        kept = keeper.after(marked, inputs, [w])
        alive = (x for call in kept.calls for x in call.inputs.filled(()))
        sizes = [x.nbytes for x in alive if x is not None and x is not before]
        assert sum(sizes) <= most_bytes
        if most_bytes > before.nbytes:
            np.testing.assert_array_equal(kept.inputs_of(kept.calls[-1])[0], before)
    assert [kept.inputs_of(call)[1][0] for call in kept.calls[-4:]] == [36, 37, 38, 39]
    assert sizes.count(w.nbytes) <= 2


@pytest.mark.parametrize("prints", [False, True])
def test_a_state_that_the_step_spoils_is_computed_again_unless_that_would_print(prints, tmp_path):
    seen = []

    def falling(w, x):
        if prints:
            jax.debug.callback(seen.append, x)
        return jnp.sum(w[:4] * x) + 1e-9 * jnp.log(w[0])

    found = train(unguarded(), [10.5 * GOOD] * 12, falling, save_replays=tmp_path)
    assert (found.step, found.operation) == (10, "log")
    [saved] = map(np.load, tmp_path.iterdir())
    assert saved["w"][0] == pytest.approx(-0.05, rel=1e-3)
    assert len(seen) == 12 * prints


def test_a_frozen_model_that_does_not_fit_is_borrowed():
    recorder, frozen = jg.Recorder(values=True, replay=100), jnp.ones(1000)
    recorder.watch(jax.jit(loss))(frozen, NEGATIVE)
    assert recorder.report().errors[0].operation == "sqrt"


@pytest.mark.parametrize(
    ("replay", "reason"), [(100, "it spoiled w, which did not fit"), (8, "x did not fit")]
)
def test_what_does_not_fit_is_named_and_never_blamed(replay, reason):
    found = train(unguarded(), [GOOD, NEGATIVE, GOOD], replay=replay)
    assert (found.operation, reason in found.notes[0]) == (None, True)


def test_a_fault_that_does_not_come_back_is_said_not_to():
    factors = itertools.chain([np.nan], itertools.repeat(1))

    def flaky(w, x):
        return w.sum() * jax.pure_callback(lambda _: np.float32(next(factors)), x[0], x)

    assert train(guarded(), [GOOD], flaky).notes == ("it did not come back in a replay",)
