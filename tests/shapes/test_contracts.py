import inspect
import itertools

import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax import lax

import jaxguard as jg
from jaxguard.shapes import local_names

X, Y = jnp.ones((4, 3)), jnp.ones(5)


def disagreeing(x, y):
    x = jg.expect(x, "batch d")
    y = jg.expect(y, "batch")
    return x.sum() + y.sum()


FIRST = inspect.getsourcelines(disagreeing)[1] + 1


def violations(fn, *args):
    return [f for f in jg.check(fn, *args).findings if f.kind == "constraint_violation"]


def test_a_disagreement_is_a_finding_that_names_both_lines():
    (finding,) = violations(disagreeing, X, Y)
    assert (finding.severity, finding.message) == ("error", "axis 0 of x is 5, but batch is 4")
    assert (finding.source.line, finding.bound_at[0].line) == (FIRST + 1, FIRST)
    assert finding.notes == (
        "x is f32[5], and should be 'batch'",
        f"batch is 4 by axis 0 of x, at {__file__}:{FIRST} in disagreeing",
    )
    assert violations(disagreeing, X, Y[:4]) == []


WRAPPERS = {
    "alone": lambda f: f,
    "grad": jax.grad,
    "vmap": lambda f: lambda x, y: jax.vmap(f)(jnp.stack([x] * 7), jnp.stack([y] * 7)),
    "scan": lambda f: lambda x, y: lax.scan(lambda c, _: (c + f(x, y), None), 0.0, length=2)[0],
    "remat under grad": lambda f: jax.grad(jax.checkpoint(f)),
    "nested jit": jax.jit,
    "nested jg.jit": lambda f: jg.jit(f),
}


@pytest.mark.parametrize("jit", ["jg", "jax"])
@pytest.mark.parametrize("name", WRAPPERS)
def test_it_raises_in_every_transformation_and_on_every_call(name, jit):
    fn = (jg.jit if jit == "jg" else jax.jit)(WRAPPERS[name](disagreeing))
    for _ in range(2):
        with pytest.raises(jg.ShapeGuardError) as caught:
            fn(X, Y)
        assert caught.value.kind == "constraint_violation"
    np.testing.assert_allclose(fn(X, Y[:4]), WRAPPERS[name](disagreeing)(X, Y[:4]))


@pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint, jg.jit])
def test_a_contract_in_a_cached_function_still_binds(transform):
    inner = transform(lambda x: jg.expect(x, "batch d") * 2)

    def outer(x, y):
        return inner(x), jg.expect(y, "batch")

    inner(X)
    assert [len(violations(outer, X, y)) for y in (Y[:4], Y, Y, Y[:4])] == [0, 1, 1, 0]


def test_a_function_without_contracts_stays_cached():
    calls = []
    inner = jax.jit(lambda x: calls.append(x) or x)
    for _ in range(3):
        jg.check(lambda x: inner(x), X)
    assert len(calls) == 1


def test_a_broken_contract_is_reported_instead_of_the_crash_that_it_causes():
    def fn(x, y):
        return jg.expect(y, "batch") @ jg.expect(x, "batch d")

    assert len(violations(fn, X, Y)) == 1
    with pytest.raises(jg.ShapeGuardError):
        jg.jit(fn)(X, Y)


def test_eager_calls_bind_names_only_within_themselves():
    assert disagreeing(X, Y) == 17
    with pytest.raises(jg.ShapeGuardError) as caught:
        jg.expect({"x": X, "y": Y, "z": X.T}, {"x": "n 2", "y": "n", "z": "n"})
    assert [f.path for f in caught.value.findings] == ["x['x']", "x['y']", "x['z']"]
    with pytest.raises(jg.ShapeGuardError), local_names():
        disagreeing(X, Y)


def test_local_names_let_a_layer_have_several_widths():
    @local_names()
    def dense(x, w):
        return jg.expect(x, "... d") @ jg.expect(w, "d out")

    assert violations(lambda x: dense(dense(x, X.T), X), X) == []


