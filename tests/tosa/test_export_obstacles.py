"""What `export` refuses, and what it writes beside the operators."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxguard as jg
from jaxguard import tosa
from jaxguard.tosa._format.graph import location_source
from jaxguard.tosa._format.reader import read_graph
from tests.tosa.comparing import assert_matches_jax, normal

X, INDICES = normal(4, 3), np.int32([0, 1])
PAIRS = lax.ScatterDimensionNumbers((1, 2), (), (0,))  # Windows of two rows.


def refusals(fn, *args, **options):
    with pytest.raises(jg.GuardError) as raised:
        tosa.export(fn, *args, **options)
    return raised.value.findings


def lines(fn, findings):
    return [finding.source.line - inspect.getsourcelines(fn)[1] for finding in findings]


def test_every_obstacle_comes_once_at_its_line():
    def fn(x):
        x = jnp.sort(x)
        codes = x.astype(np.uint16)
        x = (codes * 2).astype(np.float32)
        x = lax.fori_loop(0, 3, lambda _, y: y % 2.5, x)
        x = jnp.sort(x)
        return x.reshape(1, 1, 1, 1, 1, 4, 3) + 1

    found = refusals(fn, X)
    assert list(zip(lines(fn, found), (f.kind for f in found), strict=True)) == [
        (1, "unsupported_primitive"),
        (2, "unsupported_dtype"),
        (4, "unsupported_primitive"),
        (5, "unsupported_primitive"),
        (6, "invalid_rank"),
    ]
    assert (found[0].primitive, found[1].dtype, found[4].rank) == ("sort", "uint16", 7)
    assert jg.check(fn, X, target="tosa").errors == found


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x, i: x.at[i].add(1), "scatter whose indices may repeat"),
        (lambda x, i: x.at[np.int32([1, -3])].add(1), "may repeat"),
        (lambda x, i: x.at[np.int32([3, 4])].add(1, mode="clip"), "may repeat"),
        (lambda x, i: x.at[np.int32([1, 1]), i].add(1), "may repeat"),
        (lambda x, i: x.at[np.arange(4)[:, None], i].add(1), "may repeat"),
        (
            lambda x, i: lax.scatter_add(x, np.int32([[0], [1]]), x.reshape(2, 2, 3), PAIRS),
            "repeat",
        ),
        (lambda x, i: x.at[0].apply(jnp.sin), "scatter that applies a function"),
        (lambda x, i: i.prod(), "product of integers"),
        (lambda x, i: lax.reduce_or(i, [0]), "bitwise reduction"),
        (lambda x, i: lax.conv(i[None, None], i[None, None], [1], "SAME"), "convolution of int32"),
        (lambda x, i: jax.debug.print("{}", x), "debug_print"),
        (lambda x, i: jax.pure_callback(np.sin, x, X), "pure_callback"),
        (lambda x, i: x[:0], "f32[0,3] in result"),
        (lambda x, i: np.uint16([1]), "uint16 in result"),
        (lambda x, i: lax.scan(lambda c, _: (c + 1, c), np.uint16(0), x), "uint16"),
    ],
)
def test_what_has_no_exact_form(fn, message):
    (finding,) = refusals(fn, X, INDICES)
    assert message in finding.message


def test_inputs_that_do_not_fit_are_named_and_the_rest_is_still_checked():
    def fn(batch):
        total = batch["image"].astype(np.float32) + batch["rows"].sum()
        return lax.cond(total.sum() > 0, jnp.sort, jnp.abs, batch["rows"]), total

    found = refusals(fn, {"image": np.uint16([1]), "rows": jg.spec("n")})
    assert [(f.kind, f.path) for f in found] == [
        ("unsupported_dtype", "batch['image']"),
        ("unsupported_shape", "batch['rows']"),
        ("unsupported_primitive", None),
    ]
    assert lines(fn, found) == [1, 1, 2]


def test_the_target_decides():
    def fn(x):
        y = jnp.tanh(x.astype(jnp.bfloat16)) * 2
        return lax.cond(x[0, 0] > 0, lambda: x, lambda: -x), y

    assert tosa.validate(tosa.export(fn, X)).ok
    found = refusals(fn, X, target="PRO-INT, PRO-FP")
    assert lines(fn, found) == [1, 2]
    assert ["EXT-BF16" in found[0].message, "EXT-CONTROLFLOW" in found[1].message] == [True, True]


def test_dead_code_and_constants_are_no_obstacles():
    def fn(x):
        jnp.sort(x)
        noise = jax.random.normal(jax.random.key(0), x.shape)
        return x + noise + jnp.sort(X) + jnp.asarray(np.uint16([1, 2, 200])).astype(np.float32)

    assert_matches_jax(fn, X)


def test_a_broadcast_constant_takes_no_room():
    def fn(x):
        return jnp.tril(jnp.ones((2000, 2000))) * x + 1

    assert len(tosa.export(fn, 1.0)) < 30_000


def test_names_and_lines():
    def fn(batch, scale, *, shift):
        y = jnp.tanh(batch["a"][0])
        return {"y": y * scale + shift, "same": batch["a"][0]}

    data = tosa.export(fn, {"a": [X]}, 2, kwargs={"shift": X}, static_argnums=1)
    block = read_graph(data).regions[0].blocks[0]
    assert (block.inputs, block.outputs) == (("batch.a.0", "shift"), ("result.same", "result.y"))
    source = location_source(next(op.location for op in block.operators if op.name == "TANH"))
    assert source == jg.Source(__file__, inspect.getsourcelines(fn)[1] + 1, "fn")
    assert tosa.validate(data, "PRO-INT").findings[0].source == source


def test_settings_of_jax_do_not_reach_the_rules():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"), jax.enable_x64():
        assert_matches_jax(
            lambda x, i: (jnp.expm1(x / 3), lax.dynamic_slice(x, i, (2, 2))), X, [*INDICES]
        )
        assert refusals(jnp.argmax, X)[0].dtype == "int64"


def test_references_are_reported():
    def fn(x):
        reference = jax.new_ref(x)
        reference[0] = x[1]
        return reference[...]

    assert "new_ref" in refusals(fn, X)[0].message
    assert jg.check(fn, X, target="tpu").ok


def test_mistaken_calls():
    with pytest.raises(TypeError, match="must be the function"):
        tosa.export(X, jnp.sin)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda w: tosa.export(lambda x: x * w, X))(X)
