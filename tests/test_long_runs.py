"""From 200 cases on, helper processes check ahead. No result may depend on them."""

import json
import shutil
import subprocess
import sys

import pytest

from helpers import PARITY, case, drawn

HELPERS_DIE = """
import os, torch_parity.ahead as ahead
os.sched_getaffinity = lambda _: {0, 1, 2}
def check(folder, options, check=ahead.check_folder):
    if options.only_small and folder.path.endswith("050"):
        open("died", "w").close()
        os._exit(1)
    return check(folder, options)
ahead.check_folder = check
from torch_parity.cli import run
run()
"""


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    root = tmp_path_factory.mktemp("long") / "cases"
    for number in range(5):
        case(seed=number).write(root / f"{number:03}")
    for number in range(5, 300):
        shutil.copytree(root / f"{number % 5:03}", root / f"{number:03}")
    drawn().computed(is_causal=True).write(root / "077x")
    case().having({"y": None}).write(root / "133x")
    case(query_len=800, key_len=800).write(root / "200x")
    return root


@pytest.mark.parametrize("command", [PARITY, [sys.executable, "-c", HELPERS_DIE]], ids=["alive", "dying"])
def test_the_command_gives_the_results_of_one_process(suite, parity, tmp_path, command):
    done = subprocess.run([*command, "check", suite, "--json"], capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (2, b"")
    assert json.loads(done.stdout) == parity("check", suite, "--json").json
    assert (tmp_path / "died").exists() == (command != PARITY)


def test_pytest_with_a_skipped_case_and_a_report(suite, pytester):
    pytester.makeconftest("def pytest_collection_modifyitems(items): items[3].add_marker('skip')")
    result = pytester.runpytest_subprocess(f"--parity={suite}", "--parity-html=r.html")
    result.assert_outcomes(passed=300, failed=2, skipped=1)
    result.stdout.fnmatch_lines(["FAILED *::077x*", "FAILED *::133x*"])
    assert "data:image/png" in (pytester.path / "r.html").read_text()
