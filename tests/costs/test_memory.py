"""The peak, and what it is made of."""

import os
import subprocess
import sys
import textwrap

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st
from jax.sharding import NamedSharding, PartitionSpec as P

import jaxguard as jg
from jaxguard.costs._buffers import _FreeBytes
from tests.costs.helpers import MIB, array, code, mesh, train_arguments, train_step


def allocated(compiled):
    stats = compiled.memory_analysis()
    held = stats.argument_size_in_bytes + stats.output_size_in_bytes + stats.temp_size_in_bytes
    return held - stats.alias_size_in_bytes


@pytest.mark.parametrize("donated", [(), (0, 1)])
def test_the_peak_is_that_of_the_program_that_jit_compiles(on, donated):
    real = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    there = real if on == "cpu" else jg.costs.described_mesh(on, 4)
    step = jax.jit(train_step, donate_argnums=donated)
    expected = allocated(step.lower(*train_arguments(there, ["data"], ["data"])).compile())
    for each in (real, mesh(data=4)):
        result = jg.cost(step, *train_arguments(each, ["data"], ["data"]), on=on)
        assert result.peak_bytes == expected == sum(use.bytes for use in result.memory)
        assert result.device_count == 4


def test_arguments_are_listed_by_leaf_and_grouped_by_use(on):
    def renamed(a, b, c):
        return train_step(b, c, a)

    params, opt_state, x = train_arguments()
    result = jg.cost(renamed, x, params, opt_state, on=on)
    by_path = {use.path: (use.group, use.bytes) for use in result.memory}
    assert by_path["a"] == ("batch", 64 * 512 * 4)
    assert by_path["b['first']"] == ("parameters", 2 * MIB)
    assert by_path["c[0].nu['second']"] == ("optimizer state", 2 * MIB)
    assert by_path["result[1][0].mu['first']"] == ("results", 2 * MIB)
    assert result.groups["optimizer state"] == 8 * MIB + 4
    assert [use.bytes for use in result.memory] == sorted(u.bytes for u in result.memory)[::-1]


def test_an_unused_argument_does_not_shift_the_names():
    result = jg.cost(lambda unused, w, x: w @ x, array(9), array(64, 32), array(32))
    sizes = {use.path: use.bytes for use in result.memory}
    assert sizes == {"w": 64 * 32 * 4, "x": 32 * 4, "result": 64 * 4}


def test_what_a_scan_stacks_is_charged_to_the_line_that_computed_it(on):
    def layer(x, weights):
        wide = jnp.exp(x @ weights["up"])
        return wide @ weights["down"], None

    def loss(weights, x):
        return jax.lax.scan(layer, x, weights)[0].sum()

    weights = {"up": array(16, 32, 512), "down": array(16, 512, 32)}
    result = jg.cost(jax.grad(loss), weights, array(1024, 32), on=on)
    largest = result.memory[0]
    assert (code(largest), largest.phase) == ('wide = jnp.exp(x @ weights["up"])', "forward")
    assert largest.bytes >= 16 * 1024 * 512 * 4
    at_scan = sum(use.bytes for use in result.memory if "lax.scan" in code(use))
    alive = [use for use in result.memory if use.group != "reserved" and (use.source or use.path)]
    assert at_scan < 0.02 * result.peak_bytes
    assert sum(use.bytes for use in alive) > 0.9 * result.peak_bytes


def test_the_line_is_found_above_a_deep_library_stack(tmp_path):
    library = {"jnp": jnp}
    text = "def deep(x, n):\n    return deep(x, n - 1) if n else jnp.exp(jnp.outer(x, x))"
    exec(compile(text, str(tmp_path / "site-packages" / "layers.py"), "exec"), library)

    def step(x):
        return library["deep"](x, 30)

    assert code(jg.cost(step, array(512)).memory[0]) == 'return library["deep"](x, 30)'


def test_arrays_that_the_compiler_adds_go_to_a_line_near_them():
    def pooled(x):
        windows = (1, 2, 2, 1)
        return jnp.sum(
            jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, windows, windows, "VALID") ** 2
        )

    result = jg.cost(jax.grad(lambda x: pooled(jnp.tanh(x))), array(32, 26, 26, 32), on="cpu")
    assert (
        sum(use.bytes for use in result.memory if use.source or use.path) > 0.99 * result.peak_bytes
    )


def test_a_step_that_is_all_a_librarys_has_the_librarys_lines(tmp_path):
    file, library = str(tmp_path / "site-packages" / "trainer.py"), {}
    exec(compile("def step(x):\n    return x @ x.T", file, "exec"), library)
    result = jg.cost(library["step"], array(256, 4))
    assert result.memory[0].source == result.flops[0].source == jg.Source(file, 2, "step")


