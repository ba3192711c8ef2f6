import sys
from pathlib import Path

import numpy as np
import pytest

from helpers import ROOT, run
from torch_parity.folders.find import find_cases
from torch_parity.models.build import read_folder


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpp")
    run("cmake", "-S", ROOT / "examples" / "cpp", "-B", folder, f"-DPARITY={Path(sys.executable).with_name('parity')}")
    run("cmake", "--build", folder, "--parallel", 2)
    return folder


def test_ctest_exports_checks_and_sweeps(build):
    assert "0 tests failed out of 6" in run("ctest", "--output-on-failure", cwd=build)


def test_the_committed_fixtures_are_what_the_example_exports(build, tmp_path):
    def contents(root):
        return {
            (Path(folder.path).relative_to(root), stored.origin): stored.read().astype(float)
            for folder in find_cases([str(root)], {})
            for stored in read_folder(folder)[0]
        }

    run(build / "export_fixtures", tmp_path)
    fresh, committed = contents(tmp_path), contents(ROOT / "fixtures")
    assert fresh.keys() == committed.keys()
    for key, values in fresh.items():  # compilers differ in their last digits
        np.testing.assert_allclose(values, committed[key], atol=1e-3, err_msg=str(key))
