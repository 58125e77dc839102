import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxguard as jg
from tests.checks.helpers import (
    KEY,
    alarms,
    clean,
    f32,
    findings,
    flags,
    i32,
    on_shards,
    pair,
    training,
)

KIND = "mean_of_means"
W, X, MASK = f32(3), f32(8, 5, 3), f32(8, 5)
SPECS = P(), P("data"), P("data")


def _errors(w, x):
    return (jnp.cumsum(x, -2) @ w) ** 2


def _mean(w, x, mask):
    return jnp.sum(_errors(w, x) * mask) / mask.sum()


def _cut(*arrays):
    return tuple(x.reshape(2, 4, *x.shape[1:]) for x in arrays)


def _scanned(loss):
    def step(w, *batch):
        def add(total, part):
            return total + jax.grad(loss)(w, *part), None

        return w - lax.scan(add, jnp.zeros(3), _cut(*batch))[0] / 2

    return step


def _over_devices(loss, **options):
    def step(w, *batch):
        return w - lax.pmean(jax.grad(loss)(w, *batch), "data")

    return on_shards(step, SPECS, P(), **options)


@pair(KIND)
def test_over_devices(bug):
    def loss(w, x, mask):
        count = mask.sum() if bug else lax.pmean(mask.sum(), "data")
        return jnp.sum(_errors(w, x) * mask) / jnp.maximum(count, 1)  # here

    return _over_devices(loss, check_vma=False), W, X, MASK


@pair(KIND)
def test_over_a_scan(bug):
    def step(w, x, mask):
        def loss(w, x, part):
            return jnp.sum(_errors(w, x) * part) / (part if bug else mask / 2).sum()  # here

        return _scanned(loss)(w, x, mask)

    return step, W, X, MASK


@pair(KIND)
def test_over_a_python_loop(bug):
    def step(w, x, mask):
        total = 0
        for rows in (slice(4), slice(4, 8)):
            share = 0.5 if bug else mask[rows].sum() / mask.sum()
            total += share * jax.grad(_mean)(w, x[rows], mask[rows])
        return w - total

    return step, W, X, MASK


@pair(KIND)
def test_over_multi_steps(bug):
    return training(_mean, optax.MultiSteps(optax.sgd(0.1), 4 if bug else 1), W, X, MASK)


@clean
def test_a_mean_for_each_sequence():
    return jax.grad(lambda *args: jax.vmap(_mean, (None, 0, 0))(*args).mean()), W, X, MASK


def _ignoring(w, x, labels):
    return jnp.where(labels != -100, _errors(w, x), 0).sum() / (labels != -100).sum()


def _by_lengths(w, x, lengths):
    return (_errors(w, x) * (jnp.arange(5) < lengths[:, None])).sum() / lengths.sum()


def _class_weighted(w, x, labels):
    return jnp.average(_errors(w, x), weights=jnp.array([1.0, 9.0])[labels])


def _centred(w, x, mask):
    errors = _errors(w, x)
    return jnp.mean((errors - jnp.mean(errors, where=mask > 0)) ** 2)


def _one_hot(w, x, labels):
    targets = jax.nn.one_hot(labels, 3)
    return jnp.sum(x * w * targets) / targets.sum()


def _fixed_share(w, x, noise):
    mask = jnp.argsort(noise) < 2
    return jnp.sum(_errors(w, x) * mask) / mask.sum()


def _floored(w, x, mask):
    count = mask.sum()
    return jnp.vdot(_errors(w, x), mask) / jnp.where(count > 0, count, 1) + 0.1 * jnp.sum(w**2)


LOSSES = {
    "ignored labels": (True, _ignoring, i32(8, 5)),
    "lengths": (True, _by_lengths, i32(8)),
    "class weights": (True, _class_weighted, i32(8, 5)),
    "where=": (True, lambda w, x, m: jnp.mean(_errors(w, x), where=m > 0), MASK),
    "two means": (True, lambda w, x, m: jnp.mean(_errors(w, x) * m) / (m.mean() + 1e-8), MASK),
    "shares": (True, lambda w, x, m: jnp.sum(_errors(w, x) * (m / m.sum())), MASK),
    "a reciprocal": (True, lambda w, x, m: jnp.sum(_errors(w, x) * m) * (1 / m.sum()), MASK),
    "padding": (True, lambda w, x, padding: _mean(w, x, 1 - padding), MASK),
    "a floor and a penalty": (True, _floored, MASK),
    "remat": (True, jax.checkpoint(_mean), MASK),
    "weighed again": (False, lambda w, x, m: _mean(w, x, m) * m.sum(), MASK),
    "weighed again in remat": (False, jax.checkpoint(lambda *a: _mean(*a) * a[2].sum()), MASK),
    "each row": (False, lambda w, x, m: jnp.mean((_errors(w, x) * m).sum(1) / m.sum(1)), MASK),
    "a statistic": (False, _centred, MASK),
    "a fixed mask": (False, lambda w, x, _: _mean(w, x, jnp.tri(4, 5)), MASK),
    "one-hot labels": (False, _one_hot, i32(8, 5)),
    "a fixed share": (False, _fixed_share, MASK),
    "relative": (False, lambda w, x, y: jnp.sum((x @ w - y) ** 2) / jnp.sum(y * y), MASK),
}


