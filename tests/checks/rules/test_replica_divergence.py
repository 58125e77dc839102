from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, PartitionSpec as P

import jaxguard as jg
from jaxguard.cli._interception import Interception
from tests.checks.helpers import alarms, clean, f32, findings, on_shards, pair

KIND = "replica_divergence"
RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal(size=(2, 5, 3)).astype("float32")
WEIGHTS = {"w": RANDOM.normal(size=(3, 4)).astype("float32"), "b": np.zeros(4, "float32")}
SEEDS = np.arange(4, dtype="uint32").reshape(2, 2)


def _copies(tree):
    return jax.tree.map(lambda x: np.stack([x, x]), tree)


def _ensemble():
    return _copies(WEIGHTS) | {"w": RANDOM.normal(size=(2, 3, 4)).astype("float32")}


def _loss(params, x):
    return jnp.mean((x @ params["w"] + params["b"]) ** 2)


def _mean(tree):
    return lax.pmean(tree, "data")


def _descend(params, grads):
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)


def _unsynced(params, x):
    loss, grads = jax.value_and_grad(_loss)(params, x)
    return _descend(params, grads), _mean(loss)


def _unchecked(step):
    return on_shards(step, (P(), P("data")), P(), check_vma=False), WEIGHTS, ROWS[0, :4]


@pair(KIND)
def test_only_the_loss_is_averaged(bug):
    tx = optax.sgd(0.1, momentum=0.9)

    def step(params, state, x):
        loss, grads = jax.value_and_grad(_loss)(params, x)
        updates, state = tx.update(grads if bug else _mean(grads), state)  # here
        return optax.apply_updates(params, updates), state, _mean(loss)

    return jax.pmap(step, "data"), *_copies((WEIGHTS, (optax.TraceState(WEIGHTS), ()))), ROWS


@pair(KIND)
def test_one_leaf_is_left_out(bug):
    def step(params, x):
        grads = jax.grad(_loss)(params, x)
        return _descend(params, {"w": _mean(grads["w"]), "b": grads["b"]} if bug else _mean(grads))

    return jax.pmap(step, "data"), _copies(WEIGHTS), ROWS


@pair(KIND)
def test_one_axis_is_left_out(bug):
    def step(params, x):
        grads = lax.pmean(jax.grad(_loss)(params, x), "a" if bug else ("a", "b"))  # here
        return _descend(params, grads)

    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2)
    mapped = jax.shard_map(
        step, mesh=mesh, in_specs=(P(), P(("a", "b"))), out_specs=P(), check_vma=False
    )
    return mapped, WEIGHTS, f32(8, 3)


@pair(KIND)
def test_a_local_norm(bug):
    def step(params, x):
        own = jax.grad(_loss)(params, x)
        grads = _mean(own)
        norm = optax.tree.norm(own if bug else grads)  # here
        return _descend(params, jax.tree.map(lambda g: g / jnp.maximum(norm, 1), grads))

    return _unchecked(step)


@pair(KIND)
def test_a_sum_only_inside_grad(bug):
    def total(params, x):
        return lax.psum(_loss(params, x), "data")  # here

    def step(params, x):
        grads = jax.grad(total)(params, x)
        return _descend(params, grads if bug else _mean(grads))

    return jax.pmap(step, "data"), _copies(WEIGHTS), ROWS


@pair(KIND)
def test_gradients_that_leave_as_replicas(bug):
    def gradients(params, x):
        grads = jax.grad(_loss)(params, x)
        return grads if bug else _mean(grads)

    return _unchecked(gradients)


@clean
def test_local_sgd_that_averages_now_and_then():
    def step(params, count, x):
        params = _descend(params, jax.grad(_loss)(params, x))
        return lax.cond(count % 4 == 0, _mean, lambda own: own, params), count + 1

    return jax.pmap(step, "data"), _copies(WEIGHTS), np.zeros(2, "int32"), ROWS


