import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxguard as jg
from jaxguard._core.sizes import expression
from jaxguard._core.spec import resolve_specs, spec_mismatches, symbolic
from jaxguard.shapes import UpperBound


def test_axes_are_exact_bounded_or_unknown():
    meta = jg.spec("batch 3*heads  <=n+1 ? 784 max(in, 2)", jnp.bfloat16)
    assert str(meta) == "bf16[batch,3*heads,<=n + 1,?,784,max(in, 2)]"
    assert meta.shape[2] == UpperBound(jg.spec("n+1").shape[0])
    assert not meta.is_exact and jg.spec("batch 784").is_exact
    assert jg.spec("").shape == ()
    assert pickle.loads(pickle.dumps(jg.spec("2 <=3 ?"))) == jg.spec("2 <=3 ?")


def test_specs_of_one_call_share_names_and_ranges_but_not_unknown_axes():
    x, y = resolve_specs([jg.spec("n ? <=4", n=(3, 9)), jg.spec("n ?")])
    assert x.shape[0] == y.shape[0] and 3 <= y.shape[0] <= 9
    assert x.shape[1] != y.shape[1] and x.shape[2] == 4


def test_a_spec_may_describe_keys():
    table = jg.infer_shapes(jax.vmap(jax.random.normal), jg.spec("n", jax.random.key(0).dtype))
    assert table.accepts(jax.random.split(jax.random.key(0), 3))
    assert not table.accepts(jnp.zeros(3, "uint32"))


@pytest.mark.parametrize(
    ("axes", "underline", "problem"),
    [
        ("batch 3* 784", "      ^^", "not a number, a name or a complete expression"),
        ("batch, 784", "^^^^^^", "parted by spaces, not commas"),
        ("batch 3heads", "      ^^^^^^", "not a number"),
        ("batch (d", "      ^^", "not a number"),
        ("batch $d", "      ^^", "'$' cannot be part of a size"),
        ("2.5 d", "^^^", "'.' cannot"),
        ("d -3", "  ^^", "negative"),
        ("d/2", "^^^", "//"),
        ("d//0", "^^^^", "zero"),
        ("... d", "^^^", "belong to contracts"),
        ("b max", "  ^^^", "is a function"),
        ("b _x", "  ^^", "starts with a letter"),
        ("None 3", "^^^^", "written ?"),
        ("9^9^9", "^^^^^", "small powers"),
        ("open(x)", "^^^^^^^", "made of integers"),
        ("b \x1b", "  ^", "cannot be part"),
    ],
)
def test_a_malformed_spec_is_underlined(axes, underline, problem):
    with pytest.raises(ValueError) as caught:
        jg.spec(axes)
    headline, shown, marks = str(caught.value).split("\n")
    assert problem in headline
    assert (shown, marks) == ("  " + axes.replace("\x1b", " "), "  " + underline)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jg.spec((2, 3)), "axes are a string"),
        (lambda: jg.spec(jnp.float32, "batch"), "axes are a string"),
        (lambda: jg.spec("n", m=(1, 2)), r"a range for 'm', but the spec's names are \['n'\]"),
        (lambda: jg.spec("n", n=4), r"write \(lowest, highest\)"),
        (lambda: jg.spec("n", n=(5, 2)), "lowest <= highest"),
        (lambda: jg.spec("+".join("n" * 400)), "at most 500 characters"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def reasons(*pairs):
    named = [(f"x{i}", d, jg.TensorMeta.of(np.ones(s, "f"))) for i, (d, s) in enumerate(pairs)]
    return [f"{path}: {reason}" for path, reason in spec_mismatches(named)]


def test_all_mismatches_are_given_at_once():
    assert reasons(
        (jg.spec("b 3*h", b=(2, 4)), (5, 7)),
        (jg.spec("b 2 ?", "int8"), (4, 3, 9)),
        (jg.spec("b"), ()),
    ) == [
        "x1: the dtype is f32, not i8",
        "x2: the shape () should have rank 1",
        "x0: axis 1 is 7, which 3*h cannot be",
        "x1: axis 0 is 4, but b is 5 (b is set by axis 0 of x0)",
        "x1: axis 1 is 3, not 2",
        "x0: axis 0 makes b 5, which must be at most 4",
    ]
    assert reasons((jg.spec("b"), (0,))) == ["x0: axis 0 is 0, which b cannot be"]
    assert reasons((jg.spec("n*n"), (15,))) != []


AXES = st.sampled_from(["a", "b", "2*a+1", "a+b", "a*b", "a*a", "b//2", "max(a,b)", "7"])


@given(st.lists(AXES, max_size=4), st.integers(1, 50), st.integers(2, 50), st.randoms())
def test_names_are_bound_in_any_order_and_agree_with_python(axes, a, b, chance):
    axes = [*axes, "a", "3*b"]
    chance.shuffle(axes)
    sizes = [eval(axis, {"a": a, "b": b}) for axis in axes]
    assert [expression(str(symbolic(x))).evaluate({"a": a, "b": b}) for x in axes] == sizes
    declared, actual = jg.spec(" ".join(axes)), jg.spec(" ".join(map(str, sizes)))
    assert spec_mismatches([("x", declared, actual)]) == []
    assert spec_mismatches([("x", declared, actual), ("y", jg.spec("a"), jg.spec(str(a + 1)))])


@pytest.mark.parametrize("axis", ["h*w", "n*n", "n//2"])
def test_names_that_no_axis_gives_are_searched_for(axis):
    assert reasons((jg.spec(axis), (49,))) == []
