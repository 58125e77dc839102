"""`jaxguard run` and `pytest --jaxguard`, on code that knows nothing of jaxguard."""

import json
import pickle
import signal
import subprocess
import sys
import textwrap
import threading

import jax
import pytest

from jaxguard.cli._interception import Interception
from jaxguard.cli.main import main

STEP = """
import functools, sys
import jax, jax.numpy as jnp

@functools.partial(jax.jit, static_argnums=2)
def loss(pred, y, flawed):
    return jnp.mean(((pred if flawed else pred[:, 0]) - y) ** 2)

def train(flawed):
    for size in (4, 8):
        print("loss", loss(jnp.ones((size, 1)), jnp.ones(size), flawed))
"""
ENVIRONMENT = """
import os, sys
assert "jax" not in sys.modules
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "3"
import jax
assert jax.device_count() == 3
"""


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """In this process, which the script takes over as it would its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    on_sigterm = signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def run(text, *options, args=()):
        (script := tmp_path / "train.py").write_text(STEP + textwrap.dedent(text))
        real = jax.jit
        code = main(["run", *options, str(script), *args])
        assert jax.jit is real
        return code, *capsys.readouterr()

    yield run
    signal.signal(signal.SIGTERM, on_sigterm)


def test_a_script_that_goes_on_is_told_before_it_ends(run, monkeypatch):
    monkeypatch.setattr("jaxguard.cli._early.PATIENCE", 0)
    code, out, err = run("""
        import threading
        train(True)
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):
                thread.join()
        print("the end", file=sys.stderr)
    """)
    assert code == 1 and out.count("warning[outer_broadcast]") == 1
    assert err.count("warning[outer_broadcast]") == 1 and err.endswith("1 warning\nthe end\n")


def test_a_script_that_ends_soon_gets_only_its_report(run):
    _, out, err = run("train(True)")
    assert "warning[outer_broadcast]" in out and err == ""
    assert not any(isinstance(thread, threading.Timer) for thread in threading.enumerate())


def test_one_report_follows_the_scripts_output(run):
    code, out, _ = run("train(sys.argv[1:] == ['--json', 'x'])", args=["--json", "x"])
    assert code == 1 and out.startswith("loss 0.0\nloss 0.0\nwarning[outer_broadcast]")
    assert "train.py:7 in loss" in out and out.endswith("1 warning\n")
    assert run("train(False)")[:2] == (0, "loss 0.0\nloss 0.0\nno findings\n")


def test_kinds_are_ignored_by_option_and_beside_the_script(run, tmp_path):
    assert run("train(True)", "--ignore", "key_reuse,outer_broadcast")[0] == 0
    code, _, err = run("train(True)", "--ignore", "outer")
    assert code == 2 and "no finding has the kind 'outer'" in err and "Traceback" not in err
    (tmp_path / "pyproject.toml").write_text('[tool.jaxguard]\nignore = ["outer_broadcast"]')
    assert run("train(True)")[0] == 0


def test_a_targets_obstacles_are_reported_and_do_not_stop_the_script(run):
    code, out, _ = run("jax.jit(jnp.sort)(jnp.ones(3)); print('after')", "--target", "tosa")
    assert code == 1 and out.startswith("after\nerror[")
    assert run("train(False)", "--target", "toaster")[0] == 2


@pytest.mark.parametrize(
    ("ending", "code", "message"),
    [
        ("sys.exit(7)", 7, ""),
        ("sys.exit(0)", 1, ""),
        ("sys.exit('no data')", 1, "no data"),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("raise KeyboardInterrupt", 130, "interrupted"),
        ("import signal; signal.raise_signal(signal.SIGTERM)", 143, ""),
    ],
)
def test_findings_outlive_the_scripts_end(run, ending, code, message):
    result, out, err = run(f"train(True); {ending}")
    assert result == code and "outer_broadcast" in out and message in err and "cli" not in err


def test_a_script_that_jits_nothing(run):
    code, out, _ = run("")
    assert code == 0 and "nothing was checked" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.py", "missing.py: No such file or directory"),
        (".", ".: Is a directory"),
        ("a.ipynb", "a.ipynb is a notebook: export it as a script, or use jg.jit in it"),
        ("-m missing", "there is no module named missing"),
        ("-m missing.train", "there is no module named missing.train"),
        ("-m email", "there is no module named email.__main__"),
    ],
)
def test_nothing_to_run(run, capsys, arguments, message):
    assert main(["run", *arguments.split()]) == 2
    assert capsys.readouterr() == ("", f"jaxguard: {message}\n")


def test_a_module_runs_inside_its_package(run, tmp_path, capsys):
    (package := tmp_path / "some_trainer").mkdir()
    (package / "__init__.py").write_text(STEP)
    (package / "__main__.py").write_text("from . import *; print(__name__, sys.argv[1:]); train(1)")
    assert main(["run", "-m", "some_trainer", "-m", "x"]) == 1
    out = capsys.readouterr().out
    assert out.startswith("__main__ ['-m', 'x']\n") and "__init__.py:7 in loss" in out


def test_what_outlives_the_last_line_can_still_pickle_the_scripts_classes(run):
    run("class Checkpoint: pass")
    assert (
        type(pickle.loads(pickle.dumps(sys.modules["__main__"].Checkpoint()))).__module__
        == "__main__"
    )


def test_jitting_again_in_a_loop_still_hits_the_cache(run):
    script = """
    def double(x):
        print("traced")
        return 2 * x
    for _ in range(3):
        jax.jit(double)(1.0)
    """
    assert run(script)[1] == "traced\nno findings\n"


def test_equinox_pmap_and_jg_jit_are_checked_too(run):
    script = """
    import equinox as eqx, jaxguard as jg, warnings

    @eqx.filter_jit(donate="all")
    def step(layers, x):
        grads = eqx.filter_grad(lambda layers: layers[0](x).sum())(layers)
        return eqx.apply_updates(layers, grads)

    step([eqx.nn.Linear(2, 2, False, key=jax.random.key(i)) for i in range(2)], x=jnp.ones(2))
    jax.pmap(lambda x, i: x[i], static_broadcasted_argnums=1)(jnp.ones((1, 3)), 3)
    with warnings.catch_warnings(action="ignore"):
        jg.jit(lambda x: x + 200)(jnp.ones(2, jnp.uint8))
    """
    found = [(f["kind"], f["path"]) for f in json.loads(run(script, "--json")[1])["findings"]]
    assert found == [
        ("no_gradient", "layers[1].weight"),
        ("index_out_of_bounds", "x"),
        ("integer_overflow", None),
    ]


def test_the_script_sets_jax_up_and_json_stays_alone_on_stdout(tmp_path):
    (tmp_path / "steps.py").write_text(STEP)
    script = ENVIRONMENT + "import steps\nsteps.train(True)\nos.write(1, b'native')"
    (tmp_path / "train.py").write_text(script)
    command = "import sys; from jaxguard.cli.main import main; sys.exit(main())"
    done = subprocess.run(
        [sys.executable, "-c", command, "run", "--json", tmp_path / "train.py"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "loss 0.0" in done.stderr, done.stderr
    assert [finding["source"]["line"] for finding in json.loads(done.stdout)["findings"]] == [7]


@pytest.mark.parametrize(
    ("options", "code", "summary"),
    [
        ("", 0, "2 passed"),
        ("--jaxguard", 1, "warning[outer_broadcast]"),
        ("--jaxguard -n 1", 1, "warning[outer_broadcast]"),
        ("--jaxguard-target cuda -k right", 0, "no findings"),
        ("--jaxguard --jaxguard-ignore outer", 4, "no finding has the kind"),
    ],
)
def test_pytest(options, code, summary, tmp_path):
    (tmp_path / "steps.py").write_text(STEP)
    (tmp_path / "conftest.py").write_text(ENVIRONMENT + "import steps")
    tests = "from steps import train\ndef test_right(): train(False)\ndef test_wrong(): train(True)"
    (tmp_path / "test_steps.py").write_text(tests)
    plugins = ["--disable-plugin-autoload", "-p", "jaxguard", "-p", "xdist"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *plugins, *options.split()],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == code and summary in done.stdout + done.stderr, done.stdout


def test_a_misspelt_setting_never_ends_the_script(run):
    script = """
    jax.jit(lambda a, b: (a - b).mean())(jnp.ones((2, 1)), jnp.ones(2))  # jaxguard: ignore[outer]
    print("saved")
    """
    code, out, _ = run(script)
    assert code == 1 and out.startswith("saved\n") and "warning[invalid_setting]" in out
    code, out, err = run("train(True); print('saved')", "--ignore", "outer", "--target", "toaster")
    assert code == 2 and "saved\nwarning[outer_broadcast]" in out and "toaster" in err


def test_json_is_not_ok_when_the_script_fails(run):
    code, out, _ = run("train(False); sys.exit(3)", "--json")
    assert (code, json.loads(out)) == (3, {"ok": False, "findings": []})


def test_a_broken_contract_is_in_the_report(run):
    code, out, _ = run("import jaxguard as jg; jax.jit(lambda x: jg.expect(x, '3'))(jnp.ones(2))")
    assert code == 1 and out.startswith("error[constraint_violation]")


def test_the_report_follows_all_that_outlives_the_last_line(tmp_path):
    script = """
    import atexit, concurrent.futures, os, threading, warnings

    class Logger:
        def __del__(self, write=os.write):
            write(1, b"destructor")

    warnings.simplefilter("ignore")
    if not os.fork():
        sys.exit()
    os.wait()
    logger, pool = Logger(), concurrent.futures.ThreadPoolExecutor()
    pool.submit(print, "pool")
    atexit.register(print, "atexit")
    threading.Thread(target=lambda: [threading.main_thread().join(), train(True)]).start()
    print(sys.argv[1:])
    """
    (tmp_path / "train.py").write_text(STEP + textwrap.dedent(script))
    command = [sys.executable, "-m", "jaxguard", "run", "--json", tmp_path / "train.py", "--", "x"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert [finding["kind"] for finding in json.loads(done.stdout)["findings"]] == [
        "outer_broadcast"
    ]
    assert done.returncode == 1 and "atexit" in done.stderr and "['--', 'x']" in done.stderr


LOOP = """
import jax, jax.numpy as jnp, numpy as np
step = jax.jit(lambda w, x: w - jax.grad(lambda w: w * x.sum())(w))
def test_loop():
    w = jnp.float32(1)
    for x in np.random.rand(9, 3):
        step(w, x)
