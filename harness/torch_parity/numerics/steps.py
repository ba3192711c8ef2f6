"""The smallest steps of the equations. Noise and faults wrap these from outside; see `run.py`.

Shapes: B batch, H heads, L queries, S keys, D head size, E width. Noisy runs put one more axis in front.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ..settings.keys import Settings
from .masks import Mask, blinding_bias

LOWEST_SCORE = -1e30  # stands for -inf, which cannot be moved
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "gelu_quick": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": functional.silu,
}


def configure(settings: Settings) -> Settings:
    return settings


def parameter(lookup: Callable[[str], Tensor | None], name: str) -> Tensor | None:
    return lookup(name)


def load(x: Tensor) -> Tensor:
    """An input enters the model."""
    return x


def fork(x: Tensor, use: str) -> Tensor:
    """One of several uses of `x`, whose gradients add up."""
    return x


def embed(table: Tensor, ids: Tensor, dtype: torch.dtype) -> Tensor:
    return table[ids].to(dtype)


def locate(positions: Tensor) -> Tensor:
    """The rows of the table of learned positions."""
    return positions


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x, weight, bias)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[B, L, H*D] to [B, H, L, D]."""
    return x.reshape(*x.shape[:-1], heads, -1).transpose(-2, -3)


def merge_heads(x: Tensor) -> Tensor:
    """[B, H, L, D] to [B, L, H*D]."""
    return x.transpose(-2, -3).flatten(-2)


def share_heads(x: Tensor, heads: int) -> Tensor:
    """Give each group of query heads its key or value head."""
    return x if x.shape[-3] == heads else x.repeat_interleave(heads // x.shape[-3], -3)


def frequencies(settings: Settings, head_dim: int) -> Tensor:
    """[D/2] radians per position, in float64."""
    plain: Tensor = settings.rope_base ** -(torch.arange(0, head_dim, 2, dtype=torch.float64, device="cpu") / head_dim)
    if settings.rope_scaling == "none":
        return plain
    slowed = plain / settings.rope_factor
    if settings.rope_scaling == "linear":
        return slowed
    # llama3: frequencies that turn often within the original context stay, slow ones are slowed, the rest blend.
    turns = settings.rope_original_length * plain / (2 * math.pi)
    low, high = settings.rope_low_freq_factor, settings.rope_high_freq_factor
    return torch.lerp(slowed, plain, ((turns - low) / (high - low)).clamp(0, 1))


def angles(positions: Tensor, per_position: Tensor) -> Tensor:
    """[B or 1, 1, L, D/2]."""
    return positions[:, None, :, None] * per_position


def rotate(x: Tensor, angle: Tensor, pairing: str) -> Tensor:
    cos, sin = angle.cos().to(x.dtype), angle.sin().to(x.dtype)
    pair_axis = -2 if pairing == "halves" else -1
    a, b = x.unflatten(-1, (2, -1) if pairing == "halves" else (-1, 2)).unbind(pair_axis)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], pair_axis).flatten(-2)


def score(q: Tensor, k: Tensor, scale: float) -> Tensor:
    return (q * scale) @ k.mT


def soft_cap(scores: Tensor, cap: float) -> Tensor:
    return cap * (scores / cap).tanh()


def alibi(scores: Tensor, slopes: Tensor, offsets: Tensor) -> Tensor:
    """`offsets` is [B or 1, 1, L, S]: each key's position minus the query's."""
    return scores - slopes[:, None, None] * offsets.abs()


def mask_bias(mask: Mask, start: int, stop: int, dtype: torch.dtype) -> Tensor | None:
    """[B or 1, H or 1, L or 1, S], for the queries from `start` to `stop`."""
    bias = mask.bias(start, stop)
    return None if bias is None else torch.from_numpy(bias).to(dtype)


def open_blind_rows(bias: Tensor, precision: str) -> Tensor:
    """Let a query that sees no key see all. Its row is cleared or left out later, but a NaN in it would spread."""
    blind = bias.amax(-1, keepdim=True) <= blinding_bias(precision)
    return bias.masked_fill(blind, 0) if blind.any() else bias


def add_mask(scores: Tensor, bias: Tensor | None) -> Tensor:
    return scores if bias is None else scores + bias


def softmax(scores: Tensor) -> Tensor:
    return scores.softmax(-1)


def clear_empty_rows(probabilities: Tensor, bias: Tensor) -> Tensor:
    """A query that sees no key at all gives zeros."""
    empty = bias.amax(-1, keepdim=True) == -math.inf
    return probabilities.masked_fill(empty, 0) if empty.any() else probabilities


def log_sum_exp(scores: Tensor) -> Tensor:
    return scores.logsumexp(-1)


def mix(probabilities: Tensor, v: Tensor) -> Tensor:
    return probabilities @ v


def mean(x: Tensor) -> Tensor:
    return x.mean(-1, keepdim=True)


def variance(centred: Tensor, x: Tensor) -> Tensor:
    """`x` is for the noise of a variance that is computed from it in one pass."""
    return (centred * centred).mean(-1, keepdim=True)


def normalize(centred: Tensor, var: Tensor, eps: float) -> Tensor:
    return centred / (var + eps).sqrt()


def affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = x if weight is None else x * weight
    return scaled if bias is None else scaled + bias


def activate(x: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](x)


def multiply(activated: Tensor, up: Tensor) -> Tensor:
    return activated * up


def residual(skip: Tensor, branch: Tensor) -> Tensor:
    return skip + branch


# The steps of a module that is run as it is; see `lowering`. Most only mark a value for noise and faults.


def store(y: Tensor) -> Tensor:
    """The result of one addition, multiplication or division."""
    return y


def approximate(y: Tensor) -> Tensor:
    """The result of a function such as exp."""
    return y


def summed(y: Tensor, terms: int, size: Callable[[], Tensor]) -> Tensor:
    """Each element is a sum of this many terms, whose partial sums are about as large as `size()`."""
    return y


def product(left: Tensor, right: Tensor) -> Tensor:
    return left @ right


def frequency_table(frequencies: Tensor) -> Tensor:
    """[D/2] radians per position."""
    return frequencies


def angle_table(angle: Tensor) -> Tensor:
    return angle


def rotated(x: Tensor, angle: Tensor) -> Tensor:
    """Queries or keys, whose first features the module has rotated by these angles."""
    return x


def choose(scores: Tensor, count: int, key: tuple[str, int]) -> Tensor:
    """The indices of the highest scores in each row. `key` tells this choice from the run's others."""
    return scores.topk(count).indices


def leave(y: Tensor, x: Tensor) -> Tensor:
    """A submodule has made `y` of `x`."""
    return y
