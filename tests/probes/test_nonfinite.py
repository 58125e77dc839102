import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxguard as jg
from jaxguard._core import versions
from tests.recording.helpers import both_axis_types, cpu_mesh, line_of, on

X = np.array([2.0, 0.0, -1.0, 4.0], np.float32)
MASK = np.tril(np.ones((4, 4), bool))


def origin(fn, *args, **options):
    report = jg.find_nonfinite(fn, *args, **options)
    assert not report.ok
    [finding] = report.findings
    return finding


def test_a_carry_is_followed_under_jax_scan3():
    def total(xs):
        return lax.scan(lambda so_far, x: (so_far + jnp.log(x), None), 0.0, xs)[0]

    with versions.configured("jax_scan3", True):
        found = origin(total, X)
    assert (found.operation, found.turns) == ("log", (2,))


def attention(x, mask=MASK, bias=lambda: 0):
    scores = jnp.where(mask, x[:, None] * x, -jnp.inf)
    return jax.nn.softmax(scores + bias()) @ x


def test_the_first_operation_is_named_with_its_line_and_inputs():
    def loss(x):
        y = jnp.log(x)
        return {"fine": x, "loss": jnp.sqrt(x - 9).sum() + (y / y).sum()}

    found = origin(loss, X)
    assert (found.operation, found.phase, found.turns) == ("log", "forward", ())
    assert line_of(found.source) == "y = jnp.log(x)"
    assert [(r.type, r.min, r.max) for r in found.inputs] == [("f32[4]", -1, 4)]
    assert found.results == ("result['loss']",)


@pytest.mark.parametrize(
    "fn",
    [
        attention,
        jax.grad(lambda x: attention(x).sum()),
        lambda x: jnp.where(x > 0, jnp.log(x), 0),
        lambda x: jnp.nan_to_num(1 / x),
        lambda x: jnp.log(x)[0],
    ],
)
def test_what_is_masked_away_is_no_finding(fn):
    assert jg.find_nonfinite(fn, X).findings == ()


@pytest.mark.parametrize(
    ("fn", "operation"),
    [
        (lambda x: attention(x, bias=lambda: jnp.sqrt(x)), "sqrt"),
        (lambda x: jnp.where(x > 0, jnp.log(x), jnp.sqrt(x)), "sqrt"),
        (lambda x: jnp.concatenate([1 / x, jnp.sqrt(x)])[2:], "sqrt"),
        (lambda x: jnp.nan_to_num(1 / x, posinf=0) + jnp.sqrt(x), "sqrt"),
        (lambda x: jnp.exp(-jnp.sqrt(jnp.where(MASK[2], x, jnp.inf))), "sqrt"),
        (lambda x: jnp.exp(99 * x).sum() + jnp.sqrt(x).sum(), "exp"),
        (lambda x: jnp.sqrt(x)[2] / x[1], "sqrt"),
        (lambda x: attention(x) + jnp.log(jnp.sqrt(x) - 1.5)[2], "sqrt"),
        (lambda x: attention(x, bias=lambda: jnp.exp(30 * x)), "exp"),
        (lambda x: (1e5 * x).astype(jnp.float16), "convert_element_type"),
        (lambda x: jnp.sqrt(x.astype(jnp.bfloat16)) + 1, "sqrt"),
    ],
)
def test_only_values_that_reach_a_result_are_blamed(fn, operation):
    assert origin(fn, X).operation == operation


def test_a_row_that_is_all_masked_blames_the_mask_and_shows_where_it_became_nan():
    found = origin(attention, X, np.tril(MASK, -1))
    assert (found.operation, line_of(found.source)[:18]) == ("constant", "scores = jnp.where")
    assert any(note.startswith("sub makes NaN of it") for note in found.notes)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["", "jit", "remat"])
@pytest.mark.parametrize("differentiate", [jax.grad, jax.value_and_grad])
@pytest.mark.parametrize(
    ("loss", "phase"),
    [
        (lambda x: jnp.sqrt(x**2).sum(), "backward"),
        (lambda x: jnp.linalg.norm(x[1:2]), "backward"),
        (lambda x: jnp.where(x > 0, jnp.log(x), 0).sum(), "backward"),
        (lambda x: (jnp.log(x) ** 2).sum(), "forward"),
    ],
    ids=["sqrt", "norm", "where", "log"],
)
def test_the_pass_is_that_of_the_mathematics(loss, phase, differentiate, wrap):
    found = origin(differentiate(wrap(loss)), X)
    assert (found.phase, found.source.line) == (phase, loss.__code__.co_firstlineno)