def _warned(*program):
    return [finding.kind for finding in alarms(*program) if finding.kind != "unused_input"]


@pytest.mark.parametrize("averaged", [_scanned, _over_devices])
@pytest.mark.parametrize("name", LOSSES)
def test_spellings_of_the_loss(name, averaged):
    is_wrong, loss, mask = LOSSES[name]
    assert _warned(averaged(loss), W, X, mask) == [KIND] * is_wrong


def _mapped(w, x, mask):
    return jax.vmap(_mean, (None, 0, 0))(w, x, mask).mean()


def _mapped_gradients(w, x, mask):
    return w - jax.vmap(jax.grad(_mean), (None, 0, 0))(w, x, mask).mean(0)


def _looped(w, x, mask):
    return lax.map(lambda part: _mean(w, *part), (x, mask)).mean()


def _indexed(w, x, mask):
    def add(i, total):
        parts = (lax.dynamic_slice_in_dim(each, 4 * i, 4) for each in (x, mask))
        return total + (jax.grad(_mean)(w, *parts) - total) / (i + 1)

    return w - lax.fori_loop(0, 2, add, jnp.zeros(3))


def _weighed(w, x, mask):
    def add(total, part):
        return total + jax.grad(_mean)(w, *part) * part[1].sum(), None

    return w - lax.scan(add, jnp.zeros(3), _cut(x, mask))[0] / mask.sum()


def _epoch(w, x, mask):
    def train(carry, part):
        loss, grad = jax.value_and_grad(_mean)(carry[0], *part)
        momentum = 0.9 * carry[1] + grad
        return (carry[0] - momentum, momentum), loss

    (w, _), losses = lax.scan(train, (w, jnp.zeros(3)), _cut(x, mask))
    return w, losses.mean()


def _images(w, x, mask):
    def loss(image, valid):
        return jnp.sum((jnp.cumsum(jnp.cumsum(image, 0), 1) @ w) * valid) / valid.sum()

    return jax.vmap(loss)(x, mask).mean() + lax.map(lambda each: loss(*each), (x, mask)).mean()


def _two_tasks(w, x, mask):
    return _mean(w, x[:4], mask[:4]) + _mean(w, x[4:], mask[4:])


def _horizons(w, x, mask):
    return sum(_mean(w, x[:, k : k + 3], mask[:, k : k + 3]) for k in range(2))


def _accumulate(w, total, x, mask):
    return total + jax.grad(_mean)(w, x, mask)


def _divided_afterwards(w, x, mask):
    grad = jax.grad(lambda w: jnp.sum(_errors(w, x) * mask))(w)
    return w - lax.pmean(grad / mask.sum(), "data")


def _local_sgd(w, x, mask):
    return lax.pmean(w - 0.1 * jax.grad(_mean)(w, x, mask), "data")


def _weighed_inside(w, x, mask):
    def loss(w):
        mean, count = _mean(w, x, mask), mask.sum()
        return mean * count / lax.pmean(count, "data"), (-mean, lax.pmean(mean, "data"))

    grad, reported = jax.grad(loss, has_aux=True)(w)
    return w - lax.pmean(grad, "data"), reported


def _stepping(tx):
    return lambda w, state, *batch: tx.step(_mean, w, state, *batch), W, jax.eval_shape(tx.init, W)


def _guarded(weighted):
    tx = jg.guard(optax.sgd(0.1), every=4, weighted=weighted)

    def step(w, state, x, mask):
        weight = {"weight": mask.sum()} if weighted else {}
        return tx.apply(jax.grad(_mean)(w, x, mask), state, w, **weight)

    return step, W, jax.eval_shape(tx.init, W), X, MASK


def _after_cutting(fn):
    return lambda w, x, mask: fn(w, *_cut(x, mask))


