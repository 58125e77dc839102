"""Each scenario must end the same under `jg.jit` and an intercepted `jax.jit` as under JAX's."""

import collections
import copy
import functools
import gc
import inspect
import pickle
import subprocess
import sys
import warnings
import weakref

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxguard as jg
from jaxguard.checks import _calls
from jaxguard.cli._interception import Interception

X = np.arange(4, dtype="f")
SCENARIOS = []


def scenario(fn):
    """It gets a jit, and a `body` that counts its runs. It returns whatever else must agree."""
    SCENARIOS.append(fn)
    return fn


@scenario
def the_trace_is_shared_with_eval_shape(jit, body):
    return jax.eval_shape(body, X), jit(body)(X), jax.make_jaxpr(body)(X).out_avals


@scenario
def the_program_is_shared_with_other_jits(jit, body):
    return [each(body)(X) for each in (jax.jit, jit, jit, jax.jit)]


@scenario
def a_nested_trace_is_shared(jit, body):
    inner = jax.jit(body)
    return inner(X), jit(lambda x: inner(x) + 1)(X), jit(lambda x: inner(x) + 2)(X)


@scenario
def ahead_of_time_and_then_called(jit, body):
    fn = jit(body)
    return fn.lower(X).compile()(X), fn(X), fn.eval_shape(X), fn.trace(X).fun_name


@scenario
def a_wrapper_does_not_inherit_the_methods(jit, body):
    outer = jax.jit(jax.grad(jit(lambda x: body(x).sum())))
    return outer.eval_shape(X), outer.lower(X).compile()(X)


@scenario
def caches_are_cleared(jit, body):
    scale = [1]
    fn = jit(lambda x: body(x) * scale[0])
    results = [fn(X)]
    for clear in (fn.clear_cache, fn.clear_cache):
        scale[0] += 1
        results.append(fn(X))
        clear()
        results.append(fn(X))
    return results


@scenario
def the_kinds_of_call_are_counted(jit, body):
    fn = jit(body)
    return [(fn(x), fn._cache_size()) for x in (X, X, X[:2])]


@scenario
def a_training_step_donates_and_is_freed(jit, body):
    def step(w, key, x):
        key, now = jax.random.split(key)
        noise = jax.random.normal(now, x.shape)
        return w - jax.grad(lambda w: (body(w) * noise * x).sum())(w), key

    fn, given = jit(step, donate_argnums=(0, 1)), [(jnp.ones(4), jax.random.key(0))]
    for _ in range(6):
        given.append(fn(*given[-1], jnp.asarray(X)))
    reference = weakref.ref(step)
    del fn, step
    gc.collect()
    return [x.is_deleted() for x in jax.tree.leaves(given)], given[-1], reference()


@scenario
def objects_are_jitted_again_in_a_loop(jit, body):
    class Model:
        def __call__(self, x):
            return body(x)

    model = Model()
    return [jit(fn)(X) for fn in [model, functools.partial(body), model.__call__] * 3]


@scenario
def nothing_is_kept_alive(jit, body):
    class Static:
        pass

    static, constant, argument = Static(), jnp.asarray(X), jnp.asarray(X)
    fn = functools.partial(lambda c, x, _: body(x) + c, constant)
    jit(fn, static_argnums=1)(argument, static)
    references = [weakref.ref(each) for each in (fn, static, constant, argument)]
    del fn, static, constant, argument
    gc.collect()
    return [reference() is None for reference in references]


BUILT_FROM = set()


@jax.tree_util.register_pytree_node_class
class Strict:
    def __init__(self, x, tag):
        self.x, self.tag = x, tag
        BUILT_FROM.add("arrays" if isinstance(x, jax.Array | np.ndarray) else type(x))

    def tree_flatten(self):
        return (self.x,), self.tag()

    @classmethod
    def tree_unflatten(cls, tag, leaves):
        return cls(*leaves, lambda: tag)


@scenario
def a_pytree_is_built_from_arrays_alone(jit, body):
    BUILT_FROM.clear()
    result = jit(lambda s: Strict(body(s.x), s.tag), donate_argnums=0)(Strict(X, int))
    return result.x, list(BUILT_FROM)


@scenario
def a_pytree_never_equals_itself(jit, body):
    fn = jit(lambda s: body(s.x))
    return [fn(Strict(X, object)) for _ in range(2)]


@scenario
def bounds_and_contracts_run_the_body_once(jit, body):
    def fn(x):
        jg.require_exact(jg.expect(x, "n"))
        return jg.bounded(body(x), 2)

    return jit(fn)(X), jax.jit(fn)(X)


