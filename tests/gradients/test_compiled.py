"""What XLA makes of the update: for this CPU, and for H100s, which need not be there."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jaxguard as jg
from benchmarks import updates
from benchmarks.bench_h100 import compiled_update
from benchmarks.compiled import (
    Compiled,
    scanned_loss,
    scanned_transformer,
    size_of,
    transformer_tree,
)
from jaxguard import costs

# Whether XLA fuses a leaf's work depends on its size, so there are some of each.
TREE = transformer_tree(1024, layers=4)
WAYS = pytest.mark.parametrize("way", [updates.by_update, updates.by_apply])


def guard(every):
    return jg.guard(updates.ADAMW, every=every, clip=1.0)


@WAYS
@pytest.mark.parametrize(("every", "most"), [(1, 0.1), (8, 0.05)])
def test_a_cpu_needs_almost_no_temporaries(way, every, most):
    shapes = [(5003, 512), (512, 2048), (512,)]
    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:1], ("data",))
    result = compiled_update(mesh, way(guard(every)), params)
    assert result.temporary_bytes <= most * 4 * size_of(params)


def test_one_step_on_a_gpu_does_what_optaxs_does_and_no_more(h100s):
    rivals = updates.optimizers(1, updates.ADAMW, unguarded=False)
    peer, *ours = (compiled_update(h100s(1), each, TREE).work for each in rivals.values())
    for work in ours:
        assert work.bytes <= 1.02 * peer.bytes and work.kernels <= 1.1 * peer.kernels
        assert work.conditionals == 0


def test_a_window_on_a_gpu_moves_no_byte_twice(h100s):
    result = compiled_update(h100s(1), updates.by_apply(guard(8)), TREE)
    assert result.window_bytes(8) <= 110 and result.work.conditionals == 1


@pytest.mark.skipif(
    jax.__version_info__ < (0, 12),
    reason="for cards that are not there, it replicates the results of every conditional",
)
def test_a_sharded_window_gathers_nothing_and_has_no_collective_in_its_branch(h100s):
    result = compiled_update(h100s(8), updates.by_apply(guard(8)), transformer_tree(1024, 1))
    collectives = costs.list_collectives(result.program)
    assert {(each.kind, each.in_conditional) for each in collectives} == {("all-reduce", False)}
    assert result.window_bytes(8) <= 112


def test_a_sharded_step_has_few_more_kernels_than_optaxs(h100s):
    peer, _, ours = updates.optimizers(1, updates.ADAMW, unguarded=False).values()
    theirs, own = (compiled_update(h100s(8), each, TREE).work.kernels for each in (peer, ours))
    assert own <= 1.4 * theirs  # JAX 0.10 makes 199 and 144.


def test_no_whole_gradient_is_stored_on_a_gpu(h100s):
    params, tx = scanned_transformer(512, layers=24, length=32), guard(8)
    loss_fn, size = functools.partial(scanned_loss, remat=True), 4 * size_of(params)
    init, update = updates.by_update(updates.ADAMW)

    def microbatched(params, state, batch):
        return update(params, state, jg.microbatched(loss_fn, size=1)(params, batch)[1])

    def temporaries(optimizer, rows):
        batch = jax.eval_shape(lambda: updates.token_batch(rows, 32))
        return Compiled.of(h100s(1), *optimizer, params, batch).temporary_bytes / size

    assert temporaries(updates.by_step(tx, loss_fn), 1) < 0.2
    assert temporaries((init, microbatched), 4) < 1.2  # Its sums are among them.
