import os
import subprocess
import sys
import zipfile

import pytest

from helpers import ROOT, run

PACKAGE = ROOT / "harness" / "torch_parity"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = {path for path in PACKAGE.rglob("*") if path.is_file() and path.suffix != ".pyc"}
    assert names == {path.relative_to(PACKAGE.parent).as_posix() for path in files}
    assert "torch_parity/include/parity.h" in names


def test_the_command_and_pytest_work_from_the_installed_wheel(wheel, tmp_path):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", tmp_path / "site", wheel)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    parity = tmp_path / "site" / "bin" / "parity"
    assert run(parity, "--include-dir", **options).startswith(str(tmp_path))
    assert run(parity, "check", ROOT / "fixtures", **options).endswith("\n13 passed, 0 failed\n")
    assert run(parity.with_name("torch-parity"), "--version", **options) == run(parity, "--version", **options)
    assert "13 passed" in run(sys.executable, "-m", "pytest", f"--parity={ROOT / 'fixtures'}", **options)