@scenario
def the_body_raises(jit, body):
    with pytest.raises(jax.errors.TracerBoolConversionError) as caught:
        jit(lambda x: bool(body(x)[0]))(X)
    with pytest.raises(TypeError) as refused:
        jit(body)("text")
    return (
        [entry.name for entry in caught.traceback],
        str(caught.value).split("<lambda>")[0],
        str(refused.value).split(">")[-1],
    )


@scenario
def a_function_has_no_weak_references(jit, body):
    fn = jit(type("Slotted", (), {"__slots__": (), "__call__": staticmethod(body)})())
    with pytest.raises(TypeError, match="weak reference"):
        fn(X)


@scenario
def numpy_warns_while_tracing(jit, body):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", RuntimeWarning)
        jit(lambda x: (body(x).astype(jnp.float16) + 1e30, np.exp(np.float32(100))))(X)
    assert len(caught) == 2
    return [(str(each.message), each.filename, each.lineno) for each in caught]


@scenario
def it_looks_the_same(jit, body):
    fn = jit(body)
    return type(fn), fn.__name__, fn.__wrapped__ is body, inspect.signature(fn), copy.copy(fn)(X)


@scenario
def keywords_may_have_any_name(jit, body):
    fn = jit(lambda self, fn, args: body(self) + fn + args)
    return fn(self=X, fn=1, args=2), fn.eval_shape(self=X, fn=1, args=2)


@scenario
def under_transformations(jit, body):
    fn = jit(body)
    return [jax.vmap(jax.grad(fn))(X) for _ in range(2)], jax.lax.map(fn, X)


@scenario
def under_jaxs_guards(jit, body):
    constant = jnp.float32(2)
    fn, x = jit(lambda x: (body(x) ** constant).astype(jnp.float16)), jnp.asarray(X)
    with jax.checking_leaks(), jax.transfer_guard_host_to_device("disallow"):
        first = fn(x)
        with jax.no_tracing():
            return first, fn(x)


@scenario
def a_reference_is_an_argument(jit, body):
    total = jax.new_ref(jnp.zeros(4))
    jit(lambda total, x: jax.ref.addupdate(total, ..., body(x)))(total, X)
    return total[...]


def outcome(run, jit):
    counts = collections.Counter()

    def body(x):
        counts["runs"] += 1
        return x * 2 + counts["runs"]

    def count_compiles(event, _, **__):
        counts["compiles"] += event.endswith("backend_compile_duration")

    jax.monitoring.register_event_duration_secs_listener(count_compiles)
    try:
        return repr(run(jit, body)), counts
    finally:
        jax.monitoring.unregister_event_duration_listener(count_compiles)


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("run", SCENARIOS, ids=lambda run: run.__name__)
def test_it_ends_as_under_jax_jit(run, tmp_path):
    outcome(run, jax.jit)  # JAX compiles its own helpers once.
    expected = outcome(run, jax.jit)
    assert outcome(run, jg.jit) == expected
    with (interception := Interception(tmp_path)).active():
        assert outcome(run, jax.jit) == expected
    is_unchecked = any(text in repr(interception.report()) for text in ("not checked", "could not"))
    assert is_unchecked == (run is a_pytree_never_equals_itself)


def test_an_intercepted_pmap_runs_and_compiles_as_often(tmp_path):
    def run(_, body):
        fn = functools.partial(lambda scale, x, shift: body(x) * scale + shift, 3)
        again = [jax.pmap(fn, "i", static_broadcasted_argnums=1)(X[:1], 1) for _ in range(3)]
        return again, jax.pmap(fun=body)(X[:1]), jax.pmap(body, in_axes=[0]).__name__

    outcome(run, None)
    expected = outcome(run, None)
    with (interception := Interception(tmp_path)).active():
        assert outcome(run, None) == expected
    assert interception.traces == 2


def test_an_intercepted_jit_can_be_pickled(tmp_path):
    with Interception(tmp_path).active():
        assert pickle.loads(pickle.dumps(jax.jit)) is jax.jit
        sent = cloudpickle.dumps(jax.jit(lambda x, n: x * n, static_argnums=1))
    assert cloudpickle.loads(sent)(2.0, 3) == 6


