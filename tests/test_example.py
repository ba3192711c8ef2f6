import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from helpers import ROOT, run
from test_docs import snippets
from torch_parity.folders.find import find_cases
from torch_parity.models.build import read_folder

PARITY = Path(sys.executable).with_name("parity")
PACKAGE = ROOT / "harness" / "torch_parity"


def configure(source, folder, *options):
    run("cmake", "-S", source, "-B", folder, f"-Dtorch_parity_DIR={PACKAGE / 'cmake'}", *options)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpp")
    configure(ROOT / "examples" / "cpp", folder, f"-DPARITY={PARITY}", "-DCMAKE_CXX_FLAGS_RELEASE=-O1")  # builds sooner
    run("cmake", "--build", folder, "--parallel", 2)
    return folder


def ctest(folder, *options, **environment):
    command = [shutil.which("ctest"), "--output-on-failure", *options]
    return subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True, check=False
    ).stdout


def test_ctest_exports_checks_and_sweeps(build):
    out = ctest(build)
    assert "0 tests failed out of 17" in out
    assert "export_fixtures/mha/" in out


def test_generated_cases_pass_with_no_python_on_the_path(build, tmp_path):
    run(PARITY, "generate", "--kind=decoder_layer", "--examples=5", "--out", tmp_path / "generated")
    try:
        configure(ROOT / "examples" / "cpp", build, f"-DGENERATED={tmp_path / 'generated'}")
        assert "0 tests failed out of 5" in ctest(build, PATH="")
        shutil.rmtree(tmp_path / "generated")
        assert "1 tests failed out of 1" in ctest(build, PATH="")
    finally:
        configure(ROOT / "examples" / "cpp", build, "-DGENERATED=")


EXPORT = """
#include <parity.h>
int main(int, char** argv) {
  const std::string mode = std::getenv("MODE");
  for (const std::string name : {"first", "a second"}) {
    if (mode == "nothing") return 0;
    auto c = parity::Case::fresh(std::string(argv[1]) + "/" + name);
    c.set("reference", "torch.nn.ReLU");
    c.write("x", std::vector{-1.f, 2.f}, {2});
    c.write("y", std::vector{name == mode ? -1.f : 0.f, 2.f}, {2});
  }
  return mode == "crash";
}"""


def test_the_documented_cmake_lines_give_one_test_for_each_case(tmp_path):
    (source := tmp_path / "my project").mkdir()
    lines = snippets("docs/native.md", "cmake")[0]
    (source / "CMakeLists.txt").write_text(f"cmake_minimum_required(VERSION 3.18)\nproject(mine CXX)\n{lines}")
    (source / "export_cases.cpp").write_text(EXPORT)
    configure(source, build := source / "build", f"-DPARITY={PARITY}")
    run("cmake", "--build", build)
    assert "0 tests failed out of 3" in ctest(build, MODE="right")
    out = ctest(build, "-R", "second", MODE="a second")
    assert "1 tests failed out of 2" in out
    assert "worst at [0]" in out
    for mode in "nothing", "crash":
        assert "1 tests failed out of 1" in ctest(build, MODE=mode)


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


ADAPTER = """
#include <parity.h>
int main(int argc, char** argv) {
  const std::string mode = std::getenv("MODE");
  if (mode == "silent") return 0;
  const int status = parity::serve(argc, argv, [&](parity::Case& c) {
    auto x = c.read("x");
    for (float& value : x.data) value = mode == "right" ? std::max(value, 0.f) : value;
    if (mode == "ignored") c.compare("y", x.data);
    else if (mode != "idle") c.write("y", x.data, x.shape);
    return mode == "declined" ? parity::unsupported : 0;
  });
  return mode == "lost status" ? 0 : status;
}"""


def test_a_generated_case_passes_only_if_it_was_compared(tmp_path):
    lines = snippets("docs/native.md", "cmake")[0].replace(
        "tests(export_cases", "tests(export_cases GENERATED generated"
    )
    (tmp_path / "CMakeLists.txt").write_text(f"cmake_minimum_required(VERSION 3.18)\nproject(mine CXX)\n{lines}")
    (tmp_path / "export_cases.cpp").write_text(ADAPTER)
    options = "--set=reference=torch.nn.ReLU", "--input=x=size", "--set=size=40", "--examples=1"
    run(PARITY, "generate", *options, "--out", tmp_path / "generated")
    configure(tmp_path, build := tmp_path / "build")
    run("cmake", "--build", build)

    def passing():
        modes = "right", "wrong", "ignored", "lost status", "idle", "silent"
        return [mode for mode in modes if "100% tests passed" in ctest(build, MODE=mode)]

    assert passing() == ["right"]
    assert "Skipped" in ctest(build, MODE="declined")
    (settings,) = (tmp_path / "generated").glob("*/parity.toml")
    settings.write_text('known_failure = "not yet"\n' + settings.read_text())
    assert passing() == ["wrong", "ignored", "lost status"]