def test_64_devices_can_be_described_from_one(on):
    x = array(2**16, 2**14, on=mesh(data=16, model=4), spec=["data", "model"])
    result = jg.cost(jnp.sin, x, on=on)
    assert (result.device_count, result.peak_bytes) == (64, 2 * 2**32 // 64)


def test_a_terabyte_is_compiled_and_never_allocated(on):
    result = jg.cost(lambda x: jnp.sort(jnp.outer(x, x)).sum(0), array(2**19), on=on)
    (error,) = result.report.errors
    assert not result.fits
    assert result.peak_bytes >= 2**40
    assert (error.kind, error.bytes) == ("does_not_fit", result.peak_bytes - result.device_bytes)


def test_a_captured_array_counts(on):
    table = np.random.default_rng(0).random(2**20, dtype=np.float32)
    result = jg.cost(lambda i: jnp.asarray(table)[i], array(8, dtype="int32"), on=on)
    assert result.groups["constants"] == 4 * MIB


def test_equinox_donations_count():
    model = eqx.nn.Linear(512, 512, key=jax.random.key(0))

    def halve(model):
        return jax.tree.map(lambda x: x / 2, model)

    kept = jg.cost(eqx.filter_jit(halve), model).peak_bytes
    donated = jg.cost(eqx.filter_jit(halve, donate="all"), model).peak_bytes
    assert kept - donated == (512 * 512 + 512) * 4
    assert not model.weight.is_deleted()


def test_arguments_keep_their_names_beside_references():
    def step(unused, params, x):
        total = jax.new_ref(jnp.zeros_like(params))
        jax.vjp(lambda params: jnp.sum(x @ params), params)[1].with_refs(total)(1.0)
        counter[...] += 1
        return jax.freeze(total)

    counter = jax.new_ref(jnp.zeros(3))
    sizes = {u.path: u.bytes for u in jg.cost(step, array(5), array(64, 32), array(8, 64)).memory}
    assert (sizes["x"], sizes["result"], "unused" in sizes) == (8 * 64 * 4, 64 * 32 * 4, False)


def test_a_jits_compiler_options_count():
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
        jg.cost(jax.jit(jnp.cos, compiler_options={"no_such_option": True}), array(8))


def test_a_mesh_that_only_the_function_names(on):
    total = jax.shard_map(
        lambda x: jax.lax.psum(x, "data"), mesh=mesh(data=8), in_specs=P("data"), out_specs=P()
    )
    result = jg.cost(total, array(8, MIB), on=on)
    assert (result.device_count, result.collectives[0].bytes) == (8, 4 * MIB)


def test_what_is_offloaded_to_the_host_does_not_count(cuda_plugin):
    def peak(policy):
        layer = jax.checkpoint(lambda x, w: (jnp.sin(x @ w), None), policy=policy)
        gradient = jax.grad(lambda w, x: jax.lax.scan(layer, x, w)[0].sum())
        return jg.cost(gradient, array(64, 64, 64), array(4096, 64), on="h100").peak_bytes

    policies = jax.checkpoint_policies
    offloaded = peak(policies.offload_dot_with_no_batch_dims("device", "pinned_host"))
    assert peak(policies.dots_saveable) - offloaded > 56 * MIB


def test_a_jits_own_shardings_count():
    rows = NamedSharding(mesh(data=8), P("data"))
    result = jg.cost(jax.jit(jnp.cos, in_shardings=rows, out_shardings=rows), array(8, MIB))
    assert (result.device_count, result.peak_bytes) == (8, 8 * MIB)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_real_run_takes_the_memory_that_was_predicted():
    script = """
        import re, jax, jax.numpy as jnp, jaxguard as jg

        def resident(field):
            status = open("/proc/self/status").read()
            return int(re.search(field + r":\\s+(\\d+)", status)[1]) * 1024

        def loss(w, x):
            return jax.lax.scan(lambda x, w: (jnp.sin(x * w), None), x, w)[0].sum()

        step, shapes = jax.jit(jax.grad(loss)), [(24, 2048), (1024, 2048)]
        args = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
        predicted, compiled = jg.cost(step, *args).peak_bytes, step.lower(*args).compile()
        jnp.ones(3).block_until_ready()
        before = resident("VmRSS")
        compiled(*map(jnp.ones, shapes)).block_until_ready()
        print((resident("VmHWM") - before) / predicted)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu"}
    ran = subprocess.run(command, capture_output=True, text=True, env=on_cpu, check=True)
    assert float(ran.stdout) == pytest.approx(1, abs=0.1)


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)).map(sorted)))
def test_each_byte_of_a_block_is_claimed_once(ranges):
    free, unclaimed = _FreeBytes(40), set(range(40))
    for start, end in [*ranges, (0, 40)]:
        assert free.take(start, end) == len(unclaimed & set(range(start, end)))
        unclaimed -= set(range(start, end))
