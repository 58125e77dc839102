"""Each rule's docstring has a bad and a good example, and becomes a section of the manual."""

import re
import runpy

import pytest

from docs import _hooks as site
from jaxguard.checks import RuleKind

PAGE = (site.DOCS / "reference/rules.md").read_text("utf-8")
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("kind", RuleKind)
def test_the_bad_example_is_found_and_the_good_one_is_clean(kind, tmp_path):
    imports, found = BLOCK.search(PAGE)[1], []
    for number, example in enumerate(BLOCK.findall(site.rule_docstrings()[kind])):
        (script := tmp_path / f"example{number}.py").write_text(imports + example, "utf-8")
        found.append([finding.kind for finding in runpy.run_path(str(script))["report"].findings])
    assert found == [[kind], []]


def test_the_page_gets_a_section_for_each_rule():
    assert re.findall(r"^## `(\w+)`$", site.with_rules(PAGE), re.MULTILINE) == list(RuleKind)
