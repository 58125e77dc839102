"""Collectives and host callbacks."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, strategies as st
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, AxisType, PartitionSpec as P

import jaxguard as jg
from jaxguard.costs._groups import mesh_axes, parse_groups
from tests.costs.helpers import MIB, array, code, mesh, train_arguments, train_step


def test_written_collectives_have_their_kind_axes_bytes_and_line(on):
    def exchange(x):
        summed = jax.lax.psum(x, "model")
        gathered = jax.lax.all_gather(summed, "data", tiled=True)
        scattered = jax.lax.psum_scatter(jnp.sin(gathered), "data", tiled=True)
        swapped = jax.lax.all_to_all(scattered, ("data", "model"), 0, 1, tiled=True)
        return jax.lax.ppermute(swapped, "model", [(0, 1), (1, 0)])

    both = P("data", "model")
    step = jax.shard_map(exchange, in_specs=both, out_specs=both, check_vma=False)
    result = jg.cost(step, array(256, 128, on=mesh(data=4, model=2), spec=both), on=on)
    shard = 64 * 64 * 4
    assert {(c.kind, c.axes, c.bytes, c.count, code(c).split()[0]) for c in result.collectives} == {
        ("all-reduce", ("model",), shard, 1, "summed"),
        ("all-gather", ("data",), 4 * shard, 1, "gathered"),
        ("reduce-scatter", ("data",), 4 * shard, 1, "scattered"),
        ("all-to-all", ("data", "model"), shard, 1, "swapped"),
        ("collective-permute", ("model",), shard, 1, "return"),
    }


def test_each_gradient_that_the_compiler_reduces_is_at_its_own_line(on):
    result = jg.cost(train_step, *train_arguments(mesh(data=8)), on=on)
    large = {(c.kind, c.axes, c.bytes // MIB, code(c)) for c in result.collectives}
    assert large == {
        ("all-reduce", ("data",), 2, 'hidden = jnp.tanh(x @ params["first"])'),
        ("all-reduce", ("data",), 2, 'return jnp.mean((hidden @ params["second"]) ** 2)'),
    }


def test_nested_loops_multiply_and_an_open_one_says_so(on):
    def normalise(_, x):
        return x / jnp.sum(x)

    def step(x):
        x = jax.lax.fori_loop(0, 3, lambda _, x: jax.lax.fori_loop(0, 7, normalise, x), x)
        return jax.lax.while_loop(lambda x: x.max() < 5, lambda x: x * 2, x)

    result = jg.cost(step, array(4096, on=mesh(data=4), spec=["data"]), on=on)
    counts = {c.source.function: (c.count, c.is_count_exact) for c in result.collectives}
    assert counts == {"normalise": (21, True), "<lambda>": (1, False)}


def test_a_weight_that_a_scan_gathers_is_named_with_the_line_that_needs_it(on):
    def layer(x, w):
        return jax.lax.with_sharding_constraint(jnp.tanh(x @ w), P("data")), None

    def step(weights, x):
        return jax.lax.scan(layer, x, weights)[0]

    devices = mesh(data=4)
    weights = array(6, 128, 128, on=devices, spec=[None, "data"])
    result = jg.cost(step, weights, array(8192, 128, on=devices, spec=["data"]), on=on)
    (gather,) = result.collectives
    assert (gather.kind, gather.path, gather.source.function) == ("all-gather", "weights", "layer")
    assert (gather.bytes, gather.count) == (128 * 128 * 4, 6)


def test_a_custom_partitioning_is_honoured(on):
    @custom_partitioning
    def kernel(x):
        return jnp.sin(x)

    def partition(mesh, arguments, result):
        return mesh, jnp.sin, result.sharding, (arguments[0].sharding,)

    kernel.def_partition(partition=partition, sharding_rule="i j -> i j")
    result = jg.cost(kernel, array(512, 512, on=mesh(data=4), spec=["data"]), on=on)
    assert (result.device_count, result.collectives) == (4, ())


def test_explicit_axes(on):
    x = array(64, 64, on=AbstractMesh((2, 8), ("a", "b"), (AxisType.Explicit,) * 2), spec=["b"])
    (gather,) = jg.cost(lambda x: jax.reshard(x, P()), x, on=on).collectives
    assert (gather.kind, gather.axes, gather.bytes) == ("all-gather", ("b",), 64 * 64 * 4)


@pytest.mark.parametrize("devices", [None, mesh(data=8)], ids=["one device", "abstract mesh"])
def test_callbacks_are_listed_and_never_called(on, devices):
    def body(x, _):
        jax.debug.callback(pytest.fail, x[0])
        return x * 2, None

    def step(x):
        x, _ = jax.lax.scan(body, x, length=5)
        return jax.lax.cond(x[0] > 0, lambda: jax.pure_callback(pytest.fail, x, x), lambda: x)

    result = jg.cost(step, array(64, on=devices, spec=["data"]), on=on)
    assert [(c.kind, c.bytes, c.count, c.in_conditional) for c in result.callbacks] == [
        ("debug_callback", 4, 5, False),
        ("pure_callback", 2 * 64 * 4, 1, True),
    ]
    assert code(result.callbacks[0]) == "jax.debug.callback(pytest.fail, x[0])"


def test_an_ordered_callback_does_not_shift_the_names(on):
    def step(x):
        jax.debug.print("{}", x[0], ordered=True)
        return jnp.outer(x, x)

    sizes = {use.path: use.bytes for use in jg.cost(step, array(64), on=on).memory}
    assert (sizes["x"], sizes["result"]) == (64 * 4, 64 * 64 * 4)


def test_a_guarded_step_compiles_with_its_default_settings(on):
    tx, params = jg.guard(optax.adam(1e-3)), {"w": array(512, 512)}

    def step(params, state, x):
        grads = jax.grad(lambda params: jnp.sum(jnp.tanh(x @ params["w"])))(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    groups = jg.cost(step, params, jax.eval_shape(tx.init, params), array(8, 512), on=on).groups
    assert (groups["parameters"], groups["optimizer state"] // MIB) == (MIB, 2)


@given(st.lists(st.integers(2, 4), min_size=1, max_size=3), st.data())
def test_the_three_spellings_of_groups_agree_with_the_mesh(sizes, data):
    names = "abc"[: len(sizes)]
    chosen = data.draw(st.lists(st.sampled_from(names), min_size=1, unique=True).map(sorted))
    groups = {}
    for device, place in enumerate(itertools.product(*map(range, sizes))):
        fixed = tuple(at for name, at in zip(names, place, strict=True) if name not in chosen)
        groups.setdefault(fixed, []).append(device)
    expected = list(groups.values())
    order = sorted(range(len(sizes)), key=lambda axis: names[axis] in chosen)
    axes = ",".join(f"'{name}'={size}" for name, size in zip(names, sizes, strict=True))
    for text in (
        str(expected).replace("[", "{").replace("]", "}").replace(" ", ""),
        f"{list(np.shape(expected))}<={sizes}T({str(order)[1:-1]})".replace(" ", ""),
        f"mesh[{axes}] {{{','.join(map(repr, chosen))}}}",
    ):
        found = parse_groups(text, int(np.prod(sizes)))
        assert found.tolist() == expected
        assert mesh_axes(found, [dict(zip(names, sizes, strict=True))]) == tuple(chosen)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mesh['a'=4] {'a':(1)2}", [[0, 2], [1, 3]]),
        ("mesh['a'=4] {'a':(2)2}", [[0, 1], [2, 3]]),
        ("mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0)) {'b'}", [[0, 2], [1, 3]]),
        ("mesh['a'=2,'b'=2], device_ids=(3,0,1,2) {'b'}", [[3, 0], [1, 2]]),
        ("{}", [[0, 1, 2, 3]]),
    ],
)
def test_parts_of_axes_and_orders_of_devices(text, expected):
    assert parse_groups(text, 4).tolist() == expected
