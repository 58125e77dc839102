"""The faults of the loop around a step. Each loop is a function that states what it must get."""

import dataclasses
import gc
import time
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import jaxguard as jg
from jaxguard.cli._interception import Interception
from jaxguard.cli._loops import readings, runs

RNG = np.random.default_rng(0)
XS = RNG.normal(size=(96, 3)).astype("f")
FULL = jnp.asarray(RNG.normal(size=(8, 3)), "f")
TX = optax.adam(1e-2)
KEYS = list(jax.random.split(jax.random.key(0), 400))
LOOPS = []


def gives(*kinds):
    def register(loop):
        LOOPS.append(pytest.param(loop, sorted(kinds), id=loop.__name__))
        return loop

    return register


def jit(fn, **options):
    """The loops share their programs, but each command must see a first call."""
    jitted = jax.jit(fn, **options)
    jitted._clear_cache()
    return jitted


def init(seed=0):
    weights = np.random.default_rng(seed).normal(size=(3, 2)).astype("f")
    return jax.device_put({"w": weights, "b": np.zeros(2, "f")})


def batch():
    return RNG.normal(size=(8, 3)).astype("f")


def epoch(data=XS):
    return np.split(data, len(data) // 8)


def loss_fn(params, x, key=None):
    if key is not None:
        x = x + jax.random.normal(key, x.shape)
    return jnp.mean((x @ params["w"] + params["b"] - 1) ** 2)


def sgd(params, x, key=None, rate=0.01):
    return jax.tree.map(lambda p, g: p - rate * g, params, jax.grad(loss_fn)(params, x, key))


def apply(params, opt, grads):
    updates, opt = TX.update(grads, opt)
    return optax.apply_updates(params, updates), opt


def adam(params, opt, x):
    return apply(params, opt, jax.grad(loss_fn)(params, x))


def folding(params, x, key, number):
    return sgd(params, x, jax.random.fold_in(key, number))


def flax_step(state, x, key):
    key = jax.random.fold_in(key, state.step)
    return state.apply_gradients(grads=jax.grad(loss_fn)(state.params, x, key))


def new_state(params):
    return TrainState.create(apply_fn=None, params=params, tx=TX)


gradient = jax.grad(loss_fn)


# Keys


@gives("key_reuse")
def one_key():
    step, params = jit(sgd), init()
    for x in epoch():
        params = step(params, x, KEYS[0])


@gives("key_reuse")
def one_raw_key_made_anew_and_donated():
    step, params = jit(sgd, donate_argnums=(0, 2)), init()
    for x in epoch():
        params = step(params, x, key=jax.random.PRNGKey(0))


@gives("key_reuse")
def one_key_on_the_full_batch():
    step, params = jit(sgd), init()
    for _ in range(12):
        params = step(params, FULL, KEYS[0])


@gives("key_reuse")
def long_epochs_begin_with_the_same_key():
    step, params = jit(sgd), init()
    for key in KEYS[:150] * 2:
        params = step(params, batch(), key)


@gives("key_reuse")
def evaluation_hands_the_model_on_between_epochs():
    step, params = jit(sgd), init()
    evaluate = jit(lambda params, x: (params, loss_fn(params, x)), donate_argnums=0)
    for _ in range(2):
        for x, key in zip(epoch(), KEYS, strict=False):
            params = step(params, x, key)
        for x in epoch():
            params, _ = evaluate(params, x)


@gives("key_reuse")
def the_number_that_is_folded_in_starts_again():
    step, params = jit(folding), init()
    for _ in range(2):
        for number, x in enumerate(epoch()):
            params = step(params, x, KEYS[0], number)


@gives()
def a_number_is_folded_in():
    step, params = jit(folding), init()
    for number in range(30):
        params = step(params, batch(), KEYS[0], number)


@gives()
def the_states_count_is_folded_in():
    step, state = jit(flax_step, donate_argnums=0), new_state(init())
    for _ in range(30):
        state = step(state, batch(), KEYS[0])


@gives()
def evaluation_has_one_key():
    step, evaluate, params = jit(sgd), jit(loss_fn), init()
    for key in KEYS[1:20]:
        params = step(params, batch(), key)
        evaluate(params, batch(), KEYS[0])


@gives()
def the_step_also_evaluates():
    step, params = jit(sgd), init()
    for number in range(12):
        for x, key in zip(epoch(), KEYS[12 * number + 1 :], strict=False):
            params = step(params, x, key)
        for x in epoch():
            step(params, x, KEYS[0])


@gives()
def a_flag_turns_the_noise_off():
    def step(params, x, key, is_noisy):
        return sgd(params, x, key if is_noisy else None)

    step, params = jit(step, static_argnums=3), init()
    for key in KEYS[:12]:
        params = step(params, batch(), key, True)
        params = step(params, batch(), KEYS[0], False)


@gives()
def each_seed_has_the_same_keys_and_batches():
    step = jit(sgd)
    for seed in range(4):
        params = init(seed)
        for x, key in zip(epoch(), KEYS, strict=False):
            params = step(params, x, key)


@gives()
def an_ensemble_shares_its_keys():
    step, models = jit(sgd), [init(0), init(0), init(1)]
    for key in KEYS[:20]:
        x = batch()
        models = [step(params, x, key) for params in models]


@gives("key_reuse")
def the_parameters_are_clipped_between_calls():
    step, params = jit(sgd), init()
    for x in epoch():
        params = jax.tree.map(lambda p: np.clip(p, -9, 9), step(params, x, KEYS[0]))


def in_two_functions(seeds, keys):
    differentiate, update = jit(gradient), jit(apply)
    for seed in seeds:
        params, opt = init(seed), TX.init(init())
        for key in keys:
            params, opt = update(params, opt, differentiate(params, batch(), key))


@gives("key_reuse")
def gradients_are_applied_elsewhere():
    in_two_functions([0], KEYS[:10] * 2)


@gives()
def gradients_are_applied_elsewhere_for_each_seed():
    in_two_functions([0, 1, 2], KEYS[:10])


@gives()
def a_line_search_fixes_its_noise():
    differentiate = jit(gradient)
    for seed in range(12):
        differentiate(init(seed), FULL, KEYS[0])


# State


@gives("stale_state")
def nothing_is_fed_back():
    step, params = jit(sgd), init()
    for x in epoch():
        step(params, x)


@gives("stale_state")
def the_full_batchs_loss_is_logged_and_nothing_fed_back():
    step, params, losses = jit(lambda params, x: (sgd(params, x), loss_fn(params, x))), init(), []
    for _ in range(12):
        _new, loss = step(params, FULL)
        losses.append(loss)


def going_back(is_to_the_start):
    step, params, opt = jit(adam), init(), TX.init(init())
    for number in range(4):
        for x in epoch():
            params, opt = step(params, opt, x)
        if number == 0:
            best = params
        params = init() if is_to_the_start else best


@gives("stale_state")
def the_parameters_alone_start_again():
    going_back(True)


@gives()
def the_best_parameters_are_restored():
    going_back(False)


@gives("stale_state")
def the_optimizer_is_not_fed_back():
    step, params, opt = jit(adam), init(), TX.init(init())
    for _ in range(12):
        params, _ = step(params, opt, FULL)


@gives("stale_state")
def the_optimizer_is_made_for_each_step():
    step, params = jit(adam, donate_argnums=(0, 1)), init()
    for x in epoch():
        params, _ = step(params, TX.init(params), x)


@gives("stale_state")
def the_applied_gradients_are_dropped():
    differentiate, update, params, opt = jit(gradient), jit(apply), init(), TX.init(init())
    for x in epoch():
        _, opt = update(params, opt, differentiate(params, x))


@gives("stale_state")
def the_optimizer_is_made_for_each_epoch():
    step, state = jit(flax_step, donate_argnums=0), new_state(init())
    for _ in range(3):
        state = state.replace(opt_state=TX.init(state.params))
        for x in epoch():
            state = step(state, x, KEYS[0])


@gives("stale_state")
def only_an_epochs_last_step_counts():
    step, params = jit(sgd), init()
    for _ in range(3):
        for x in epoch():
            new = step(params, x)
        params = new


@gives("stale_state")
def each_shuffled_epoch_makes_the_model_anew():
    step = jit(sgd)
    for _ in range(3):
        params = init()
        for x in epoch(RNG.permutation(XS)):
            params = step(params, jnp.asarray(x))


def train_an_epoch(step, params):
    for _ in range(4):
        params = step(params, batch())
    return params, float(len(XS))


@gives("stale_state")
def an_epochs_result_is_not_kept():
    step = jit(sgd)
    for seed in range(2):
        params = init(seed)
        for _ in range(3):
            _trained, _ = train_an_epoch(step, params)


@gives()
def each_task_starts_from_one_model():
    step, params = jit(sgd), init()
    for _ in range(4):
        adapted, _ = train_an_epoch(step, params)
        np.asarray(adapted["w"])
    for _ in range(3):
        np.asarray(train_an_epoch(step, params)[0]["w"])


@gives()
def folds_share_their_start():
    step = jit(sgd)
    for fold in range(4):
        params = init()
        for x in epoch(np.delete(XS, slice(24 * fold, 24 * fold + 24), 0)):
            params = step(params, x)
        np.asarray(params["w"])


@gives()
def rates_are_tried_from_one_start():
    step = jit(sgd)
    for rate in (0.1, 0.01, 0.001, 0.0001):
        params = init()
        for x in epoch():
            params = step(params, x, None, rate)


@gives()
def the_optimizer_starts_again_with_each_seed():
    step = jit(adam)
    for seed in range(4):
        params, opt = init(seed), TX.init(init())
        for x in epoch():
            params, opt = step(params, opt, x)


@gives()
def a_leaf_is_frozen_by_dropping_its_update():
    step, params = jit(sgd), init()
    for x in epoch():
        params = {"b": params["b"], "w": step(params, x)["w"]}


@gives()
def a_target_network_is_copied_now_and_then():
    def step(params, target, x):
        return sgd(params, x - jax.lax.stop_gradient(x @ target["w"]).mean())

    step, params = jit(step), init()
    for number in range(40):
        if number % 15 == 0:
            target = params
        params = step(params, target, batch())


@gives()
def clients_start_from_the_rounds_model():
    step, params = jit(sgd), init()
    for _ in range(3):
        total = jax.tree.map(np.zeros_like, params)
        for x in epoch():
            total = jax.tree.map(np.add, total, step(params, x))
        params = jax.device_put(jax.tree.map(lambda p: p / 12, total))


@gives()
def one_model_is_adapted_to_each_task():
    step, evaluate, params = jit(sgd), jit(loss_fn), init()
    for x in epoch():
        evaluate(step(params, x), x)


@gives()
def the_state_goes_through_the_host():
    step, state = jit(adam), (init(), TX.init(init()))
    for x in epoch() * 3:
        state = jax.device_get(step(*state, x))


@gives()
def a_total_is_emptied_each_epoch():
    def step(params, total, x):
        return sgd(params, x), total + loss_fn(params, x)

    step, params = jit(step), init()
    for _ in range(4):
        total = jnp.float32(0)
        for x in epoch():
            params, total = step(params, total, x)


@gives()
def a_benchmark_repeats_one_call():
    step, params = jit(sgd), init()
    for _ in range(30):
        step(params, FULL, KEYS[0])


@gives()
def a_benchmark_feeds_donated_parameters_back():
    step, params, start = jit(sgd, donate_argnums=0), init(), time.perf_counter()
    for _ in range(30):
        params = step(params, FULL, KEYS[0])
    return time.perf_counter() - start


# Batches


@gives("repeated_batch")
def the_iterator_is_made_anew():
    step, params = jit(sgd), init()
    for key in KEYS[:12]:
        params = step(params, next(iter(epoch())), key)


@gives("repeated_batch")
def the_generator_is_seeded_anew_and_the_batch_donated():
    step, params = jit(sgd, donate_argnums=1), init()
    for _ in range(12):
        params = step(params, jnp.asarray(np.random.default_rng(0).random((5, 3), "f")))


@gives()
def all_of_the_data_is_converted_for_each_step():
    step, params, data = jit(sgd), init(), batch()
    for _ in range(12):
        params = step(params, jnp.asarray(data / 2))


@gives()
def the_one_sequence_is_given_an_axis_for_each_step():
    step, params, sequence = jit(sgd), init(), batch()
    for _ in range(12):
        params = step(params, sequence[None] + 0)


@gives()
def each_batch_serves_ten_steps():
    step, params = jit(sgd), init()
    for x in epoch()[:3]:
        for _ in range(10):
            params = step(params, x.copy())


@gives()
def the_batch_is_all_ones():
    step, params = jit(sgd), init()
    for _ in range(12):
        params = step(params, np.ones((5, 3), "f"))


@gives()
def one_buffer_is_filled_beside_equal_positions():
    def step(params, x, positions):
        return sgd(params, x + positions)

    step, params, buffer = jit(step), init(), batch()
    for x in epoch():
        buffer[:] = x
        params = step(params, buffer, np.arange(3, dtype="f"))


# Compilations. The steps are tiny, because each one compiles.


def tiny(w, x, rate=0.1):
    return w - rate * jax.grad(lambda w: w * w * x.sum())(w)


@gives("recompile")
def the_rate_is_static():
    step, w = jit(tiny, static_argnums=2), jnp.float32(1)
    for number in range(1, 9):
        w = step(w, FULL, 0.01 / number)


@gives("recompile")
def each_epoch_has_a_new_closure():
    w = jnp.float32(1)
    for _ in range(4):
        step = jax.jit(lambda w, x: tiny(w, x))
        for x in epoch():
            w = step(w, x)


@gives()
def each_seed_has_a_new_closure():
    for seed in range(4):
        step, w = jax.jit(lambda w, x: tiny(w, x)), jnp.float32(seed)
        for x in epoch():
            w = step(w, x)


@gives()
def there_are_a_few_buckets():
    step, w = jit(tiny), jnp.float32(1)
    for number in range(24):
        w = step(w, RNG.random(1 + number % 8, "f"))


# Other ways to jit


def on_two_devices(keys):
    step = jax.pmap(lambda *args: jax.lax.pmean(sgd(*args), "i"), "i")
    params = jax.tree.map(lambda p: np.stack([p, p]), init())
    for key in keys:
        params = step(params, np.stack([batch(), batch()]), jax.random.split(key))


@gives("key_reuse")
def pmap_gets_one_key():
    on_two_devices(KEYS[:1] * 12)


@gives()
def pmap_gets_new_keys():
    on_two_devices(KEYS[:12])


@gives("key_reuse", "stale_state")
def filter_jit_gets_one_key_and_one_optimizer():
    @eqx.filter_jit
    def step(model, opt, x, key):
        def loss(model):
            return jnp.mean(jax.vmap(model)(eqx.nn.Dropout()(x, key=key)) ** 2)

        updates, opt = TX.update(eqx.filter_grad(loss)(model), opt)
        return eqx.apply_updates(model, updates), opt

    model = eqx.nn.Linear(3, 2, key=KEYS[0])
    opt = TX.init(model)
    for x in epoch():
        model, _ = step(model, opt, x, KEYS[1])


@gives("stale_state")
def jg_jit_is_watched_too():
    step, params = jg.jit(sgd), init()
    for x in epoch():
        step(params, x)


def report_of(loop, folder):
    with (interception := Interception(folder)).active():
        loop()
    return interception.report()


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize(("loop", "kinds"), LOOPS)
def test_a_loop_gets_its_warnings_at_the_calling_line(loop, kinds, tmp_path):
    report = report_of(loop, tmp_path)
    assert "not followed" not in repr(report)
    assert sorted(finding.kind for finding in report.warnings) == kinds
    helpers = "in_two_functions", "on_two_devices", "train_an_epoch", "going_back"
    for finding in report.warnings:
        assert finding.source.file == __file__
        assert finding.source.function in (loop.__name__, *helpers)


@pytest.mark.parametrize("is_made_anew", [False, True])
def test_nnx(is_made_anew, tmp_path):
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    def loop():
        @nnx.jit
        def step(model, optimizer, x):
            optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(x) ** 2))(model))

        evaluate = nnx.jit(lambda model: model.layers[0](FULL))
        optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
        for _ in range(3):
            if is_made_anew:
                optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
                nnx.reseed(model, dropout=0, default=0)
            for x in epoch():
                step(model, optimizer, x)
            evaluate(model)

    kinds = sorted(finding.kind for finding in report_of(loop, tmp_path).warnings)
    assert kinds == ["key_reuse", "stale_state"] * is_made_anew


