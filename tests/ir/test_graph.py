"""The graph, the solver and the evaluator, with and without JAX's upgrade flags."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxguard._core.body import Body
from jaxguard._ir.evaluator import Evaluator
from jaxguard._ir.graph import Graph
from jaxguard._ir.nodes import Phase
from jaxguard._ir.solver import Backward, Forward


@pytest.fixture(params=["", "jax_scan3", "jax_remat3 jax_custom_vjp3 jax_custom_jvp3"])
def flags(request):
    before = {name: on for name, on in jax.config.values.items() if name in request.param.split()}
    for name in before:
        jax.config.update(name, True)
    yield request.param
    for name, on in before.items():
        jax.config.update(name, on)


def graph_of(fn, *args, **options):
    return Graph(Body.of(jax.make_jaxpr(lambda *xs: fn(*xs))(*args)), **options)


class Reads(Forward):
    """Which inputs each value depends on."""

    def primitive(self, operation, operands):
        return [frozenset().union(*operands)] * len(operation.results)

    def join(self, first, second):
        return first | second


class Feeds(Backward):
    """Which outputs depend on each value."""

    def primitive(self, operation, results):
        return [(x, frozenset().union(*filter(None, results))) for x in operation.inputs]

    def join(self, first, second):
        return first | second


def dependence(graph):
    """The inputs of each output, on which both directions and both ways of asking must agree."""
    inputs = [frozenset([i]) for i in range(len(graph.inputs))]
    forward = Reads().run(graph, inputs)
    lazy = Reads(dict(zip(graph.inputs, inputs, strict=True)))
    assert [lazy[value] for value in graph.outputs] == forward
    for output, expected in zip(graph.outputs, forward, strict=True):
        feeds = Feeds().solve({output: frozenset([0])})
        assert {i for i, value in enumerate(graph.inputs) if value in feeds} == expected
    return forward


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (doubled(x), None), lambda _, g: (2 * g,))


def all_control_flow(a, b, c, xs):
    def shift(carry, x):
        return (carry[1], carry[2], jax.nn.relu(x * a)), carry[0]

    (first, _, _), _ = lax.scan(shift, (jnp.float32(0),) * 3, xs)
    looped = lax.while_loop(lambda v: v < c, lambda v: jax.checkpoint(jnp.add)(v, b), 0.0)
    return first, looped, lax.cond(a > 0, lambda: doubled(b), lambda: jnp.float32(9))


@pytest.mark.parametrize("verbatim", [False, True])
def test_facts_reach_a_fixed_point_with_control_dependence(flags, verbatim):
    graph = graph_of(all_control_flow, 1.0, 1.0, 1.0, jnp.ones(5), verbatim=verbatim)
    assert dependence(graph) == [{0, 3}, {1, 2}, {0, 1}]
    assert ("call" in graph.ops) == verbatim


def test_a_loop_that_may_not_run_gives_its_initial_value():
    graph = graph_of(lambda a, b, n: lax.fori_loop(0, n, lambda *_: b, a), 1.0, 1.0, 3)
    assert dependence(graph) == [{0, 1, 2}]


def test_a_reference_gives_what_was_last_written_to_it():
    def fn(a, b, c, xs):
        cell, rows = jax.new_ref(a), jax.new_ref(xs)
        early = cell[...]
        cell[...] = b
        replaced = cell[...]
        lax.cond(c > 0, lambda: jax.ref.addupdate(cell, ..., 1.0), lambda: None)
        lax.scan(lambda _, row: (None, jax.ref.set(row, ..., a)), None, rows)
        return early, replaced, cell[...], rows[...]

    one = jnp.float32(1)
    assert dependence(graph_of(fn, one, one, one, jnp.ones(3))) == [{0}, {1}, {1, 2}, {0}]


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: lambda x, y: lax.cond(True, f, f, x, y)])
def test_shared_bodies_are_summarised_however_deep_they_nest(wrap, monkeypatch):
    monkeypatch.setattr("jaxguard._ir.graph._MOST_REPEATED", 500)

    def twice(inner):
        return jax.jit(wrap(lambda x, y: inner(*inner(x, y))))

    fn = jax.jit(lambda x, y: (jnp.sin(x), x + y))
    for _ in range(24):
        fn = twice(fn)
    graph = graph_of(fn, 1.0, 1.0)
    assert "call" in graph.ops
    assert dependence(graph) == [{0}, {0, 1}]


@pytest.mark.parametrize("scope", ["layer", "transpose", "jvp", "rematted_computation", "vmap"])
def test_phases_come_from_transformations_and_not_from_names(scope, flags):
    def step(x):
        def loss(x):
            with jax.named_scope(scope):
                return jnp.tan(jax.checkpoint(lambda x: jnp.sin(jnp.sin(x)))(x))

        with jax.named_scope(scope):
            return jnp.exp(jax.jit(jax.grad(loss))(x))

    graph = graph_of(step, 1.0)

    def phases(name):
        return {value.phase for value in graph.values(name)}

    assert phases("exp") == {Phase.PLAIN}
    assert phases("tan") == {Phase.FORWARD}
    assert phases("sin") == {Phase.FORWARD, Phase.RECOMPUTED}
    assert Phase.BACKWARD in phases("mul")
    assert not any(value.is_mapped for value in graph.values(*graph.ops))


def test_it_knows_what_is_dead_and_how_often_loops_run(flags):
    def fn(x):
        jnp.sin(x)
        lax.cond(jnp.cos(x) > 0, lambda: jax.debug.print("{}", jnp.tan(x)), lambda: None)
        kept, _ = lax.scan(lambda c, _: ((jnp.exp(c[0]), jnp.log(c[1])), None), (x, x), length=7)[0]
        return lax.while_loop(lambda c: c[0] < 10, lambda c: (c[0] + 3, c[1] * 2), (0, kept))[1]

    graph = graph_of(fn, jnp.float32(1))
    names = "sin", "cos", "tan", "exp", "log", "lt"
    assert [name for name in names if not graph.values(name)[0].is_live] == ["sin", "log"]
    assert graph.named("debug_print", "debug_callback")[0].is_live
    assert [scope.trips for scope in graph.scopes if scope.is_loop] == [7, 4]


def test_an_evaluator_gives_the_same_results_and_its_hooks_compile(flags):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])

    def fn(xs):
        total = jax.shard_map(
            lambda x: lax.psum(x, "data"), mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P()
        )(xs)
        halved = jax.vmap(lambda x: lax.while_loop(lambda v: v > 1, lambda v: v / 2, x))(xs)
        chosen = lax.platform_dependent(xs, tpu=jnp.cos, default=jnp.sin)
        return *all_control_flow(xs[0], xs[1], xs[3], xs), total, halved, chosen

    class WithoutSine(Evaluator):
        def primitive(self, eqn, operands):
            return operands if eqn.primitive.name == "sin" else super().primitive(eqn, operands)

    xs = jnp.arange(1.0, 5.0)
    body = Body.of(jax.make_jaxpr(fn)(xs))
    *expected, _ = fn(xs)  # Under `jax_scan3`, jit drops a scan that only has a carry.
    found = jax.jit(lambda xs: WithoutSine().run(body, [xs]))(xs)
    jax.tree.map(np.testing.assert_array_equal, found, [*expected, xs])
