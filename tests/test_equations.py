"""Both forward passes of the package, and their gradients, against whole torch.nn modules in float64."""

import hypothesis
import numpy as np
import pytest
import torch

import plain_torch
from helpers import Made, built, drawn
from torch_parity import strategies
from torch_parity.models import evaluate
from torch_parity.models.tensors import Tensors
from torch_parity.models.transformer import torch_modules as modules
from torch_parity.numerics import masks

KINDS = ["mha", "encoder_layer", "decoder_layer", "encoder", "decoder", "transformer"]
FEATURES = ["bias", "batch_first", "is_causal", "norm_first", "activation", "attn_mask", "key_padding_mask"]
SIZES = {"query_len": range(1, 20), "key_len": range(1, 20), "head_dim": range(1, 6), "num_heads": range(1, 5)}


def assert_both_agree_with_torch(arrays, settings):
    expected = {name: t.numpy() for name, t in plain_torch.outputs(arrays, settings, torch.float64).items()}
    case = built(Made(settings, arrays | expected))
    assert case.torch_oracle
    assert {output.name for output in case.outputs} == set(expected)
    for compute in evaluate.exact, evaluate.by_equations:
        found = compute(case, Tensors(case.weights))
        for output in case.outputs:
            np.testing.assert_allclose(found[output.name], output.values, rtol=1e-8, atol=1e-9, err_msg=output.name)


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@hypothesis.settings(max_examples=30)
@hypothesis.given(data=hypothesis.strategies.data())
def test_every_shape_and_option(kind, gradients, data):
    extra = ["kdim", "vdim", "add_zero_attn", "causal_align"] if kind == "mha" else []
    vary = dict.fromkeys(FEATURES + extra) | SIZES | {"mask_true": ["ignore", "attend"]}
    example = data.draw(strategies.examples(kind, vary=vary, gradients=gradients, values="normal"))
    assert_both_agree_with_torch(example.arrays, example.settings)


@pytest.mark.parametrize("kind", ["mha", "decoder_layer"])
def test_blocks_of_queries_give_the_whole_matrix_s_result(kind, monkeypatch):
    monkeypatch.setattr(masks, "BLOCK_ELEMENTS", 64)
    monkeypatch.setattr(modules, "BLOCK_ELEMENTS", 64)
    features = {"is_causal": True, "attn_mask": "additive", "key_padding_mask": "bool", "gradients": True}
    settings, arrays = drawn(kind, query_len=37, key_len=41, **features)
    assert_both_agree_with_torch(arrays, settings)


def test_the_backward_pass_does_not_keep_the_scores_of_every_block(monkeypatch):
    monkeypatch.setattr(masks, "BLOCK_ELEMENTS", 2**12)
    case, saved = built(drawn(batch=1, query_len=300, key_len=300, gradients=True).computed()), []

    def count(tensor):
        saved.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        evaluate.by_equations(case, Tensors(case.weights))
    assert sum(saved) < 2 * 300 * 300  # less than the scores of both heads, once
