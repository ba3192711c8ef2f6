"""Headerless dumps."""

import ml_dtypes
import numpy as np
import pytest

import torch_parity
from helpers import case


def dumped(made, folder):
    """Gives the lines that describe the dumps."""
    made._replace(arrays={}).write(folder)
    lines = ["[raw]"]
    for name, array in made.arrays.items():
        array.tofile(folder / f"{name}.bin")
        lines.append(f'"{name}.bin" = {{ shape = {list(array.shape)}, type = "{array.dtype}" }}')
    return lines


def add_lines(folder, lines):
    with open(folder / "parity.toml", "a") as file:
        file.write("\n".join(lines) + "\n")


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_dumps_give_the_result_of_the_same_arrays(tmp_path, precision):
    made = case(key_padding_mask="bool", precision=precision)
    assert made.arrays["y"].dtype in (np.float32, np.float16, ml_dtypes.bfloat16)
    add_lines(tmp_path, dumped(made, tmp_path))
    result = torch_parity.check(tmp_path)
    assert (result.status, result.score) == ("pass", made.check().score)


def test_unlisted_dumps_are_named_with_the_lines_to_add(tmp_path):
    dumped(case(), tmp_path)
    message = torch_parity.check(tmp_path).error
    assert '[raw]\n"k.bin" = [168]\n' in message
    assert '"y.bin" = [120]' in message


@pytest.mark.parametrize("name", ["y.bin", "out.raw"])
def test_one_unlisted_dump_beside_other_arrays(tmp_path, name):
    made = case()
    made.having({"y": None}).write(tmp_path)
    made.arrays["y"].tofile(tmp_path / name)
    assert f'"{name}" = [120]' in torch_parity.check(tmp_path).error
    add_lines(tmp_path, ["[raw]", f"{name} = [3, 5, 8]", "[names]", 'y = "out"'])
    assert torch_parity.check(tmp_path)


def test_a_dump_that_was_converted_or_is_no_array_is_left_alone(tmp_path):
    case().write(tmp_path)
    for name in "y.bin", "pytorch_model.bin", "tokenizer.bin":
        (tmp_path / name).write_bytes(b"1234")
    assert torch_parity.check(tmp_path)
    (tmp_path / "attn_weights.bin").write_bytes(b"1234")
    assert "attn_weights.bin is not read" in torch_parity.check(tmp_path).error


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('"y.bin" = [3, 5, 9]', "holds 480 bytes, but [raw] says float32 [3, 5, 9]"),
        ('"y.bin" = { shape = [3, 5, 8], type = "float" }', "Use one of"),
        ('"y.bin" = { shape = [3, 5, 8], dtype = "float16" }', "must be a shape"),
        ('"y.bin" = [3, -5, 8]', "must be a shape"),
        ('"y.bin" = [99999999999, 99999999999]', "over the limit"),
        ('"y.bin" = [3, 5, 8]\n"attn_weights.bin" = [1]', "there is no such file"),
        ("is_causal = true", "Settings go above [raw]"),
    ],
)
def test_mistakes(tmp_path, line, words):
    made = case()
    made.having({"y": None}).write(tmp_path)
    made.arrays["y"].tofile(tmp_path / "y.bin")
    add_lines(tmp_path, ["[raw]", line])
    assert words in torch_parity.check(tmp_path).error


def test_a_folder_above_may_list_the_dumps_of_many_cases(tmp_path):
    lines = [dumped(case(seed=seed), tmp_path / str(seed)) for seed in range(2)][-1]
    add_lines(tmp_path, [*lines, '"attn_weights.bin" = [3, 5, 7]'])
    assert [result.status for result in torch_parity.check_all(tmp_path)] == ["pass", "pass"]