def _skips_by_its_own_loss(params, x):
    loss, grads = jax.value_and_grad(_loss)(params, x)
    new = _descend(params, _mean(grads))
    return lax.cond(jnp.isfinite(loss), lambda: new, lambda: params)


def _divides_by_its_own_count(params, x):
    grads = lax.psum(jax.grad(_loss)(params, x), "data")
    return _descend(params, jax.tree.map(lambda g: g / (x > 0).sum(), grads))


def _noisy(grads, key):
    return optax.tree.add(grads, optax.tree.random_like(key, grads))


def _adds_its_own_noise(params, x, key):
    grads = _mean(jax.grad(_loss)(params, x))
    return _descend(params, _noisy(grads, key))


def _no_collective(params, x):
    return _descend(params, jax.grad(_loss)(params, x))


def _agent(reduce):
    def turn(carry, _):
        params, position, key = carry
        key, noise = jax.random.split(key)
        loss, grads = jax.value_and_grad(_loss)(params, position)
        params = _descend(params, reduce(grads))
        action = (position @ params["w"])[:, :3] + jax.random.normal(noise, position.shape)
        return (params, position + 0.1 * action, key), _mean(loss)

    return lambda *state: lax.scan(turn, state, length=3)


def _members(axes):
    def step(params, x):
        return _descend(params, lax.pmean(jax.grad(_loss)(params, x), axes))

    return jax.vmap(step, axis_name="member"), _copies(_copies(WEIGHTS)), np.stack([ROWS, -ROWS])


def _langevin(params, x, key):
    key, noise = jax.random.split(key)
    loss, grads = jax.value_and_grad(_loss)(params, x)
    return _descend(params, _noisy(grads, noise)), key, _mean(loss)


def _sweep(params, x, rate):
    loss, grads = jax.value_and_grad(_loss)(params, x)
    return jax.tree.map(lambda p, g: p - rate * g, params, grads), lax.pmin(loss, "data")


def _perturbs(params, delta, x):
    grads, ascent = jax.grad(lambda p, d: _loss(p, x + d), (0, 1))(params, delta)
    return _descend(params, _mean(grads)), delta + 0.1 * jnp.sign(ascent)


def _keeps_statistics(params, average, x):
    def loss(params):
        return _loss(params, x - average), 0.9 * average + 0.1 * x.mean(0)

    grads, average = jax.grad(loss, has_aux=True)(params)
    return _descend(params, _mean(grads)), average


def _ring(params, x):
    def summed(g):
        return g + lax.ppermute(g, "data", [(0, 1), (1, 0)])

    return _descend(params, jax.tree.map(summed, jax.grad(_loss)(params, x)))


def _splits_the_update(params, x):
    def moved(p, g):
        own = lax.psum_scatter(g.reshape(2, -1), "data")
        own = p.reshape(2, -1)[lax.axis_index("data")] - own
        return lax.all_gather(own, "data").reshape(p.shape)

    return jax.tree.map(moved, params, jax.grad(_loss)(params, x))


def _with_optimizer(tx, reduce):
    def step(params, state, x):
        loss, grads = jax.value_and_grad(_loss)(params, x)
        updates, state = tx.update(reduce(grads), state, params)
        return optax.apply_updates(params, updates), state, _mean(loss)

    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(tx.init, WEIGHTS))
    return step, *_copies((WEIGHTS, state)), ROWS


