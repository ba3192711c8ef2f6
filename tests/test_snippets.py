"""The snippets in the docs are run as they stand. tests/test_native.py and test_example.py run those of native.md."""

import importlib.util
import io
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch

import plain_torch
import torch_parity
from helpers import ROOT, case, random, run
from test_docs import PAGES, snippets

pytestmark = pytest.mark.filterwarnings("ignore")

SOME_VALUES = "int n = 0; auto some = [&](int m) { std::vector<float> v(m); for (float& x : v) ++n, x = std::sin(n * n); return v; };"  # noqa: E501
OTHER_LIBRARIES = "flax", "keras", "mlx"  # their snippets run only where they are installed


@pytest.fixture(autouse=True)
def clone(tmp_path, monkeypatch):
    """A folder like the one that a reader works in."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    (tmp_path / "examples").symlink_to(ROOT / "examples")


def shell(code, check=True):
    lines = [line for line in code.splitlines() if not line.startswith("pip install")]
    done = subprocess.run(["bash", "-ec", "\n".join(lines)], capture_output=True, text=True, check=False)
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done.stdout


def the(name, language, word):
    (code,) = [code for code in snippets(name, language) if word in code]
    return code


def executed(code, **names):
    exec(code, names)
    return names


def test_the_first_commands():
    shutil.copytree(ROOT / "fixtures", "fixtures")
    assert shell(the("README.md", "sh", "fixtures")).count("13 passed") == 2


def export_and_check(word, before):
    include, _, export = the("README.md", "cpp", word).partition("\n")
    header = '#include "examples/cpp/transformer.h"'
    Path("test.cpp").write_text(f"{include}\n{header}\nint main() {{ {SOME_VALUES} {before} {export} }}")
    assert "1 passed, 0 failed" in shell(the("README.md", "sh", "test.cpp"))


def test_the_readme_s_kernel_in_cpp():
    """With one key, the output is its value."""
    sizes = "int B = 2, H = 3, L = 1, S = 1, D = 4, m = B * H * D;"
    export_and_check("cases/kernel", f"{sizes} auto q = some(m), k = some(m), v = some(m), y = v;")


def test_the_readme_s_layer():
    export_and_check(
        "cases/first",
        """int B = 2, L = 3, S = 5, E = 8, H = 2;
        auto wq = some(E * E), wk = some(E * E), wv = some(E * E), wo = some(E * E);
        auto bq = some(E), bk = some(E), bv = some(E), bo = some(E);
        auto q = some(B * L * E), k = some(B * S * E), v = some(B * S * E);
        const example::Attention weights{{wq, bq}, {wk, bk}, {wv, bv}, {wo, bo}};
        auto y = example::attention({H}, weights, {B, L, E, q}, {B, S, E, k}, {B, S, E, v}).data;""",
    )


@pytest.mark.parametrize("name", ["README.md", "docs/attention.md"])
def test_a_kernel_in_python(name):
    executed(code := the(name, "python", "scaled_dot"))
    with pytest.raises(AssertionError, match="attention is not causal"):
        executed(code.replace("v, is_causal=True", "v"))


@pytest.mark.parametrize("name", ["README.md", "docs/references.md"])
def test_a_module_of_the_user_s(name):
    executed(code := the(name, "python", "reference=module"))
    with pytest.raises(AssertionError, match="FAIL"):
        executed(code.replace("y = module(x)", "y = module(x * 1.5 + 1)"))


def test_whole_models():
    executed(the("README.md", "python", "save_pretrained"))
    assert "1 passed" in shell(the("README.md", "sh", "cases/model"))
    executed(the("docs/models.md", "python", "save_pretrained"))
    assert torch_parity.check("case")


def test_the_walkthrough():
    name = "docs/walkthrough.md"
    (program, fix), (commands,) = snippets(name, "cpp"), snippets(name, "sh")
    failure, success = re.findall(r"(?m)^```\n(FAIL.*?|1 passed.*?)```", (ROOT / name).read_text(), re.DOTALL)
    Path("attention.cpp").write_text(program)
    assert shell(commands, check=False) == failure
    Path("attention.cpp").write_text(re.sub(r" *p\[j\] /= .*\n", fix, program))
    assert shell(commands) == success


@pytest.mark.parametrize("code", snippets("docs/exporting.md", "python"), ids=lambda code: code.split("\n")[0])
def test_an_export(code):
    for library in OTHER_LIBRARIES:
        if library in code and importlib.util.find_spec(library) is None:
            pytest.skip(f"there is no {library}")
    Path("case").mkdir()
    Path("case/parity.toml").write_text(the("docs/exporting.md", "toml", "num_heads"))
    executed(code)
    torch_parity.assert_parity("case")


@pytest.mark.parametrize("name", ["README.md", "docs/attention.md"])
def test_a_sweep_of_an_example(name):
    assert "PASS" in shell(the(name, "sh", "parity sweep").replace(" -- ", " --examples 20 -- "))


def test_the_sweeps_page(monkeypatch):
    name = "docs/sweeps.md"
    run("c++", "-std=c++17", "-O1", "-I", torch_parity.include_dir(), "examples/cpp/subject.cpp", "-o", "subject")
    assert "PASS" in shell(the(name, "sh", "parity sweep").replace(" -- ", " --examples 20 -- "))
    executed(the(name, "python", "test_attention"))["test_attention"]()

    def my_layer(arrays, settings):
        return plain_torch.outputs(arrays, settings, torch.float32)["y"]

    executed(the(name, "python", "test_layer"), my_layer=my_layer)["test_layer"]()
    monkeypatch.setattr(sys, "stdin", io.StringIO("a b\nc\n"))
    executed(the(name, "python", "sys.stdin"), compute=(folders := []).append)
    assert folders == ["a b", "c"]


RMS_NORM = """
#include <parity.h>
int main(int argc, char** argv) {
  return parity::serve(argc, argv, [](parity::Case& c) {
    auto x = c.read("x"), weight = c.read("weight");
    const size_t width = weight.data.size();
    for (size_t row = 0; row < x.data.size(); row += width) {
      float squares = 0;
      for (size_t i = 0; i < width; ++i) squares += x.data[row + i] * x.data[row + i];
      for (size_t i = 0; i < width; ++i) x.data[row + i] *= weight.data[i] / std::sqrt(squares / width + 1e-6f);
    }
    c.write("y", x.data, x.shape);
  });
}"""


def test_the_references_page():
    name = "docs/references.md"
    Path("rmsnorm.cpp").write_text(RMS_NORM)
    run("c++", "-std=c++17", "-O1", "-I", torch_parity.include_dir(), "rmsnorm.cpp", "-o", "rmsnorm")
    assert "PASS" in shell(the(name, "sh", "parity sweep"))
    executed(the(name, "python", "torch_parity.sweep"))
    layer, x = torch.nn.Conv1d(4, 6, 3), torch.tensor(random(2, 4, 9))
    settings = tomllib.loads(the(name, "toml", "Conv1d"))
    assert torch_parity.check({**layer.state_dict(), "x": x, "y": layer(x)}, **settings)


def test_the_running_page():
    shutil.copytree(ROOT / "fixtures", "build/fixtures")
    passed = re.findall(r"(\d+) passed", shell(the("docs/running.md", "sh", "pytest")))
    assert (passed[0], passed[2]) == ("13", "1")
    arrays = case("encoder_layer", num_heads=4).arrays
    names = executed(the("docs/running.md", "python", "assert_parity"), weights=arrays, x=arrays["x"], y=arrays["y"])
    assert names["result"]


def test_generating_cases():
    case().write("cases/one")
    for command in the("docs/native.md", "sh", "parity generate").splitlines():
        shutil.rmtree("generated", ignore_errors=True)
        assert "Wrote " in shell(command.replace("--kind", "--examples 3 --kind"))


def test_the_table_of_names():
    arrays = case("encoder", num_layers=1).arrays
    for leaf in "weight", "bias":
        parts = [arrays.pop(f"layers.0.self_attn.w_{part}.{leaf}") for part in "qkv"]
        arrays[f"layers.0.self_attn.w_qkv.{leaf}"] = np.concatenate(parts)
    table = the("docs/reference.md", "toml", "[names]")
    renames = {ours.format(n=0): yours.format(n=0) for ours, yours in tomllib.loads(table)["names"].items()}
    Path("case").mkdir()
    for name, array in arrays.items():
        ours = next((ours for ours in renames if name.startswith(ours)), "")
        np.save(f"case/{renames.get(ours, '')}{name.removeprefix(ours)}.npy", array)
    Path("case/parity.toml").write_text(f"num_heads = 2\n{table}")
    assert torch_parity.check("case")


def test_every_table_of_settings_is_toml():
    tables = [code for path in PAGES for code in snippets(path, "toml")]
    assert len([tomllib.loads(code) for code in tables]) >= 4
