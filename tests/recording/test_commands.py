import base64
import json
import os
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxguard as jg
from jaxguard.cli.main import main
from jaxguard.recording import compare_runs, read_run
from tests.recording.helpers import FIXTURE

HOSTILE = "<script>document.title='run'</script>[red]$\\frac{$\x1b[2J\n名"


@pytest.fixture
def record(tmp_path):
    def record(file, *inputs, name="g", values=True):
        with jg.Recorder(tmp_path / file, values=values) as recorder:
            step = recorder.watch(jax.jit(lambda x: jg.observe(x, name, gradient=True)))
            for x in inputs:
                step(x)
        return str(recorder.path)

    return record


def run(capsys, *argv):
    code = main(list(map(str, argv)))
    captured = capsys.readouterr()
    return code, captured.out + captured.err


def charts(page):
    images = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page.read_text("utf-8"))
    return [list(ElementTree.fromstring(base64.b64decode(x)).itertext()) for x in images]


def test_report_prints_the_audit_and_exits_for_ci(record, capsys):
    code, text = run(capsys, "report", FIXTURE)
    assert code == 1
    assert "gradients: 0 missing, 1 zero, 0 present, 2 nonfinite\nfirst non-finite step: 2" in text
    code, text = run(capsys, "report", FIXTURE, "--json")
    assert (code, json.loads(text)["ok"], json.loads(text)["totals"]["recompiles"]) == (1, False, 1)
    dead = record("dead", jnp.zeros(2))
    assert [run(capsys, "report", dead, *flag)[0] for flag in ([], ["--strict"])] == [0, 1]


def test_input_that_cannot_be_used_gets_a_message(tmp_path, capsys, monkeypatch):
    (junk := tmp_path / "junk.jsonl").write_text("a,b\n1,2\n")
    for path, message in [(junk, "line 1: it is not JSON"), (tmp_path / "absent", "No such file")]:
        for command in (["report"], ["diff", FIXTURE]):
            code, text = run(capsys, *command, path)
            assert (code, message in text) == (2, True)
    with pytest.raises(SystemExit):
        run(capsys, "report", "--html", junk, FIXTURE)
    assert junk.read_text() == "a,b\n1,2\n"
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert "'report' extra" in run(capsys, "report", FIXTURE, "--html", tmp_path / "a.html")[1]


def test_diff_reports_what_is_new_and_notes_what_is_mended(record, capsys):
    def diff(*paths):
        code, text = run(capsys, "diff", *paths, "--json")
        return code, [(f["kind"], f["path"]) for f in json.loads(text)["findings"]]

    x = jnp.ones(2)
    baseline, broken = record("baseline", x, x), record("broken", x, x * jnp.nan)
    assert diff(baseline, record("longer", x, 2 * x, x)) == diff(FIXTURE, FIXTURE) == (0, [])
    assert diff(baseline, broken) == (1, [("nonfinite", "g")])
    assert diff(broken, baseline) == (0, [("resolved", "g")])
    assert diff(broken, record("blind", x, values=False)) == (0, [("tensors_changed", None)])
    assert diff(baseline, record("louder", 50 * x)) == (1, [("norm_changed", "g")])
    code, found = diff(baseline, record("narrow", x.astype("bfloat16"), name="h"))
    assert (code, found[0]) == (1, ("metadata_changed", "x"))
    assert found[2:] == [("tensors_changed", "g"), ("tensors_changed", "h")]
    assert ("more_recompiles", None) in diff(baseline, record("restless", x, jnp.ones(3)))[1]


def test_a_new_parameter_is_only_a_note_in_a_diff(tmp_path, capsys):
    for names in ("a", "ab"):
        with jg.Recorder(tmp_path / names) as recorder:
            state = jg.guard(optax.sgd(0.1)).init(dict.fromkeys(names, jnp.ones(2)))
            recorder.watch(lambda state: None)(state)
    assert run(capsys, "diff", tmp_path / "a", tmp_path / "ab")[0] == 0


@pytest.mark.parametrize("factor", ["0.5", "nan", "ten"])
def test_a_norm_factor_is_above_one(factor, capsys):
    with pytest.raises(SystemExit):
        run(capsys, "diff", FIXTURE, FIXTURE, "--norm-factor", factor)
    assert "must be a number above 1" in capsys.readouterr().err
    with pytest.raises(ValueError, match="above 1"):
        compare_runs(read_run(FIXTURE), read_run(FIXTURE), norm_factor=1)


def test_the_page_never_replaces_a_trace(tmp_path, capsys):
    (trace := tmp_path / "run.html").write_bytes(FIXTURE.read_bytes())
    assert run(capsys, "report", trace, "--html")[0] == 2
    assert trace.read_bytes() == FIXTURE.read_bytes()


def test_names_stay_text_in_the_terminal_and_the_page(record, capsys, tmp_path):
    trace = record("run.jsonl", jnp.zeros(2), jnp.zeros(3), name=HOSTILE)
    _, text = run(capsys, "report", trace, "--html")
    assert "\x1b" not in text
    assert "</script>[red]$\\frac{$\\x1b[2J\\n名" in text
    page = tmp_path / "run.html"
    assert not re.search(r"<script|https?:|\x1b", page.read_text("utf-8"))
    assert any(label.endswith("[red]$\\frac{$\\x1b[2J\\n名") for label in charts(page)[1])


def test_many_gradients_are_gathered_by_layer_in_their_order(record, capsys, tmp_path):
    layers = {f"layer{i}": {"w": jnp.ones(2), "b": jnp.ones(2)} for i in range(30)}
    run(capsys, "report", record("run.jsonl", layers), "--html")
    labels = [text for text in charts(tmp_path / "run.html")[1] if text.startswith("g[")]
    assert labels == [f"g['layer{i}']" for i in range(30)]


def test_a_run_without_steps_has_a_page(record, capsys, tmp_path):
    assert run(capsys, "report", record("run.jsonl"), "--html")[0] == 0
    assert "No gradients were recorded" in (tmp_path / "run.html").read_text("utf-8")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_in_a_browser(record, capsys, tmp_path):
    hostile = record("hostile.jsonl", jnp.zeros(2), name=HOSTILE)
    run(capsys, "report", FIXTURE, hostile, "--html", tmp_path / "page.html")
    (tmp_path / "probe.html").write_text("""<iframe src="page.html" onload="
        const page = this.contentDocument;
        document.body.textContent = JSON.stringify({
            title: page.title,
            scripts: page.scripts.length,
            drawn: [...page.images].map(image => image.naturalWidth > 0),
            text: page.body.innerText.replace(/[^ -~]|[<>&]/g, ' '),
        })"></iframe>""")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split())]
    command += [f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout
    seen = json.loads(re.search(r"<body>(.*)</body>", dom)[1])
    assert (seen["scripts"], seen["drawn"]) == (0, [True] * 6)
    assert seen["title"].startswith(FIXTURE.name)
    assert "script document.title='run' /script" in seen["text"]
    assert "the shape of x changed from (2,) to (1,)" in seen["text"]