"""


def test_pytest_judges_the_loops_of_the_code_under_test_alone(tmp_path):
    (tmp_path / "training.py").write_text(LOOP)
    (tmp_path / "test_own.py").write_text(LOOP + "from training import test_loop as test_theirs")
    options = ["--disable-plugin-autoload", "-p", "jaxguard", "--jaxguard"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options], cwd=tmp_path, capture_output=True, text=True
    )
    assert "training.py:7" in done.stdout and "\n1 warning\n" in done.stdout, done.stdout


CLIMBS = """
import numpy as np
np.random.seed(0)

def step(w, x):
    jax.debug.callback(lambda: print("called back"))
    loss, grad = jax.value_and_grad(lambda w: jnp.mean((x @ w - 1) ** 2))(w)
    return w + 0.01 * grad, loss

step, w = {transform}(step, donate_argnums=0), jnp.zeros((*{devices}, 3))
for rows in (4, 5):
    w, _ = step(w, np.random.rand(*{devices}, rows, 3))
train(False)
print(w)
"""


@pytest.mark.parametrize(("transform", "devices"), [("jax.jit", ()), ("jax.pmap", (1,))])
def test_probing_finds_a_fault_and_leaves_the_run_alone(run, transform, devices):
    script = CLIMBS.format(transform=transform, devices=devices)
    code, out, err = run(script, "--json", "--probe")
    report = json.loads(out)
    assert code == 1 and [finding["kind"] for finding in report["findings"]] == ["not_learning"]
    assert [probed["function"] for probed in report["probes"]] == ["step"]
    its_own = [line for line in err.splitlines() if not line.startswith("jaxguard: ")]
    assert sorted(its_own) == sorted(run(script, "--json")[2].splitlines())


WITH_A_RULE = """
cube = jax.custom_jvp(lambda x: x**3)
cube.defjvp(lambda xs, dxs: (xs[0] ** 3, 3 * xs[0] ** 2 * dxs[0]))
layer = jax.jit(lambda w: cube(w).sum())
jax.jit(lambda w: w - 0.01 * jax.grad(layer)(w))(jnp.ones(3))
"""


def test_probing_checks_no_jit_inside_a_step_by_itself(run, monkeypatch):
    checked = []
    monkeypatch.setattr(Interception, "hear", lambda self, call, _: checked.append(call))
    (probe,) = json.loads(run(WITH_A_RULE, "--json", "--probe")[1])["probes"]
    outcomes = {each["kind"]: each["outcome"] for each in probe["experiments"]}
    assert outcomes["wrong_gradient"] == "passed"
    assert len(checked) == 1


def test_the_first_probe_of_a_process_leaves_the_steps_own_trace_cached(tmp_path):
    counted = WITH_A_RULE.replace("lambda w: w -", "lambda w: print('traced') or w -")
    (script := tmp_path / "train.py").write_text(STEP + counted)
    command = [sys.executable, "-m", "jaxguard", "run", "--probe", str(script)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.count("traced") == 2  # For the call, and to catch the rule.


def test_faults_that_a_library_has_jitted_are_placed_at_the_call_and_told_once(run, tmp_path):
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "jitted_at_import.py").write_text(
        "import jax\n"
        "first = jax.jit(lambda x: (x[:, None] - x[::-1] * 2)[9])\n"
        "second = jax.jit(lambda x: x[7])\n"
        "both = lambda x: (first(x), second(x))\n"
    )
    script = f"""
        sys.path.append({str(installed)!r})
        import jitted_at_import
        jitted_at_import.both(jnp.ones(3))
        jitted_at_import.both(jnp.ones(4))
        del sys.modules["jitted_at_import"]
    """
    found = json.loads(run(script, "--json")[1])["findings"]
    found = [each for each in found if each["kind"] == "index_out_of_bounds"]
    first_call = len(STEP.splitlines()) + 4
    assert [each["source"]["line"] for each in found] == [first_call, first_call]
    assert [each["library"]["line"] for each in found] == [2, 3]


BARE_SCAN = """
    traces, compiles = [], []
    jax.monitoring.register_event_duration_secs_listener(
        listener := lambda event, *_, **__: compiles.append("backend_compile" in event)
    )
    key, table, xs = jax.random.key(0), jnp.ones((1024, 1024)), jnp.arange(4.0)
    compiles.clear()

    def body(total, x):
        traces.append(x)
        return total + jax.random.normal({key}) * table[0, 0], x

    totals = [float(jax.lax.scan(body, 0.0, xs, unroll=2)[0]) for _ in range(3)]
    jax.monitoring.unregister_event_duration_listener(listener)
    print(totals, len(traces), sum(compiles))
