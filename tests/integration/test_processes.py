"""Two real processes, joined by `jax.distributed` on the loopback address."""

import contextlib
import re
import socket
import subprocess

import jax
import numpy as np
import optax
import pytest

from tests.integration.helpers import EXAMPLES, example, python

distributed = example("train_distributed")


def final_losses(printed):
    return {name: float(x) for name, x in re.findall(r"(\w+): loss \S+ -> (\S+)", printed)}


@pytest.fixture(scope="module")
def expected():
    """The final loss of plain Optax on one device, with each window as one batch."""
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(4.0, momentum=0.5))
    table = np.zeros((distributed.VOCABULARY,) * 2, np.float32)
    state, every = tx.init(table), distributed.EVERY
    for first in range(0, distributed.WINDOWS * every, every):
        parts = map(distributed.microbatch, range(first, first + every))
        batch = jax.tree.map(lambda *x: np.concatenate(x), *parts)
        updates, state = tx.update(jax.jit(jax.grad(distributed.mean_loss))(table, batch), state)
        table = table + updates
    loss = float(distributed.mean_loss(table, distributed.microbatch(first + every)))
    # A GPU multiplies float32 matrices with fewer bits.
    tolerance = 1e-5 if jax.default_backend() == "cpu" else 1e-2
    return pytest.approx({"jit": loss, "shard_map": loss}, rel=tolerance)


def test_one_process(expected, capsys):
    distributed.main([])
    assert final_losses(capsys.readouterr().out) == expected


def test_two_processes_with_uneven_tokens_match_one(expected):
    assert [part.sum() for part in np.split(distributed.microbatch(0)["mask"], 2)] == [36, 100]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = EXAMPLES / "train_distributed.py", "--coordinator", address, "--processes", 2
    with contextlib.ExitStack() as stack:
        processes = []
        for index in range(2):
            process = subprocess.Popen(
                **python(*command, "--index", index), stdout=subprocess.PIPE, text=True
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        printed = [process.communicate(timeout=180)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    assert list(map(final_losses, printed)) == [expected, expected]
