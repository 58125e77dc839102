"""Every `python` block of the README and the manual runs, each page as one script."""

import importlib
import inspect
import pkgutil
import re
import runpy
import subprocess
import sys
from enum import StrEnum
from pathlib import Path

import pytest

import jaxguard
from docs import _hooks as site

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
# A finding in the `text` block right after a block of code: its kind, and the line that it quotes.
SHOWN_FINDING = re.compile(
    r"^```\n\n```text\n(?:(?!```).*\n)*?(\w+\[\w+\]):.*\n  --> .*\n +\d+ \| +(.*)", re.MULTILINE
)
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def page_name(page):
    return page.relative_to(ROOT).as_posix()


def text_of(page):
    return site.with_rules(page.read_text("utf-8"))


def anchors_of(page):
    """Those of its headings, and of the names whose docstrings it shows."""
    text = text_of(page)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    return slugs + re.findall(r"^::: (.*)", text, re.MULTILINE)


@pytest.mark.filterwarnings("error::jaxguard.GuardWarning")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=page_name
)
def test_code_blocks_run_and_print_the_findings_shown(page, tmp_path, monkeypatch, capsys):
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text("utf-8"))), "utf-8")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")

    printed = capsys.readouterr().out
    for headline, line in SHOWN_FINDING.findall(page.read_text("utf-8")):
        assert re.search(rf"{re.escape(headline)}.*\n.*\n.*\| +{re.escape(line)}", printed)


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            assert anchor in anchors_of(target)


def test_every_kind_is_listed_and_explained_where_its_link_leads():
    for module in pkgutil.walk_packages(jaxguard.__path__, "jaxguard."):
        importlib.import_module(module.name)
    ours = [c for c in StrEnum.__subclasses__() if c.__module__.startswith("jaxguard.")]
    rows = re.findall(
        r"\]\((\w+\.md).*\| (`.*`) \|", (ROOT / "docs/reference/findings.md").read_text("utf-8")
    )
    pages = {kinds: text_of(ROOT / "docs/reference" / page) for page, kinds in rows}
    for kinds in (c for c in ours if c.__name__.endswith("Kind")):
        names = [f"`{kind}`" for kind in kinds]
        assert [name for name in names if name not in pages[", ".join(names)]] == []


def test_the_reference_has_every_public_function():
    shown = {anchor for page in ROOT.glob("docs/reference/*.md") for anchor in anchors_of(page)}
    functions = [name for name in jaxguard.__all__ if inspect.isfunction(getattr(jaxguard, name))]
    assert [name for name in functions if f"jaxguard.{name}" not in shown] == []


def test_the_readme_shows_what_its_first_command_prints():
    readme = (ROOT / "README.md").read_text("utf-8")
    command = [sys.executable, "-m", "jaxguard", "run", "examples/leaky_model.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    loss, finding = (done.stdout + done.stderr).split("\n\n")[0].split("\n", 1)
    assert float(loss.removeprefix("loss ")) < 1
    assert finding in readme
