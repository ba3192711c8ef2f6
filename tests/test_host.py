"""The calling program's torch settings neither change a verdict nor are changed."""

import contextlib
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from helpers import case


@contextlib.contextmanager
def setting(get, put, value):
    before = get()
    put(value)
    try:
        yield
        assert get() == value
    finally:
        put(before)


HOSTS = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "inference mode": torch.inference_mode,
    "no_grad": torch.no_grad,
    "meta device": lambda: torch.device("meta"),
    "half by default": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float16),
    "low matmul precision": lambda: setting(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
    ),
    "three threads": lambda: setting(torch.get_num_threads, torch.set_num_threads, 3),
    "no usable kernel": lambda: torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION),
    "NumPy raises": lambda: np.errstate(all="raise"),
}


@pytest.fixture(scope="module")
def cases():
    options = {"head_dim": 32, "gradients": True, "attn_mask": "additive", "activation": "gelu"}
    return [case("decoder_layer", **options), case("encoder_layer", **options).computed(activation="gelu_tanh")]


def findings(made):
    result = made.check()
    return result.status, result.score, result.message


@pytest.fixture(scope="module")
def expected(cases):
    return list(map(findings, cases))


@pytest.mark.parametrize("host", HOSTS)
def test_a_host_s_setting(host, cases, expected):
    assert [status for status, _, _ in expected] == ["pass", "fail"]
    with HOSTS[host]():
        assert list(map(findings, cases)) == expected


def test_no_global_generator_is_used_and_no_input_is_changed(cases):
    def snapshot():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return generators, gc.isenabled(), [array.tobytes() for array in cases[1].arrays.values()]

    before = snapshot()
    cases[1].check()
    assert snapshot() == before


def test_checks_in_several_threads():
    cases = [case("encoder_layer", seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(findings, cases)) == list(map(findings, cases))


def test_a_host_that_has_frozen_torch_s_flags(cases, monkeypatch):
    monkeypatch.setattr(torch.backends.m, "__allow_nonbracketed_mutation_flag", False)
    assert torch.backends.flags_frozen()
    assert cases[0].check()
    assert torch.backends.mkldnn.enabled
