"""Whatever could make a case pass without being checked is an error that names its cause."""

import numpy as np
import pytest

import torch_parity
from helpers import case, random

ONES = np.ones(8, np.float32)
BAD_ARRAYS = {
    "misspelt": ({"w_q.bais": ONES}, 'Did you mean "w_q.bias"'),
    "of another kind": ({"tgt": ONES}, "nothing uses"),
    "twice by case": ({"W_Q.Bias": ONES}, "comes twice"),
    "twice by packing": ({"in_proj_bias": np.ones(24, np.float32)}, "comes twice"),
    "left from an earlier export": ({"x": random(3, 5, 8), "k": None, "v": None}, '"q", which nothing uses'),
    "misnamed output": ({"y": None, "out": ONES}, 'no output, "y"'),
    "no output": ({"y": None}, "no output"),
    "no weight": ({"w_v.weight": None}, 'no "w_v.weight"'),
    "no input": ({"v": None}, 'no "v"'),
    "empty": ({"q": random(3, 0, 8), "y": random(3, 0, 8)}, "is empty"),
    "NaN weight": ({"w_o.bias": ONES * np.nan}, "must be finite"),
    "infinite input": ({"k": random(3, 7, 8) * np.inf}, "must be finite"),
    "other batch": ({"k": random(2, 7, 8)}, "do not go together"),
    "fewer values": ({"v": random(3, 6, 8)}, "do not go together"),
    "other width": ({"w_q.weight": random(8, 9)}, "need [8, 8]"),
    "integers": ({"q": np.ones((3, 5, 8), int)}, "floating-point"),
    "complex": ({"y": random(3, 5, 8).astype(complex)}, "complex128"),
    "strings": ({"y": random(3, 5, 8).astype(str)}, "cannot be judged"),
    "ambiguous mask": ({"attn_mask": np.eye(5, 7, dtype=np.float32)}, "mask_true"),
    "NaN mask": ({"attn_mask": random(5, 7) * np.nan}, "not +inf or NaN"),
    "turned mask": ({"attn_mask": random(7, 5)}, "a mask must be [L,S]"),
    "short padding": ({"key_padding_mask": np.zeros(7, bool)}, "must be [B,S]"),
    "everything hidden": ({"attn_mask": np.ones((5, 7), bool)}, "no row"),
    "half of bias_kv": ({"bias_k": ONES}, 'no "bias_v"'),
    "no upstream gradient": ({"grad.q": random(3, 5, 8)}, "grad.y"),
    "no gradient": ({"grad.y": random(3, 5, 8)}, "no gradient to check"),
}


@pytest.mark.parametrize("problem", BAD_ARRAYS)
def test_bad_arrays(problem):
    arrays, words = BAD_ARRAYS[problem]
    result = case().having(arrays).check()
    assert result.status == "error"
    assert words in result.message


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"num_heads": None}, "num_heads is not stated"),
        ({"num_heads": 3}, "does not divide"),
        ({"embed_dim": 9}, "the arrays have embed_dim = 8"),
        ({"dim_feedforward": 12}, "the arrays have dim_feedforward = 11"),
        ({"num_layers": 3}, "the arrays have num_layers = 2"),
        ({"kind": "decoder"}, '"tgt"'),
        ({"ignore": ["y"]}, "no output"),
    ],
)
def test_settings_that_contradict_the_arrays(settings, words):
    assert words in case("encoder").stating(**settings).check().error


def test_a_missing_layer():
    made = case("encoder", num_layers=3)
    without = made.having({name: None for name in made.arrays if name.startswith("layers.1.")})
    assert "layers.1 has no weights" in without.check().error


def test_ignore_takes_patterns():
    assert case().having({"debug.0": ONES, "debug.1": ONES}).check(ignore=["debug.*"])


def test_what_is_ignored_is_never_looked_at(tmp_path):
    assert case().having({"tokens": np.array(["a"])}).check(ignore=["tokens"])
    case().write(tmp_path)
    np.save(tmp_path / "words.npy", np.array(["a"]))
    np.savez(tmp_path / "extra.npz", turns=np.ones(2, complex))
    (tmp_path / "other.safetensors").write_text("version https://git-lfs")
    assert torch_parity.check(tmp_path, ignore=["words", "turns", "other.safetensors"])


def test_a_mistake_in_the_call_raises():
    with pytest.raises(torch_parity.CaseError, match='Did you mean "num_heads"'):
        torch_parity.check(case().arrays, num_head=2)


def test_assert_parity_raises_for_all_but_a_pass(tmp_path):
    made = case()
    torch_parity.assert_parity(made.write(tmp_path / "good"))
    made.computed(num_heads=1).write(tmp_path / "wrong")
    with pytest.raises(AssertionError, match="num_heads is 1, not 2"):
        torch_parity.assert_parity(tmp_path)
    with pytest.raises(AssertionError, match="does not exist"):
        torch_parity.assert_parity(tmp_path / "absent")
    with pytest.raises(torch_parity.CaseError, match="holds 2 cases"):
        torch_parity.check(tmp_path)


def test_an_attention_over_the_limit_is_refused_before_any_work():
    x = np.zeros((300_000, 8), np.float32)
    assert "over the limit" in case().having(dict.fromkeys("qkvy", x)).check().error
