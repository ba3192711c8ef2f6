"""Sweeps of bare attention: of torch's fused kernel, and of the tiled kernel in examples/cpp."""

import pytest

import kernel_variants
import plain_torch
import regimes
import torch_parity
from kernel_variants import FEATURES


@pytest.mark.parametrize("precision", regimes.PRECISIONS)
def test_torch_s_fused_kernel_passes_with_its_gradients(precision):
    options = {"vary": ["is_causal", "attn_mask", "num_kv_heads", "scale"], "gradients": True, "examples": 30}
    result = torch_parity.sweep(plain_torch.fused_attention, kind="attention", precision=precision, seed=1, **options)
    assert result.examples == 30
    assert result.inconclusive <= 6
    assert set(result.compared) == {"y", "grad.q", "grad.k", "grad.v"}


@pytest.mark.parametrize("precision", regimes.PRECISIONS)
def test_the_tiled_kernel_passes_with_every_feature(tiled, precision):
    result = torch_parity.sweep(tiled(), kind="attention", precision=precision, vary=FEATURES, seed=1, examples=60)
    assert (result.examples, result.unsupported) == (60, 0)
    assert result.inconclusive <= (0 if precision == "float32" else 9)  # about 6% are, in float16
    assert [key for key in FEATURES if len(result.covered[key]) < 2] == []
    assert result.covered["query_len"][0] == 1
    assert result.covered["key_len"][-1] > 64


@pytest.mark.parametrize("name", kernel_variants.FAULTS)
def test_a_planted_fault_is_found_and_named(tiled, parity, name):
    fault = kernel_variants.FAULTS[name]
    vary = [f"--vary={key}" for key in fault.vary]
    done = parity("sweep", "--kind=attention", "--json", "--seed=3", *vary, "--", *tiled(name))
    assert done.status == 1
    claimed = [explanation["causes"] for explanation in done.json["failure"]["explanations"]]
    assert claimed[:1] == ([[fault.cause]] if fault.cause else [])


def test_a_large_cap_matters(tiled, parity):
    assert (
        parity(
            "sweep", "--kind=attention", "--set=softcap=50", "--examples=10", "--seed=1", "--", *tiled("cap-dropped")
        ).status
        == 1
    )


def test_one_lost_key_of_many_shows_in_bfloat16(tiled, parity):
    options = ["--set=precision=bfloat16", "--set=key_len=1000", "--set=values=peaked", "--no-diagnose", "--examples=5"]
    assert parity("sweep", "--kind=attention", *options, "--seed=1", "--", *tiled("last-key-lost")).status == 1