def test_loops_give_their_turns():
    def nested(xs):
        return lax.map(lambda x: lax.scan(lambda c, v: (c + 1 / v, c), 0.0, x)[0], xs)

    def countdown(x):
        return lax.while_loop(lambda s: s[0] > -3, lambda s: (s[0] - 1, s[1] / s[0]), (x, 1.0))

    assert origin(nested, np.stack([X + 9, X + 9, X])).turns == (2, 1)
    assert origin(countdown, 3.0).turns == (3,)
    assert origin(jax.vmap(countdown), np.array([-2.0, 5.0], np.float32)).turns == (5,)
    found = origin(jax.grad(lambda xs: lax.map(lambda x: jnp.sqrt(x**2), xs).sum()), X)
    assert (found.turns, found.phase) == ((1,), "backward")


def test_a_turn_whose_result_is_dropped_is_passed_over():
    assert origin(lambda xs: lax.map(jnp.log, xs)[2:], X).turns == (2,)


def test_only_the_branch_that_runs_counts():
    def branch(x, flag):
        return lax.cond(flag, jnp.log, jnp.sqrt, x)

    assert [origin(branch, X, flag).operation for flag in (True, False)] == ["log", "sqrt"]


def test_an_argument_is_blamed_only_if_it_reaches_a_result():
    batch = {"mask": np.float32(-np.inf), "x": np.array([1, np.nan], np.float32)}
    found = origin(lambda batch: jnp.exp(batch["mask"]) + batch["x"], batch)
    assert (found.operation, found.path) == ("argument", "batch['x']")


def test_static_and_keyword_arguments_keys_and_donation():
    def noisy(x, n, *, key):
        return jnp.log(x[:n] * jax.random.bernoulli(key, 1.0, (n,)))

    x, kwargs = jnp.asarray(X), {"key": jax.random.key(0)}
    step = jax.jit(noisy, static_argnums=1, donate_argnums=0)
    assert jg.find_nonfinite(noisy, x, 1, kwargs=kwargs, static_argnums=1).ok
    assert origin(step, x, 2, kwargs=kwargs).operation == "log"
    assert origin(eqx.filter_jit(noisy), x, 2, kwargs=kwargs).operation == "log"
    assert not x.is_deleted()


@both_axis_types
def test_sharded_arguments(axis_type):
    x = on(cpu_mesh(axis_type), X, "data")
    assert origin(lambda x: jnp.where(x > 0, jnp.log(x), jnp.sqrt(x)).sum(), x).operation == "sqrt"


def masked_on_the_next_device(x):
    passed = lax.ppermute(jnp.log(x), "data", [(0, 1), (1, 0)])
    return jnp.where(jnp.isfinite(passed), passed, 0) + jnp.sqrt(x)


def until_negative(x):
    return lax.while_loop(lambda s: s[0] > -1, lambda s: jnp.sqrt(s - 1) - 2, x[::-1] + 1)


