"""Each rule's docstring has a bad and a good example, and is its section of docs/rules.md."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from jaxguard.checks import RuleKind
from jaxguard.checks.registry import RULES

PAGE = (Path(__file__).parents[2] / "docs/rules.md").read_text("utf-8")
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def docstring(kind):
    return sys.modules[RULES[kind].find.__module__].__doc__


@pytest.mark.parametrize("kind", RuleKind)
def test_the_bad_example_is_found_and_the_good_one_is_clean(kind, tmp_path):
    imports, found = BLOCK.search(PAGE)[1], []
    for number, example in enumerate(BLOCK.findall(docstring(kind))):
        (script := tmp_path / f"example{number}.py").write_text(imports + example, "utf-8")
        found.append([finding.kind for finding in runpy.run_path(str(script))["report"].findings])
    assert found == [[kind], []]


@pytest.mark.parametrize("kind", RuleKind)
def test_the_page_shows_it(kind):
    assert f"## `{kind}`\n\n{docstring(kind)}" in PAGE
