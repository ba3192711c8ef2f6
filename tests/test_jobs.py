"""`parity check` may use several processes. No result may depend on them."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import PARITY, case, drawn

JOBS_DIE = """
import os, torch_parity.cli.jobs as jobs
os.process_cpu_count = lambda: 3
def check(folder, options, check=jobs.check_folder):
    if folder.path.endswith("050"):
        open("died", "w").close()
        os._exit(1)
    return check(folder, options)
jobs.check_folder = check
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
    (case().write(root / "133x") / "parity.toml").unlink()
    case(query_len=800, key_len=800).write(root / "200x")
    return root


@pytest.mark.parametrize("command", [PARITY, [sys.executable, "-c", JOBS_DIE]], ids=["alive", "dying"])
def test_the_command_gives_the_results_of_one_process(suite, parity, tmp_path, command):
    done = subprocess.run([*command, "check", suite, "--json"], capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (2, b"")
    assert json.loads(done.stdout) == parity("check", suite, "--json").json
    assert (tmp_path / "died").exists() == (command != PARITY)


def test_stated_jobs_with_a_report(suite, parity):
    cases = [suite / name for name in ("000", "077x", "133x", "200x")]
    done = parity("check", *cases, "--json", "--jobs=2", "--html=r.html")
    assert done.json == parity("check", *cases, "--json", "--jobs=1").json
    assert 'class="pictures"' in Path("r.html").read_text()
    assert "1 or more" in parity("check", suite, "--jobs=0").err


def test_a_failure_without_a_cause_can_pass_between_processes():
    made = case()
    result = made.having({"y": made.arrays["y"] ** 3}).check()
    assert not result.explanations
    assert pickle.loads(pickle.dumps(result)) == result
