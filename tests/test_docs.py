"""What the docs list or quote is held to the code."""

import re
import runpy

import pytest

import torch_parity
from helpers import ROOT, run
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


def test_the_readme_s_export(tmp_path):
    include, _, export = snippets("README.md", "cpp")[0].partition("\n")
    (tmp_path / "test.cpp").write_text(
        include
        + """
        #include "transformer.h"
        int main() {
          int B = 2, L = 3, S = 5, E = 8, H = 2, n = 0;
          auto some = [&](int m) { std::vector<float> v(m); for (float& x : v) ++n, x = std::sin(n * n); return v; };
          auto wq = some(E * E), wk = some(E * E), wv = some(E * E), wo = some(E * E);
          auto bq = some(E), bk = some(E), bv = some(E), bo = some(E);
          auto q = some(B * L * E), k = some(B * S * E), v = some(B * S * E);
          const example::Attention weights{{wq, bq}, {wk, bk}, {wv, bv}, {wo, bo}};
          auto y = example::attention({H}, weights, {B, L, E, q}, {B, S, E, k}, {B, S, E, v}).data;
        """
        + export
        + "}"
    )
    run("c++", "-std=c++17", "-I", torch_parity.include_dir(), "-I", ROOT / "examples/cpp", "test.cpp", cwd=tmp_path)
    run(tmp_path / "a.out", cwd=tmp_path)
    torch_parity.assert_parity(tmp_path / "cases")


@pytest.mark.parametrize("library", ["torch.nn.Transformer", "transformers."])
def test_an_export_snippet(library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "case").mkdir()
    (code,) = [code for code in snippets("docs/exporting.md", "python") if library in code]
    (tmp_path / "export.py").write_text(code)
    runpy.run_path("export.py")
    torch_parity.assert_parity("case", num_heads=2)


@pytest.mark.parametrize("name", ["README.md", "docs/attention.md"])
def test_the_snippet_for_a_bare_kernel(name):
    code = snippets(name, "python")[0]
    exec(code, {})
    with pytest.raises(AssertionError, match="attention is not causal"):
        exec(code.replace("v, is_causal=True", "v"), {})


def test_the_snippets_for_references(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for code in snippets("docs/references.md", "python"):
        exec(code, {})
    exec(snippets("docs/models.md", "python")[0], {})
    assert torch_parity.check("case")


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    links = re.findall(r"\]\(([^)# ]*)#?([^) ]*)\)", path.read_text())
    for target, anchor in links:
        file = path.parent / target if target else path
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", file.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], anchor
