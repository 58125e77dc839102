import runpy
from pathlib import Path

from jaxguard.recording import read_run

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_example_replays_its_bad_window(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    main = runpy.run_path(str(EXAMPLES / "record_and_replay.py"))["main"]
    main([str(tmp_path / "run.jsonl"), "--windows", "4", "--layers", "0"])
    printed = capsys.readouterr().out
    assert "per_row = " in printed
    assert "in a replay, div gives NaN in 1 of 8 entries, in the forward pass" in printed
    report = read_run(tmp_path / "run.jsonl").report()
    assert (report.audit.first_nonfinite_step, report.totals.recompiles) == (5, 1)
    assert report.audit.gradient_states["zero"] == ("params['spare_head']",)
