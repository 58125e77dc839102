"""`jaxguard run --cost`."""

import json
import subprocess
import sys

SCRIPT = """
import functools, os, signal
import jax, jax.numpy as jnp

@functools.partial(jax.jit, static_argnums=2)
def step(state, x, number):
    return {"w": state["w"] + x.mean()}

@jax.jit
def pairwise(x):
    return jnp.sort(x[:, None] - x)[:, 1]

state = {"w": jnp.zeros((512, 512))}
for number in range(2):
    state = step(state, jnp.ones(8), number)
    print("stepped")
"""
# The last call would take a terabyte, so a hook on the compile stands in for the kernel's kill.
KILLED = """
x = jnp.ones(2**19)
def kill(event, seconds, **_):
    if event.endswith("backend_compile_duration"):
        os.kill(os.getpid(), signal.SIGKILL)
jax.monitoring.register_event_duration_secs_listener(kill)
pairwise(x)
"""


def run(tmp_path, text, *options):
    (tmp_path / "train.py").write_text(text)
    command = [sys.executable, "-m", "jaxguard", "run", *options, str(tmp_path / "train.py")]
    return subprocess.run(command, capture_output=True, text=True)


def test_each_step_is_reported_once_before_it_runs_even_if_it_is_then_killed(tmp_path):
    done = run(tmp_path, SCRIPT + KILLED, "--cost")
    lines = [
        line for line in done.stdout.splitlines() if "on cpu needs" in line or line == "stepped"
    ]
    assert [line.split()[0] for line in lines] == ["step", "stepped", "stepped", "pairwise"]
    assert "error[does_not_fit]" in done.stdout
    assert "train.py:11  return jnp.sort" in done.stdout
    assert done.returncode == -9


def test_json_has_the_costs_on_a_card(tmp_path, cuda_plugin):
    done = run(tmp_path, SCRIPT, "--json", "--on", "h100")
    report = json.loads(done.stdout)
    (cost,) = report["costs"]
    assert (cost["name"], cost["on"], cost["fits"]) == ("step", "h100", True)
    assert {use["path"] for use in cost["memory"][:2]} == {"state['w']", "result['w']"}
    assert "undonated_state" in [finding["kind"] for finding in report["findings"]]
    assert done.returncode == 0


def test_an_unknown_card_is_named_once_and_the_script_still_runs(tmp_path):
    done = run(tmp_path, SCRIPT, "--cost", "--on", "h10")
    assert (done.stderr.count("Did you mean 'h100'?"), done.stdout.count("stepped")) == (1, 2)
    assert done.returncode == 2