_OPTAX = functools.partial(optax.microbatch, argnums=(1, 2), microbatch_size=4)
_MEAN = optax.microbatching.AccumulationType.MEAN
STACKS = W, f32(2, 4, 5, 3), f32(2, 4, 5)
PMAPPED = f32(2, 3), *STACKS[1:]
PROGRAMS = {
    "vmap": (True, lambda: (jax.grad(_after_cutting(_mapped)), W, X, MASK)),
    "vmap over stacks": (True, lambda: (jax.grad(_mapped), *STACKS)),
    "vmap of grad": (True, lambda: (_mapped_gradients, *STACKS)),
    "grad of a scan": (True, lambda: (jax.grad(_looped), *STACKS)),
    "an evaluation": (True, lambda: (_looped, *STACKS)),
    "a running mean": (True, lambda: (_indexed, W, X, MASK)),
    "optax": (True, lambda: (_OPTAX(jax.grad(_mean), accumulator=_MEAN), W, X, MASK)),
    "a gradient over its count": (True, lambda: (jax.pmap(_divided_afterwards, "data"), *PMAPPED)),
    "an accumulator": (True, lambda: (_accumulate, W, W, X, MASK)),
    "apply_every": (True, lambda: training(_mean, optax.apply_every(2), W, X, MASK)),
    "a guard": (True, lambda: _guarded(False)),
    "indexed stacks": (
        True,
        lambda: (lambda w, x, m: sum(jax.grad(_mean)(w, x[i], m[i]) for i in (0, 1)), *STACKS),
    ),
    "local SGD": (False, lambda: (jax.pmap(_local_sgd, "data"), *PMAPPED)),
    "weighed inside": (False, lambda: (jax.pmap(_weighed_inside, "data"), *PMAPPED)),
    "tx.step": (False, lambda: (*_stepping(jg.guard(optax.sgd(0.1), every=2)), X, MASK)),
    "grad of a shard_map": (
        True,
        lambda: (
            jax.grad(on_shards(lambda *a: lax.pmean(_mean(*a), "data"), SPECS, P())),
            W,
            X,
            MASK,
        ),
    ),
    "a weighted guard": (False, lambda: _guarded(True)),
    "microbatched": (False, lambda: (jg.microbatched(_mean, size=4), W, X, MASK)),
    "weighed by counts": (False, lambda: (_weighed, W, X, MASK)),
    "one step each": (False, lambda: (_epoch, W, X, MASK)),
    "adam": (False, lambda: training(_mean, optax.inject_hyperparams(optax.adam)(0.1), W, X, MASK)),
    "a guard with no window": (False, lambda: training(_mean, jg.guard(optax.adam(1)), W, X, MASK)),
    "a scan over sequences": (False, lambda: (jax.grad(_looped), W, X, MASK)),
    "a gradient for each sequence": (False, lambda: (_mapped_gradients, W, X, MASK)),
    "a loop over sequences": (
        False,
        lambda: (lambda w, x, m: sum(_mean(w, x[i], m[i]) for i in (0, 1)), W, X, MASK),
    ),
    "images": (False, lambda: (jax.grad(_images), *STACKS)),
    "two tasks": (False, lambda: (jax.grad(_two_tasks), W, X, MASK)),
    "horizons": (False, lambda: (jax.grad(_horizons), W, X, MASK)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_ways_to_cut_a_batch(name):
    is_wrong, build = PROGRAMS[name]
    assert _warned(*build()) == [KIND] * is_wrong


def test_a_mask_that_all_devices_share():
    def step(w, x, mask):
        return w - lax.pmean(jax.grad(_mean)(w, x, mask), "data")

    mapped = jax.pmap(step, "data", in_axes=(0, 0, None))
    assert not findings(mapped, f32(2, 3), f32(2, 4, 5, 3), f32(4, 5))


def test_a_mask_that_is_only_random():
    def loss(w, x, keys):
        return _mean(w, x, jax.random.bernoulli(keys[0], 0.5, (4, 5)))

    assert not _warned(_scanned(loss), W, X, jax.ShapeDtypeStruct((8,), KEY.dtype))


def test_what_a_training_step_only_reports_gets_a_note():
    def step(w, x, mask):
        grad = jax.grad(lambda w: jnp.sum(_errors(w, x) * mask))(w)
        return w - grad / lax.psum(mask.sum(), "data"), lax.pmean(_mean(w, x, mask), "data")

    (finding,) = findings(on_shards(step, SPECS, P()), W, X, MASK)
    assert (finding.kind, finding.severity) == (KIND, "note")


@pair(KIND)
def test_accuracy_under_flags_averaged_over_devices(bug):
    def evaluate(w, x, y, mask):
        right = jnp.sum(((x @ w).argmax(-1) == y) * mask)
        if bug:
            return lax.pmean(right / mask.sum(), "data")  # here
        return lax.psum(right, "data") / lax.psum(mask.sum(), "data")

    return jax.pmap(evaluate, "data"), f32(2, 8, 4), f32(2, 3, 5, 8), i32(2, 3, 5), flags(2, 3, 5)
