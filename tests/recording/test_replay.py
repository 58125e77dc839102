"""A recorder that replays the call that went wrong."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxguard as jg
from jaxguard.recording import read_run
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
    assert any("as the step left them" in note for note in found.notes) == (replay == 1000)
    assert found in read_run(tmp_path / "run").report().findings
    assert [file.name for file in tmp_path.iterdir()] == ["run"]


def test_a_fault_of_the_backward_pass_in_the_last_call_and_its_batch_on_request(tmp_path):
    found = train(guarded(), [GOOD, ZERO], save_replays=tmp_path)
    assert "in the backward pass" in found.notes[0]
    [file] = tmp_path.iterdir()
    with np.load(file) as saved:
        assert saved["x"].tolist() == ZERO.tolist()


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
