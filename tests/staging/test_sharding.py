import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxguard as jg

BATCH = {"x": np.arange(32.0).reshape(8, 4), "y": np.arange(8, dtype=">i8"), "step": 3}
SPECS = {"x": jax.P("data", "model"), "y": jax.P("data"), "step": jax.P()}

ONE_PROCESS = """
import sys
import jax, numpy as np, jaxguard as jg

rank = int(sys.argv[2])
jax.distributed.initialize(sys.argv[1], 2, rank, coordinator_bind_address=sys.argv[1])
for axes in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
    mesh = jax.make_mesh((4,), ("data",), (axes,))
    split, replicated = (jax.NamedSharding(mesh, spec) for spec in (jax.P("data"), jax.P()))
    shardings = {"ids": split, "step": replicated}
    whole = np.arange(1 << 16)
    mine = {"ids": np.split(whole.copy(), 2)[rank], "step": 7}
    batches = jg.stage(mine, shardings), *jg.prefetch([mine, jg.stage(mine)], shardings)
    mine["ids"][:] = -1
    for batch in batches:
        assert batch["ids"].shape == whole.shape and batch["step"].shape == ()
        for shard in batch["ids"].addressable_shards:
            np.testing.assert_array_equal(shard.data, whole[shard.index])
    print(batch["ids"].shape[0], batch["step"].addressable_data(0))
"""


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    axes = (request.param,) * 2
    return jax.make_mesh((2, 2), ("data", "model"), axes, devices=jax.devices("cpu"))


def test_each_leaf_gets_its_sharding(mesh):
    shardings = {name: jax.NamedSharding(mesh, spec) for name, spec in SPECS.items()}
    with jax.set_mesh(mesh):
        batches = jg.stage(BATCH, SPECS), *jg.prefetch([BATCH], SPECS)
    for batch in jg.stage(BATCH, shardings), *batches:
        assert {name: leaf.sharding for name, leaf in batch.items()} == shardings
        jax.tree.map(np.testing.assert_array_equal, batch, BATCH)


def test_shards_share_no_memory_with_the_loader(mesh):
    buffer = np.ones((8, 1 << 12), "f4")
    staged = jg.stage(buffer, jax.NamedSharding(mesh, jax.P("data")))
    buffer[:] = 0
    assert np.asarray(staged).all()


@pytest.mark.parametrize("leaf", [np.ones(3), 1.0])
def test_a_leaf_that_does_not_divide_is_named(mesh, leaf):
    with pytest.raises(jg.DecodeError, match="does not fit its sharding") as raised:
        jg.stage({"a": np.ones(4), "b": leaf}, jax.NamedSharding(mesh, jax.P("data")))
    assert (raised.value.kind, raised.value.path) == ("sample_type_mismatch", "batch['b']")


def test_each_process_stages_its_own_part():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, "-c", ONE_PROCESS, address]
    processes = [
        subprocess.Popen([*command, rank], env=environment, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [output.count("65536 7\n") for output in outputs] == [2, 2]
