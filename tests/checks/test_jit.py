import functools
import warnings

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import jaxguard as jg

pytestmark = pytest.mark.filterwarnings("error::jaxguard.GuardWarning")
TX = optax.adam(0.1)


def step(params, state, x, *, layers=2):
    def loss(params):
        h = jax.lax.scan(lambda h, _: (jnp.tanh(h @ params["w"]), None), x, length=layers)[0]
        return jnp.mean(jg.expect(h, "batch d") ** 2)

    updates, state = TX.update(jax.grad(loss)(params), state)
    return optax.apply_updates(params, updates), state


def arguments():
    params = {"w": jnp.eye(4)}
    return params, TX.init(params), jnp.ones((2, 4))


def broadcasts(pred, y):
    return jnp.mean(pred - y)


@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (step, {}),
        (step, {"donate_argnums": (0, 1), "keep_unused": True}),
        (step, {"donate_argnames": "state", "static_argnames": ["layers"]}),
        (functools.partial(step, layers=3), {}),
    ],
)
def test_the_program_and_the_results_are_those_of_jax_jit(fn, options):
    ours, theirs = jg.jit(fn, **options), jax.jit(fn, **options)
    assert type(ours) is type(theirs)
    assert ours.lower(*arguments()).as_text() == theirs.lower(*arguments()).as_text()
    assert ours.trace(*arguments()).out_info == theirs.trace(*arguments()).out_info
    jax.tree.map(np.testing.assert_array_equal, ours(*arguments()), theirs(*arguments()))


def test_markers_of_bounded_axes_stay_out_of_the_program():
    def fn(x, length):
        return jnp.sin(jg.bounded(x, length))

    args = jnp.ones(4), 2
    assert jg.jit(fn).lower(*args).as_text() == jax.jit(fn).lower(*args).as_text()


def test_both_decorator_forms_trace_once_for_each_signature():
    traces = []

    @jg.jit
    def plain(x):
        """Doubles."""
        traces.append(x.shape)
        return 2 * x

    @jg.jit(static_argnums=1)
    def repeated(x, times):
        traces.append(times)
        return jnp.tile(x, times)

    for size in (2, 2, 3):
        assert repeated(plain(jnp.ones(size)), 2).shape == (2 * size,)
    assert traces == [(2,), 2, (3,), 2]
    assert (plain.__name__, plain.__doc__) == ("plain", "Doubles.")


def test_shardings_and_donation_take_effect():
    mesh = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Auto,), devices=jax.devices("cpu")[:2])
    split = NamedSharding(mesh, P("x"))
    x = jax.device_put(np.ones(4, "f"), split)
    y = jg.jit(lambda x: x + 1, in_shardings=split, out_shardings=split, donate_argnums=0)(x)
    assert y.sharding == split and x.is_deleted()


def test_a_warning_comes_once_and_points_at_the_line():
    fn = jg.jit(broadcasts)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in (4, 4, 8):
            assert fn(jnp.ones((size, 1)), jnp.ones(size)) == 0
    (warning,) = caught
    assert warning.category is jg.GuardWarning and "outer_broadcast" in str(warning.message)
    assert (warning.filename, warning.lineno) == (__file__, broadcasts.__code__.co_firstlineno + 1)
    assert [finding.kind for finding in fn.report().findings] == ["outer_broadcast"]


def test_a_warning_made_an_error_raises_on_every_call():
    fn = jg.jit(broadcasts)
    for _ in range(2):
        with pytest.raises(jg.GuardWarning):
            fn(jnp.ones((4, 1)), jnp.ones(4))
    jg.jit(broadcasts, ignore="outer_broadcast")(jnp.ones((4, 1)), jnp.ones(4))


def test_errors_raise_and_notes_stay_in_the_report():
    with pytest.raises(jg.ShapeGuardError):
        jg.jit(lambda x: jg.expect(x, "3"))(jnp.ones(4))
    with pytest.raises(jg.GuardError, match="sort"):
        jg.jit(jnp.sort, target="tosa")(jnp.ones(4))
    fn = jg.jit(lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x))
    fn(jnp.ones(2))
    assert [(f.kind, f.severity) for f in fn.report().findings] == [("unchecked", "note")]


def test_its_own_donation_is_checked():
    fn = jg.jit(lambda w, x: w - x.mean(0), donate_argnums=1)
    with pytest.warns(jg.GuardWarning, match="x is donated in place of the state"):
        fn.trace(jnp.ones(256), jnp.ones((2, 256)))


def test_under_other_transformations_and_over_their_tracers():
    def loss(w, xs):
        return jax.vmap(jg.jit(lambda x: jnp.sum(x * w)))(xs).sum()

    gradient = jax.jit(jax.grad(loss))(jnp.ones(2**15), jnp.ones((3, 2**15)))
    np.testing.assert_array_equal(gradient, 3)


def test_nested_it_reports_once():
    inner = jg.jit(broadcasts)
    with pytest.warns(jg.GuardWarning, match="in broadcasts") as caught:
        jg.jit(lambda *args: 2 * inner(*args))(jnp.ones((4, 1)), jnp.ones(4))
    assert len(caught) == 1


def test_as_a_method_and_with_jit_disabled():
    class Model:
        @jg.jit(static_argnums=0)
        def absolute(self, x):
            return x if x > 0 else -x

    with jax.disable_jit():
        assert Model().absolute(-2.0) == 2
    with pytest.raises(jax.errors.TracerBoolConversionError):
        Model().absolute(-2.0)


def test_numpys_own_overflow_still_warns_while_tracing():
    with pytest.warns(RuntimeWarning, match="overflow"):
        jg.jit(lambda x: x * np.exp(np.float32(100)))(1.0)


def test_it_can_be_sent_to_another_process():
    assert cloudpickle.loads(cloudpickle.dumps(jg.jit(lambda x: x + 1)))(2.0) == 3
