"""Consistency of the docs with the config schema, the CI script and their own links."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {str(page.relative_to(ROOT)): page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def read_page(path):
    return path.read_text(encoding="utf-8")


def get_anchors(path):
    headings = re.findall(r"^#+ (.*)", read_page(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", ["docs/settings.md", "src/latentzero/config/typed_settings.py"])
def test_generated_file_matches_the_schema(name):
    render = runpy.run_path(str(ROOT / "docs" / "make_settings.py"))["RENDERERS"][name]
    assert read_page(ROOT / name) == render(), "run python docs/make_settings.py"


@pytest.mark.parametrize("name", PAGES)
def test_relative_links_resolve(name):
    page = PAGES[name]
    for path, anchor in re.findall(r"\]\((?!https:)([^#)]*)#?([^)]*)\)", read_page(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in get_anchors(target)


def test_ci_script_contains_readme_test_command():
    (command,) = re.findall(r"^.*pytest.*$", read_page(ROOT / "README.md"), re.MULTILINE)
    assert command in read_page(ROOT / ".ci" / "run")
