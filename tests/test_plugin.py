import shutil
import xml.etree.ElementTree as ElementTree

import pytest

from helpers import case, drawn


@pytest.fixture
def project(pytester):
    """Two good cases and a wrong one, in a folder that pytest's own walk passes over."""
    case().write("build/cases/mha/good")
    case("encoder_layer").write("build/cases/encoder [1]")
    drawn().computed(is_causal=True).write("build/cases/mha/wrong")
    pytester.makeini("[pytest]")
    return pytester


WRONG = "build/cases::mha/wrong"


def test_one_test_for_each_case_beside_the_others(project):
    project.makepyfile(test_own="def test_own(): assert 1 + 1 == 2")
    result = project.runpytest("--parity=build/cases")
    result.assert_outcomes(passed=3, failed=1)
    result.stdout.fnmatch_lines(["*Your output matches torch if attention is causal*", f"FAILED {WRONG}*"])
    result.stdout.no_fnmatch_line("*Traceback*")
    project.runpytest("--parity=build/cases", "-m", "parity").assert_outcomes(passed=2, failed=1, deselected=1)


@pytest.mark.parametrize(
    ("arguments", "outcomes"),
    [
        (["-k", "good"], {"passed": 1, "deselected": 2}),
        ([WRONG], {"failed": 1}),
        (["build/cases::encoder [1]"], {"passed": 1}),
        (["build/cases/mha"], {"passed": 1, "failed": 1}),
        ([".", "build"], {"passed": 2, "failed": 1}),
        (["--deselect", WRONG], {"passed": 2, "deselected": 1}),
        (["--ignore=build/cases/mha"], {"passed": 1}),
        (["--ignore=build"], {"passed": 2, "failed": 1}),
        (["--parity=build/cases/mha"], {"passed": 2, "failed": 1}),
        (["--parity-set", "is_causal=true"], {"passed": 1, "failed": 2}),
        (["-p", "torch_parity.plugin"], {"passed": 2, "failed": 1}),
    ],
)
def test_selection(project, arguments, outcomes):
    project.runpytest("--parity=build/cases", *arguments).assert_outcomes(**outcomes)


def test_an_id_alone(project):
    project.runpytest(WRONG).assert_outcomes(failed=1)


def test_last_failed(project):
    project.runpytest("--parity=build/cases")
    assert project.runpytest("--parity=build/cases", "--lf").parseoutcomes().keys() - {"deselected"} == {"failed"}


def test_the_ini_option(project):
    project.makeini("[pytest]\nparity_dirs = build/cases")
    project.runpytest().assert_outcomes(passed=2, failed=1)
    project.runpytest(project.makepyfile(test_own="def test_own(): assert 1 + 1 == 2")).assert_outcomes(passed=1)


@pytest.mark.parametrize("folder", ["absent", "empty"])
def test_a_folder_without_cases_is_never_a_pass(project, folder):
    project.mkdir("empty")
    project.makepyfile(test_own="def test_own(): assert 1 + 1 == 2")
    assert project.runpytest(f"--parity={folder}").ret != 0


def test_a_bad_case_is_one_error_among_the_others(project):
    (project.path / "build/cases/mha/wrong/y.npy").write_bytes(b"")
    result = project.runpytest("--parity=build/cases")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["ERROR build/cases/mha/wrong", "*y.npy is empty*"])


def test_folders_outside_the_root_keep_their_ids_apart(project, tmp_path):
    for name in "ab":
        shutil.copytree("build/cases/mha/good", tmp_path / name)
    lines = project.runpytest(f"--parity={tmp_path}/a", f"--parity={tmp_path}/b", "--co", "-q").outlines[:2]
    assert len(set(lines)) == 2
    project.runpytest(lines[1]).assert_outcomes(passed=1)


def test_xdist_with_junit_and_the_report(project):
    result = project.runpytest_subprocess("--parity=build/cases", "-n2", "--junitxml=j.xml", "--parity-html=r.html")
    result.assert_outcomes(passed=2, failed=1)
    scores = {
        test.get("name"): float(test.find(".//property[@name='parity_score']").get("value"))
        for test in ElementTree.parse("j.xml").iter("testcase")
    }
    assert scores["mha/good"] <= 1 < scores["mha/wrong"]
    page = (project.path / "r.html").read_text()
    assert "2 passed, 1 failed" in page
    assert 'class="pictures"' in page


def test_nothing_is_collected_or_imported_unasked(project):
    project.makepyfile("import sys\ndef test_light(): assert not {'torch', 'numpy'} & set(sys.modules)")
    project.runpytest_subprocess().assert_outcomes(passed=1)


def test_the_garbage_collector_is_left_alone(project):
    project.makeconftest("import gc; gc.disable = gc.freeze = gc.unfreeze = None")
    project.runpytest_subprocess("--parity=build/cases").assert_outcomes(passed=2, failed=1)
