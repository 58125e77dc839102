"""A run that was saved in the middle of a window goes on as if it had never stopped."""

import functools
import importlib
import pickle
import signal
import subprocess
from pathlib import Path

import flax.serialization
import flax.traverse_util
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxguard as jg
from tests.gradients.helpers import assert_close, assert_equal, by_update, types
from tests.integration.helpers import python
from tests.integration.training import END, STOP, Run, accumulated, data

AXIS_NAMES = {"jit": None, "shard_map": "data"}
PARAMS = {"w": np.ones((2, 3), "f"), "layers": [np.ones(3, jnp.bfloat16)]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    script = Path(__file__).with_name("training.py")
    killed = subprocess.run(**python(script, folder), timeout=300)
    assert killed.returncode == -signal.SIGKILL
    return folder


@functools.cache
def never_stopped(name):
    run = Run(4, AXIS_NAMES[name])
    return run, run.train(run.start(), 0, END)


def read(path, target=None):
    """Without a target, as NumPy arrays in dicts and lists."""
    with ocp.StandardCheckpointer() as checkpointer:
        if target is None:
            layout = checkpointer.metadata(path).item_metadata.tree
            target = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), layout)
        return checkpointer.restore(path, target)


def outcome(carry):
    _, state = carry
    return state.master_params, state.inner_state, state.scaling, state.history.applied_steps


def shardings(tree):
    return [x.sharding for x in jax.tree.leaves(tree)]


def refusal(fn, *args):
    with pytest.raises(jg.WeightedAccumulationError) as caught:
        fn(*args)
    assert {finding.kind for finding in caught.value.findings} == {"invalid_state"}
    return [finding.path for finding in caught.value.findings]


@pytest.mark.parametrize("name", AXIS_NAMES)
def test_a_killed_run_goes_on_bit_for_bit(folder, name):
    run, expected = never_stopped(name)
    params, state = read(folder / name, run.start())
    status = jg.status(state)
    assert (status.microbatches, status.skipped_nonfinite, status.loss_scale) == (1, 1, 32)
    assert_equal(run.train((params, state), STOP, END), expected)
    assert jg.status(expected[1]).loss_scale == 64

    state = run.tx.restore(read(folder / name)[1], params)
    assert_equal(run.train((params, state), STOP, END), expected)


@pytest.mark.parametrize("name", AXIS_NAMES)
def test_it_goes_on_on_another_mesh(folder, name):
    run = Run(2, AXIS_NAMES[name])
    params, saved = read(folder / name)
    params = jax.device_put(params, jax.tree.map(lambda x: x.sharding, run.params))
    state = run.tx.restore(saved, params)
    assert shardings(state) == shardings(run.start()[1])
    assert_close(outcome(run.train((params, state), STOP, END)), outcome(never_stopped(name)[1]))


def test_orbax_itself_moves_a_state_without_an_axis_name(folder):
    run = Run(2)
    params, state = read(folder / "jit", run.start())
    assert_equal(state, run.tx.restore(read(folder / "jit")[1], params))
    assert shardings(state) == shardings(run.start()[1])


def test_without_weights_microbatches_count_alike_on_both_meshes():
    small, large = Run(2, "data", weighted=False), Run(4, "data", weighted=False)
    params, state = small.train(small.start(), 0, 1)
    with pytest.raises(ValueError, match=r"divisible|divide"):
        large.train((large.params, jax.device_get(state)), 1, 3)
    moved = large.params, large.tx.restore(state, large.params)
    assert_close(outcome(large.train(moved, 1, 3)), outcome(small.train((params, state), 1, 3)))


def test_an_accumulator_goes_on_bit_for_bit(folder):
    empty = jg.Accumulator(data()[0], loss_scale=8)
    for target in (empty, None):
        window = empty.restore(read(folder / "accumulator", target))
        assert_equal(accumulated(window, STOP, END), accumulated(empty, 0, END))


