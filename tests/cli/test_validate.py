"""`jaxguard validate`."""

import json
import subprocess
import sys

import pytest

from jaxguard.cli.main import main
from tests.tosa.graphs import block, file


@pytest.fixture
def model(tmp_path):
    path = tmp_path / "model.tosa"
    path.write_bytes(file(block("EXP x:bf16[2] -> y:bf16[2]")))
    return str(path)


@pytest.mark.parametrize(
    ("options", "code", "text"),
    [
        ("", 0, "no findings"),
        ("--profile fp", 1, "error[unsupported_type_profile]: EXP: with bf16 it needs EXT-BF16"),
        ("--profile int --profile fp --extension fft,bf16 --level none", 0, "no findings"),
        ("--level 4K", 2, "unknown TOSA level '4K': choose from 8K, NONE"),
    ],
)
def test_exit_codes(model, capsys, options, code, text):
    assert main(["validate", model, *options.split()]) == code
    assert text in "".join(capsys.readouterr())


def test_json(model, capsys):
    assert main(["validate", model, "--json", "--profile", "PRO-FP"]) == 1
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert (finding["operator"], finding["region"], finding["actual"]) == ("EXP", "main", ["bf16"])


def test_a_missing_file(tmp_path, capsys):
    assert main(["validate", str(tmp_path / "missing.tosa")]) == 2
    assert "missing.tosa" in capsys.readouterr().err


def test_a_missing_extra(model, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "flatbuffers", None)
    assert main(["validate", model]) == 2
    assert "'tosa' extra: run `pip install \"flatbuffers>=" in capsys.readouterr().err


def test_names_cannot_control_the_terminal(tmp_path, capsys):
    (tmp_path / "bad.tosa").write_bytes(file(block("ABS \x1b[2J[red] ->", name="\x1b]0;x\a")))
    assert main(["validate", str(tmp_path / "bad.tosa")]) == 1
    printed = capsys.readouterr().out
    assert "[red]" in printed
    assert "\x1b" not in printed


def test_validating_does_not_import_jax(model):
    script = "import sys; from jaxguard.cli.main import main; main(); print('jax' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script, "validate", model], text=True)
    assert printed.split("\n") == ["no findings", "False", ""]
