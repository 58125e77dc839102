import runpy
from pathlib import Path

import pytest

import jaxguard as jg

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_on_scans.py"


def test_the_faint_spot_is_learnt_and_the_cut_file_is_warned_of(tmp_path):
    with pytest.warns(jg.GuardWarning, match=r"scan3\.jp2") as caught:
        losses = runpy.run_path(str(EXAMPLE))["train"](tmp_path)
    assert len(caught) == 4  # Once an epoch, and the checker finds nothing in the step.
    assert losses[-1] < 0.5 * losses[0]
