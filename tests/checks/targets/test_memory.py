"""`device_memory`, held against the compiler's peak."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxguard as jg

MIB = 2**20


def vector(size, sharding=None):
    return jax.ShapeDtypeStruct((size,), np.float32, sharding=sharding)


def pairwise(x):
    distances = jnp.sort(abs(x[:, None] - x))
    return distances[:, 1]


def test_small_arguments_can_need_more_than_a_tpu_has():
    (error,) = jg.check(pairwise, vector(2**19), target="tpu").errors
    assert (error.kind, error.limit) == ("size_limit", 231 * 10**9)
    assert error.actual == jg.cost(pairwise, vector(2**19)).peak_bytes >= 2**40
    assert error.source.line == inspect.getsourcelines(pairwise)[1] + 1


def test_an_array_that_the_compiler_never_stores_does_not_count():
    assert jg.check(lambda x: (x[:, None] - x)[3], vector(2**19), target="tpu").ok


def test_each_device_holds_only_its_shard():
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "data"), jax.P("data"))

    def errors(limit):
        target = jg.Target("board", device_memory=limit)
        return jg.check(jnp.sin, vector(MIB, rows), target=target).errors

    assert (errors(2 * MIB), errors(2 * MIB - 1)[0].actual) == ((), 2 * MIB)


def test_donation_counts_under_check_and_under_jit():
    target, x = jg.Target("board", device_memory=6 * MIB), jnp.ones(MIB)
    assert jg.check(jax.jit(jnp.sin, donate_argnums=0), x, target=target).ok
    with pytest.raises(jg.GuardError, match="the peak is 8,388,608 bytes"):
        jg.jit(lambda x: jnp.sin(x), target=target)(x)
    assert jg.jit(lambda x: jnp.sin(x), target=target, donate_argnums=0)(x).shape == (MIB,)


def test_another_platforms_compiler_only_warns_where_it_is_close():
    peak = jg.cost(pairwise, vector(1024)).peak_bytes
    target = jg.Target("small", platform="tpu", device_memory=int(0.9 * peak))
    (finding,) = jg.check(pairwise, vector(1024), target=target).findings
    assert (finding.severity, finding.notes[-1]) == (
        "warning",
        "this is the compiler's figure for cpu",
    )


def test_a_cuda_target_asks_the_gpu_compiler(cuda_plugin):
    target = jg.Target("card", platform="cuda", device_memory=3 * MIB)
    (error,) = jg.check(lambda x: jnp.outer(x, x), vector(1024), target=target).errors
    assert error.actual == jg.cost(lambda x: jnp.outer(x, x), vector(1024), on="h100").peak_bytes


def test_with_symbolic_sizes_the_arguments_must_fit_together():
    def findings(limit):
        args = jg.spec(f"batch {MIB}"), vector(MIB)
        report = jg.check(jnp.matmul, *args, target=jg.Target("board", device_memory=limit))
        return [(f.severity, f.actual) for f in report.findings]

    assert findings(7 * MIB) == [("error", 8 * MIB)]
    assert findings(9 * MIB) == [("note", None)]
