import jax
import jax.numpy as jnp
import numpy as np

import jaxguard as jg
from jaxguard._core import markers
from jaxguard._core.source import equation_source
from jaxguard._core.tracing import trace
from jaxguard._ir.control import walk
from jaxguard._ir.graph import Graph
from jaxguard._ir.solver import Forward


class Dependencies(Forward):
    def primitive(self, operation, operands):
        return [frozenset().union(*operands)] * len(operation.results)

    def decided(self, fact, predicate):
        return fact

    def join(self, first, second):
        return first | second


def test_facts_reach_a_fixed_point_through_all_control_flow():
    def fn(a, b, c, xs):
        def shift(carry, x):
            return (carry[1], carry[2], jax.nn.relu(x * a)), carry[0]

        (first, _, _), _ = jax.lax.scan(shift, (0.0, 0.0, 0.0), xs)
        looped = jax.lax.while_loop(lambda v: v < c, lambda v: jax.checkpoint(jnp.add)(v, b), 0.0)
        return first, looped, jax.lax.cond(True, lambda: b, lambda: c + np.ones(9).sum())

    traced = trace(fn, (1.0, 1.0, 1.0, jg.spec("time")))
    facts = Dependencies().run(Graph(traced.body), [frozenset([p]) for p in traced.input_paths])
    assert facts == [{"a", "xs"}, {"b"}, {"b", "c"}]


def test_trace_names_leaves_and_keeps_the_rest_static():
    def fn(model, repeat, *, batch):
        return {"out": jnp.tile(model["act"](model["w"]), repeat), "name": batch["name"]}

    model, batch = {"w": jnp.ones(2), "act": jnp.tanh}, {"x": 1.0, "name": "train"}
    traced = trace(fn, (model, 3), {"batch": batch}, static_argnums=1)
    assert traced.input_paths == ["model['w']", "batch['x']"]
    assert traced.result_paths == ["result['out']"]
    assert str(jg.TensorMeta.of(traced.body.jaxpr.outvars[0].aval)) == "f32[6]"


def test_a_cached_library_function_is_blamed_on_each_caller():
    def first(x):
        return jnp.linalg.norm(x)

    def second(x):
        return jnp.linalg.norm(x)

    for fn in (first, second):
        equations = list(walk(jax.make_jaxpr(fn)(jnp.ones(3))))
        assert {equation_source(e, *outer).function for e, outer in equations} == {fn.__name__}


def test_markers_appear_only_for_a_listener_and_follow_gradients_and_vmap():
    @jax.jit
    def loss(x):
        return jnp.sum(markers.mark(x, markers.Named("x")) ** 2)

    def found():
        jaxpr = jax.make_jaxpr(jax.vmap(jax.grad(loss), 1))(jnp.ones((2, 3)))
        marks = [e.params for e, _ in walk(jaxpr) if e.primitive is markers.marker_p]
        return [(params["phase"], params["mapped"]) for params in marks]

    assert found() == []
    with markers.listening(markers.Named):
        assert [phase for phase, _ in found()] == ["value", "cotangent"]
        assert found()[0][1] == ((1,),)
        np.testing.assert_array_equal(jax.grad(loss)(jnp.arange(3.0)), [0, 2, 4])
    assert found() == []


def test_meta_knows_placement_only_where_jax_does():
    device = jax.devices("cpu")[1]
    placed = jg.TensorMeta.of(jax.device_put(np.ones((2, 3), "f"), device))
    assert (placed.sharding.device_set, placed.committed, placed.layout) == ({device}, True, (0, 1))
    traced = jg.TensorMeta.of(jax.make_jaxpr(jnp.sin)(1.0).out_avals[0])
    assert (traced.sharding, traced.layout, traced.weak_type) == (None, None, True)
    assert str(jg.TensorMeta.of(jax.random.key(0))) == "key<fry>[]"
