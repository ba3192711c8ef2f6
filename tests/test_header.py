"""parity.h against NumPy, under AddressSanitizer."""

import io
import signal
import subprocess
import tomllib

import hypothesis
import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from safetensors.numpy import save_file

import torch_parity
from helpers import damaged, random, run

PROGRAM = r"""
#include <parity.h>
#include <iostream>

template <class T>
void copy(parity::Case& c, const std::string& from, const std::string& to) {
  const auto array = c.read<T>(from);
  c.write(to, array.data, array.shape);
}

int main(int argc, char** argv) {
  parity::Case c(argv[1]);
  for (int i = 3; i < argc; ++i) try {
    const std::string mode = argv[2], name = argv[i];
    if (mode == "copy") {
      copy<double>(c, name, "wide");
      copy<double>(c, name, "out.npz/wide");
      copy<float>(c, name, "out.npz/narrow");
    }
    if (mode == "fresh") parity::Case::fresh(argv[1]).write(name, std::vector<float>(1), {1});
    if (mode == "member") c.write(name, std::vector<float>(1), {1});
    if (mode == "set") c.set(name, "word");
    if (mode == "read") c.read(name);
    if (mode == "integers") c.read<int>(name);
    if (mode == "short") c.write(name, std::vector<float>(5), {2, 3});
    if (mode == "types") {
      const std::uint16_t bits[] = {0x3c00, 0xc000};
      c.write_as<parity::float16>("half", bits, {2});
      c.write_as<parity::bfloat16>("brain", bits, {1, 2});
      c.write("flags", std::vector<bool>{true, false}, {2});
      c.write("ids", std::array<std::int64_t, 2>{-1, 7}, {2});
    }
    if (mode == "settings") {
      c.set("num_heads", c.get<int>("num_heads") + c.get<int>("absent", 1));
      c.set("activation", c.get<std::string>("activation") + "_tanh");
      c.set("is_causal", !c.get<bool>("norm_first"));
      c.set("layer_norm_eps", 1e-12);
    }
    std::cout << "ok\n";
  } catch (const parity::Error& error) {
    std::cout << "refused " << std::quoted(error.what()) << "\n";
  }
}
"""
TYPES = ["<f4", ">f4", "<f8", ">f8", "<f2", "?", "i1", "u1", "<i2", ">u2", "<i4", "<u4", "<i8"]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    source = tmp_path_factory.mktemp("header") / "program.cpp"
    source.write_text("#include <iomanip>" + PROGRAM)
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fno-sanitize-recover=all"]
    run(
        "c++",
        *flags,
        "-fsanitize=address,undefined",
        "-I",
        torch_parity.include_dir(),
        source,
        "-o",
        source.with_suffix(""),
    )
    return lambda *arguments: run(source.with_suffix(""), *arguments, errors="replace")


