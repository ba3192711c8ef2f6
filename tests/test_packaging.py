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
        names = {name for name in archive.namelist() if ".dist-info/" not in name and ".data/" not in name}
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


def test_cmake_finds_the_package_that_pip_has_installed(wheel, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        tmp_path / "env/bin/python",
        "install",
        "--no-deps",
        "--no-index",
        wheel,
    )
    lines = ["cmake_minimum_required(VERSION 3.18)", "project(mine NONE)", "find_package(torch_parity REQUIRED)"]
    lines += ["get_target_property(folder torch_parity::header INTERFACE_INCLUDE_DIRECTORIES)"]
    (tmp_path / "CMakeLists.txt").write_text("\n".join([*lines, 'message(STATUS "${PARITY} ${folder}")']))
    path = f"{tmp_path / 'env/bin'}{os.pathsep}{os.environ['PATH']}"
    out = run("cmake", "-B", "build", cwd=tmp_path, env=os.environ | {"PATH": path})
    assert f"{tmp_path}/env/bin/torch-parity {tmp_path}/env/include/torch_parity\n" in out
    assert (tmp_path / "env/include/torch_parity/parity.h").exists()