def test_loading_the_checks_leaves_jaxs_caches_valid():
    script = """if True:
        import jax.extend, jaxguard as jg
        def fn(x): print("traced")
        jax.eval_shape(fn, 1.0)
        jg.jit(fn)(1.0)
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "traced\n"


def broadcasts(pred, y):
    return jnp.mean(pred - y)


MISMATCHED = np.ones((4, 1), "f"), X


@pytest.mark.parametrize("method", ["__call__", "trace", "lower", "eval_shape"])
def test_a_trace_that_jax_already_has_is_checked(method):
    jax.jit(broadcasts)(*MISMATCHED)
    with pytest.warns(jg.GuardWarning, match="outer_broadcast"):
        getattr(jg.jit(broadcasts), method)(*MISMATCHED)


@pytest.mark.parametrize("earlier", [lambda *_: None, jax.eval_shape], ids=["new", "cached"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jax.grad,
        lambda f: jax.grad(jax.jit(f)),
        lambda f: jax.grad(jax.checkpoint(f)),
        lambda f: jax.grad(lambda x: jax.lax.map(f, jnp.stack([x, x])).sum()),
        lambda f: lambda x: jax.vmap(f)(jnp.stack([x, x])),
        lambda f: lambda x: jax.lax.cond(x[0] > 0, f, jnp.sum, x),
    ],
    ids=["alone", "grad", "jit", "remat", "scan", "vmap", "cond"],
)
def test_bounds_are_followed_wherever_they_stand(wrap, earlier):
    fn = wrap(lambda x: jnp.sin(jg.bounded(jnp.cos(x), 2).mean()))
    earlier(fn, X)
    with pytest.warns(jg.GuardWarning, match="non_exact_shape"):
        jg.jit(fn)(X)


@pytest.mark.parametrize("constant", [X, jnp.asarray(X)], ids=["numpy", "jax"])
def test_a_bound_on_a_constant_is_followed(constant):
    with pytest.warns(jg.GuardWarning, match="non_exact_shape"):
        jg.jit(lambda x: (jg.bounded(constant, 2) * jnp.float32(2)).mean() + x)(1.0)


def test_filter_jit_builds_no_pytree_from_placeholders(tmp_path):
    @jax.tree_util.register_pytree_node_class
    class Named(tuple):
        def tree_flatten(self):
            return tuple(self), None

        @classmethod
        def tree_unflatten(cls, _, leaves):
            assert isinstance(leaves[0], str)
            return cls(leaves)

    with (interception := Interception(tmp_path)).active():
        eqx.filter_jit(lambda named, y: broadcasts(named[1], y))(Named(["a", MISMATCHED[0]]), X)
    assert [finding.kind for finding in interception.report().findings] == ["outer_broadcast"]


def test_filter_jit_of_a_method_is_checked(tmp_path):
    with (interception := Interception(tmp_path)).active():

        class Model(eqx.Module):
            prediction: jax.Array

            @eqx.filter_jit
            def loss(self, y):
                return broadcasts(self.prediction, y)

        Model(MISMATCHED[0]).loss(X)
    assert [finding.kind for finding in interception.report().findings] == ["outer_broadcast"]


def test_a_fault_of_the_checker_is_a_note(monkeypatch):
    monkeypatch.setattr(_calls.JittedCall, "program", lambda _: 1 / 0)
    fn = jg.jit(lambda x: x + 1)
    assert fn(1) == 2
    (note,) = fn.report().findings
    assert note.kind == "unchecked" and "ZeroDivisionError" in note.message


def kinds_under_jit(fn):
    jitted = jg.jit(fn)
    with warnings.catch_warnings(action="ignore", category=jg.GuardWarning):
        assert jitted(*MISMATCHED) == -0.5
    return [finding.kind for finding in jitted.report().findings]


def test_a_misspelt_comment_is_a_warning():
    def fn(pred, y):
        return jnp.mean(pred - y)  # jaxguard: ignore[outer-broadcast]

    assert kinds_under_jit(fn) == ["outer_broadcast", "invalid_setting"]


def test_a_broken_pyproject_is_a_warning_and_a_removed_folder_is_none(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    (settings := folder / "pyproject.toml").write_text("[tool.jaxguard")
    monkeypatch.chdir(folder)
    assert kinds_under_jit(broadcasts) == ["outer_broadcast", "invalid_setting"]
    settings.unlink()
    folder.rmdir()
    assert kinds_under_jit(broadcasts) == ["outer_broadcast"]


@pytest.mark.parametrize("wrap", [jax.checkpoint, jax.jit, lambda f: f], ids=["remat", "jit", "no"])
def test_a_bound_keeps_nothing_for_the_backward_pass(wrap):
    def program(bounded):
        @wrap
        def layer(h, w):
            return bounded(h * 2, 2) + jnp.sin(w), None  # Its derivative does not need `h`.

        def loss(weights):
            return jax.lax.scan(layer, X, weights)[0].sum()

        return jg.jit(jax.value_and_grad(loss)).lower(jnp.ones((3, 4))).as_text()

    assert program(jg.bounded) == program(lambda x, _: x)