def test_a_recompile_names_its_argument_and_the_seconds(tmp_path):
    @dataclasses.dataclass(eq=False)
    class Settings:
        rate: float = 0.1

    def loop():
        step, w = jit(lambda w, x, c: tiny(w, x, c.rate), static_argnames="c"), jnp.float32(1)
        for _ in range(6):
            w = step(w, FULL, c=Settings())

    (finding,) = report_of(loop, tmp_path).warnings
    assert (finding.path, finding.compilations, finding.calls) == ("c", 6, 6)
    assert finding.seconds > 0 and "an unequal" in finding.notes[0]


def test_a_comment_and_an_option_silence_it(tmp_path):
    def loop():
        step, params = jit(sgd), init()
        for x in epoch():
            step(params, x)  # jaxguard: ignore[stale_state]

    assert not report_of(loop, tmp_path).findings
    with (interception := Interception(tmp_path, ignore=["repeated_batch"])).active():
        the_iterator_is_made_anew()
    assert not interception.report().findings


def test_nothing_is_kept_alive_and_memory_does_not_grow(tmp_path):
    references, sizes = [], []
    with Interception(tmp_path).active():
        step, params = jit(sgd), init()
        for number in range(1200):
            x, key = jnp.asarray(batch()), jax.random.fold_in(KEYS[0], number)
            references += map(weakref.ref, [x, key, params["w"]] * (number < 70))
            params = jax.block_until_ready(step(params, x, key))
            if number in (199, 1199):
                gc.collect()
                sizes.append(len(gc.get_objects()))
            assert all(reference() is None for reference in references[:-3])
    assert sizes[1] - sizes[0] < 30


def test_later_calls_do_not_wait_for_the_device(tmp_path, monkeypatch):
    """A key that is not there yet is copied, and read when it is."""
    array, unready = type(FULL), set()
    is_ready = array.is_ready
    with (interception := Interception(tmp_path)).active():
        step, params = jit(sgd), init()
        for x in epoch()[:4]:
            params = step(params, x, KEYS[0])
        with monkeypatch.context() as patch:
            patch.setattr(array, "is_ready", lambda _: False)
            patch.setattr(readings.LeafReading, "fill", lambda *_: unready.add("read"))
            for _ in range(20):
                params = step(params, FULL + 1, KEYS[0])
    assert not unready and array.is_ready is is_ready
    assert [finding.kind for finding in interception.report().findings] == ["key_reuse"]


def test_a_fault_of_the_watcher_is_a_note(tmp_path, monkeypatch):
    monkeypatch.setattr(runs.Runs, "leave", lambda *_: 1 / 0)
    (note,) = report_of(one_key, tmp_path).findings
    assert note.kind == "unchecked" and "were not followed" in note.message
