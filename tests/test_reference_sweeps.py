"""Sweeps against a torch module or function."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from torch import nn

import torch_parity
from helpers import normal


def rms_norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def kernel(arrays, settings, whole_vectors_only=False):
    x = arrays["x"]
    summed = x[:, : x.shape[1] // 4 * 4 or None] if whole_vectors_only else x
    return x / np.sqrt(np.square(summed).sum(-1, keepdims=True) / x.shape[1] + 1e-6) * arrays["weight"]


def test_a_sweep_with_named_dimensions_finds_the_smallest_failure(tmp_path):
    sweep = functools.partial(
        torch_parity.sweep,
        reference=rms_norm,
        inputs={"x": ("rows", "width"), "weight": ("width",)},
        seed=1,
        save=tmp_path,
    )
    assert max(sweep(kernel, examples=30, vary={"width": range(1, 3000)}).covered["width"]) > 1000
    with pytest.raises(AssertionError, match="Smallest failure: rows=1 width=5 "):
        sweep(functools.partial(kernel, whole_vectors_only=True), diagnose=False)
    (saved,) = tmp_path.iterdir()
    assert torch_parity.check(saved, reference=rms_norm).status == "fail"


def test_a_sweep_with_a_strategy_shrinks_too(tmp_path):
    inputs = st.integers(1, 40).map(lambda width: {"x": normal(3, width), "weight": normal(width, seed=1)})
    sweep = functools.partial(torch_parity.sweep, reference=rms_norm, inputs=inputs, seed=1, save=tmp_path, examples=20)
    assert sweep(kernel)
    with pytest.raises(AssertionError, match="FAIL sweep of rms_norm"):
        sweep(functools.partial(kernel, whole_vectors_only=True), diagnose=False)
    assert np.load(next(tmp_path.glob("*/weight.npy"))).size <= 9


def test_a_sweep_does_not_blame_the_subject_for_inputs_that_the_reference_refuses():
    with pytest.raises(torch_parity.CaseError, match="rms_norm cannot run"):
        torch_parity.sweep(lambda arrays, _: arrays["x"], reference=rms_norm, inputs={"x": (2, 3), "weight": (4,)})


def test_a_sweep_with_jobs_leaves_the_default_type_alone():
    def kernel(arrays, settings):
        return {"y": np.maximum(arrays["x"], 0), "grad.x": arrays["grad.y"] * (arrays["x"] > 0)}

    options = {"reference": nn.ReLU, "inputs": {"x": ("size",)}, "examples": 30, "seed": 0}
    assert torch_parity.sweep(kernel, gradients=True, jobs=4, **options)
    assert torch.get_default_dtype() is torch.float32
    with pytest.raises(torch_parity.CaseError, match="is empty"):
        torch_parity.sweep(kernel, vary={"size": range(5, 3)}, **options)
