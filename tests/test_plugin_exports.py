"""pytest judges what a run exports, never what was on disk before it."""

import pytest

from helpers import case

SPOIL = """
import shutil, numpy as np, pytest
def spoil(folder="build/cases/a"):
    np.save(f"{folder}/y.npy", -np.load(f"{folder}/y.npy"))
"""


@pytest.fixture
def project(pytester):
    case().write("build/cases/a")
    pytester.makeini("[pytest]")
    return pytester


@pytest.mark.parametrize("place", ["conftest", "build/conftest", "build/cases/a/conftest"])
@pytest.mark.parametrize(
    "exporter",
    [
        "@pytest.fixture(scope='session', autouse=True)\ndef export(): spoil()",
        "@pytest.fixture(autouse=True)\ndef export(): spoil()",
        "def pytest_runtest_setup(item): spoil()",
    ],
)
def test_fixtures_and_hooks_run_before_a_case(project, place, exporter):
    project.makepyfile(**{place: SPOIL + exporter})
    project.runpytest("--parity=build/cases").assert_outcomes(failed=1)


def test_a_conftest_that_pytest_has_collected_itself(project):
    case().write("tests/cases/a")
    fixture = "@pytest.fixture(scope='session', autouse=True)\ndef export(): spoil('tests/cases/a')"
    project.makepyfile(**{"tests/conftest": SPOIL + fixture, "tests/test_own": "def test_own(): assert 1 + 1 == 2"})
    project.runpytest("--parity=tests/cases", "-m", "parity").assert_outcomes(failed=1, deselected=1)


def test_cases_outside_the_root_get_its_hooks(project, tmp_path):
    project.makeconftest(SPOIL + f"def pytest_runtest_setup(item): spoil({str(case().write(tmp_path))!r})")
    project.runpytest(f"--parity={tmp_path}").assert_outcomes(failed=1)


@pytest.mark.parametrize(
    "export",
    [
        "np.save('build/cases/a/attn_weights.npy', np.zeros((3, 5, 7), 'f4'))",
        "open('build/parity.toml', 'x').write('scale = 3')",
        "shutil.rmtree('build/cases/a')",
    ],
)
def test_files_and_settings_that_a_test_changes_are_seen(project, export):
    project.makepyfile(test_export=SPOIL + f"def test_export(): {export}")
    project.runpytest("--parity=build/cases", "-Wignore").assert_outcomes(passed=1, failed=1)


@pytest.mark.parametrize("workers", [[], ["-n1"]])
def test_a_case_that_appears_after_collection_fails_the_run(project, workers):
    project.makepyfile(test_export=SPOIL + "def test_export(): shutil.copytree('build/cases/a', 'build/cases/b')")
    result = (project.runpytest_subprocess if workers else project.runpytest)("--parity=build/cases", *workers)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["build/cases/b appeared after collection*"])


@pytest.mark.parametrize(
    ("export", "status"), [("spoil()", 1), ("open('build/cases/a/y.npy', 'w').close()", 1), ("spoil(); spoil()", 0)]
)
def test_a_case_that_is_exported_after_its_turn_is_checked_again(project, export, status):
    project.makeconftest("def pytest_collection_modifyitems(items): items.reverse()")
    project.makepyfile(test_export=SPOIL + f"def test_export(): {export}")
    assert project.runpytest("--parity=build/cases").ret == status


def test_no_case_of_a_long_run_is_read_ahead(project):
    made = case(batch=1, query_len=1, key_len=1)
    for number in range(210):
        made.write(f"many/{number}")
    project.makeconftest(SPOIL + "def pytest_runtest_setup(item): spoil(item.folder.path)")
    project.runpytest_subprocess("--parity=many", "--parity-no-diagnose", "--tb=no").assert_outcomes(failed=210)
