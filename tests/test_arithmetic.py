"""Correct code with approximate arithmetic fails, and is told the setting under which it passes."""

import functools

import numpy as np
import pytest
import torch

import careless
from helpers import case, causes, drawn, random
from torch_parity.verdict import rounding

LAYER = {"kind": "encoder_layer", "query_len": 9, "head_dim": 8}


def summing_in(dtype):
    return {"linear": functools.partial(careless.loop_linear, dtype=dtype)}


APPROXIMATIONS = {
    "exp of degree 4": ({"query_len": 9}, {"attention": careless.attention_with_fast_exp(4)}, "function_error", "exp"),
    "exp of degree 2": (LAYER, {"attention": careless.attention_with_fast_exp(2)}, "function_error", "exp"),
    "erf": (LAYER | {"activation": "gelu"}, {"activation": careless.gelu_with_fast_erf}, "function_error", "erf"),
    "rsqrt": (LAYER, {"layer_norm": careless.norm_with_fast_rsqrt}, "function_error", "rsqrt"),
    "float16 sums": ({"vdim": 2000, "precision": "float16"}, summing_in(torch.float16), "accumulator", "in float16"),
    "bfloat16 sums": (
        {"vdim": 1000, "precision": "bfloat16"},
        summing_in(torch.bfloat16),
        "accumulator",
        "in bfloat16",
    ),
}


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 7])  # the first run of the last leaves one token nearly still
def test_narrow_sums_are_named_whatever_the_noise_s_seed(seed, monkeypatch):
    monkeypatch.setattr(rounding, "SEED", rounding.SEED + seed)
    options, functions, _, _ = APPROXIMATIONS["float16 sums"]
    assert causes(careless.computed(drawn(**options), **functions).check()) == [("precision",)]


@pytest.mark.parametrize("name", APPROXIMATIONS)
def test_the_failure_names_a_setting_that_passes(name):
    options, functions, setting, words = APPROXIMATIONS[name]
    made = careless.computed(drawn(**options), **functions)
    result = made.check()
    assert (result.status, causes(result)) == ("fail", [("precision",)])
    (explanation,) = result.explanations
    assert list(explanation.settings) == [setting]
    assert words in explanation.summary
    assert made.check(**explanation.settings)


def test_a_stated_function_error_still_shows_a_real_fault():
    assert (
        drawn(**LAYER, activation="gelu").computed(activation="gelu_quick").check(function_error=1e-4).status == "fail"
    )


@pytest.mark.parametrize(
    ("name", "seed"), [("linear1.weight", 0), *(("self_attn.w_v.weight", seed) for seed in (2, 3))]
)
def test_a_small_unknown_fault_is_not_taken_for_an_approximation(name, seed):
    made = drawn(**LAYER, seed=seed, activation="gelu")
    bent = made.arrays[name] + random(*made.arrays[name].shape, seed=seed) * 1e-4
    y = made.having({name: bent}).computed().arrays["y"]
    result = made.having({"y": y}).check()
    assert (result.status, causes(result)) == ("fail", [])


def test_values_that_fit_bfloat16_are_not_called_float16():
    made = case(precision="bfloat16", query_len=40, key_len=40)
    result = made.having({"y": made.arrays["y"].astype(np.float32)}).check(precision="float32")
    assert result.explanations[0].settings == {"precision": "bfloat16"}