def test_keywords_give_values_and_expressions_wait_for_their_names():
    assert jg.expect(X, "a*b a+1", b=2) is X
    with pytest.raises(jg.ShapeGuardError, match=r"axis 1 of x is 3, but a\+1 is 5"):
        jg.expect(X, "a*b a+1", b=1)
    assert jg.expect(np.ones((0, 0, 3)), "a a*b b").size == 0


def test_a_name_may_be_bound_for_each_leaf():
    def fn(params, grads):
        return jg.expect(params, "?n ..."), jg.expect(grads, "?n ...")

    assert violations(fn, [X, Y], [X, Y]) == []
    assert [f.path for f in violations(fn, [X, Y], [X, X])] == ["x[1]"]


WORDS = st.sampled_from(["a", "b", "#a", "2", "#2", "_", "rows=2", "_x"])
RUNS = st.sampled_from(["", "", "...", "*c", "*#c"])
CONTRACTS = st.tuples(RUNS, st.lists(WORDS, max_size=2)).map(lambda c: " ".join([c[0], *c[1]]))
SHAPES = [shape for rank in range(3) for shape in itertools.product([1, 2, 3], repeat=rank)]


@settings(max_examples=60)
@given(CONTRACTS, CONTRACTS)
def test_the_notation_means_what_it_means_in_jaxtyping(first, second):
    for shapes in itertools.product(SHAPES, repeat=2):
        pairs = list(zip(map(np.ones, shapes), (first, second), strict=True))
        with jaxtyping.jaxtyped("context"):
            expected = all(isinstance(x, jaxtyping.Shaped[np.ndarray, axes]) for x, axes in pairs)
        try:
            holds = bool(jg.expect(*zip(*pairs, strict=True)))
        except jg.ShapeGuardError:
            holds = False
        assert holds == expected, shapes


def test_jaxtyping_keeps_working_beside_it():
    @jaxtyping.jaxtyped(typechecker=None)
    def fn(x, y):
        assert isinstance(jg.expect(x, "rows d"), jaxtyping.Float[jax.Array, "batch d"])
        assert isinstance(jg.bounded(y, 2), jaxtyping.Float[jax.Array, "batch"])
        return x

    assert jg.jit(fn)(X, Y[:4]).shape == (4, 3)
    with pytest.raises(AssertionError):
        jg.jit(fn)(X, Y)
    assert list(map(str, jg.infer_shapes(fn, jg.spec("m 3"), jg.spec("n")).guards)) == [
        "n >= 2",
        "m == n",
    ]


def test_contracts_and_bounds_leave_the_compiled_program_as_it_was():
    def program(jit, expect, bounded, require_exact):
        def loss(weights, x, length):
            def layer(h, w):
                w = require_exact(expect(w, "d d"))
                return jnp.tanh(bounded(h, length) @ w), None

            return lax.scan(layer, expect(x, "time d"), weights)[0].sum()

        lowered = jit(jax.grad(loss)).lower(jnp.ones((5, 3, 3)), X, 2)
        return lowered.as_text()

    plain = program(jax.jit, *[lambda x, *_: x] * 3)
    for jit in (jax.jit, jg.jit):
        assert program(jit, jg.expect, jg.bounded, jg.require_exact) == plain


def test_a_broken_contract_in_a_derivative_rule_is_an_ad_rule_error():
    @jax.custom_vjp
    def identity(x):
        return x

    identity.defvjp(lambda x: (x, None), lambda _, g: (jg.expect(g, "n n"),))
    gradient = jax.grad(lambda x: identity(x).sum())
    for fn in (gradient, jax.jit(gradient), jg.jit(gradient)):
        with pytest.raises(jg.ADRuleError) as caught:
            fn(X)
        assert isinstance(caught.value.__cause__, jg.ShapeGuardError)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("batch d", X), "takes the array first"),
        ((X, (4, 3)), "takes the array first"),
        (("text", "n"), "x is str, which has no axes"),
        (({"x": X}, {"y": "n"}), "no prefix of x"),
        ((X, "... *rest"), r"only one axis may be `...`.*\n  \.\.\. \*rest\n      \^{5}"),
        ((X, "*2"), "must be followed by a name"),
        ((X, "batch, d"), "not commas"),
    ],
)
def test_bad_arguments(args, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jg.expect(*args)
