"""Targets that users make from data."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxguard as jg
from jaxguard.checks.targets import KINDS, Target, resolve_target

X = np.ones((2, 3), np.float32)


@jax.jit
def repeat(x):
    return lax.fori_loop(0, 2, lambda _, y: y + 1, x)


def model(x):
    y = x.astype(np.float16)
    y = jnp.sin(y * 2).astype(np.float32)
    z = jnp.exp(y[None, None]) + 1
    z = lax.concatenate([z.ravel()] * 5, 0) * 2
    return lax.cond(z[0] > 0, repeat, jnp.abs, repeat(z))


@pytest.mark.parametrize(
    ("settings", "kind", "line", "details"),
    [
        ({"forbidden_dtypes": [jnp.float16]}, "unsupported_dtype", 1, {"dtype": "float16"}),
        ({"dtypes": "float32 int32 bool"}, "unsupported_dtype", 1, {"dtype": "float16"}),
        ({"forbidden_primitives": ["sin"]}, "unsupported_primitive", 2, {"primitive": "sin"}),
        ({"max_rank": 3}, "rank_limit", 3, {"actual": 4, "limit": 3}),
        ({"max_bytes": 119}, "size_limit", 4, {"actual": 120, "limit": 119}),
        ({"max_list_length": 4}, "list_limit", 4, {"actual": 5, "primitive": "concatenate"}),
        ({"max_nesting": 1}, "nesting_limit", -3, {"actual": 2, "limit": 1}),
    ],
)
def test_each_setting_gives_one_finding_at_its_line(settings, kind, line, details):
    (finding,) = jg.check(model, X, target=Target("npu", **settings)).errors
    assert finding.kind == kind
    assert finding.kind in KINDS
    assert finding.source.line == inspect.getsourcelines(model)[1] + line
    assert {name: getattr(finding, name) for name in details} == details
    assert "npu" in finding.message


def test_limits_are_inclusive():
    target = Target("npu", max_rank=4, max_bytes=120, max_list_length=5, max_nesting=2)
    assert jg.check(model, X, target=target).ok


def test_calls_need_no_place_on_the_list_of_primitives():
    target = Target("npu", primitives={"max"})
    assert jg.check(jax.nn.relu, X, target=target).ok
    assert [f.primitive for f in jg.check(jax.nn.relu6, X, target=target).errors] == ["min"]


def test_inputs_and_constants_are_reported_where_they_are_used():
    table = np.int8([1, 2, 3])

    def fn(batch):
        x = batch["codes"].astype(np.float32)
        return x + table

    errors = jg.check(
        fn, {"codes": X.astype(np.uint8)}, target=Target("npu", dtypes="float32")
    ).errors
    first = inspect.getsourcelines(fn)[1]
    assert [(f.dtype, f.path, f.source.line - first) for f in errors] == [
        ("uint8", "batch['codes']", 1),
        ("int8", None, 2),
    ]


def test_lists_may_be_strings_or_single_items():
    primitives = "while, sort,composite pallas_call"
    target = Target(
        "npu", dtypes="int8,int32", forbidden_dtypes=jnp.float16, forbidden_primitives=primitives
    )
    assert (target.dtypes, target.forbidden_dtypes) == ({"int8", "int32"}, {"float16"})
    assert target.forbidden_primitives == {"while", "sort", "composite", "pallas_call"}


def test_export_for_another_platform():
    target = Target("serving", exportable=True, platform="tpu")
    assert not jg.check(jnp.linalg.eigvals, np.eye(2, dtype="f"), target=target).ok
    assert not jg.check(lambda x: jax.pure_callback(np.sin, x, x), X, target=target).ok
    assert jg.check(model, X, target=target).ok


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: resolve_target("TPU"), ValueError, "Did you mean 'tpu'"),
        (lambda: resolve_target("gpu"), ValueError, "Did you mean 'cuda'"),
        (lambda: resolve_target(3), TypeError, "a name or a Target"),
        (lambda: Target("npu", dtypes=["flaot32"]), TypeError, "flaot32"),
        (lambda: Target(["int8"]), TypeError, "name comes first"),
        (lambda: Target("npu", forbidden_primitives=["matmul"]), ValueError, "not a primitive"),
        (lambda: Target("npu", forbidden_primitives="while_loop"), ValueError, "not a primitive"),
        (lambda: Target("npu", max_rank=-1), ValueError, "max_rank"),
        (lambda: Target("npu", platform="metal"), ValueError, "platform must be one of"),
        (lambda: Target("npu", tosa="PRO-INT"), TypeError, "jaxguard.tosa.Target"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
