import inspect
import itertools
import random

import equinox as eqx
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax import export, lax

import jaxguard as jg
from examples import transformer
from jaxguard._core.sizes import expression
from jaxguard.shapes._guards import search
from tests.shapes import programs


def guards(fn, *axes):
    table = jg.infer_shapes(fn, *map(jg.spec, axes))
    return [f"{guard}{' suffices' * guard.sufficient_only}" for guard in table.guards]


def one_batch(*arrays):
    assert len({x.shape[0] for x in arrays}) == 1
    return arrays


def unequal(x, y):
    assert x.shape != y.shape
    return x


CASES = {
    "none": (lambda x: x.T @ x, ["m n"], []),
    "broadcast": (lambda x, y: x + y, ["a b", "c d"], ["a == c", "b == d"]),
    "broadcast of a slice": (lambda x, y: x[1:] + y, ["m", "n"], ["m == n + 1 suffices"]),
    "matmul with weights": (lambda x: x @ jnp.ones((4, 2)), ["b d"], ["d == 4"]),
    "einsum": (lambda x: jnp.einsum("...d,de", x, jnp.ones((4, 2))), ["b d"], ["d == 4"]),
    "stack": (lambda x, y: jnp.stack([x * 2, y]), ["m d", "n d"], ["m == n"]),
    "scan": (lambda x, y: lax.scan(lambda c, r: (c, r), 0, (x, y)), ["m", "n"], ["m == n"]),
    "a limit, then equal": (programs.chain(["update", "scan"]), ["a b", "c 1"], ["a == c"]),
    "cond": (lambda x, y: lax.cond(True, lambda: x, lambda: y), ["m", "n"], ["m == n"]),
    "sum of sizes": (lambda x, y: jnp.tile(x, 2) * y, ["m", "n"], ["n == 2*m"]),
    "heads": (lambda x: x.reshape(x.shape[0], 4, -1), ["b d"], ["d % 4 == 0"]),
    "unchecked reshape": (lambda x: x.reshape(4, x.size // 4), ["d"], ["d % 4 == 0"]),
    "reshape to numbers": (lambda x: x.reshape(3, 4), ["d"], ["d == 12"]),
    "product": (lambda x: x.reshape(-1, 4), ["b d"], ["(b*d) % 4 == 0"]),
    "symbolic divisor": (lambda x, y: x.reshape(-1, y.size), ["d", "h"], ["d % h == 0"]),
    "top_k": (lambda x: lax.top_k(x, 4), ["n"], ["n >= 4"]),
    "not empty": (lambda x: x[2:].max(), ["n"], ["n >= 3"]),
    "positions": (lambda x: x + jnp.ones(5000)[: x.size], ["n"], ["n <= 5000"]),
    "squeeze": (lambda x: x.squeeze(0), ["n d"], ["n == 1"]),
    "squeeze of a vector": (lambda x: x.squeeze(0), ["n"], ["n == 1"]),
    "identities on the way": (lambda x: jnp.diff(x, 2).max(), ["n"], ["n >= 3"]),
    "truth of a size": (lambda x: programs.checked_width(x, x), ["b d"], ["d % 2 == 0"]),
    "raise above": (lambda x: programs.checked_height(x, x), ["n"], ["n <= 6"]),
    "set of sizes": (one_batch, ["m", "n"], ["m == n"]),
    "unequal": (unequal, ["m", "n"], ["m != n"]),
    "branch": (lambda x, y: x if x.size == y.size else y, ["m", "n"], ["m != n suffices"]),
    "threshold": (lambda x: x if x.size > 9 else -x, ["n"], ["n >= 10 suffices"]),
    "membership": (lambda x: x if x.size in {3} else -x, ["n"], ["n != 3 suffices"]),
    "contract": (lambda x: jg.expect(x, "b 3*h"), ["b d"], ["d % 3 == 0"]),
}


@pytest.mark.parametrize("name", CASES)
def test_the_plainest_guard_is_inferred(name):
    fn, axes, expected = CASES[name]
    assert guards(fn, *axes) == expected


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.checkpoint])
def test_a_derivative_has_guards_of_its_own_at_the_differentiated_line(transform):
    def loss(x):
        q, _ = jnp.linalg.qr(x)
        return q.sum()

    assert guards(loss, "m n") == []
    (guard,) = jg.infer_shapes(jax.grad(transform(loss)), jg.spec("m n")).guards
    assert (guard.condition, guard.source.line) == ("m >= n", inspect.getsourcelines(loss)[1] + 1)


def test_a_guard_that_later_ones_imply_is_still_audited():
    def fn(x):
        return x if x.size > 5 and x.size > 9 else lax.top_k(x, 99) if x.size > 5 else -x

    assert guards(fn, "n")[0] == "n >= 6 suffices"


def test_a_declared_range_needs_no_guard_and_is_still_held():
    table = jg.infer_shapes(lambda x: lax.top_k(x, 4), jg.spec("n", n=(5, 9)))
    assert table.guards == ()
    assert [table.accepts(np.ones(n)) for n in (4, 5, 9, 10)] == [False, True, True, False]


def test_jaxs_own_symbolic_shapes_serve_as_specs():
    x = jax.ShapeDtypeStruct(export.symbolic_shape("m, n"), "float32")
    assert list(map(str, jg.infer_shapes(jnp.linalg.inv, x).guards)) == ["m == n"]


def unrolled(x, y):
    z = x + y
    return [z[i] for i in range(z.shape[0])]


