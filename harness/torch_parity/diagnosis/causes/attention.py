"""Faults in scores, softmax and heads."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ...models.model import Case
from ...numerics import equations, steps
from ...numerics.attention import Context, attend
from ...numerics.masks import Mask
from ...numerics.run import Run, Step
from . import needs
from .entry import (
    Cause,
    Fit,
    Variant,
    both,
    has_projections,
    is_bare,
    renaming,
    replacing,
    setting,
    splits_heads,
    wrapping,
)

TILES = (4, 8, 16, 32, 64, 128)


def _scales(case: Case) -> Iterator[Variant]:
    e, h, d = case.dims.width, case.dims.heads, case.dims.head_dim
    yield setting("scores are not scaled", scale=1.0)
    divisors = {
        "sqrt(E), the root of the width of all heads together": e**0.5,
        "E, the width of all heads together": e,
        "D, the head size": d,
        "sqrt(H), the root of the head count": h**0.5,
    }
    for formula, divisor in divisors.items():
        yield setting(f"scores are divided by {formula}", scale=1 / divisor)
    yield setting("scores are multiplied by sqrt(D)", scale=d**0.5)
    yield replace(setting("queries and keys are ignored, so that attention is uniform", scale=0.0), settings={})
    if case.settings.scale is not None:
        yield setting("scores are divided by sqrt(D)", scale=d**-0.5).audited(None)
    if case.settings.scale_by_layer:
        yield setting("scores are not divided by the layer's number", scale_by_layer=False)
    elif case.adds_positions:  # an option of GPT-2
        yield setting("scores are also divided by the layer's number", scale_by_layer=True).audited(None)


def _fitted_scales(case: Case) -> Iterator[Fit]:
    dims, usual = case.dims, case.dims.head_dim**-0.5
    free_values = dims.batch * dims.queries * dims.heads * min(dims.keys - 1, dims.head_dim)
    if free_values >= 3:  # some scale fits any one probability
        yield Fit(lambda scale: setting(f"scores are multiplied by {scale:.7g}", scale=scale), usual / 300, usual * 100)
        yield Fit(lambda scale: setting(f"scores are multiplied by {-scale:.7g}", scale=-scale), usual / 4, usual * 4)


def _unstable(case: Case) -> Iterator[Variant]:
    def softmax_in(dtype: torch.dtype) -> Step:
        def softmax(scores: Tensor) -> Tensor:
            powers = scores.double().exp().to(dtype)
            return (powers / powers.sum(-1, keepdim=True)).to(scores.dtype)

        return softmax

    what = "softmax takes exp of the scores in {} without subtracting their maximum"
    names = {"float64": ["float64"], "float16": ["float32", "float16"]}.get(case.settings.precision, ["float32"])
    for name in names:
        variant = replacing(what.format(name), steps.softmax, softmax_in(getattr(torch, name)))
        yield variant.audited("softmax does not subtract the maximum")


def _head_layouts(how: str, split: Step, merge: Step) -> list[Variant]:
    at_split = replacing(f"heads are split {how}", steps.split_heads, split)
    at_merge = replacing(f"heads are merged {how}", steps.merge_heads, merge)
    return [both(f"heads are split and merged {how}", at_split, at_merge), at_split, at_merge]


_NOT_TRANSPOSED = _head_layouts(
    "without a transpose",
    lambda x, heads: x.reshape(*x.shape[:-2], heads, x.shape[-2], -1),
    lambda x: x.reshape(*x.shape[:-3], x.shape[-2], -1),
)
_INTERLEAVED = _head_layouts(
    "as [D,H], with their features interleaved",
    lambda x, heads: x.unflatten(-1, (-1, heads)).movedim(-1, -3),
    lambda x: x.movedim(-3, -1).flatten(-2),
)


def _head_counts(case: Case) -> Iterator[Variant]:
    width = case.dims.heads * case.dims.head_dim
    others = [heads for heads in range(1, width + 1) if width % heads == 0 and heads != case.dims.heads]
    for heads in sorted(others, key=lambda heads: abs(math.log(heads / case.dims.heads)))[:12]:
        yield setting(f"num_heads is {heads}, not {case.dims.heads}", num_heads=heads).audited("num_heads is another")


def _across_batch(case: Case) -> Iterator[Variant]:
    def wrap(step: Step, run: Run, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        batch, mask = query.shape[-3], context.mask
        if (mask.queries, mask.keys) != (batch, batch):
            mask = Mask(batch, batch, causal=mask.causal)
        y: Tensor = step(run, *(x.transpose(-2, -3) for x in (query, key, value)), context._replace(mask=mask))
        return y.transpose(-2, -3)

    if case.dims.batched:
        variant = wrapping("attention runs along the batch axis", equations.attention, wrap)
        yield replace(variant, settings={"batch_first": not case.settings.batch_first})


def _swaps(case: Case) -> Iterator[Variant]:
    def exchanged(first: int, second: int) -> Step:
        def wrap(step: Step, run: Run, *rest: Tensor | Context) -> object:
            arguments = list(rest)
            arguments[first], arguments[second] = rest[second], rest[first]
            return step(run, *arguments)

        return wrap

    if is_bare(case):
        if case.inputs["k"].shape == case.inputs["v"].shape:
            yield wrapping("the keys and the values are exchanged", attend, exchanged(1, 2))
        if case.inputs["q"].shape == case.inputs["k"].shape:
            yield wrapping("the queries and the keys are exchanged", attend, exchanged(0, 1)).audited(None)
        return
    for (i, a), (j, b) in itertools.combinations(enumerate(("query", "key", "value")), 2):
        names = f"w_{a[0]}", f"w_{b[0]}"
        weights = renaming(f"the {a} and {b} projections are exchanged", {names[0]: names[1], names[1]: names[0]})
        yield weights
        if "q" in case.inputs and case.inputs[a[0]].shape[1] == case.inputs[b[0]].shape[1]:
            inputs = wrapping(f"the {a} and {b} inputs are exchanged", equations.attention, exchanged(i, j))
            yield inputs.audited("" if a == "key" else None)
            yield both(f"the {a} and the {b} are exchanged after their projections", weights, inputs).audited(None)


def _key_tails(case: Case) -> Iterator[Variant]:
    def padded_to(tile: int) -> Step:
        return lambda step, scores: step(functional.pad(scores, (0, -scores.shape[-1] % tile)))[..., : scores.shape[-1]]

    for tile in TILES:
        what = f"the zeros that pad the keys to a multiple of {tile} enter the softmax"
        yield wrapping(what, steps.softmax, padded_to(tile)).audited("zero padding enters the softmax")
    if "add_zero_attn" in case.model.keys and not case.settings.add_zero_attn:
        yield setting("one key of zeros enters the softmax", add_zero_attn=True).audited(None)


def _truncated(step: Step, mask: Mask, start: int, stop: int, dtype: torch.dtype) -> Tensor:
    tail = torch.zeros(1, 1, 1, mask.keys, dtype=dtype, device="cpu")
    tail[..., mask.queries :] = -math.inf
    return steps.add_mask(tail, step(mask, start, stop, dtype))


def _tiled(x: Tensor, heads: int) -> Tensor:
    return x.tile(heads // x.shape[-3], 1, 1)


CAUSES = [
    Cause(
        "score-scale",
        "scales the scores by another factor, which is fitted",
        "Divide the scores by sqrt(D), the root of the head size",
        _scales,
        needs=(needs.KEYS, needs.HEADS, needs.HEAD_DIM),
        fits=_fitted_scales,
    ),
    Cause(
        "softmax-axis",
        "normalises over the queries",
        "Normalise each query's scores over the keys",
        lambda _: [replacing("softmax runs over the queries", steps.softmax, lambda scores: scores.softmax(-2))],
        needs=(needs.KEYS,),
        empties_rows=True,
        mixes_queries=True,
    ),
    Cause(
        "softmax-unstable",
        "does not subtract the maximum in softmax, and overflows or underflows",
        "Subtract each row's maximum before exp",
        _unstable,
        needs=(needs.LARGE_SCORES,),
    ),
    Cause(
        "heads-not-transposed",
        "reshapes `[L,E]` straight to `[H,L,D]`, at the split, the merge or both",
        "Reshape [L,E] to [L,H,D] and transpose it to [H,L,D]; undo both steps to merge",
        lambda _: _NOT_TRANSPOSED,
        applies=splits_heads,
        needs=(needs.HEADS, needs.QUERIES),
        mixes_queries=True,
    ),
    Cause(
        "heads-interleaved",
        "splits the features as `[D,H]`",
        "Give head h the features from h*D to (h+1)*D - 1",
        lambda _: _INTERLEAVED,
        applies=splits_heads,
        needs=(needs.HEADS, needs.HEAD_DIM, needs.KEYS),
    ),
    Cause(
        "num-heads",
        "uses another head count",
        "Use the stated head count",
        _head_counts,
        applies=splits_heads,
        needs=(needs.KEYS,),
        changes_shapes=True,
    ),
    Cause(
        "batch-axis",
        "attends across the batch",
        "Attend along the sequence axis",
        _across_batch,
        applies=has_projections,
        needs=(needs.SAMPLES,),
        changes_shapes=True,
    ),
    Cause(
        "qkv-swapped",
        "exchanges two of the projections or inputs",
        "Keep the order query, key, value, in the arguments, the weights and the export",
        _swaps,
        needs=(needs.KEYS,),
        changes_shapes=True,
    ),
    Cause(
        "key-tail",
        "lets zero padding up to a tile size into the softmax",
        "Give the padding scores of -inf, or stop the loop at the last key",
        _key_tails,
        needs=(needs.RAGGED_KEYS,),
    ),
    Cause(
        "keys-truncated",
        "uses only the first L of S keys",
        "Loop over all S keys, not over the number of queries",
        lambda _: [wrapping("only the first L keys are used", steps.mask_bias, _truncated)],
        applies=lambda case: "key_len" in case.model.keys,
        needs=(needs.MORE_KEYS,),
        mixes_queries=True,
    ),
    Cause(
        "kv-head-mapping",
        "tiles the key/value heads instead of repeating each in place",
        "Give query head h the key/value head h / (H / KV), not h % KV",
        lambda _: [replacing("query head h uses the key/value head h % KV", steps.share_heads, _tiled)],
        applies=lambda case: case.model.groups_heads or case.dims.kv_heads < case.dims.heads,
        needs=(needs.GROUPS,),
    ),
]
