import codecs
import json
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import pytest

import jaxguard as jg
from jaxguard.recording import TraceFileError, read_run
from jaxguard.recording._store import trace_files
from tests.recording.helpers import FIXTURE, of_kind

LINES = FIXTURE.read_bytes().splitlines()
STEP = jax.jit(lambda x: jg.observe(jnp.log(x), "hidden").sum())


def report_of(tmp_path, content):
    (tmp_path / "edited.jsonl").write_bytes(content)
    return read_run(tmp_path / "edited.jsonl").report()


def start(script, *args):
    prelude = "import os, sys, jax, jax.numpy as jnp, jaxguard as jg\n"
    prelude += "jax.config.update('jax_platforms', 'cpu')\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(script), *map(str, args)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_a_file_of_the_first_format_still_opens():
    report = read_run(FIXTURE).report()
    assert [(f.severity, f.kind, f.path) for f in report.findings] == [
        ("error", "nonfinite", "hidden"),
        ("error", "shape", "x"),
        ("error", "shape", "hidden"),
        ("warning", "zero_gradient", "params['unused']"),
        ("warning", "recompile", "x"),
        ("note", "skipped_updates", None),
    ]
    assert (report.totals.steps, report.audit.first_nonfinite_step) == (4, 2)
    assert (report.audit.values["hidden"].min, report.audit.values["hidden"].max) == (2, 6)


def test_a_file_gives_the_live_report(tmp_path):
    with jg.Recorder(tmp_path / "run.jsonl", values="all", may_vary={"x": 0}) as recorder:
        step = recorder.watch(STEP)
        step(jnp.ones(2)), step(-jnp.ones(3)), step(jnp.ones(3, "float16"))
    assert len(recorder.report().findings) > 4
    assert read_run(recorder.path).report() == recorder.report()


def test_an_existing_file_is_replaced_only_on_request(tmp_path):
    (path := tmp_path / "run.jsonl").write_text("precious")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        jg.Recorder(path)
    assert path.read_text() == "precious"
    jg.Recorder(path, overwrite=True).close()
    assert read_run(path).report().totals.steps == 0


@pytest.mark.parametrize(
    "content",
    [
        b"\r\n".join(LINES) + b"\r\n",
        codecs.BOM_UTF8 + b"\n".join(LINES),
        codecs.BOM_UTF8 + b"\n \n" + b"\n\n".join(LINES) + b"\n\n",
    ],
    ids=["crlf", "bom", "blank lines"],
)
def test_the_way_a_file_was_saved_changes_nothing(content, tmp_path):
    assert report_of(tmp_path, content) == read_run(FIXTURE).report()


