"""Faults in the online softmax of a fused kernel."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...formats.precision import Array
from ...models.model import Case
from ...numerics import steps
from ...numerics.masks import Mask, hidden
from ...numerics.run import Patch, Step
from . import needs
from .entry import Cause, Variant, both, is_bare, replacing, wrapping
from .masks import AS_UNMASKED, GIVES_MEAN, GIVES_NAN

USUAL_TILES = (4, 8, 16, 32, 64, 128, 256, 512)
OTHER_TILES = (5, 6, 7, *range(9, 16), 24, 48, 96, 192)
AUDITED_TILE = 64  # the most common one on GPUs
FINITE_STARTS = (0.0, -1e4, -5e4)


def _plus_one(case: Case) -> Iterator[Variant]:
    def after_the_maximum(scores: Tensor) -> Tensor:
        powers = (scores - scores.amax(-1, keepdim=True)).exp()
        return powers / (1 + powers.sum(-1, keepdim=True))

    def of_the_scores(scores: Tensor) -> Tensor:
        return scores.softmax(-1) * scores.logsumexp(-1, keepdim=True).sigmoid()

    yield replacing("softmax divides by 1 + sum(exp(s - max))", steps.softmax, after_the_maximum)
    if is_bare(case):  # in a layer, this is add_zero_attn
        yield replacing("softmax divides by 1 + sum(exp(s))", steps.softmax, of_the_scores)


def _finite_starts(case: Case) -> Iterator[Variant]:
    dtype = torch.float64 if case.settings.precision == "float64" else torch.float32

    def softmax_from(start: float, gives_zeros: bool) -> Step:
        def softmax(scores: Tensor) -> Tensor:
            powers = (scores - scores.amax(-1, keepdim=True).clamp_min(start)).exp().to(dtype)
            probabilities = (powers / powers.sum(-1, keepdim=True)).to(scores.dtype)
            return probabilities.nan_to_num(0) if gives_zeros else probabilities

        return softmax

    for start in FINITE_STARTS if is_bare(case) else FINITE_STARTS[:1]:
        for gives_zeros in False, True:
            outcome = "zeros" if gives_zeros else "NaN"
            what = f"the running maximum starts at {start:g}, so that rows of much lower scores give {outcome}"
            variant = replacing(what, steps.softmax, softmax_from(start, gives_zeros))
            yield variant.audited(None if start else "the running maximum starts at 0")


def _not_rescaled(tile: int, *, backwards: bool) -> Variant:
    """Each value keeps the weight that it had under the running maximum after its own tile."""
    first_keys = [np.zeros((1, 1), int)]  # of the block's sequences, from one step to the next

    def note_sequences(step: Step, mask: Mask, start: int, stop: int, dtype: torch.dtype) -> Any:
        first_keys[0] = mask.spans.of_queries(start, stop).first_key
        return step(mask, start, stop, dtype)

    def softmax(scores: Tensor) -> Tensor:
        count, first = scores.shape[-1], torch.from_numpy(first_keys[0])[:, None, :, None]
        keys = torch.arange(count, device="cpu")
        tile_start = keys - (keys - first) % tile
        if backwards:
            running, at = scores.flip(-1).cummax(-1).values.flip(-1), tile_start
        else:
            running, at = scores.cummax(-1).values, tile_start + tile - 1
        then = running.gather(-1, at.clamp(0, count - 1).expand(scores.shape))
        total = (scores - scores.amax(-1, keepdim=True)).exp().sum(-1, keepdim=True)
        return torch.where(scores > steps.LOWEST_SCORE / 2, (scores - then).exp() / total, 0)

    order = ", from the last tile to the first" if backwards else ""
    what = f"the sum of values is not rescaled when the maximum rises between tiles of {tile} keys{order}"
    patches = Patch(steps.mask_bias, note_sequences), Patch(steps.softmax, lambda _, scores: softmax(scores))
    return Variant(what, patches, audited_as="" if tile == AUDITED_TILE and not backwards else None)


def _tiles(case: Case) -> Iterator[Variant]:
    keys = max(mask.keys for mask in case.masks.values())
    for tile in USUAL_TILES + OTHER_TILES if is_bare(case) else USUAL_TILES:
        if tile < keys or (tile == AUDITED_TILE and is_bare(case)):
            yield _not_rescaled(tile, backwards=False)
    for tile in USUAL_TILES if is_bare(case) else ():
        if tile < keys:
            yield _not_rescaled(tile, backwards=True)


def _empty_rows(case: Case) -> Iterator[Variant]:
    def finite(part: Array) -> Array:
        return np.where(hidden(part), steps.LOWEST_SCORE, 0 if part.dtype == bool else part)

    def with_finite_arrays(step: Step, mask: Mask, *block: Any) -> Any:
        return step(mask.with_arrays(finite), *block)

    yield replace(GIVES_NAN, what="a query that sees no key gives NaN")
    yield replace(GIVES_MEAN, what="a query that sees no key gives the mean of the values")
    yield replace(AS_UNMASKED, what="a query that sees no key attends as if nothing were hidden").audited(None)
    if (mask := case.masks["self_attn"]).arrays and (mask.causal or mask.has_window or mask.sequences):
        what = "a query whose keys attn_mask all hides gives the mean of the values that it would see without it"
        yield both(what, GIVES_NAN, wrapping("", steps.mask_bias, with_finite_arrays)).audited(None)


CAUSES = [
    Cause(
        "softmax-plus-one",
        "adds 1 to the denominator of softmax",
        "Start the running sum at 0",
        _plus_one,
        audited=is_bare,
    ),
    Cause(
        "softmax-finite-start",
        "starts the running maximum at a finite number, such as 0 or -10,000",
        "Start the running maximum at -infinity",
        _finite_starts,
        needs=(needs.LOW_SCORES,),
        audited=is_bare,
    ),
    Cause(
        "tile-rescale",
        "rescales the denominator, but not the sum of values, when the maximum rises from one tile to the next",
        "Multiply both the running sum and the running output by exp(old max - new max)",
        _tiles,
        needs=(needs.SEVERAL_TILES,),
        audited=is_bare,
    ),
    Cause(
        "empty-row",
        "gives NaN, or the values' mean, for a query that sees no key",
        "Write zeros for a query that sees no key",
        _empty_rows,
        applies=is_bare,
        needs=(needs.EMPTY_ROWS,),
    ),
    Cause(
        "lse-base",
        "gives `lse` in base 2",
        "Multiply lse by ln 2",
        lambda _: [wrapping("lse is a logarithm to base 2", steps.log_sum_exp, lambda step, s: step(s) / math.log(2))],
        applies=lambda case: any(output.role == "row statistic" for output in case.outputs),
    ),
]
