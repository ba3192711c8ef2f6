"""The attention operator, by torch's function or by the equations."""

import torch
from torch import Tensor
from torch.nn import functional

from ...numerics import steps
from ...numerics.attention import Context, attend, score_scale
from ...numerics.masks import Mask, blocks
from ...numerics.run import Run
from ..model import Case
from .layouts import Layout


def forward(case: Case, run: Run, inputs: dict[str, Tensor], wanted: set[str], *, oracle: bool) -> dict[str, Tensor]:
    q, k, v = (run(steps.fork, inputs[use[0]], use) for use in ("queries", "keys", "values"))
    if (table := inputs.get("block_table")) is not None:
        k, v = _gathered(k, table), _gathered(v, table)
    context = Context(
        case.masks["self_attn"],
        keep=[] if "attentions.0" in wanted else None,
        keep_lse=[] if "lse" in wanted else None,
        empty_rows_give_zeros=True,
    )
    if oracle:
        return {"y": _by_torch(q, k, v, context.mask, score_scale(run, q.shape[-1], context))}
    if Layout(case.settings.head_layout).merged:
        y = _with_merged_heads(run, q, k, v, context)
    else:
        y = run(attend, run, q, k, v, context)
    y = run.named("weighted values", lambda: y)
    kept = {"attentions.0": context.keep, "lse": context.keep_lse}
    return {"y": y} | {key: tensors[0] for key, tensors in kept.items() if tensors}


def _gathered(cache: Tensor, table: Tensor) -> Tensor:
    """[pages, H, page size, D] to [B, H, S, D]."""
    return cache[..., table, :, :, :].transpose(-3, -4).flatten(-3, -2)


def _with_merged_heads(run: Run, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
    """Such a kernel splits and merges the heads itself, and can do either wrongly."""
    stated_heads, group = q.shape[-3], q.shape[-3] // k.shape[-3]
    heads = run.settings.num_heads
    q = run(steps.split_heads, steps.merge_heads(q), heads)
    k, v = (run(steps.split_heads, steps.merge_heads(x), heads // group) for x in (k, v))
    return steps.split_heads(run(steps.merge_heads, run(attend, run, q, k, v, context)), stated_heads)


def _by_torch(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float) -> Tensor:
    batch, heads, queries, _ = q.shape
    k, v = steps.share_heads(k, heads), steps.share_heads(v, heads)
    # With another head size for the values, torch builds the whole matrix of scores.
    is_fused = v.shape[-1] == q.shape[-1]
    if is_fused and mask.is_plain and scale > 0:  # torch's causal kernel gives NaN for any other scale
        return functional.scaled_dot_product_attention(q, k, v, is_causal=mask.causal, scale=scale)
    rows = []
    for start, stop in blocks(queries, (mask.planes if is_fused else batch * heads) * mask.keys):
        bias = steps.mask_bias(mask, start, stop, torch.float64)
        rows.append(functional.scaled_dot_product_attention(q[:, :, start:stop] * scale, k, v, bias, scale=1))
    return torch.cat(rows, 2)