@both_axis_types
@pytest.mark.parametrize(
    ("body", "operation", "turns", "shard"),
    [
        (lambda x: x + lax.psum(jnp.sqrt(x).sum(), "data"), "sqrt", (), 1),
        (masked_on_the_next_device, "sqrt", (), 1),
        (lambda x: lax.map(lambda v: 2 / v, x), "div", (1,), 0),
        (lambda x: lax.cond(x[0] > 0, jnp.exp, jnp.log, x), "log", (), 1),
        (until_negative, "sqrt", (0,), 1),
    ],
    ids=["psum", "masked", "scan", "cond", "while"],
)
def test_the_operation_inside_a_shard_map_is_named(body, operation, turns, shard, axis_type):
    mesh = cpu_mesh(axis_type, (2, 2), ("data", "model"))
    fn = jax.shard_map(body, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    found = origin(fn, on(mesh, X, "data"))
    assert (found.operation, found.turns, found.source.file) == (operation, turns, __file__)
    assert found.device == (("data", shard), ("model", 0))


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_gradient_through_a_shard_map_and_its_inputs_on_one_device(check_vma):
    @jax.shard_map(in_specs=(jax.P(), jax.P("data")), out_specs=jax.P(), check_vma=check_vma)
    def loss(w, x):
        return lax.pmean(jnp.sqrt(jnp.abs(w * x)).sum(), "data")

    with jax.set_mesh(mesh := cpu_mesh()):
        found = origin(jax.grad(loss), 1.0, on(mesh, X, "data"))
    assert (found.phase, found.device) == ("backward", (("data", 1),))
    assert [(r.type, r.max) for r in found.inputs] == [("f32[]", 0.5), ("f32[1]", 0)]


def test_the_line_inside_a_pmap():
    found = origin(jax.pmap(lambda x: jnp.sqrt(x)), X)
    assert (found.source.function, found.device[0][1]) == ("<lambda>", 2)


def test_a_replay_needs_values():
    with pytest.raises(TypeError, match=r"cannot replay a jax\.Ref"):
        jg.find_nonfinite(lambda x, ref=jax.new_ref(X): x + ref[...], X)  # noqa: B008
    with pytest.raises(TypeError, match="x has none"):
        jg.find_nonfinite(lambda x: x, jax.ShapeDtypeStruct((2,), jnp.float32))


def test_a_value_is_followed_through_the_functions_own_references():
    def fn(x):
        table = jax.new_ref(jnp.zeros(3))
        table[0] = jnp.sqrt(-x)  # It is overwritten, and so is no fault.
        jax.lax.fori_loop(0, 3, lambda i, _: table.__setitem__(i, jnp.log(x - i)), None)
        return table[:2], table[2]

    (finding,) = jg.find_nonfinite(fn, 1.5).findings
    assert (finding.operation, finding.turns, finding.results) == ("log", (2,), ("result[1]",))


def test_a_scope_named_like_a_transformation_is_no_backward_pass():
    (finding,) = jg.find_nonfinite(jax.named_scope("transpose")(jnp.log), -1.0).findings
    assert finding.phase == "forward"


@pytest.mark.parametrize(
    ("fn", "operation"),
    [
        # In each, an earlier origin lies in another row, which is dropped.
        (lambda x: (jnp.stack([1 / x, jnp.sqrt(x)]) @ jnp.ones((4, 2)))[1], "sqrt"),
        (lambda x: jnp.sort(jnp.stack([1 / x, jnp.sqrt(x)])).cumsum(1)[1], "sqrt"),
        (lambda x: (1 / x).at[jnp.array([2])].add(jnp.sqrt(x)[2])[2:], "sqrt"),
        (lambda x: jnp.take(1 / x, jnp.array([0, 9])), "gather"),
        (lambda x: (jnp.log(x > 0) + jnp.sqrt(x))[2], "sqrt"),
        (lambda x: (1e20 * x) @ (1e20 * x), "dot_general"),
        (lambda x: jnp.abs(1j / x), "div"),
        (lambda x: lax.cond(x[0] > 0, lambda: jnp.float32(jnp.nan), lambda: x[1] + 1), "constant"),
    ],
    ids=["matmul", "sort", "scatter", "gather", "log mask", "overflow", "complex", "returned"],
)
def test_entries_are_followed_one_by_one(fn, operation):
    assert origin(fn, X).operation == operation


def test_a_late_turn_is_found_among_more_turns_than_have_times():
    def fn(x):
        def inner(x):
            return lax.while_loop(lambda s: s < x, lambda s: s + 1, 0.0)

        def nested(x):
            return lax.while_loop(lambda s: s < x, lambda s: s + 1 + inner(0.0), 0.0)

        return lax.fori_loop(0, 50_000, lambda i, y: y + jnp.sqrt(nested(x) + 40_000 - i), 0.0)

    found = origin(fn, 1.0)
    assert (found.operation, found.turns) == ("sqrt", (40_002,))


def test_an_addition_to_a_reference_overflows():
    def fn(x):
        total = jax.new_ref(jnp.full(2, 3e38))
        jax.ref.addupdate(total, 1, x)
        return total[...]

    assert origin(fn, 3e38).operation == "addupdate"


def test_the_documented_imports():
    from jaxguard.recording import NonfiniteOrigin, RunKind, find_nonfinite

    (found,) = find_nonfinite(jnp.log, -1.0).findings
    assert isinstance(found, NonfiniteOrigin) and found.kind == RunKind.NONFINITE
