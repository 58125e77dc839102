import json
import tracemalloc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxguard as jg
from tests.recording.helpers import (
    assert_describes,
    audit_of,
    both_axis_types,
    both_modes,
    cpu_mesh,
    of_kind,
    on,
)

X = np.array([1.0, 2.0, 3.0, 4.0], np.float32)
PARAMS = {"used": X, "unused": X, "gated": X}


def loss(params, batch):
    return jnp.sum(params["used"] * batch["x"] + params["gated"] * batch["gate"])


def batch(x=X, gate=1.0):
    return {"x": x, "gate": np.float32(gate)}


def train(tx, batches, params=PARAMS, edit=lambda grads: grads):
    def step(params, state, batch):
        updates, state = tx.update(edit(jax.grad(loss)(params, batch)), state, params)
        return updates, state

    recorder = jg.Recorder(values=True)
    watched, state = recorder.watch(jax.jit(step, donate_argnums=1)), tx.init(params)
    for each in batches:
        _, state = watched(params, state, each)
    return recorder.report()


def states(audit):
    return {state: ids for state, ids in audit.gradient_states.items() if ids}


@pytest.mark.parametrize(
    "tx",
    [
        lambda: jg.guard(optax.sgd(0.1), every=2),
        lambda: jg.check_gradients(),
        lambda: optax.chain(jg.check_gradients(), jg.guard(optax.sgd(0.1))),
    ],
    ids=["guard", "check_gradients", "both"],
)
def test_gradients_are_found_at_the_transforms_and_sorted(tx):
    report = train(tx(), [batch()] * 2, edit=lambda grads: grads | {"gated": None})
    assert states(report.audit) == {
        "missing": ("params['gated']",),
        "zero": ("params['unused']",),
        "present": ("params['used']",),
    }
    assert_describes(report.audit.gradients["params['used']"], X)
    assert [(f.kind, f.path) for f in report.findings] == [
        ("missing_gradient", "params['gated']"),
        ("zero_gradient", "params['unused']"),
    ]


def test_the_functions_of_an_equinox_model_are_no_missing_gradients():
    model, tx = eqx.nn.MLP(4, "scalar", 2, 0, key=jax.random.key(0)), jg.guard(optax.sgd(0.1))
    params, recorder = eqx.filter(model, eqx.is_array), jg.Recorder(values=True)

    @recorder.watch
    @eqx.filter_jit
    def step(model, state):
        return tx.update(eqx.filter_grad(lambda model: model(X))(model), state, params)

    step(model, tx.init(params))
    assert states(recorder.report().audit) == {
        "present": ("params.layers[0].bias", "params.layers[0].weight")
    }


def test_gradients_are_found_through_observe():
    audit = audit_of(jax.grad(lambda p: loss(jg.observe(p, "p"), batch())), PARAMS)
    assert states(audit) == {"missing": ("p['unused']",), "present": ("p['gated']", "p['used']")}
    assert_describes(audit.gradients["p['used']"], X)
    audit = audit_of(lambda p: jg.observe(jax.grad(loss)(p, batch()), "g", gradient=True), PARAMS)
    assert states(audit)["zero"] == ("g['unused']",)


def test_two_optimizers_with_the_same_paths_stay_apart():
    tx = jg.check_gradients()

    def step(x):
        return [tx.update({"w": k * x}, tx.init({"w": x}), {"w": x})[0] for k in (1, 0)]

    assert states(audit_of(step, X)) == {"present": ("params['w']",), "zero": ("params['w'] (2)",)}


def test_the_audit_says_when_it_saw_no_gradient():
    report = train(optax.sgd(0.1), [batch()])
    assert [finding.kind for finding in report.findings] == ["no_gradients"]


def test_a_gradient_dies_only_when_it_stays_zero():
    def died(gates):
        report = train(jg.check_gradients(), [batch(gate=gate) for gate in gates])
        return [f.step for f in of_kind(report, "zero_gradient") if f.path == "params['gated']"]

    assert died([1, 0, 0, 0, 1, 1, 0]) == []
    assert died([1] * 30 + [0] * 10) == [30]


@pytest.mark.parametrize(("loss_scale", "severity"), [(None, "error"), ("dynamic", "warning")])
def test_the_first_nonfinite_step_and_the_skips(loss_scale, severity):
    tx = jg.guard(optax.sgd(0.1), loss_scale=loss_scale)
    report = train(tx, [batch(), batch(), batch(X * np.inf), batch(), batch(gate=np.inf)])
    [finding] = of_kind(report, "nonfinite")
    assert (finding.step, finding.paths, finding.severity) == (2, ("params['used']",), severity)
    assert states(report.audit)["nonfinite"] == ("params['gated']", "params['used']")
    audit = json.loads(report.to_json())["audit"]
    assert (audit["first_nonfinite_step"], audit["skipped_updates"]) == (2, 2)


def test_an_infinite_value_is_a_warning_and_a_nan_an_error():
    recorder = jg.Recorder(values=True, first_step=100)
    step = recorder.watch(jax.jit(lambda x: jg.observe(jnp.log(x), "logits")))
    step(X), step(X - 1), step(X - 2)
    found = of_kind(recorder.report(), "nonfinite")
    assert [(f.severity, f.step) for f in found] == [("error", 102), ("warning", 101)]


@both_axis_types
def test_a_nan_on_one_shard_of_a_guarded_step(axis_type):
    mesh = cpu_mesh(axis_type)
    batches = [batch(on(mesh, x, "data")) for x in (X, np.where(X == 4, np.nan, X))]
    with jax.set_mesh(mesh):
        report = train(jg.guard(optax.adam(0.1)), batches, on(mesh, PARAMS, "data"))
    summary = report.audit.gradients["params['used']"]
    assert (summary.size, summary.nan, summary.first_nan_step) == (4, 1, 1)
    assert report.audit.skipped_updates == 1


def test_a_thousand_dead_gradients_print_briefly():
    recorder = jg.Recorder(values=True)
    recorder.watch(jax.jit(lambda x: jg.observe([0 * x] * 1000, "g", gradient=True)))(X)
    report = recorder.report()
    assert len(report.findings) == 1000
    assert "990 more of the kind zero_gradient" in repr(report)
    assert len(repr(report).splitlines()) < 50


@both_modes
def test_memory_does_not_grow_with_the_steps(values, tmp_path):
    recorder = jg.Recorder(tmp_path / "run.jsonl", values=values)
    step, x = recorder.watch(jax.jit(lambda x: jg.observe(x, "x"))), jnp.ones(2)

    def memory_after(steps):
        for _ in range(steps):
            step(x)
        recorder.report()
        return tracemalloc.get_traced_memory()[0]

    memory_after(1)
    tracemalloc.start()
    try:
        early, late = memory_after(1023), memory_after(3072)
    finally:
        tracemalloc.stop()
    assert late - early < 20_000
    assert recorder.report().totals.steps == 4096


def test_a_models_functions_and_settings_lack_no_gradient():
    params, tx = {"w": X, "activation": jnp.tanh, "rate": 0.1}, jg.guard(optax.sgd(0.1))
    recorder = jg.Recorder(values=True)
    grads = dict.fromkeys(params)
    state = tx.init(grads | {"w": X})
    recorder.watch(jax.jit(lambda w: tx.update(grads | {"w": w}, state, params)))(X)
    assert list(states(recorder.report().audit)) == ["present"]
