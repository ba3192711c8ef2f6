"""Correct but careless arithmetic, as stand-ins for the functions of `torch.nn.functional`."""

import contextlib
from unittest import mock

import numpy as np
import torch
from torch.nn import functional

import plain_torch


def computed(made, attention=None, activation=None, **functions):
    """The case, with the outputs that `plain_torch` computes with these functions."""
    if attention:
        functions["scaled_dot_product_attention"] = lambda q, k, v, *_: attention(q, k, v)
    activations = dict.fromkeys(plain_torch.ACTIVATIONS, activation) if activation else {}
    with contextlib.ExitStack() as stack:
        for name, function in functions.items():
            stack.enter_context(mock.patch.object(functional, name, function))
        stack.enter_context(mock.patch.dict(plain_torch.ACTIVATIONS, activations))
        return made.computed()


def loop_sum(terms, dtype=torch.float32):
    """Adds along the last axis, one term after the other. torch's own sums are more exact than that."""
    if dtype == torch.float32:
        return torch.from_numpy(np.cumsum(terms.detach().float().numpy(), -1)[..., -1].copy()).to(terms.dtype)
    total = torch.zeros(terms.shape[:-1], dtype=dtype)
    for term in terms.unbind(-1):
        total = (total.float() + term.float()).to(dtype)
    return total.to(terms.dtype)


def loop_product(x, rows, dtype=torch.float32):
    """x @ rows.mT"""
    return loop_sum(x.float()[..., :, None, :] * rows.float()[..., None, :, :], dtype).to(x.dtype)


def loop_linear(x, weight, bias, dtype=torch.float32):
    return loop_product(x, weight, dtype) + bias


def exact_product(a, b):
    return (a.double() @ b.double()).to(a.dtype)


def scores(q, k):
    return exact_product(q, k.mT) * q.shape[-1] ** -0.5


def powers(q, k):
    found = scores(q, k)
    return (found - found.amax(-1, keepdim=True)).exp()


def loop_attention(q, k, v):
    p = powers(q, k)
    return loop_product(p / loop_sum(p)[..., None], v.mT)


def polynomial_exp(x, degree):
    """2^n times a polynomial of the rest, as SIMD libraries have it."""
    nodes = np.cos(np.linspace(0, np.pi, 99)) / 2 + 0.5
    exponent = x.double() / np.log(2)
    rest = np.polyval(np.polyfit(nodes, 2**nodes, degree, w=2**-nodes), (exponent - exponent.floor()).numpy())
    return (torch.from_numpy(rest) * 2 ** exponent.floor()).to(x.dtype)


def attention_with_fast_exp(degree):
    def attention(q, k, v):
        found = scores(q, k)
        p = polynomial_exp(found - found.amax(-1, keepdim=True), degree)
        return p @ v / p.sum(-1, keepdim=True)

    return attention


def cut(x, bits):
    """float32 values with only this many bits after the point, as a table or a tensor core gives them."""
    return (x.detach().contiguous().view(torch.int32) & -(2 ** (23 - bits))).view(torch.float32)


def norm_with_fast_rsqrt(x, shape, weight, bias, eps):
    centred = x - x.mean(-1, keepdim=True)
    return centred * cut((centred.square().mean(-1, keepdim=True) + eps).rsqrt(), 11) * weight + bias


def gelu_with_fast_erf(x):
    """Formula 7.1.25 of Abramowitz and Stegun, which is within 2.5e-5."""
    size = x.abs() * 0.5**0.5
    t = 1 / (1 + 0.47047 * size)
    erf = 1 - t * (0.3480242 + t * (-0.0958798 + t * 0.7478556)) * (-size * size).exp()
    return x * (1 + x.sign() * erf) / 2


def with_backward(forward, backward):
    """`backward(upstream, result, *arguments)` gives the gradients of the arguments of `forward`."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *arguments):
            ctx.arguments = [one.detach() if isinstance(one, torch.Tensor) else one for one in arguments]
            ctx.result = forward(*ctx.arguments)
            return ctx.result.clone()

        @staticmethod
        def backward(ctx, upstream):
            return backward(upstream, ctx.result, *ctx.arguments)

    return Function.apply