PMAPS = {
    "a local skip": (True, lambda: (_skips_by_its_own_loss, _copies(WEIGHTS), ROWS)),
    "a local count": (True, lambda: (_divides_by_its_own_count, _copies(WEIGHTS), ROWS)),
    "own noise": (True, lambda: (_adds_its_own_noise, _copies(WEIGHTS), ROWS, SEEDS)),
    "shared noise": (False, lambda: (_adds_its_own_noise, _copies(WEIGHTS), ROWS, SEEDS * 0)),
    "an unused axis": (True, lambda: (_no_collective, _copies(WEIGHTS), ROWS)),
    "shapes alone": (True, lambda: (_unsynced, {"w": f32(2, 3, 4), "b": f32(2, 4)}, f32(2, 5, 3))),
    "agents apart": (True, lambda: (_agent(lambda g: g), *_copies((WEIGHTS, ROWS[0])), SEEDS)),
    "agents": (False, lambda: (_agent(_mean), *_copies((WEIGHTS, ROWS[0])), SEEDS)),
    "a mean over members only": (True, lambda: _members("member")),
    "members": (False, lambda: _members(("member", "data"))),
    "an ensemble": (False, lambda: (_unsynced, _ensemble(), ROWS)),
    "chains": (False, lambda: (_langevin, _copies(WEIGHTS), ROWS, SEEDS)),
    "a sweep": (False, lambda: (_sweep, _copies(WEIGHTS), ROWS, np.float32([0.1, 0.2]))),
    "a perturbation": (False, lambda: (_perturbs, _copies(WEIGHTS), ROWS * 0, ROWS)),
    "statistics": (False, lambda: (_keeps_statistics, _copies(WEIGHTS), ROWS[:, 0] * 0, ROWS)),
    "a ring": (False, lambda: (_ring, _copies(WEIGHTS), ROWS)),
    "a split update": (False, lambda: (_splits_the_update, _copies(WEIGHTS), ROWS)),
    "trust ratios": (False, lambda: _with_optimizer(optax.lamb(0.1), _mean)),
    "a guard": (True, lambda: _with_optimizer(jg.guard(optax.sgd(0.1)), lambda g: g)),
    "a guard with its axis": (
        False,
        lambda: _with_optimizer(jg.guard(optax.sgd(0.1), every=2, axis_name="data"), lambda g: g),
    ),
}


@pytest.mark.parametrize("name", PMAPS)
def test_under_pmap(name):
    diverges, build = PMAPS[name]
    step, *args = build()
    assert [x.kind for x in alarms(jax.pmap(step, "data"), *args)] == [KIND] * diverges


def test_runs_with_no_axis_are_independent():
    assert not findings(jax.pmap(_no_collective), _copies(WEIGHTS), ROWS)


def test_a_checked_shard_map_sums_by_itself():
    assert not findings(on_shards(_unsynced, (P(), P("data")), P()), WEIGHTS, ROWS[0, :4])


def test_a_loss_that_is_declared_replicated_gets_a_note():
    (finding,) = findings(*_unchecked(_loss))
    assert (finding.kind, finding.severity) == (KIND, "note")


def _through_jit(*args, **axes):
    step = jg.jit(jax.pmap(_unsynced, "data", **axes))
    step.trace(*args)
    return step.report()


def _through_an_inner_jit(*args, **axes):
    step = jg.jit(_unsynced)
    jax.pmap(step, "data", **axes)(*args)
    return step.report()


def _through_the_command(*args, **axes):
    command = Interception(Path(__file__).parent)
    with command.active():
        jax.pmap(lambda params, x: _unsynced(params, x), "data", **axes)(*args)
    return command.report()


@pytest.mark.filterwarnings("ignore::jaxguard.GuardWarning")
@pytest.mark.parametrize("report", [_through_jit, _through_an_inner_jit, _through_the_command])
def test_every_interface_tells_replicas_from_an_ensemble(report):
    assert [x.kind for x in report(_copies(WEIGHTS), ROWS).warnings] == [KIND]
    assert not report(_ensemble(), ROWS[:, :4]).warnings
    assert len(report(WEIGHTS, ROWS[:, :3], in_axes=(None, 0), out_axes=None).warnings) == 1


@clean
def test_a_learned_code_for_each_example():
    def step(decoder, codes, x):
        def loss(decoder, codes):
            return jnp.mean((codes @ decoder - x) ** 2)

        shared, own = jax.grad(loss, (0, 1))(decoder, codes)
        return _descend((decoder, codes), (_mean(shared), own))

    return jax.pmap(step, "data"), f32(2, 4, 3), f32(2, 5, 4), f32(2, 5, 3)