"""


def test_a_scan_outside_any_jit_is_checked_and_runs_as_it_would(run, tmp_path):
    code, out, _ = run(BARE_SCAN.format(key="key"))
    plain = subprocess.run(
        [sys.executable, tmp_path / "train.py"], capture_output=True, text=True, check=True
    )
    assert code == 1 and out.startswith(plain.stdout + "warning[key_reuse]: every turn")
    assert out.endswith("\n1 warning\n")

    code, out, _ = run(BARE_SCAN.format(key="jax.random.fold_in(key, x.astype(int))"))
    assert code == 0 and out.endswith("\nno findings\n")


def test_a_jitted_step_in_a_bare_scan_is_reported_once(run):
    _, out, _ = run("""
        step = jax.jit(lambda total, row: (total + row[5], None))
        jax.lax.scan(step, jnp.float32(0), jnp.ones((4, 3)))
    """)
    assert "leaf: row" in out and out.endswith("\n1 warning\n")


def test_a_bare_scan_fails_in_jaxs_own_words(run):
    code, _, err = run("jax.lax.scan(lambda c, x: (x, x), 0.0, jnp.ones((4, 3)))")
    assert code == 1 and "carry input and carry output must have equal types" in err


def test_pytest_as_the_module_that_is_run(tmp_path):
    """pytest puts an import hook of its own first, which loads the modules of its plugins."""
    (tmp_path / "test_it.py").write_text(f"{STEP}\ndef test_it(): train(True)")
    command = [sys.executable, "-m", "jaxguard", "run", "-m", "pytest", "-q", "test_it.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "warning[outer_broadcast]" in done.stdout
