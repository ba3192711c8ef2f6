"""Generated cases, the comparison in parity.h, and its twins in C and Rust."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import torch_parity
from helpers import ROOT, built, case, run
from test_docs import snippets
from tiny_models import inputs_for, outputs_of, save, tiny
from torch_parity.verdict.expectation import Expectation
from torch_parity.verdict.judge import MAX_Z, RMS_Z, rms_of_compared

DOC = "docs/native.md"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_same_seed_gives_the_same_files_and_nothing_is_overwritten(parity, tmp_path):
    for name, seed in ("a", 1), ("b", 1), ("c", 2):
        done = parity("generate", "--out", name, "--seed", seed, "--examples=4", "--kind=encoder_layer")
    assert re.search(r"4 cases would catch \d+ of \d+ causes", done.out)
    assert contents(tmp_path / "a") == contents(tmp_path / "b") != (before := contents(tmp_path / "c"))
    assert "never overwritten" in parity("generate", "--out", "c").err
    assert contents(tmp_path / "c") == before
    assert parity("check", "c").status == 2  # it has no y, and expected.y is none


def test_existing_cases_of_any_sort_can_be_generated_from(parity, tmp_path):
    shutil.copytree(ROOT / "fixtures", tmp_path / "cases")
    model = tiny("BertModel")
    save(tmp_path / "cases/bert", model, (inputs := inputs_for(model, padded=True)) | outputs_of(model, inputs))
    assert parity("generate", "--out", "out", "cases").status == 0
    for sigma in (tmp_path / "out").rglob("expected.*.sigma.npy"):
        name = sigma.name.removeprefix("expected.").replace(".sigma", "")
        np.save(sigma.with_name(name), np.load(sigma.with_name(f"expected.{name}")).astype("f4"))
    assert {path.suffix for path in contents(tmp_path / "out")} == {".npy", ".toml", ".json"}
    assert [result.status for result in torch_parity.check_all("out")] == ["pass"] * 14


def test_a_case_that_could_pass_anything_is_left_out(parity, tmp_path):
    made = case(precision="bfloat16", head_dim=32, key_len=30)
    made.having({"q": made.arrays["q"] * 256}).write(tmp_path / "noisy")
    assert "too noisy" in parity("generate", "--out", "out", "noisy").err
    assert [path.name for path in tmp_path.iterdir()] == ["noisy"]


def test_a_native_failure_leaves_what_a_check_needs_to_name_its_cause(cpp, parity, tmp_path):
    parity("generate", "--out", "out", "--examples=1", "--set=head_dim=8", "--set=key_len=5", "--set=query_len=3")
    (folder,) = (tmp_path / "out").iterdir()
    run(*cpp(), folder)
    done = subprocess.run([*cpp("no-scale"), folder], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr[:4]) == (1, "FAIL")
    assert torch_parity.check(folder).explanations[0].causes == ("score-scale",)
    run(*cpp(), folder)
    assert torch_parity.check(folder)


# Each reads got.bin, and prints its score for the case in the current folder.
CPP = """
#include <parity.h>
int main() {
  parity::Case c = parity::cases(".").at(0);
  const std::string bytes = parity::detail::read_file("got.bin");
  const parity::Comparison result = c.compare_as<float>("y", bytes.data(), bytes.size() / 4);
  std::printf("%.17g", result ? result.score : std::max(result.score, 1.0));
}"""
C = """
static size_t load(const char* path, long start, void* to, size_t size) {
  FILE* file = fopen(path, "rb");
  fseek(file, start, SEEK_SET);
  return fread(to, size, 120, file);
}
int main(void) {
  float got[120];
  double expected[120], sigma[120];
  load("expected.y.npy", 128, expected, 8), load("expected.y.sigma.npy", 128, sigma, 8), load("got.bin", 0, got, 4);
  printf("%.17g", parity_score(got, expected, sigma, 120));
  return write_npy("y.npy", got, 120, "3, 5, 8");
}"""
RUST = """
fn doubles(path: &str) -> Vec<f64> {
    std::fs::read(path).unwrap()[128..].chunks(8).map(|b| f64::from_le_bytes(b.try_into().unwrap())).collect()
}
fn main() {
    let bytes = std::fs::read("got.bin").unwrap();
    let got: Vec<f32> = bytes.chunks(4).map(|b| f32::from_le_bytes(b.try_into().unwrap())).collect();
    print!("{}", parity_score(&got, &doubles("expected.y.npy"), &doubles("expected.y.sigma.npy")));
    write_npy("y.npy", &got, &[3, 5, 8]).unwrap();
}"""
BUILDS = {
    "cpp": (CPP, ["c++", "-std=c++17", "-O1", "-ffast-math", "-I", torch_parity.include_dir(), "main.cpp"]),
    "c": (snippets(DOC, "c")[0] + C, ["cc", "-std=c99", "-Wall", "-Werror", "main.c", "-lm"]),
    "rs": (snippets(DOC, "rust")[0] + RUST, ["rustc", "--edition=2021", "main.rs"]),
}


def has_rust():
    return shutil.which("rustc") and subprocess.run(["rustc", "-V"], capture_output=True, check=False).returncode == 0


@pytest.mark.parametrize("language", BUILDS)
def test_the_native_score_is_pythons(language, parity, tmp_path):
    if language == "rs" and not has_rust():
        pytest.skip("there is no rustc")
    source, command = BUILDS[language]
    (tmp_path / f"main.{language}").write_text(source)
    run(*command, "-o", "main", cwd=tmp_path)
    made = case("encoder_layer", key_padding_mask="bool")
    parity("generate", "--out", "out", made.write(tmp_path / "case"))
    folder, padded, y = tmp_path / "out/case", made.arrays["key_padding_mask"], made.arrays["y"]

    def native(values):
        values.astype("<f4").tofile(folder / "got.bin")
        return float(run(tmp_path / "main", cwd=folder))

    with (whole := built(made)).isolated():
        expectation = Expectation(whole)
        sigma = list(expectation.levels())[-1].sigma["y"]
    for wrong in y, y * 1.0001, y + 1e-3 * (np.arange(y.size).reshape(y.shape) == 1):
        z = np.where(padded[..., None], 0, wrong.astype("f4") - expectation.exact["y"]) / sigma
        assert native(wrong) == pytest.approx(
            max(np.abs(z).max() / MAX_Z, rms_of_compared(whole.outputs[0], z) / RMS_Z)
        )
    assert native(np.where(padded[..., None], 7, y)) == native(y) < 1
    assert native(np.where(padded[..., None], np.nan, y)) > 1e100
    native(y)
    assert torch_parity.check(folder)


def test_the_documented_loop_fails_without_cases_and_on_a_wrong_size(parity, tmp_path):
    body = 'return c.read(c.has("short") ? "short" : "expected.y").data;'
    layer = f"std::vector<float> my_layer(const parity::Case& c) {{ {body} }}"
    (tmp_path / "main.cpp").write_text(snippets(DOC, "cpp")[0] + layer)
    run("c++", "-std=c++17", "-I", torch_parity.include_dir(), "main.cpp", cwd=tmp_path)

    def outcome():
        done = subprocess.run("./a.out", capture_output=True, text=True, check=False)
        return done.stderr if done.returncode else "pass"

    assert "there is no generated case" in outcome()
    parity("generate", "--out", "generated", "--examples=3")
    assert outcome() == "pass"
    np.save(tmp_path / "generated/mha-002/short.npy", np.zeros(100_001, "f4"))
    assert "100001 values, expected" in outcome()
