import pickle

import jax
import jax.numpy as jnp
import pytest

import jaxguard as jg


def model(params, x, length):
    hidden = jg.observe(x.reshape(x.shape[0], 2, -1), "heads")
    padded = jg.bounded(hidden @ params["w"], length)
    return {"padded": padded, "total": padded[0].sum().astype("bfloat16")}


LINE = model.__code__.co_firstlineno


@pytest.fixture(scope="module")
def table():
    return jg.infer_shapes(model, {"w": jg.spec("k ?")}, jg.spec("time d"), 3)


def failure(query, key):
    with pytest.raises(jg.ShapeGuardError) as caught:
        query(key)
    return pickle.loads(pickle.dumps(caught.value))


def test_it_prints_keys_types_guards_and_lines(table):
    assert table.format(local_values=False).splitlines() == [
        "key               type                        source",
        "params['w']       f32[floordiv(d, 2),?]",
        "x                 f32[time,d]",
        "length            i32[]",
        f"heads             f32[time,2,floordiv(d, 2)]  test_table.py:{LINE + 1} in model",
        f"result['padded']  f32[<=time,2,?]             test_table.py:{LINE + 2} in model",
        f"result['total']   bf16[]                      test_table.py:{LINE + 3} in model",
        "",
        "guard         needed at",
        f"d % 2 == 0    test_table.py:{LINE + 1} in model",
        f"k == d//2     test_table.py:{LINE + 2} in model",
    ]
    assert "3 (reshape)" in str(table) and "&lt;=time" in table._repr_html_()


def test_sizes_compare_with_those_of_specs(table):
    assert table.shape("x") == jg.spec("time d").shape
    assert table.metadata("result['total']").dtype == jnp.bfloat16


def test_local_ids_number_the_inputs_and_then_every_value():
    inner = jax.jit(lambda x: jnp.sin(x).sum(0))
    table = jg.infer_shapes(lambda x: inner(x.T), jg.spec("m n"))
    assert [str(table.metadata(i)) for i in table.local_ids] == [
        *("f32[m,n]", "f32[n,m]", "f32[m]", "f32[n,m]", "f32[m]")
    ]


def test_a_repeated_name_is_numbered_and_a_constant_result_has_an_entry():
    table = jg.infer_shapes(lambda x: (jg.observe(jg.observe(x, "h").T, "h"), 1.0), jg.spec("2 3"))
    assert [table.shape(key) for key in ("h", "h#2", "result[1]")] == [(2, 3), (3, 2), ()]


def test_queries_fail_in_order_and_leave_the_table_as_it_was():
    table = jg.ShapeTable()
    table.insert(("cache", 0), jg.spec("<=8 4"))
    before = repr(table)
    error = failure(table.shape, 99)
    assert (error.kind, error.local_id) == ("local_without_attached_graph", 99)
    error = failure(table.shape, "other")
    assert (error.kind, error.key) == ("missing_metadata", "other")
    error = failure(table.shape, ("cache", 0))
    assert (error.kind, error.key) == ("non_exact_shape", ("cache", 0))
    assert (
        table.get_shape(99) is table.get_metadata("other") is table.get_shape(("cache", 0)) is None
    )
    assert table.get_metadata(("cache", 0)) == jg.spec("<=8 4")
    assert repr(table) == before

    table.attach(jax.make_jaxpr(lambda x: (jax.lax.create_token(), jnp.unique(x, size=2)))(1.0))
    for local_id in (-1, len(table.local_ids)):
        error = failure(table.shape, local_id)
        assert (error.kind, error.local_id) == ("local_out_of_bounds", local_id)
    assert table.shape(0) == ()
    error = failure(table.shape, 1)
    assert (error.kind, error.key) == ("missing_metadata", 1)
    assert failure(table.shape, table.local_ids[-1]).kind == "non_exact_shape"
    assert table.keys() == [("cache", 0)]


def test_a_query_that_fails_in_a_derivative_rule_is_an_ad_rule_error():
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: jg.ShapeTable().shape(0))
    with pytest.raises(jg.ADRuleError) as caught:
        jax.grad(identity)(1.0)
    assert caught.value.__cause__.kind == "local_without_attached_graph"


def test_bad_arguments():
    table = jg.ShapeTable()
    with pytest.raises(TypeError, match="is a local id"):
        table.insert(0, jg.spec("n"))
    with pytest.raises(TypeError, match="a graph is a jaxpr, not a function"):
        table.attach(model)
    with pytest.raises(ValueError, match="of no function"):
        table.accepts(1.0)
    with pytest.raises(TypeError, match="must be the function"):
        jg.infer_shapes(jg.spec("n"), jnp.sin)
    with pytest.raises(ValueError, match="the ranges leave no size"):
        jg.infer_shapes(jnp.add, jg.spec("n", n=(5, 9)), jg.spec("n", n=(1, 2)))
