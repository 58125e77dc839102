"""The ways in which people call a recorder, their mistakes included."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxguard as jg
from jaxguard._core import versions
from jaxguard.recording import read_run
from jaxguard.recording._capture import journal
from tests.recording.helpers import both_modes, conflicts_of, of_kind

X = np.ones(3, np.float32)


def step(x, factor=2):
    return jg.observe(factor * x, "hidden").sum()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"path": step}, TypeError, r"the step goes to recorder.watch"),
        ({"path": "."}, IsADirectoryError, "is a folder: name a file"),
        ({"ignore": "recompile"}, ValueError, r"\(dtype, device, .*\), not 'recompile'"),
        ({"may_vary": {0: 0}}, TypeError, "maps ids to axes"),
        ({"may_vary": ["x"]}, TypeError, "maps ids to axes"),
        ({"first_step": "3"}, ValueError, "first_step must be an integer"),
        ({"first_step": -1}, ValueError, "from 0 up"),
        ({"values": "some"}, ValueError, "values must be"),
    ],
)
def test_a_bad_setting_is_named(options, error, message):
    with pytest.raises(error, match=message):
        jg.Recorder(**options)


@both_modes
def test_watching_a_step_anew_at_each_call_compiles_it_once(values):
    traces, recorder = [], jg.Recorder(values=values)
    jitted = jax.jit(lambda x: traces.append(x.shape))
    for x in (X, X, X[:2]):
        recorder.watch(jitted)(x)
    assert traces == [(3,), (2,)]
    assert [finding.step for finding in of_kind(recorder.report(), "recompile")] == [2]


def test_functions_share_results_only_if_they_share_their_code_or_a_given_name():
    recorder = jg.Recorder()
    recorder.watch(jax.jit(lambda x: x.sum()))(X)
    recorder.watch(jax.jit(lambda x: x))(X)
    assert (recorder.conflicts(), recorder.metadata("<lambda> (2).result").shape) == ([], (3,))
    for factor in (2, 2j):
        recorder.watch(jax.jit(functools.partial(step, factor=factor)))(X)
    for fn in (jnp.sum, jnp.sin):
        recorder.watch(fn, "head")(X)
    assert [path for path, _ in conflicts_of(recorder)] == ["hidden", "step.result", "head.result"]


def test_a_partial_of_a_jitted_step_stays_compiled_and_a_watched_one_can_be_lowered():
    recorder, jitted = jg.Recorder(values=True), jax.jit(step, static_argnames="factor")
    assert recorder.watch(functools.partial(jitted, factor=3))(X) == 9
    assert recorder.report().audit.values["hidden"].max == 3
    assert recorder.watch(jitted).lower(X).as_text() == jitted.lower(X).as_text()


@both_modes
def test_a_call_that_is_only_traced_is_no_step(values):
    recorder = jg.Recorder(values=values)
    watched = recorder.watch(jax.jit(step))
    with pytest.warns(jg.GuardWarning, match="watch the outermost function"):
        assert jax.jit(watched)(X) == 6
    assert not jg.find_nonfinite(watched, X * np.inf).ok
    assert recorder.report().totals.steps == 0
    recorder.watch(jax.jit(lambda x: watched(x) + 1))(X)
    assert (recorder.report().totals.steps, recorder.metadata("hidden").shape) == (1, (3,))


@both_modes
def test_ctrl_c_while_the_step_compiles_loses_no_observation(values):
    def interrupt(event, *_, **__):
        if event == versions.COMPILE_EVENT:
            raise KeyboardInterrupt

    recorder = jg.Recorder(values=values)
    watched = recorder.watch(jax.jit(step))
    jax.monitoring.register_event_time_span_listener(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            watched(X)
    finally:
        jax.monitoring.unregister_event_time_span_listener(interrupt)
    watched(X)
    assert recorder.metadata("hidden").shape == (3,)


def test_ctrl_c_while_values_are_stored_loses_none(tmp_path, monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(journal, "Columns", interrupt)
    with pytest.raises(KeyboardInterrupt), jg.Recorder(tmp_path / "run", values=True) as recorder:
        recorder.watch(jax.jit(step))(X)
        recorder.report()
    assert read_run(recorder.path).report().audit.values["hidden"].max == 2


def test_each_skip_counts_once_however_many_updates_a_call_makes():
    tx, recorder = jg.guard(optax.sgd(0.1)), jg.Recorder(values=True)

    @jax.jit
    def many(params, state, grads):
        return jax.lax.scan(lambda c, g: (tx.apply(g, c[1], c[0]), None), (params, state), grads)[0]

    grads = np.array([np.nan, 1, np.inf, np.nan], np.float32)
    _, state = recorder.watch(many)(X[0], tx.init(X[0]), grads)
    recorder.watch(jax.jit(lambda state: state))(state)
    assert recorder.report().audit.skipped_updates == 3
