import dataclasses
import io
import json
import pickle
import subprocess
import sys

import pytest
from rich.console import Console

import jaxguard as jg
from jaxguard._core.extras import import_extra
from jaxguard._core.source import caller_source


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limit(jg.Finding):
    actual: float


ERROR = Limit(kind=jg.DecodeKind.SIZE_OVERFLOW, message="too big", path="x", actual=float("inf"))
WARNING = jg.Finding(kind=jg.ShapeGuardKind.NON_EXACT_SHAPE, message="m", severity="warning")


def test_whole_message():
    source = caller_source()
    finding = dataclasses.replace(ERROR, source=source, notes=("why",), help="how")
    lines = str(finding).splitlines()
    assert lines.pop(1).endswith(f"test_reporting.py:{source.line} in test_whole_message")
    assert lines == [
        "error[size_overflow]: too big",
        f"{source.line:5} |     source = caller_source()",
        "  leaf: x",
        "  note: why",
        "  help: how",
    ]


def test_only_errors_raise_and_their_kind_picks_the_class():
    assert jg.Report().ok and not jg.Report([WARNING]).ok
    jg.Report([WARNING]).raise_errors()
    with pytest.raises(jg.DecodeError) as caught:
        jg.Report([WARNING, ERROR]).raise_errors()
    error = caught.value
    assert (error.kind, error.findings, error.path) == ("size_overflow", (ERROR,), "x")
    assert error.actual == float("inf")


def test_errors_pickle_with_their_cause():
    error = jg.ADRuleError(ERROR, WARNING)
    error.__cause__ = jg.ShapeGuardError(WARNING)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.findings, str(copy)) == (jg.ADRuleError, error.findings, str(error))
    assert copy.__cause__.findings == (WARNING,)


def test_json_is_strict_and_holds_the_details():
    data = json.loads(jg.Report([ERROR]).to_json(), parse_constant=pytest.fail)
    assert data["ok"] is False
    assert (data["findings"][0]["kind"], data["findings"][0]["actual"]) == ("size_overflow", "inf")


def test_names_stay_text_everywhere():
    report = jg.Report([dataclasses.replace(ERROR, path="\x1b[2J[red]<b>\nerror")])
    console = Console(file=io.StringIO())
    console.print(report)
    assert "leaf: \\x1b[2J[red]<b>\\nerror" in str(report)
    assert console.file.getvalue().strip() == str(report)
    assert "&lt;b&gt;" in report._repr_html_()


def test_only_python_source_is_quoted(tmp_path):
    (tmp_path / "token").write_text("secret")
    source = jg.Source(str(tmp_path / "token"), 1, "f")
    assert "secret" not in str(dataclasses.replace(ERROR, source=source))


def test_conflict_kinds_sort_as_listed():
    kinds = list(jg.TensorConflictKind)
    assert sorted(set(kinds)) == kinds == ["dtype", "device", "shape", "layout", "requires_grad"]
    assert kinds[0] <= kinds[1] and kinds[3] > kinds[2] and kinds[3] >= kinds[2]
    assert jg.TensorConflictKind(json.loads(json.dumps(kinds[1]))) is kinds[1]


def test_a_missing_extra_is_named():
    with pytest.raises(ModuleNotFoundError, match=r"\.\[codecs\]"):
        import_extra("no_such_module", "codecs")


def test_importing_leaves_jax_unloaded():
    code = "import sys, jaxguard.cli.pytest_plugin; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
