"""What MkDocs cannot do alone: the rules' page, and the files that lie outside `docs/`."""

import os
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
RULES_MARK = "<!-- rules -->"
# The README and the changelog are pages of the site, and stay where a clone's reader looks.
ROOT_PAGES = {ROOT / "README.md": "index.md", ROOT / "CHANGELOG.md": "changelog.md"}
RELATIVE_LINK = re.compile(r"\]\((?!https?:)([\w./-]+)(?=[)#])")


def rule_docstrings():
    """The docstring of each built-in rule's module, by kind."""
    from jaxguard.checks import RuleKind
    from jaxguard.checks._registry import RULES

    return {kind: sys.modules[RULES[kind].find.__module__].__doc__ for kind in RuleKind}


def with_rules(markdown):
    if RULES_MARK not in markdown:
        return markdown
    sections = [f"## `{kind}`\n\n{text}" for kind, text in rule_docstrings().items()]
    return markdown.replace(RULES_MARK, "\n".join(sections))


def listings():
    """The files that pages link to, and that the site shows as they are."""
    return [ROOT / "LICENSE", *sorted(ROOT.glob("examples/*.py"))]


def site_path(file):
    """Where a file of the repository is, among the site's sources."""
    if file in ROOT_PAGES:
        return ROOT_PAGES[file]
    if file.is_relative_to(DOCS):
        return file.relative_to(DOCS).as_posix()
    return file.relative_to(ROOT).with_suffix(".md").as_posix()


def on_files(files, config):
    from mkdocs.structure.files import File

    for file, name in ROOT_PAGES.items():
        files.append(File.generated(config, name, content=file.read_text("utf-8")))
    for file in listings():
        language = "python" if file.suffix == ".py" else "text"
        content = f"# `{file.name}`\n\n````{language}\n{file.read_text('utf-8')}````\n"
        files.append(File.generated(config, site_path(file), content=content))
    return files


def on_page_markdown(markdown, page, **_):
    """Links are written to work in a clone, so each is pointed at its page of the site."""
    name = page.file.src_uri
    folder = ROOT if name in ROOT_PAGES.values() else (DOCS / name).parent

    def relink(match):
        target = site_path((folder / match[1]).resolve())
        return "](" + Path(os.path.relpath(target, Path(name).parent)).as_posix()

    return RELATIVE_LINK.sub(relink, with_rules(markdown))
