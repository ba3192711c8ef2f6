"""Data on which wide noise would hide a real fault. Each test has the wrong output and its correct twin."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import careless
from helpers import built, case, causes, drawn, filled, random
from torch_parity.formats.precision import round_to
from torch_parity.verdict.expectation import Expectation


def assert_told_apart(right, wrong):
    assert (result := right.check(diagnose=False)), result
    assert wrong.check(diagnose=False).status == "fail"


def test_zeros_in_padded_rows_widen_nothing():
    made = drawn("encoder_layer", num_heads=6, head_dim=128, dim_feedforward=1536, query_len=12, activation="gelu")
    padding = np.arange(12) >= np.array([[2], [3], [7]])
    made = made.having({"key_padding_mask": padding}).stating(key_padding_mask="bool")
    zeroed = filled(made, {"x": made.arrays["x"] * ~padding[..., None]})
    for fault in {"activation": "gelu_tanh"}, {"layer_norm_eps": 1e-4}:
        assert_told_apart(zeroed.computed(), zeroed.computed(**fault))

    def noise(one):
        *_, level = Expectation(built(one.computed())).levels()
        return level.sigma["y"][~padding].mean()

    assert noise(zeroed) == pytest.approx(noise(made), rel=0.05)


def test_a_constant_upstream_gradient_does_not_widen_the_forward_pass():
    made = drawn("encoder_layer", head_dim=128, gradients=True, activation="gelu")
    results = (
        one.computed(activation="gelu_tanh").check(diagnose=False) for one in (made, filled(made, {"grad.y": 1}))
    )
    random_upstream, constant_upstream = (result.outputs[0].score for result in results)
    assert constant_upstream == pytest.approx(random_upstream, rel=0.2)


def test_one_repetitive_sample_does_not_widen_the_others():
    made = drawn(batch=2, num_heads=1, head_dim=16, query_len=8, key_len=5000)
    for name in "kv":
        made.arrays[name][0] = made.arrays[name][0, 0]
    right = careless.computed(made, attention=careless.loop_attention)
    assert_told_apart(right, right.having({"y": right.arrays["y"] * np.float32([1, 1 + 5e-5])[:, None, None]}))


@pytest.mark.parametrize(("precision", "keys"), [("float32", 6000), ("float16", 1500)])
def test_one_lost_key_of_many(precision, keys):
    made = drawn(seed=4, batch=1, num_heads=1, head_dim=16, query_len=300, key_len=keys, precision=precision)
    attend = functional.scaled_dot_product_attention
    wrong = careless.computed(made, attention=lambda q, k, v: attend(q, k[:, :, 1:], v[:, :, 1:]))
    assert_told_apart(careless.computed(made, attention=careless.loop_attention), wrong)


def test_the_first_rows_of_a_causal_case_have_the_noise_of_their_few_keys():
    right = case(batch=1, query_len=1500, key_len=1500, is_causal=True)
    y = right.arrays["y"].copy()
    y[:, 1] *= 1 + 1e-5
    assert_told_apart(right, right.having({"y": y}))


@pytest.mark.parametrize("channels", [[5], [5, 17, 40]])
def test_huge_channels_do_not_hide_a_layer_that_never_ran(channels):
    made = drawn("encoder_layer", head_dim=48, dim_feedforward=96, norm_first=True, precision="bfloat16")
    huge = np.isin(np.arange(96), channels)
    # As in trained models, the norms undo the outliers.
    share, rms = huge.mean(), 512 * huge.mean() ** 0.5
    values = {"x": np.where(huge, 512, made.arrays["x"])}
    for norm in "norm1", "norm2":
        values |= {f"{norm}.weight": np.where(huge, 0, rms), f"{norm}.bias": np.where(huge, 0, 512 * share)}
    made = filled(made, {name: round_to(array, "bfloat16") for name, array in values.items()})
    assert_told_apart(made.computed(), made.having({"y": made.arrays["x"]}))


def test_a_huge_channel_does_not_make_a_vague_case_conclusive():
    made = drawn(precision="bfloat16")
    offset = np.full(8, 200, np.float32)
    cancelling = round_to(-made.arrays["w_o.weight"] @ offset + 4096 * (np.arange(8) == 0), "bfloat16")
    assert made.having({"w_v.bias": offset, "w_o.bias": cancelling}).computed().check().status == "inconclusive"


def with_first_state(made, **fault):
    first = drawn("encoder", num_layers=1, activation="gelu", precision=made.settings["precision"])
    state = first.having({name: made.arrays[name] for name in first.arrays}).computed(**fault).arrays["y"]
    return made.computed(**fault).having({"hidden_states.1": state}).stating(precision=None)


@pytest.mark.parametrize(("narrow", "wide"), [("hidden_states.1", "y"), ("y", "hidden_states.1")])
def test_one_narrow_array_does_not_loosen_another(narrow, wide):
    def status_of_wide(**fault):
        made = with_first_state(drawn("encoder", activation="gelu"), **fault)
        result = made.having({narrow: made.arrays[narrow].astype(np.float16)}).check(diagnose=False)
        return {output.name: output.status for output in result.outputs}

    assert status_of_wide() == {narrow: "pass", wide: "pass"}
    assert status_of_wide(activation="gelu_tanh")[wide] == "fail"


def test_an_array_that_was_only_widened_does_not_tighten_another():
    made = with_first_state(drawn("encoder", activation="gelu", precision="float16"))
    result = made.having({"y": made.arrays["y"].astype(np.float32)}).check()
    assert (result.status, result.precision) == ("pass", "float16")


def test_16_bit_inputs_and_output_show_the_precision_of_float32_gradients():
    made = case("encoder_layer", precision="float16", gradients=True).stating(precision=None)
    gradient = made.arrays["grad.norm1.bias"].astype(np.float32) * (1 + 2**-20)
    result = made.having({"x": made.arrays["x"].astype(np.float16), "grad.norm1.bias": gradient}).check()
    assert (result.status, result.precision) == ("pass", "float16")


# Faults that are smaller than the noise


def wide_layer(**options):
    return drawn("encoder_layer", num_heads=4, head_dim=128, dim_feedforward=1024, **options)


@pytest.mark.parametrize("diagnose", [True, False])
def test_a_known_fault_that_fits_within_the_noise_fails_and_is_named(diagnose):
    made = filled(wide_layer(), {"x": random(3, 5, 512) * 1.5})
    assert made.computed().check()
    result = made.computed(layer_norm_eps=1e-6).check(diagnose=diagnose)
    assert (result.status, causes(result)) == ("fail", [("norm-eps",)])
    assert result.score < 1
    assert "follows this fault too closely" in result.message
    assert made.computed(layer_norm_eps=1e-6).check(**result.explanations[0].settings)


def test_such_a_fault_is_found_in_a_long_sequence_too():
    made = drawn("encoder_layer", batch=1, query_len=1100, num_heads=4, head_dim=128, is_causal=True)
    result = filled(made, {"x": random(1, 1100, 512) * 1.5}).computed(layer_norm_eps=1e-6).check(diagnose=False)
    assert (result.status, causes(result)) == ("fail", [("norm-eps",)])
    assert result.score < 1


def test_init_finds_a_setting_that_is_wrong_within_the_noise(parity):
    folder = filled(wide_layer(), {"x": random(3, 5, 512) * 1.5}).computed(layer_norm_eps=1e-6).write("case")
    (folder / "parity.toml").unlink()
    assert "layer_norm_eps = 1e-06" in parity("init", folder, "--set", "num_heads=4").out


@pytest.mark.parametrize("width", [128, 192, 256])
def test_bfloat16_that_truncates_is_not_taken_for_an_unbiased_variance(width):
    made = drawn("encoder_layer", head_dim=width // 2, query_len=40, precision="bfloat16")
    made = filled(made, {"norm2.weight": 1, "norm2.bias": 0})
    y = careless.cut(torch.tensor(made.computed(precision="float32").arrays["y"]), 7)
    assert (result := made.having({"y": y.numpy()}).check()), result


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_equal_errors_of_equal_tokens_are_no_evidence_of_a_fault(precision):
    for seed in range(12):
        made = drawn("encoder_layer", seed, head_dim=2, query_len=200, activation="gelu", precision=precision)
        assert (result := filled(made, {"x": made.arrays["x"][0, 0]}).computed().check()), result