def test_where_no_condition_helps_it_says_so_with_the_line():
    with pytest.raises(jg.ShapeGuardError) as caught:
        guards(unrolled, "m", "n")
    error = caught.value
    assert error.kind == "constraint_violation" and "no condition" in error.message
    assert error.source.line == inspect.getsourcelines(unrolled)[1] + 2
    assert isinstance(error.__cause__, TypeError) and "as a number in the spec" in error.help
    with pytest.raises(jg.ShapeGuardError, match="no condition"):
        guards(lambda x: lax.top_k(x, 4)[0] + x.reshape(3), "n")


@pytest.mark.parametrize("fn", [lambda x: x / len(x), lambda x: x * x.size**-0.5])
def test_a_size_used_as_a_python_number_gets_the_remedy(fn):
    with pytest.raises(jg.ShapeGuardError) as caught:
        guards(fn, "n")
    assert "`x.shape[0]` for `len(x)` and `jnp.sqrt(n)`" in caught.value.help


def test_a_missing_argument_is_not_blamed_on_the_sizes():
    with pytest.raises(TypeError, match="argument: 'y'"):
        guards(unequal, "n")


def test_a_loop_over_a_size_is_given_up_on(monkeypatch):
    monkeypatch.setattr(search, "_MOST_LIMITS_A_LINE", 5)  # Each more doubles JAX's time.

    def halve(x):
        while x.size > 1:
            x = x[: x.size // 2]

    with pytest.raises(jg.ShapeGuardError, match="no condition"):
        guards(halve, "n")


def test_a_path_that_only_symbols_take_is_caught_by_the_audit():
    def fn(x):
        return x[:, 0] if isinstance(x.size, int) else x

    with pytest.raises(jg.ShapeGuardError, match="traces with symbolic sizes, but not with"):
        guards(fn, "n")


def test_jaxs_sizes_are_left_as_they_were():
    size_class = type(jg.spec("n").shape[0])
    before = dict(vars(size_class))
    with pytest.raises(jg.ShapeGuardError):
        guards(unrolled, "m", "n")
    assert dict(vars(size_class)) == before


def test_accepts_holds_dtypes_static_arguments_and_structure():
    def fn(batch, repeats, *, scale):
        return jnp.tile(batch["x"], repeats) * scale

    table = jg.infer_shapes(fn, {"x": jg.spec("n")}, 2, kwargs={"scale": 1.0}, static_argnums=1)
    x = np.ones(3)
    assert table.accepts({"x": x}, 2, scale=3.0) and table.accepts({"x": x}, repeats=2, scale=3.0)
    assert not table.accepts({"x": x}, 3, scale=3.0)
    assert not table.accepts({"x": x.astype(int)}, 2, scale=3.0)
    assert not table.accepts({"x": x[None]}, 2, scale=3.0)
    assert not table.accepts({"x": x[:0]}, 2, scale=3.0)
    assert not table.accepts({"x": "text"}, 2, scale=3.0)
    assert not table.accepts({"y": x}, 2, scale=3.0)
    assert not table.accepts({"x": x}, 2)
    with pytest.raises(TypeError, match="concrete sizes"):
        table.accepts({"x": jg.spec("m")}, 2, scale=3.0)


def test_an_equinox_model_keeps_its_static_leaves():
    def mlp(activation):
        return eqx.nn.MLP(4, 2, 8, 1, activation, key=jax.random.key(0))

    table = jg.infer_shapes(lambda m, x: jax.vmap(m)(x), mlp(jax.nn.relu), jg.spec("b d"))
    assert list(map(str, table.guards)) == ["d == 4"]
    assert table.accepts(mlp(jax.nn.relu), np.ones((9, 4)))
    assert not table.accepts(mlp(jnp.tanh), np.ones((9, 4)))
    x = jnp.ones((5, 4))
    result = table.export().call(mlp(jax.nn.relu), x)
    np.testing.assert_allclose(result, jax.vmap(mlp(jax.nn.relu))(x), atol=1e-3)


def test_a_transformer_takes_three_symbolic_traces():
    params = jax.eval_shape(
        lambda: transformer.init(jax.random.key(0), width=32, layers=2, length=9)
    )
    batches = []

    def step(params, batch):
        batches.append(batch["inputs"].shape[0])
        return jax.grad(transformer.mean_loss)(params, batch)

    tokens = jg.spec("batch time", "int32")
    batch = {"inputs": tokens, "targets": tokens, "mask": jg.spec("rows time")}
    table = jg.infer_shapes(step, params, batch)
    assert list(map(str, table.guards)) == ["time <= 9", "batch == rows"]
    assert sum(map(export.is_symbolic_dim, batches)) == 3


GRID = list(itertools.product([1, 2, 3, 4, 6, 12], repeat=4))


def matrices(sizes):
    return jax.ShapeDtypeStruct(sizes[:2], "float32"), jax.ShapeDtypeStruct(sizes[2:], "float32")


@settings(max_examples=25)
@given(st.lists(st.sampled_from(list(programs.STEPS)), min_size=1, max_size=3), st.integers())
def test_accepts_agrees_with_eval_shape(names, seed):
    fn, chance = programs.chain(names), random.Random(seed)
    try:
        table = jg.infer_shapes(fn, jg.spec("a b"), jg.spec("c d"))
    except jg.ShapeGuardError:
        hypothesis.reject()
    accepted = [sizes for sizes in GRID if table.accepts(*matrices(sizes))]
    for sizes in accepted[:1] + chance.sample(accepted, min(len(accepted), 4)):
        values = dict(zip("abcd", sizes, strict=True))
        inferred = tuple(expression(str(n)).evaluate(values) for n in table.shape("result"))
        assert jax.eval_shape(fn, *matrices(sizes)).shape == inferred
    if not any(guard.sufficient_only for guard in table.guards):
        refused = sorted({sizes for sizes in GRID if min(sizes) > 1} - set(accepted))
        for sizes in chance.sample(refused, min(len(refused), 10)):
            assert programs.traces(fn, *matrices(sizes)) is None
