"""Compiling for cards that are not there, and counting what the program would do."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec as P

from jaxguard import costs

N = 1 << 20


def compiled(fn, mesh, *shapes, spec=()):
    sharding = NamedSharding(mesh, P(*spec))
    args = [jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding) for shape in shapes]
    return jax.jit(fn).lower(*args).compile()


def test_a_fused_kernel_reads_each_operand_once(h100s):
    program = compiled(lambda x, y: jnp.tanh(x) * y + x, h100s(), (N,), (N,))
    assert costs.count_work(program) == costs.Work(kernels=1, bytes=3 * 4 * N)


def test_either_branch_of_a_conditional_can_be_counted(h100s):
    def step(flag, x, y):
        return jax.lax.cond(flag > 0, lambda: x[::-1] + y, lambda: jnp.cos(x))

    program = compiled(step, h100s(), (), (N,), (N,))
    dearest, cheapest = costs.count_work(program), costs.count_work(program, "cheapest")
    assert dearest.conditionals == cheapest.conditionals == 1
    assert (dearest.bytes // (4 * N), cheapest.bytes // (4 * N)) == (3, 2)


def test_loops_multiply(h100s):
    def moved(trips):
        def step(x):
            return jax.lax.fori_loop(0, trips, lambda _, x: jnp.sin(x), x)

        return costs.count_work(compiled(step, h100s(), (N,))).bytes

    assert (moved(30) - moved(10)) // (4 * N) == 20 * 2


def test_collectives_say_what_is_around_them(h100s):
    def step(x):
        x = jax.lax.fori_loop(0, 5, lambda _, x: x / x.sum(), x)
        return jax.lax.cond(x.max() > 0, lambda: x - x.min(), lambda: x)

    found = costs.list_collectives(compiled(step, h100s(8), (N,), spec=["data"]))
    reductions = [c for c in found if c.kind == "all-reduce"]
    assert {(c.bytes, c.count, c.in_loop, c.in_conditional) for c in reductions} == {
        (4, 5, True, False),
        (4, 1, False, False),
        (4, 1, False, True),
    }


def test_a_process_that_runs_on_the_cpu_compiles_for_a_card_in_silence(cuda_plugin):
    script = """
import jax, jaxguard as jg
before = jax.numpy.ones(3).sum()
on_card = jax.NamedSharding(jg.costs.described_mesh("h100", 2), jax.P())
x = jax.ShapeDtypeStruct((8,), "float32", sharding=on_card)
print(jg.costs.count_work(jax.jit(jax.numpy.exp).lower(x).compile()).kernels, before + 1)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("1 4.0\n", "")


@pytest.mark.parametrize(
    ("card", "message"), [("h10", "Did you mean 'h100'"), (80, "a name or a jaxguard.Card")]
)
def test_an_unknown_card_is_refused(card, message):
    with pytest.raises((ValueError, TypeError), match=message):
        costs.described_mesh(card)
