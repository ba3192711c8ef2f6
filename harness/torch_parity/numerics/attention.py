"""The attention operator, written out. `run(step, ...)` is `step(...)`, unless something wraps it."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from . import steps
from .masks import Mask, blocks
from .run import Run


class Context(NamedTuple):
    """What an attention needs besides its inputs."""

    mask: Mask
    positions: Tensor | None = None  # of the keys, [B or 1, S]
    layer_number: int = 0
    keep: list[Tensor] | None = None  # receives the probabilities, [B, H, L, S]


def score_scale(run: Run, head_dim: int, context: Context) -> float:
    settings = run.settings
    scale = 1 / math.sqrt(head_dim) if settings.scale is None else settings.scale
    return scale / (context.layer_number + 1) if settings.scale_by_layer else scale


def attend(run: Run, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
    """[B, H, L, D] from the same, with fewer heads for k and v if they are grouped. It goes in blocks of queries."""
    heads, queries, head_dim = q.shape[-3:]
    k, v = run(steps.share_heads, k, heads), run(steps.share_heads, v, heads)
    scale = score_scale(run, head_dim, context)
    ranges = list(blocks(queries, k.numel() // head_dim))
    kept: list[Tensor] | None = None if context.keep is None else []
    # The backward pass would otherwise hold the probabilities of all blocks at once.
    recomputes = len(ranges) > 1 and kept is None and any(x.requires_grad for x in (q, k, v))

    def one_block(start: int, stop: int) -> Tensor:
        block = functools.partial(_attend_block, run, context.mask, start, scale, kept)
        arguments = q[..., start:stop, :], k, v
        return checkpoint(block, *arguments, use_reentrant=False) if recomputes else block(*arguments)

    mixed = one_block(*ranges[0])
    if len(ranges) > 1:  # filled in place: small results between large temporaries would fragment the heap
        mixed = functional.pad(mixed, (0, 0, 0, queries - mixed.shape[-2]))
        for start, stop in ranges[1:]:
            mixed[..., start:stop, :] = one_block(start, stop)
    if context.keep is not None and kept:
        context.keep.append(torch.cat(kept, -2))
    return mixed


def _attend_block(
    run: Run, mask: Mask, start: int, scale: float, kept: list[Tensor] | None, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    bias = run(steps.mask_bias, mask, start, start + q.shape[-2], q.dtype)
    if bias is not None:  # appended keys are never hidden
        bias = run(steps.open_blind_rows, functional.pad(bias, (0, k.shape[-2] - mask.keys)))
    probabilities = run(weigh, run, run(steps.score, q, k, scale), bias)
    if kept is not None:
        kept.append(probabilities)
    return run(steps.mix, probabilities, v)


def weigh(run: Run, scores: Tensor, bias: Tensor | None) -> Tensor:
    return run(steps.softmax, run(steps.add_mask, scores, bias))
