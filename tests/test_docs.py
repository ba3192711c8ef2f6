"""What the docs list or quote is held to the code."""

import re

import pytest

from helpers import ROOT
from torch_parity.diagnosis.causes import CAUSES
from torch_parity.settings.keys import KEYS

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def page(name):
    return (ROOT / name).read_text()


def snippets(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


def test_the_causes_page_lists_the_entries():
    rows = re.findall(r"(?m)^\| `(.+?)` \| (.+)\. \|$", page("docs/causes.md"))
    assert rows == [(cause.id, cause.description) for cause in CAUSES]


def test_every_setting_is_documented():
    text = page("docs/reference.md") + page("docs/sweeps.md") + page("docs/attention.md") + page("docs/references.md")
    assert [key for key in KEYS if not re.search(rf"`(\[|--)?{key}[`\] ]|\[{key}\]", text)] == []


def test_the_readme_shows_the_real_adapter():
    assert page("examples/cpp/attention_adapter.cpp") in snippets("README.md", "cpp")


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    links = re.findall(r"\]\(([^)# ]*)#?([^) ]*)\)", path.read_text())
    for target, anchor in links:
        file = path.parent / target if target else path
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", file.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], anchor
