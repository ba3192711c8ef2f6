"""Keeps a block's L x S matrix out of memory until the backward pass needs it.

`torch.utils.checkpoint` does the same, but importing its compiler support takes longer than most checks.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return function(*inputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with torch.enable_grad():
            total = (ctx.function(*inputs) * upstream[0]).sum()
        return None, *torch.autograd.grad(total, inputs, allow_unused=True)


def recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    result: Tensor = _Recomputed.apply(function, *inputs)  # type: ignore[no-untyped-call]
    return result
