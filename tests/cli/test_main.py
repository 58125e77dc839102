"""What all commands share: how they start, print and end."""

import importlib
import io
import os
import sys

import pytest

import jaxguard as jg
from jaxguard.cli._output import conclude
from jaxguard.cli.main import main

REPORT = jg.Report([jg.Finding(kind=jg.DecodeKind.INVALID_STREAM, message="café")])


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.startswith("jaxguard 0.")


def test_ctrl_c_while_a_command_loads(monkeypatch, capsys):
    def interrupted(name):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(importlib, "import_module", interrupted)
        assert main(["report", "run.jsonl"]) == 130
    assert capsys.readouterr().err == "jaxguard: interrupted\n"


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_closed_pipe_ends_it_quietly(options, capsys, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert main(["validate", __file__, *options]) == 141
    assert capsys.readouterr().err == ""


def test_a_log_that_is_not_unicode(monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(log := io.BytesIO(), "ascii"))
    conclude(REPORT, as_json=False)
    assert log.getvalue() == b"error[invalid_stream]: caf\\xe9\n\n1 error\n"


def test_colour_can_be_forced(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    conclude(REPORT, as_json=False)
    assert capsys.readouterr().out.startswith("\x1b[1")
