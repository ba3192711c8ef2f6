"""Code that a module may well contain, and that following its operators could get wrong."""

import math

import pytest
import torch
from torch.nn import functional

import torch_parity
from helpers import normal


def status(function, y, precision="float32", **inputs):
    return torch_parity.check(inputs | {"y": y}, reference=function, precision=precision, diagnose=False).status


def changed_root(x):
    h = x + 0
    squares = h**2
    h += 1
    return squares.mean(-1)


def changed_squares(x):
    squares = x**2
    squares[:, 8:].zero_()
    return squares.mean(-1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x**2).masked_fill(torch.arange(16) > 7, 0).mean(-1),
        lambda x: x.square().clamp_max(1).mean(-1),
        lambda x: (x * x).T.mean(-1),
        changed_squares,
        changed_root,
    ],
)
def test_what_happens_between_a_square_and_its_mean_counts(function):
    x = normal(16, 16)
    assert status(function, function(x), x=x) == "pass"
    assert status(function, (x + (function is changed_root)).square().mean(-1), x=x) == "fail"


def shifted_in_a_view(x):
    positions = torch.arange(6.0)
    positions[3:].add_(2)
    return x[positions.long()]


def shifted_afterwards(x):
    positions = torch.arange(6.0)
    halves = positions / 2
    positions += 4
    return x[halves.long()]


@pytest.mark.parametrize("function", [shifted_in_a_view, shifted_afterwards])
def test_positions_that_are_written_to(function):
    x = normal(10, 8)
    assert status(function, function(x), x=x) == "pass"
    assert status(function, x[:6], x=x) == "fail"


def test_data_that_is_written_through_a_view_gets_noise():
    def function(x):
        copy = torch.zeros_like(x)
        copy.narrow(0, 0, len(x)).copy_(x)
        return (copy * 3).exp()

    x = normal(8, 64).bfloat16()
    assert status(function, function(x), "bfloat16", x=x) == "pass"


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("constant", [-1e3, -1e9, -math.inf, "lowest"])
@pytest.mark.parametrize("then", [torch.clone, lambda x: x.log_softmax(-1)], ids=["alone", "log_softmax"])
def test_a_masks_constant_hides_no_error_beside_it(constant, then, precision):
    def function(x):
        value = torch.finfo(x.dtype).min if constant == "lowest" else constant
        return then((x * 1.5).masked_fill(torch.arange(64) > 9, value))

    x = normal(6, 64).to(getattr(torch, precision))
    y = function(x)
    assert status(function, y, precision, x=x) == "pass"
    assert status(function, then(x * 1.5), precision, x=x) == "fail"
    y[:, :10] *= 1.001 if precision == "float32" else 1.2
    assert status(function, y, precision, x=x) == "fail"


def test_the_limits_of_a_type_are_those_of_the_users():
    def function(x):
        return x.softmax(-1).clamp_min(torch.finfo(x.dtype).eps).log()

    x, finfo = normal(6, 64) * 4, torch.finfo
    assert status(function, function(x), x=x) == "pass"
    assert status(function, x.log_softmax(-1), x=x) == "fail"
    assert torch_parity.check({"x": x.double(), "y": function(x.double())}, reference=function)
    assert status(function, function(x.bfloat16()), "bfloat16", x=x) == "inconclusive"
    assert torch.finfo is finfo


@pytest.mark.parametrize(("constant", "expected"), [(-1e4, "pass"), (-1e9, "inconclusive")])
def test_a_row_that_a_finite_mask_swamps_is_no_failure(constant, expected):
    def function(x, k, v, mask):
        return functional.scaled_dot_product_attention(x, k, v, mask)

    x, k, v = normal(3, 1, 2, 8, 16)
    mask = (torch.ones(8, 8).triu(1).bool() | (torch.arange(8) < 2)) * constant
    assert status(function, function(x, k, v, mask), x=x, k=k, v=v, mask=mask) == expected


@pytest.mark.parametrize("stored", [torch.uint8, torch.bfloat16])
def test_what_is_computed_from_whole_pixels_rounds(stored):
    def function(x):
        return (x / 255 - 0.3) / 0.225

    x = (normal(8, 64) * 4 + 90).round()
    assert status(function, function(x.bfloat16()), "bfloat16", x=x.to(stored)) == "pass"
    assert status(function, function(x.bfloat16()) + 0.1, "bfloat16", x=x.to(stored)) == "fail"


def test_a_confident_cross_entropy_is_no_failure():
    target = torch.arange(6)
    for margin, expected in (16, "inconclusive"), (2, "pass"):
        x = (normal(6, 20) + margin * functional.one_hot(target, 20)).bfloat16()
        y = functional.cross_entropy(x, target)
        assert status(functional.cross_entropy, y, "bfloat16", x=x, target=target) == expected
    assert status(functional.cross_entropy, y * 1.1, "bfloat16", x=x, target=target) == "fail"
