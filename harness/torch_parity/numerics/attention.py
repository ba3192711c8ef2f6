"""The attention operator, written out. `run(step, ...)` is `step(...)`, unless something wraps it."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from . import steps
from .masks import Mask, blocks
from .run import Run
from .tap import INSIDE_ATTENTION

LONG = 256**2  # scores of one head


class Context(NamedTuple):
    """What an attention needs besides its inputs."""

    mask: Mask
    positions: Tensor | None = None  # of the keys, [B or 1, S]
    layer_number: int = 0
    keep: list[Tensor] | None = None  # receives the probabilities, [B, H, L, S]
    keep_lse: list[Tensor] | None = None  # receives the logarithms of the denominators, [B, H, L]
    empty_rows_give_zeros: bool = False  # otherwise they have no single right answer
    bias: Tensor | None = None  # [B or 1, H or 1, L or 1, S]: added to the scores, and unlike a mask it has a gradient


def score_scale(run: Run, head_dim: int, context: Context) -> float:
    settings = run.settings
    scale = 1 / math.sqrt(head_dim) if settings.scale is None else settings.scale
    return scale / (context.layer_number + 1) if settings.scale_by_layer else scale


def attend(run: Run, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
    """[B, H, L, D] from the same, with fewer heads for k and v if they are grouped. It goes in blocks of queries."""
    heads, queries, head_dim = q.shape[-3:]
    is_grouped = k.shape[-3] < heads
    k, v = run(steps.share_heads, k, heads), run(steps.share_heads, v, heads)
    sinks, slopes = _per_head(run, "sinks"), _per_head(run, "alibi_slopes")
    is_fused = sinks is None and slopes is None and _torch_does_the_same(run, q, k, v, context)
    if is_fused and context.mask.is_plain:
        return _fused(q, k, v, score_scale(run, head_dim, context), is_causal=context.mask.causal)
    if is_grouped:
        run.offer(f"{INSIDE_ATTENTION}keys of each head", k.clone)
        run.offer(f"{INSIDE_ATTENTION}values of each head", v.clone)
    if sinks is not None:  # one more key, whose value is zero
        v = functional.pad(v, (0, 0, 0, 1))
    has_backward = context.keep is None and any(x.requires_grad for x in (q, k, v))
    per_query = context.mask.planes * context.mask.keys if is_fused else k.numel() // head_dim
    ranges = list(blocks(queries, per_query, large=has_backward))
    # The backward pass would otherwise hold the probabilities of all blocks at once.
    recomputes = has_backward and len(ranges) > 1

    mixed = None
    by_block = context._replace(
        keep=None if context.keep is None else [], keep_lse=None if context.keep_lse is None else []
    )
    for start, stop in ranges:
        block_run = run if len(ranges) == 1 else run._replace(tap=None)  # a block's scores are no value of a user's
        one_block = functools.partial(_attend_block, block_run, by_block, start, sinks, slopes)
        if is_fused:
            one_block = functools.partial(_fused_block, block_run, by_block, start)
        arguments = q[..., start:stop, :], k, v
        block = checkpoint(one_block, *arguments, use_reentrant=False) if recomputes else one_block(*arguments)
        if mixed is None:  # filled in place: small results between large temporaries would fragment the heap
            mixed = functional.pad(block, (0, 0, 0, queries - stop)) if stop < queries else block
        else:
            mixed[..., start:stop, :] = block
    if context.keep is not None and by_block.keep:
        context.keep.append(torch.cat(by_block.keep, -2)[..., : k.shape[-2]])
    if context.keep_lse is not None and by_block.keep_lse:
        context.keep_lse.append(torch.cat(by_block.keep_lse, -1))
    assert mixed is not None, "there is at least one query"
    return mixed


def needs_inner_steps(run: Run) -> bool:
    inner = weigh, steps.score, steps.mask_bias, steps.add_mask, steps.softmax, steps.mix
    return run.is_watched or any(step in run.patches for step in inner)


def _torch_does_the_same(run: Run, q: Tensor, k: Tensor, v: Tensor, context: Context) -> bool:
    """On a long sequence its fused operator takes a fraction of the time, which matters in a search of many runs."""
    if q.shape[-2] * k.shape[-2] < LONG or needs_inner_steps(run) or run.settings.softcap:
        return False
    keeps_nothing = context.keep is None and context.keep_lse is None and context.bias is None
    is_simple = context.mask.is_plain or not context.empty_rows_give_zeros
    return keeps_nothing and is_simple and context.mask.keys == k.shape[-2] and v.shape[-1] == q.shape[-1]


def _fused(q: Tensor, k: Tensor, v: Tensor, scale: float, **mask: Any) -> Tensor:
    return functional.scaled_dot_product_attention(q * scale, k, v, scale=1, **mask)


def _fused_block(run: Run, context: Context, start: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    bias = steps.mask_bias(context.mask, start, start + q.shape[-2], q.dtype)
    opened = None if bias is None else run(steps.open_blind_rows, bias, run.settings.precision)
    return _fused(q, k, v, score_scale(run, q.shape[-1], context), attn_mask=opened)


def _per_head(run: Run, name: str) -> Tensor | None:
    """An attention's own, or else the one that all self-attentions of the model share."""
    if run.has(name):
        return run.weight(name)
    return run.at_root().weight(name) if name in run.names and run.site.endswith("self_attn.") else None


def _attend_block(
    run: Run, context: Context, start: int, sinks: Tensor | None, slopes: Tensor | None, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    mask, stop = context.mask, start + q.shape[-2]
    scale = score_scale(run, q.shape[-1], context)
    scores = products = run.named(f"{INSIDE_ATTENTION}scores", lambda: run(steps.score, q, k, scale))
    run.offer(f"{INSIDE_ATTENTION}scores before scaling", lambda: products / (scale or 1))
    if cap := run.settings.softcap:
        scores = run(steps.soft_cap, scores, cap)
    if slopes is not None:
        offsets = torch.from_numpy(np.arange(mask.keys) - mask.positions(start, stop)[:, None, :, None]).to(q.dtype)
        scores = run(steps.alibi, scores, slopes, functional.pad(offsets, (0, k.shape[-2] - mask.keys)))
    if (learned := context.bias) is not None:
        scores = scores + (learned[..., start:stop, :] if learned.shape[-2] > 1 else learned).clamp_min(
            steps.LOWEST_SCORE
        )
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)

    bias = opened = run(steps.mask_bias, mask, start, stop, q.dtype)
    if bias is not None:
        bias = functional.pad(bias, (0, scores.shape[-1] - mask.keys))  # appended keys and sinks are never hidden
        opened = run(steps.open_blind_rows, bias, run.settings.precision)

    def weighed() -> Tensor:
        found = run(weigh, run, scores, opened)
        return run(steps.clear_empty_rows, found, bias) if bias is not None and context.empty_rows_give_zeros else found

    probabilities = run.named(f"{INSIDE_ATTENTION}probabilities", weighed)
    run.offer(f"{INSIDE_ATTENTION}probabilities, averaged over the heads", lambda: probabilities.mean(-3))
    if context.keep is not None:
        context.keep.append(probabilities)
    if context.keep_lse is not None:
        context.keep_lse.append(run(steps.log_sum_exp, run(steps.add_mask, scores, opened)))
    return run(steps.mix, probabilities, v)


def weigh(run: Run, scores: Tensor, bias: Tensor | None) -> Tensor:
    return run(steps.softmax, run(steps.add_mask, scores, bias))
