import re
import subprocess
import sys
from pathlib import Path

import pytest

DEMO = Path(__file__).parents[1] / "examples" / "train_transformer.py"


def run(*arguments):
    command = [sys.executable, "-X", "utf8", DEMO, *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8")


def test_it_finds_the_leak_gives_the_memory_and_trains_through_the_poison(tmp_path):
    text = tmp_path / "text.txt"
    text.write_bytes("\ufeffshort\r\n\r\nnaïve ".encode() + b"and much longer " * 20)
    result = run(text, "--windows", "12")
    assert result.returncode == 0, result.stderr
    assert "GuardWarning" not in result.stderr
    assert re.search(r"warning\[label_leak\].*\n.* in leaky_mix\n.*k=1", result.stdout)
    assert "With the mask mended: no findings" in result.stdout
    assert re.search(r"needs [\d.]+ MiB", result.stdout)
    assert "window 6: skipped; not finite: params[" in result.stdout
    summary = next(line for line in result.stdout.splitlines() if "windows applied" in line)
    _, first, _, last, counts = summary.replace(":", "").split(" ", 4)
    assert float(last) < float(first) / 2 and counts == "11 windows applied, 1 skipped"


@pytest.mark.parametrize(("content", "cause"), [(b"\n", "no line"), (b"caf\xe9", "as UTF-8")])
def test_an_unusable_text_is_named(tmp_path, content, cause):
    (tmp_path / "text.txt").write_bytes(content)
    result = run(tmp_path / "text.txt")
    assert result.returncode == 2 and cause in result.stderr and "text.txt" in result.stderr
