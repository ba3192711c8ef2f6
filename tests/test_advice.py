"""What a failure's message says is true, and its advice works."""

import functools
import re
import tomllib

import numpy as np
import pytest
import torch

import torch_parity
from helpers import built, case, causes, drawn, random
from tiny_models import inputs_for, outputs_of, save, tiny
from torch_parity.diagnosis.pattern import describe
from torch_parity.formats.precision import round_to
from torch_parity.verdict.expectation import Expectation
from torch_parity.verdict.judge import judge


def test_no_pattern_is_seen_in_random_errors():
    made = case("encoder_layer", query_len=20)
    expectation, y = Expectation(built(made)), made.arrays["y"]
    for seed in range(150):
        rng = np.random.default_rng(seed)
        size = 10 ** rng.uniform(-5.6, 0)
        error = size * [rng.standard_normal, functools.partial(rng.standard_t, 3), rng.standard_exponential][seed % 3](
            y.shape
        )
        values = (y + error).astype("f4")
        (one,) = judge(expectation, {"y": values})
        if one.status == "fail":
            one = one._replace(output=one.output._replace(values=values))
            assert not re.search("values|constant|Only one", describe(expectation.case, one, expectation.exact["y"]))


def test_advice_is_followed_by_a_pass_and_says_what_to_use():
    for setting in {"activation": "gelu_tanh"}, {"layer_norm_eps": 0.025}, {"is_causal": True}:
        made = drawn("encoder_layer", activation="gelu").computed(**setting)
        result = made.check()
        advice = tomllib.loads(re.search(r"Or set (.*), if that", result.message)[1].replace(" and ", "\n"))
        assert advice == setting  # with round numbers
        assert made.check(**advice)
    assert (
        "Use the exact (erf) GELU in your code"
        in drawn("encoder_layer", activation="gelu").computed(activation="relu").check().message
    )


def test_a_setting_that_would_break_other_layers_is_not_offered(tmp_path):
    model, faulty = tiny("GPT2Model"), tiny("GPT2Model")
    faulty.h[1].mlp.act = torch.nn.GELU()
    inputs = inputs_for(model)
    result = torch_parity.check(save(tmp_path, model, inputs | outputs_of(faulty, inputs, states=True)))
    assert (causes(result)[0], result.explanations[0].settings) == (("activation",), {})


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "Qwen3ForCausalLM"])
def test_a_state_from_before_the_final_norm_does_not_blame_the_code(name, tmp_path):
    model, before = tiny(name), []
    inputs = inputs_for(model)
    outputs = outputs_of(model, inputs, states=True)
    [*model.base_model.children()][-1 if "GPT" in name else -2].register_forward_pre_hook(
        lambda _, x: before.append(x[0].detach())
    )
    model(**inputs)
    result = torch_parity.check(save(tmp_path, model, inputs | outputs | {"hidden_states.2": before[0]}))
    assert result.message.startswith("logits is right, and hidden_states.2 is only dumped at another point")
    assert (result.status, result.explanations) == ("fail", ())


def test_a_cause_is_found_beside_unstated_precision():
    made = drawn("encoder_layer", query_len=20, precision="float16").computed(is_causal=True).stating(precision=None)
    result = made.having({"y": made.arrays["y"].astype("f4")}).check()
    assert causes(result)[0] == ("causal", "precision")
    assert result.explanations[0].settings == {"is_causal": True, "precision": "float16"}


def test_a_small_bug_that_a_narrower_type_would_pass_is_not_called_rounding():
    made = case("encoder_layer", query_len=20)
    result = made.having({"y": made.arrays["y"] + 2e-4 * np.outer(random(20), random(8)).astype("f4")}).check()
    assert not result.explanations
    assert 'It would pass with precision = "float16", but so would a small bug' in result.message


@pytest.mark.parametrize("stated", ["float16", "tf32"])
def test_bfloat16_values_do_not_pass_for_a_wider_type(stated):
    made = case(query_len=30, key_len=64, head_dim=32)
    result = made.having({"y": round_to(made.arrays["y"], "bfloat16")}).check(precision=stated)
    assert (result.status, result.explanations[0].settings) == ("fail", {"precision": "bfloat16"})


@pytest.mark.parametrize(("form", "words"), [("%.4f", "4 decimals"), ("%.5g", "5 significant digits")])
@pytest.mark.parametrize("all_arrays", [False, True])
def test_printed_values_are_recognised(form, words, all_arrays, short_search):
    made = case("encoder_layer")
    texts = {
        name: np.char.mod(form, array).astype("f4") for name, array in made.arrays.items() if all_arrays or name == "y"
    }
    result = made.having(texts).check()
    assert causes(result) == [("precision",)]
    assert f"printed with {words}" in result.message
    assert not made.having(texts | {"y": np.char.mod(form, made.arrays["y"] ** 3).astype("f4")}).check().explanations


def test_the_worst_element_has_its_axes_named():
    made = case(batch_first=False)
    made.arrays["y"][4, 1, 7] += 1
    assert "worst at [4, 1, 7] (position 4, sample 1, channel 7)" in str(made.check())


def test_reversed_shapes_do_not_blame_a_square_matrix():
    made = drawn("llama", vocab_size=21, num_kv_heads=2).having({"y": np.zeros((3, 5, 8), "f4")})
    message = (
        made.having({name: array.reshape(array.shape[::-1]) for name, array in made.arrays.items() if "weight" in name})
        .check()
        .message
    )
    assert re.match(r'"\S+" has the shape \[8, (\d+)\].* need \[\1, 8\]', message)


def test_a_long_case_is_diagnosed_from_a_sketch():
    made = drawn("encoder_layer", batch=1, query_len=1500)
    wrong = made.having({"linear1.bias": np.zeros(11, "f4")}).computed()
    assert causes(made.having({"y": wrong.arrays["y"]}).check())[0] == ("bias-dropped",)


def test_only_cases_that_take_attention_maps_are_told_to_export_them(parity, tmp_path):
    for kind, is_told in ("encoder_layer", True), ("decoder_layer", False):
        case(kind).write(tmp_path / kind)
        parity("check", kind, "--html", f"{kind}.html", "--maps")
        assert ("Export attn_weights" in (tmp_path / f"{kind}.html").read_text()) == is_told


def test_the_worst_element_is_named_in_the_order_of_its_index():
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 5, 3, 4), np.float32)
    arrays = {"q": q, "k": k, "v": v}
    y = torch_parity.reference_outputs(arrays, head_layout="blhd")["y"].astype("f4")
    y[1, 4, 2, 3] += 1
    result = torch_parity.check(arrays | {"y": y}, head_layout="blhd", diagnose=False)
    assert "[1, 4, 2, 3] (sample 1, query 4, head 2, feature 3)" in result.outputs[0].detail
