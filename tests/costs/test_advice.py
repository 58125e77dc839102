"""Each note names its bytes, and its remedy removes both the note and the bytes."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec as P

import jaxguard as jg
from tests.costs.helpers import (
    MIB,
    array,
    code,
    mesh,
    mlp_loss,
    notes,
    train_arguments,
    train_step,
)

donating = functools.partial(jax.jit, donate_argnums=(0, 1))


def keeping_shardings(args):
    shardings = jax.tree.map(lambda x: x.sharding, args[:2])
    return donating(train_step, out_shardings=(*shardings, None))


def test_state_that_is_not_donated(on):
    args = train_arguments()
    before, after = jg.cost(train_step, *args, on=on), jg.cost(donating(train_step), *args, on=on)
    note = notes(before)["undonated_state"]
    assert (
        note.message
        == "12.0 MiB of state is held twice, because it is not donated: params, opt_state"
    )
    assert (note.severity, note.bytes // MIB, after.findings) == ("note", 12, ())
    assert before.peak_bytes - after.peak_bytes > note.bytes / 2


def test_neither_a_gradient_nor_any_result_of_the_same_shape_is_state():
    assert jg.cost(jnp.sin, array(MIB)).findings == ()
    params, _, x = train_arguments()
    for gradients, args in [(jax.grad(mlp_loss), (params, x)), (accumulating, microbatches(None))]:
        result = jg.cost(gradients, *args)
        assert (result.findings, result.groups["parameters"]) == ((), 4 * MIB)


@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_state_that_comes_back_with_another_sharding(on):
    devices = mesh(data=4)
    state = {"w": array(4096, 256, on=devices, spec=["data"])}

    def kinds(spec):
        step = jax.jit(
            lambda state: optax.tree.scale(2, state),
            donate_argnums=0,
            out_shardings=NamedSharding(devices, spec),
        )
        return notes(jg.cost(step, state, on=on))

    assert "another sharding" in kinds(P())["undonated_state"].message
    assert kinds(P("data")) == {}


def test_replicated_optimizer_state(on):
    def cost(state_spec):
        args = train_arguments(mesh(data=8), (), state_spec)
        return jg.cost(keeping_shardings(args), *args, on=on)

    before, after = cost(()), cost(["data"])
    note = before.findings[0]
    assert note.message == "8.00 MiB of the optimizer state in opt_state is replicated on 8 devices"
    assert before.groups["optimizer state"] - after.groups["optimizer state"] == 7 * MIB
    assert (note.bytes // MIB, before.peak_bytes > after.peak_bytes) == (7, True)
    assert [finding.path for finding in after.findings] == ["params['first']"]


def test_a_result_that_is_replicated(on):
    devices = mesh(data=8)

    def cost(**options):
        table = jax.jit(lambda x: jnp.outer(x, x), **options)
        return jg.cost(table, array(2048, on=devices), on=on)

    before, after = cost(), cost(out_shardings=NamedSharding(devices, P("data")))
    (note,) = before.findings
    assert (note.kind, note.path, note.bytes) == ("replicated_array", "result", 14 * MIB)
    assert before.peak_bytes - after.peak_bytes == pytest.approx(note.bytes, rel=0.01)
    assert after.findings == ()


def test_a_fully_sharded_step_gets_no_advice(on):
    def layer(x, w):
        return jax.lax.with_sharding_constraint(jnp.tanh(x @ w), P("data")), None

    def step(weights, x):
        grads = jax.grad(lambda weights: jax.lax.scan(layer, x, weights)[0].sum())(weights)
        return weights - grads

    devices = mesh(data=8)
    weights = array(12, 1024, 1024, on=devices, spec=[None, "data"])
    step = jax.jit(step, donate_argnums=0, out_shardings=weights.sharding)
    result = jg.cost(step, weights, array(4096, 1024, on=devices, spec=["data"]), on=on)
    assert "all-gather" in {each.kind for each in result.collectives}
    assert result.findings == ()


def test_a_sharded_array_that_is_gathered_whole(on):
    def pick_rows(x, rows):
        return x[rows]

    def cost(spec):
        devices = mesh(data=8)
        rows = array(2048, dtype="int32", on=devices, spec=spec[:1])
        return jg.cost(pick_rows, array(2048, 2048, on=devices, spec=spec), rows, on=on)

    before, after = cost(["data"]), cost([None, "data"])
    (note,) = before.findings
    assert note.message == "x is gathered whole, and takes 16.0 MiB on each device"
    assert (note.bytes, code(note), after.findings) == (14 * MIB, "return x[rows]", ())
    assert before.peak_bytes - after.peak_bytes >= note.bytes


def test_activations_that_the_compiler_shards_like_the_weights(on):
    devices = mesh(data=8)
    params = {"embedding": array(2048, 256, on=devices, spec=[None, "data"])}
    tokens = array(64, 128, dtype="int32", on=devices, spec=["data"])

    def cost(constrain):
        def loss(params, tokens):
            x = constrain(params["embedding"][tokens])
            logits = constrain(x @ params["embedding"].T)
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

        shardings = jax.tree.map(lambda x: x.sharding, params)
        return jg.cost(jax.jit(jax.grad(loss), out_shardings=shardings), params, tokens, on=on)

    before = cost(lambda x: x)
    after = cost(lambda x: jax.lax.with_sharding_constraint(x, P("data")))
    note = notes(before)["gathered_array"]
    assert "activations by example" in note.help
    assert before.peak_bytes - after.peak_bytes > note.bytes / 2
    assert after.findings == ()


def stacked_loss(weights, x):
    return jnp.mean(jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0])


def accumulating(params, batches):
    def add(total, x):
        return optax.tree.add(total, jax.grad(stacked_loss)(params, x)), None

    return jax.lax.scan(add, optax.tree.zeros_like(params), batches)[0]


def microbatches(devices):
    return array(4, 512, 512, on=devices), array(8, 64, 512, on=devices, spec=[None, "data"])


def test_gradients_that_are_reduced_on_every_microbatch(on):
    def on_each_shard(params, batches):
        return jax.lax.pmean(accumulating(params, batches), "data")

    once = jax.shard_map(
        on_each_shard, in_specs=(P(), P(None, "data")), out_specs=P(), check_vma=False
    )

    def cost(gradients):
        def step(params, batches):
            return optax.tree.sub(params, gradients(params, batches))

        return jg.cost(step, *microbatches(mesh(data=4)), on=on)

    def sent(result):
        return sum(each.bytes * each.count for each in result.collectives)

    before, after = cost(accumulating), cost(once)
    assert notes(before)["microbatch_reduction"].bytes == sent(before) - sent(after) == 28 * MIB
    assert "microbatch_reduction" not in notes(after)


def test_a_loop_of_whole_steps_needs_each_reduction(on):
    def step(params, x):
        return optax.tree.sub(params, jax.grad(stacked_loss)(params, x)), None

    def steps(params, batches):
        return jax.lax.scan(step, params, batches)[0]

    result = jg.cost(steps, *microbatches(mesh(data=4)), on=on)
    assert max(each.count for each in result.collectives) == 8 * 4
    assert "microbatch_reduction" not in notes(result)


def attend(queries, x):
    weights = jax.nn.softmax(queries @ x.T)
    return weights @ x


def attention_cost(attention, layers, on, scanned=True):
    def loss(weights, x):
        if scanned:
            return jax.lax.scan(lambda x, w: (attention(x @ w, x), None), x, weights)[0].sum()
        return functools.reduce(lambda x, w: attention(x @ w, x), weights, x).sum()

    return jg.cost(jax.grad(loss), array(layers, 16, 16), array(1024, 16), on=on)


@pytest.mark.parametrize("scanned", [True, False])
def test_attention_scores_that_are_kept(on, scanned):
    before = attention_cost(attend, 6, on, scanned)
    needs_a_scan = on == "cpu" and not scanned
    after = attention_cost(jax.checkpoint(attend), 6, on, scanned or needs_a_scan)
    note = notes(before)["kept_attention"]
    assert code(note) == "weights = jax.nn.softmax(queries @ x.T)"
    assert ("jax.lax.scan" if needs_a_scan else "whole layer") in note.help
    assert note.bytes >= 5 * 4 * MIB
    assert before.peak_bytes - after.peak_bytes > note.bytes / 2
    assert after.findings == ()


def test_one_layer_of_attention_is_taken_in_blocks(on):
    def in_blocks(queries, x):
        block = jax.checkpoint(lambda queries: attend(queries, x))
        return jax.lax.map(block, queries.reshape(8, -1, 16)).reshape(x.shape)

    before, after = (attention_cost(each, 1, on, scanned=False) for each in (attend, in_blocks))
    assert "in blocks" in notes(before)["kept_attention"].help
    assert (after.peak_bytes < before.peak_bytes / 3, after.findings) == (True, ())


def test_the_softmax_of_a_loss_is_no_attention():
    def loss(w, x):
        return jnp.sum(jax.nn.softmax(x @ w) ** 2)

    assert jg.cost(jax.grad(loss), array(16, 4096), array(1024, 16)).findings == ()


def test_a_fit_that_needs_more_than_jax_takes_by_default(cuda_plugin):
    result = jg.cost(lambda x: x[::-1], array(9 * 2**10, 2**20), on="h100")
    assert result.fits
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION above 0.92" in notes(result)["tight_fit"].help
