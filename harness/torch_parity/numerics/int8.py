"""Rounding to int8, with one scale for each block of a row, each token or the whole tensor."""

from torch import Tensor
from torch.nn import functional

LARGEST = 127


def int8_step(x: Tensor, block: int | str) -> Tensor:
    """The distance between two neighbouring values, in a shape that broadcasts to `x`."""
    width = x.shape[-1]
    if block == "tensor":
        return x.abs().amax() / LARGEST
    if not isinstance(block, int) or block >= width:
        return x.abs().amax(-1, keepdim=True) / LARGEST
    largest: Tensor = functional.pad(x.abs(), (0, -width % block)).unflatten(-1, (-1, block)).amax(-1)
    return largest.repeat_interleave(block, -1)[..., :width] / LARGEST


def through_int8(x: Tensor, block: int | str) -> Tensor:
    step = int8_step(x, block)
    return ((x / step).round() * step).where(step > 0, x)