def test_a_file_cut_anywhere_opens_but_for_its_last_line(tmp_path):
    content = b"\n".join(LINES)
    for length in range(len(LINES[0]), len(content), 97):
        report = report_of(tmp_path, content[:length])
        whole = content[: length + 1].split(b"\n")[:-1]
        assert report.totals.steps == sum(b'"type":"step"' in line for line in whole)
        assert bool(of_kind(report, "cut_record")) == (b"\n" not in content[length - 1 :][:2])


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"type":"step"', "not JSON"),
        (b"[1]", "Expected `object`"),
        (b'{"type":"step","step":"3"}', "got `str` .*step"),
        (b'{"type":"step","step":-1}', ">= 0 .*step"),
        (b'{"type":"party"}', "'party' .*type"),
        (b'{"type":"values","step":0,"columns":9,"data":""}', "no record of columns"),
        (b'{"type":"values","step":0,"columns":0,"data":"AAAA"}', "do not fit"),
        (b'{"type":"step","step":1,"track":"\xff"}', "UTF-8"),
        (b'{"type":"step","x":' + b"[" * 19_000, "nested too deeply"),
        (b"1" * 30_000, "longer than"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_malformed_record_is_named_by_its_line(line, reason, tmp_path, monkeypatch):
    monkeypatch.setattr(trace_files, "LONGEST_LINE", 20_000)
    with pytest.raises(TraceFileError, match=f"line {len(LINES) + 2}: .*{reason}") as raised:
        report_of(tmp_path, b"\n".join([*LINES, b"", line, LINES[-1]]))
    assert raised.value.kind == "malformed_record"


def test_what_is_no_trace_of_this_release_is_refused(tmp_path):
    with pytest.raises(TraceFileError, match=r"line 1: .*version 3") as raised:
        report_of(tmp_path, LINES[0].replace(b'"version":1', b'"version":3'))
    assert raised.value.kind == "newer_version"
    with pytest.raises(TraceFileError, match="empty"):
        report_of(tmp_path, b"\n")
    with pytest.raises(TraceFileError, match="begins with its header"):
        report_of(tmp_path, b"\n".join(LINES[1:]))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


@hypothesis.settings(max_examples=150)
@hypothesis.given(st.data())
def test_a_damaged_field_is_refused_or_read_and_never_crashes(tmp_path, data):
    records = [json.loads(line) for line in LINES]
    record = data.draw(st.sampled_from(list({r["type"]: r for r in records}.values())))
    record[data.draw(st.sampled_from(sorted(record)))] = data.draw(JSON)
    try:
        report = report_of(tmp_path, "\n".join(map(json.dumps, records)).encode())
    except TraceFileError as error:
        assert ", line " in str(error)
    else:
        assert json.loads(report.to_json())["totals"]["steps"] == 4
        assert "steps: 4" in repr(report)


def test_separate_recorders_merge_and_their_conflicts_show(tmp_path):
    paths = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    for path, dtype, first in zip(paths, ["float16", "float32"], [5, 0], strict=True):
        with jg.Recorder(path, first_step=first) as recorder:
            recorder.watch(STEP)(jnp.ones(2, dtype))
    conflict = read_run(*paths).report().findings[0]
    assert [(s.value, s.step, s.process) for s in conflict.sightings] == [
        ("float32", 0, 1),
        ("float16", 5, 0),
    ]


@pytest.mark.parametrize(("second_start", "totals"), [(0, (2, 3)), (2, (1, 5))])
def test_the_steps_of_a_resumed_run_add_up(second_start, totals, tmp_path):
    for name, first in [("a", 0), ("b", second_start)]:
        with jg.Recorder(tmp_path / name, first_step=first) as recorder:
            for _ in range(3):
                recorder.watch(STEP)(jnp.ones(2))
    found = read_run(tmp_path / "a", tmp_path / "b").report().totals
    assert (found.processes, found.steps) == totals


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_warns_once_and_training_goes_on():
    with pytest.warns(jg.GuardWarning, match="No space left") as caught:
        recorder = jg.Recorder("/dev/full", values=True)
        assert [recorder.watch(STEP)(jnp.ones(2)) for _ in range(2)] == [0, 0]
        recorder.close()
    assert (len(caught), recorder.report().totals.steps) == (1, 2)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")
def test_a_killed_run_and_one_that_fills_its_disk_open(tmp_path):
    script = """
        import resource, signal
        step = jax.jit(lambda x: jg.observe(x, "x") + 1)
        killed, filled = (jg.Recorder(path, values=True) for path in sys.argv[1:])
        for recorder in (killed, filled):
            watched = recorder.watch(step)
            print([float(watched(float(i))) for i in range(50)][-1], flush=True)
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
        os.kill(os.getpid(), signal.SIGKILL)
    """
    output, _ = start(script, tmp_path / "killed", tmp_path / "filled").communicate(timeout=300)
    assert (output.count("50.0"), output.count("the run goes on")) == (2, 1), output
    killed, filled = (read_run(tmp_path / name).report() for name in ("killed", "filled"))
    assert (killed.totals.steps, killed.audit.values["x"].max >= 48) == (50, True)
    assert 0 < filled.totals.steps < 50


def test_two_processes_write_a_file_each_and_merge(tmp_path):
    script = """
        import numpy as np
        path, port, process = sys.argv[1], sys.argv[2], int(sys.argv[3])
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address, 2, process,
            coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("data",)), jax.P("data"))
        part = np.full(jax.local_device_count(), 3.0 + process, np.float32)
        with jg.Recorder(path, values=True) as recorder:
            shared = jax.make_array_from_process_local_data(sharding, part)
            recorder.watch(jax.jit(lambda x: jg.observe(x, "shared").sum()))(shared)
            local = jnp.ones(2, ["float32", "bfloat16"][process])
            recorder.watch(jax.jit(lambda local: None))(local)
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    processes = [start(script, tmp_path / "run.jsonl", port, index) for index in range(2)]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], outputs
    report = read_run(tmp_path / "run.jsonl").report()
    assert [(f.kind, f.path) for f in report.errors] == [("dtype", "local")]
    assert (report.audit.values["shared"].min, report.audit.values["shared"].max) == (3, 4)
    assert (report.totals.processes, report.totals.steps) == (2, 1)
    assert of_kind(read_run(tmp_path / "run.process1.jsonl").report(), "missing_process")