@pytest.mark.parametrize(
    ("changes", "params", "path"),
    [
        ({}, PARAMS | {"w": np.ones((3, 2), "f")}, "state.inner_state[0].mu['w']"),
        ({}, PARAMS | {"new": np.ones(1, "f")}, "state.window.window_sums['new']"),
        ({}, PARAMS | {"w": np.ones((2, 3), "f2")}, "state.master_params['w']"),
        ({"every": 1}, PARAMS, "state.window.window_weight"),
        ({"loss_scale": "dynamic"}, PARAMS, "state.scaling.good_windows"),
        ({"axis_name": "data"}, PARAMS, "state.window.window_sums['w']"),
        ({"inner": optax.sgd(0.1, 0.9)}, PARAMS, "state.inner_state[0].trace['w']"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_by_leaf(changes, params, path):
    settings = {"inner": optax.adam(0.1), "every": 2, "loss_scale": 8.0}
    saved, tx = jg.guard(**settings).init(PARAMS), jg.guard(**settings | changes)
    assert path in refusal(tx.restore, saved, params)
    update = jax.vmap(lambda _: tx.update(params, saved, params), axis_name="data")
    assert path in refusal(update, jnp.zeros(1))


def test_a_cut_checkpoint_is_refused():
    tx = jg.guard(optax.adam(0.1))
    saved = flax.serialization.to_state_dict(tx.init(PARAMS))
    del saved["inner_state"]["0"]["nu"]["w"]
    assert refusal(tx.restore, saved, PARAMS) == ["state.inner_state[0].nu['w']"]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_stored_layout_still_opens(version):
    """Never rewrite the files. Each holds one applied window, one skipped, and one microbatch."""
    with np.load(Path(__file__).with_name(f"guard_state_v{version}.npz")) as file:
        saved = flax.traverse_util.unflatten_dict(dict(file), sep="/")
    params = {"w": jnp.full(2, -1.0), "half": jnp.full(1, -1, jnp.bfloat16)}
    settings = {"every": 2, "weighted": True, "loss_scale": "dynamic"}
    tx = jg.guard(optax.sgd(1.0, momentum=0.5), **settings, skip_spikes=True, average=0.5)
    state = tx.restore(saved, params)
    status = jg.status(state)
    assert (status.steps, status.skipped_nonfinite, status.microbatches) == (1, 1, 1)
    assert (status.loss_scale, status.nonfinite_leaves) == (2.0**14, ("params['w']",))

    # The momentum is 1, and the window holds a gradient of 4 with weight 3.
    params, state = tx.apply(optax.tree.full_like(params, 8), state, params, weight=1)
    assert_equal(params, optax.tree.full_like(params, -1 - (0.5 * 1 + (3 * 4 + 8) / 4)))


def in_first_layout(state):
    """As the first release saved it, for a state whose leaves are all trained."""
    saved = flax.serialization.to_state_dict(state)
    del saved["history"]["last_loss"], saved["history"]["alarm"], saved["window"]["window_origin"]
    del saved["window"]["window_unit"]
    return saved


@pytest.mark.parametrize("freeze", ["partition", "chain"])
def test_the_first_layout_drops_what_it_kept_for_frozen_leaves(freeze):
    params = {"base": jnp.ones(2, jnp.bfloat16), "head": jnp.ones(2, jnp.bfloat16)}
    mask, inner = {"base": True, "head": False}, optax.sgd(1.0, momentum=0.5)
    freezing = {
        "partition": optax.selective_transform(inner, freeze_mask=mask),
        "chain": optax.chain(inner, optax.freeze(mask)),
    }[freeze]
    tx = jg.guard(freezing, every=2)
    _, state = tx.apply(params, tx.init(params), params)
    wide = optax.tree.cast(params, jnp.float32)
    window = state.window._replace(window_sums=wide)
    old = state._replace(inner_state=freezing.init(wide), master_params=wide, window=window)
    restored = tx.restore(in_first_layout(old), params)
    assert types(restored) == types(state)
    assert_equal(restored, state)


def test_a_pickle_of_the_first_layout_opens():
    """Pickles name the classes, and pass them the fields of their day."""
    module = importlib.import_module("jaxguard.gradients.state")
    tx = jg.guard(optax.sgd(1.0), every=2, loss_scale="dynamic")
    _, state = tx.apply(PARAMS, tx.init(PARAMS), PARAMS)
    old = module.GuardState(
        *state[:2],
        module.WindowState(*state.window[:5]),
        module.LossScaleState(*state.scaling[:3]),
        module.HistoryState(*state.history[:8]),
        state.leaf_names,
    )
    old = pickle.loads(pickle.dumps(old))
    assert jg.status(old).microbatches == 1
    with pytest.raises(jg.WeightedAccumulationError, match="earlier release"):
        tx.apply(PARAMS, old, PARAMS)
    assert_equal(tx.restore(old, PARAMS), state)


@pytest.mark.parametrize("was_weighted", [True, False])
def test_an_open_window_is_not_taken_with_another_kind_of_weight(was_weighted):
    old, new = (
        jg.guard(optax.sgd(1.0), every=2, weighted=w, warn=False)
        for w in (was_weighted, not was_weighted)
    )
    weights = [{"weight": 4096}, {}] if was_weighted else [{}, {"weight": 4096}]
    _, state = old.apply(1.0, old.init(0.0), 0.0, **weights[0])
    refusal(new.restore, state, 0.0)
    if was_weighted:
        refusal(new.restore, in_first_layout(state), 0.0)
    params, after = new.apply(3.0, state, 0.0, **weights[1])  # As a checkpointer would restore it.
    assert params == 0 and jg.status(after).skipped
    assert jg.status(new.restore(old.flush(state, 0.0)[1], 0.0)).steps == 1


def test_spike_statistics_and_an_average_can_begin_in_the_middle_of_a_run():
    plain = jg.guard(optax.sgd(1.0))
    params, state = plain.apply(1.0, plain.init(0.0), 0.0)
    tx = jg.guard(optax.sgd(1.0), skip_spikes=True, average=0.5)
    params, state = tx.apply(1.0, tx.restore(state, params), params)
    assert (jg.status(state).steps, tx.averaged(state, params)) == (2, -1.5)


@pytest.mark.parametrize("chained", [False, True])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_an_unguarded_adam_state_is_adopted(chained, dtype):
    adamw = optax.adamw(optax.linear_schedule(0.1, 0.01, 5))
    plain = optax.chain(optax.clip_by_global_norm(1.0), adamw) if chained else adamw
    params, step = optax.tree.cast(data()[0], dtype), jax.jit(by_update(plain))
    state = plain.init(params)
    for _ in range(3):
        params, state = step(params, state, params)

    tx = jg.guard(adamw, every=2, clip=1.0 if chained else None)
    adopted = tx.adopt(state, params)
    assert types(adopted) == types(tx.init(params)) and jg.status(adopted).steps == 3
    grads = optax.tree.cast(params, jnp.float32)
    wide = jax.tree.map(lambda x: x.astype("f") if x.ndim else x, state)
    expected, _ = step(grads, wide, grads)

    apply = jax.jit(tx.apply, donate_argnums=1)
    for _ in range(2):
        params, adopted = apply(grads, adopted, params)
    assert_close(adopted.master_params or params, expected)
    assert not any(x.is_deleted() for x in jax.tree.leaves(state))


def test_an_adopted_state_is_placed_like_the_parameters():
    run = Run(4)
    elsewhere = jax.device_put(optax.adamw(0.01).init(data()[0]), jax.devices("cpu")[0])
    assert shardings(run.tx.adopt(elsewhere, run.params)) == shardings(run.start()[1])


def test_another_optimizers_state_is_not_adopted():
    paths = refusal(jg.guard(optax.adam(0.1)).adopt, optax.sgd(0.1, 0.9).init(PARAMS), PARAMS)
    assert {"state.trace['w']", "state.mu['w']", "state.count"} <= set(paths)