@hypothesis.settings(max_examples=60)
@hypothesis.given(
    array=arrays(st.sampled_from(TYPES), array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)),
    order=st.sampled_from("CF"),
    name=st.sampled_from(["in", "in.npz/member"]),
)
def test_a_round_trip(program, tmp_path_factory, array, order, name):
    folder = tmp_path_factory.mktemp("trip")
    np.save(folder / "in.npy", np.array(array, order=order))
    np.savez(folder / "in.npz", other=np.ones(3), member=np.array(array, order=order))
    assert program(folder, "copy", name) == "ok\n"
    with np.load(folder / "out.npz") as out, np.errstate(all="ignore"):
        for found, dtype in (np.load(folder / "wide.npy"), "f8"), (out["wide"], "f8"), (out["narrow"], "f4"):
            np.testing.assert_array_equal(found, array.astype(dtype), strict=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_value(program, tmp_path, dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    np.save(tmp_path / "in.npy", values)
    program(tmp_path, "copy", "in")
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(np.load(tmp_path / "wide.npy"), values.astype(np.float64))


def test_other_types_are_written(program, tmp_path):
    program(tmp_path, "types", "")
    found = {path.stem: np.load(path) for path in tmp_path.iterdir()}
    found["brain"] = found["brain"].view(ml_dtypes.bfloat16)
    assert {name: array.tolist() for name, array in found.items()} == {
        "half": [1, -2],
        "brain": [[2**-7, -2]],
        "flags": [1, 0],
        "ids": [-1, 7],
    }


def test_settings_are_read_and_changed_in_place(program, tmp_path):
    lines = ["\ufeffnum_heads=2 # two", 'activation = "gelu"', "norm_first = false", "[names]", "x = 'input'"]
    (tmp_path / "parity.toml").write_text("\r\n".join(lines))
    program(tmp_path, "settings", "")
    assert tomllib.loads((tmp_path / "parity.toml").read_text()) == {
        "num_heads": 3,
        "activation": "gelu_tanh",
        "norm_first": False,
        "is_causal": True,
        "layer_norm_eps": 1e-12,
        "names": {"x": "input"},
    }


def test_a_fresh_case_loses_only_an_earlier_export(program, tmp_path):
    for name in "x.npy", "W.NPZ", "y.safetensors", "y.bin", "notes.txt", "weights.bin":
        (tmp_path / name).write_text("earlier")
    save_file({"w_q.weight": random(2)}, tmp_path / "model.safetensors")
    save_file({"x": random(2), "logits": random(2)}, tmp_path / "io.safetensors")
    (tmp_path / "parity.toml").write_text(mine := "# mine\nnum_heads = 2\n")
    program(tmp_path, "set", "activation")
    program(tmp_path, "fresh", "y.npy")
    assert "holds model.safetensors notes.txt parity.toml weights.bin y.npy" in program(tmp_path, "read", "x")
    assert (tmp_path / "parity.toml").read_text() == mine
    program(tmp_path / "absent", "read", "x")
    assert not (tmp_path / "absent").exists()


def test_an_archive_keeps_its_other_members(program, tmp_path):
    np.savez(tmp_path / "w.npz", first=random(3))
    for name in "second", "third", "second":
        program(tmp_path, "member", f"w.npz/{name}")
    with np.load(tmp_path / "w.npz") as archive:
        assert (archive.files, archive["first"].tolist()) == (["first", "second", "third"], random(3).tolist())
    np.savez_compressed(tmp_path / "packed.npz", first=random(3))
    before = (tmp_path / "packed.npz").read_bytes()
    assert "it is compressed" in program(tmp_path, "member", "packed.npz/second")
    assert (tmp_path / "packed.npz").read_bytes() == before


def test_a_list_of_several_lines_is_replaced_or_kept_whole(program, tmp_path):
    (tmp_path / "parity.toml").write_text('include = [\n "kind = ]", # [\n]\n"ignore" = [\n "a\\"",\n]\nbias = true\n')
    program(tmp_path, "set", "ignore", "kind")
    found = tomllib.loads((tmp_path / "parity.toml").read_text())
    assert found == {"include": ["kind = ]"], "ignore": "word", "bias": True, "kind": "word"}


def test_it_builds_after_windows_macros_and_without_exceptions(tmp_path):
    (tmp_path / "main.cpp").write_text(
        "#include <bits/stdc++.h>\n#define max(a, b) a\n#define min(a, b) a\n#include <parity.h>\n"
        'int main() { auto c = parity::Case::fresh("c"); c.set("n", c.get<int>("n", 1)); c.read("absent"); }'
    )
    run("c++", "-std=c++17", "-fno-exceptions", "-I", torch_parity.include_dir(), "main.cpp", cwd=tmp_path)
    done = subprocess.run("./a.out", cwd=tmp_path, capture_output=True, check=False)
    assert done.returncode == -signal.SIGABRT
    assert done.stderr.startswith(b"parity: c/absent.npy: ")


def test_the_standard_s_bfloat16_is_not_written_as_float16(tmp_path):
    """Before GCC 13 there is no std::bfloat16_t, so this one has its traits."""
    (tmp_path / "main.cpp").write_text(
        """
        #include <limits>
        #include <type_traits>
        struct Brain { unsigned short bits; };
        template <> struct std::is_floating_point<Brain> : std::true_type {};
        template <> struct std::numeric_limits<Brain> { static constexpr int digits = 8; };
        #include <parity.h>
        int main() { parity::Case(".").write("y", std::vector<Brain>{{0xc040}}, {1}); }
        """
    )
    run("c++", "-std=c++17", "-I", torch_parity.include_dir(), "main.cpp", cwd=tmp_path)
    run("./a.out", cwd=tmp_path)
    assert np.load(tmp_path / "y.npy").view(ml_dtypes.bfloat16).tolist() == [-3]


def test_mistakes_throw_with_the_name(program, tmp_path):
    np.save(tmp_path / "x.npy", random(3))
    assert "x.npy: it holds floating-point numbers" in program(tmp_path, "integers", "x")
    assert "absent.npy" in program(tmp_path, "read", "absent")
    assert "there are 5 values, but the shape needs 6" in program(tmp_path, "short", "y")


@pytest.mark.parametrize(("save", "name"), [(np.save, "{}"), (np.savez, "{}.npz/arr_0")])
def test_damaged_files(program, tmp_path, save, name):
    save(file := io.BytesIO(), np.asfortranarray(random(3, 4)))
    whole = file.getvalue()

    def answers(contents):
        for number, content in enumerate(contents):
            (tmp_path / f"{number}.{'npy' if save is np.save else 'npz'}").write_bytes(content)
        lines = program(tmp_path, "read", *map(name.format, range(len(contents)))).splitlines()
        return {line.partition(" ")[0] for line in lines} & {"ok", "refused"}

    assert answers([whole]) == {"ok"}
    assert answers([whole[:length] for length in range(len(whole) - 6)]) == {"refused"}
    assert "refused" in answers(list(damaged(whole, 1500)))
