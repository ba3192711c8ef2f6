"""Large weights take shorter ways than small ones, and must give the same values and the same errors."""

import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from helpers import built, case, causes, random
from test_models import check, tiny
from torch_parity.formats.precision import numpy_type
from torch_parity.models import evaluate
from torch_parity.models.tensors import Tensors
from torch_parity.models.weights import LARGE_ARRAY
from torch_parity.numerics.arrays import LARGE, is_surely_finite, weight_to_tensor

TYPES = ["float64", "float32", "float16", "bfloat16"]
FORMS = {
    "plain": lambda array: array,
    "a part of a transpose": lambda array: array.T[100:400],
    "reversed": lambda array: array[::-1],
    "read-only": lambda array: np.frombuffer(array.tobytes(), array.dtype),
    "big-endian": lambda array: array.astype(">f4"),
}
VOCABULARY = LARGE_ARRAY // 16 + 3  # at the tiny models' width; the last piece is a short one
IDS = torch.tensor([[VOCABULARY - 1, 0, 70_001, 5, 70_001, 6]])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("stored", TYPES)
def test_a_large_weight_keeps_its_values(stored, form):
    array = FORMS[form](random(300, 500).astype(numpy_type(stored)))
    assert array.size >= LARGE
    for wanted in "float64", "float32":
        tensor = weight_to_tensor(array, getattr(torch, wanted))
        np.testing.assert_array_equal(tensor.numpy(), array.astype(wanted), strict=True)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("stored", TYPES)
def test_the_quick_look_passes_no_broken_value(stored, value):
    array = random(300, 500).astype(numpy_type(stored))
    assert is_surely_finite(array)
    array[-1, -1] = value
    assert not is_surely_finite(array)


def peak_bytes(work):
    """Of Python's and NumPy's memory, which is where the weights are."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def large_vocabulary(folder, dtype=torch.float32):
    model = tiny("gpt2", folder, dtype, vocab_size=VOCABULARY).transformer
    return model, {"input_ids": IDS, "y": model(IDS).last_hidden_state}


def change_table(folder, place, value):
    weights = load_file(folder / "model.safetensors")
    weights["transformer.wte.weight"][place] = value
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_vocabulary_passes_and_is_never_whole_in_memory(tmp_path, dtype):
    _, arrays = large_vocabulary(tmp_path, dtype)
    assert check(tmp_path, arrays)
    assert peak_bytes(lambda: check(tmp_path, arrays)) < LARGE_ARRAY * dtype.itemsize / 2


def test_faults_beside_a_large_vocabulary(tmp_path):
    model, arrays = large_vocabulary(tmp_path)
    assert causes(check(tmp_path, arrays, layer_norm_eps=1e-2)) == [("norm-eps",)]
    neighbour = model(IDS.where(IDS != 5, 4)).last_hidden_state
    assert check(tmp_path, arrays | {"y": neighbour}, diagnose=False).status == "fail"


def test_a_row_that_no_token_uses_must_be_finite(tmp_path):
    _, arrays = large_vocabulary(tmp_path)
    change_table(tmp_path, slice(10, 20), 3e38)  # their sum is not finite
    assert check(tmp_path, arrays)
    change_table(tmp_path, (VOCABULARY - 2, 3), np.nan)
    result = check(tmp_path, arrays)
    assert result.status == "error"
    assert f"holds nan at [{VOCABULARY - 2}, 3]" in result.message


@pytest.mark.parametrize("token", [-1, VOCABULARY])
def test_no_row_is_read_from_outside_the_table(tmp_path, token):
    _, arrays = large_vocabulary(tmp_path)
    result = check(tmp_path, arrays | {"input_ids": IDS.where(IDS != 5, token)})
    assert result.status == "error"
    assert str(token) in result.message


def test_a_layer_is_never_whole_in_float64():
    layer = built(case("encoder_layer", num_heads=4, head_dim=128, dim_feedforward=4096))
    one_matrix = 512 * 4096 * 8
    assert peak_bytes(lambda: evaluate.exact(layer, Tensors(layer.weights, budget=0))) < 1.5 * one_matrix
