"""Known failures, JUnit, GitHub's annotations, and baselines."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import torch_parity
from helpers import case

pytest_plugins = ["pytester"]
RIGHT = case()
WRONG = RIGHT.computed(is_causal=True)


def test_a_known_failure_is_strict_and_hides_no_error(parity, tmp_path):
    for name, made in {"wrong": WRONG, "right": RIGHT, "broken": RIGHT.having({"w_q.weight": None})}.items():
        made.stating(known_failure="causal by mistake").write(tmp_path / name)
    assert parity("check", "wrong")[:2] == (0, "0 passed, 0 failed, 1 known failure\n")
    torch_parity.assert_parity("wrong")
    assert (parity("check", "right").status, parity("check", "broken").status) == (1, 2)
    assert "It passes, but" in parity("check", "right").out


def test_a_known_failure_in_pytest(pytester):
    for name, made in {"wrong": WRONG, "right": RIGHT, "broken": RIGHT.having({"y": None})}.items():
        made.stating(known_failure="causal by mistake").write(pytester.path / "cases" / name)
    pytester.runpytest_inprocess("--parity=cases", "-p", "no:cacheprovider").assert_outcomes(xfailed=1, failed=2)


def test_junit(parity, tmp_path):
    for name, made in {
        "a": RIGHT,
        "b <&\x01": WRONG,
        "c": RIGHT.having({"y": None}),
        "d": WRONG.stating(known_failure="x"),
    }.items():
        made.write(tmp_path / "cases" / name)
    for _ in range(2):
        parity("check", "cases", "--junit", "out/junit.xml")
    (suite,) = ElementTree.parse("out/junit.xml").getroot()
    assert [[part.tag for part in one][1:] for one in suite] == [[], ["failure"], ["error"], ["skipped"]]
    assert (suite.get("tests"), suite.get("failures"), "causal" in suite[1][1].get("message")) == ("4", "1", True)
    assert "no JUnit file" in parity("check", "cases", "--junit", "cases/a/parity.toml").err


def test_github_gets_annotations_and_a_summary(parity, tmp_path, monkeypatch):
    WRONG.write(tmp_path / "cases/a,<b>\n::stop")
    assert parity("check", "cases").err == ""
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    Path("summary.md").write_text("earlier\n")
    done = parity("check", "cases", "--json")
    assert done.json["cases"][0]["status"] == "fail"
    assert done.err.startswith("::error title=parity fail%3A cases/a%2C<b>%0A%3A%3Astop::Your output matches")
    assert done.err.count("\n") == 1
    assert Path("summary.md").read_text().startswith("earlier\n### torch-parity: 0 passed, 1 failed")
    assert "&lt;b&gt;" in Path("summary.md").read_text()


@pytest.mark.parametrize(
    ("options", "status", "is_listed"),
    [([], 0, True), (["--fail-on-baseline"], 1, True), (["--baseline-factor=50"], 0, False)],
)
def test_a_baseline_shows_a_kernel_that_became_less_accurate(options, status, is_listed, parity, tmp_path):
    exact = torch_parity.reference_outputs(RIGHT.arrays, **RIGHT.settings)["y"].astype("f4")
    for name in "same", "worse":
        RIGHT.having({"y": exact}).write(tmp_path / "cases" / name)
    Path("earlier.json").write_text(parity("check", "cases", "--json").out)
    np.save("cases/worse/y.npy", RIGHT.arrays["y"])
    done = parity("check", "cases", "--baseline", "earlier.json", *options)
    assert (done.status, "less accurate: in cases/worse" in done.out, "same" in done.out) == (status, is_listed, False)
    assert "no passing case of this run" in parity("check", tmp_path / "cases", "--baseline", "earlier.json").err
    assert "is not what" in parity("check", "cases", "--baseline", "cases/same/y.npy").err
