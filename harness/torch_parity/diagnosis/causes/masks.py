"""Faults in which keys a query sees."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...formats.precision import Array
from ...models.model import Case
from ...numerics import steps
from ...numerics.attention import weigh
from ...numerics.masks import HIDING_BIAS, Mask, hidden
from ...numerics.run import Patch, Run, Step
from ...settings.keys import Settings
from . import needs
from .entry import Cause, Fit, Variant, both, is_bare, replacing, wrapping


def _changing(what: str, change: Callable[[Mask], Mask], sites: tuple[str, ...] = (), **settings: Any) -> Variant:
    patch = Patch(steps.mask_bias, lambda step, mask, *block: step(change(mask), *block), sites)
    return Variant(what, (patch,), settings)


def _own(case: Case, what: str, fields: dict[str, Any], **settings: Any) -> Variant:
    """A change to the mask that `is_causal` and `sliding_window` describe."""
    if case.model.survey:  # its attentions may differ, and a window is changed only where there is one
        only_windows = "left" in fields
        return _changing(what, lambda mask: mask if only_windows and not mask.has_window else mask._replace(**fields))
    sites = ("decoder.", "self_attn.") if case.encoder.layers else ("self_attn.",) if case.model.has_layers else ()
    return _changing(what, lambda mask: mask._replace(**fields), sites, **settings)


def _on_arrays(case: Case, what: str, change: Callable[[Array], Array | None], **settings: Any) -> Iterator[Variant]:
    """A change to every mask array; where there are both sorts, also to each sort alone."""
    if not needs.mask_arrays(case):
        return
    yield _changing(what.format("mask"), lambda mask: mask.with_arrays(change), **settings)
    sorts = {"pairs": "attention mask", "padding": "padding mask"}
    if all(any(getattr(mask, sort) is not None for mask in case.masks.values()) for sort in sorts):
        for sort, words in sorts.items():

            def one(mask: Mask, sort: str = sort) -> Mask:
                return mask._replace(**{sort: getattr(mask.with_arrays(change), sort)})

            yield _changing(what.format(words), one).audited(None)


def _inverted(case: Case) -> Iterator[Variant]:
    arrays = needs.mask_arrays(case)
    if any(part.dtype == bool for part in arrays):
        other = "ignore" if case.settings.mask_true == "attend" else "attend"
        what = "True in the {} is read the other way round"
        settings = {"mask_true": other} if case.mask_true_applies else {}
        yield from _on_arrays(case, what, lambda part: ~part if part.dtype == bool else part, **settings)
    if any(part.dtype != bool and hidden(part).any() for part in arrays):
        what = "the {} hides the keys that it should keep, and keeps those that it should hide"
        yield from (variant.audited(None) for variant in _on_arrays(case, what, lambda part: ~hidden(part)))


def _after_softmax(case: Case) -> Iterator[Variant]:
    def late(what: str, early: Callable[[Mask], Mask], apply: Callable[[Tensor, Tensor], Tensor]) -> Variant:
        whole: list[Tensor | None] = [None]  # from one step to the next

        def bias(step: Step, mask: Mask, *block: Any) -> Any:
            whole[0] = step(mask, *block)
            return step(early(mask), *block)

        def weighed(step: Step, run: Run, scores: Tensor, early_bias: Tensor | None) -> Tensor:
            probabilities: Tensor = step(run, scores, early_bias)
            if whole[0] is None:
                return probabilities
            appended_keys = scores.shape[-1] - whole[0].shape[-1]  # and sinks, which are never hidden
            return apply(probabilities, functional.pad(whole[0], (0, appended_keys)))

        return Variant(what, (Patch(steps.mask_bias, bias), Patch(weigh, weighed)), audited_as=None)

    def zeroed(probabilities: Tensor, bias: Tensor) -> Tensor:
        return probabilities * (bias > HIDING_BIAS)

    def finite(mask: Mask) -> Mask:
        return mask.with_arrays(lambda part: np.where(hidden(part), 0.0, part))

    def none(mask: Mask) -> Mask:
        return Mask(mask.queries, mask.keys)

    arrays, causal = needs.mask_arrays(case), case.settings.is_causal
    what = "hidden keys are zeroed after the softmax"
    if arrays or causal:
        yield late(what, lambda mask: finite(mask)._replace(causal=False, left=None, right=None), zeroed).audited("")
    if arrays and causal:
        yield late(f"{what}, except by the causal mask", finite, zeroed)
        yield late("future keys are zeroed after the softmax", lambda mask: mask._replace(causal=False), zeroed)
    if any(map(needs.has_finite_bias, arrays)):
        yield late(f"{what}, and finite mask values are ignored", none, zeroed)
        yield late("the mask is added after the softmax", none, torch.add)
        yield late("the probabilities are multiplied by exp(mask)", none, lambda p, bias: p * bias.exp())
        yield late("keys with a negative mask are zeroed after the softmax", none, lambda p, bias: p * (bias >= 0))


def _on_floats(case: Case, what: str, change: Callable[[Array], Array]) -> Iterator[Variant]:
    if any(map(needs.has_finite_bias, needs.mask_arrays(case))):
        yield _changing(what, lambda mask: mask.with_arrays(lambda part: part if part.dtype == bool else change(part)))


def _as_boolean(case: Case) -> Iterator[Variant]:
    yield from _on_floats(case, "every negative entry of the mask hides its key", lambda part: part < 0)
    yield from _on_floats(case, "every non-zero entry of the mask hides its key", lambda part: part != 0)


def _added(case: Case) -> Iterator[Variant]:
    if any(part.dtype == bool for part in needs.mask_arrays(case)):
        for sign, keys in (1.0, "hidden"), (-1.0, "visible"):  # a constant added to a whole row changes nothing

            def added(part: Array, sign: float = sign) -> Array:
                return part * sign if part.dtype == bool else part

            yield from _on_arrays(case, f"the {{}} is added to the scores, as 1 for {keys} keys and 0 otherwise", added)


def _indexing(case: Case) -> Iterator[Variant]:
    batch, heads = case.dims.batch, case.dims.heads
    arrays = needs.mask_arrays(case)

    def whole(part: Array) -> Array:
        return np.broadcast_to(part, (batch, heads, *part.shape[2:]))

    def head_major(part: Array) -> Array:
        return whole(part).reshape(heads, batch, *part.shape[2:]).swapaxes(0, 1)

    def tiled(part: Array) -> Array:
        return whole(part).swapaxes(0, 1).reshape(batch, heads, *part.shape[2:])

    if any(len(part) > 1 for part in arrays):
        yield from _on_arrays(case, "the first sample's {} is used for every sample", lambda part: part[:1])
    if any(part.shape[1] > 1 for part in arrays):
        yield from _on_arrays(case, "the first head's {} is used for every head", lambda part: part[:, :1])
    if min(batch, heads) > 1 and any(mask.planes > 1 for mask in case.masks.values()):
        yield from _on_arrays(case, "the {} is indexed by h*B + b, not by b*H + h", head_major)
        yield from _on_arrays(case, "the {} is tiled over the heads, so that b*H + h reads sample (b*H + h) % B", tiled)


def _causal(case: Case) -> Iterator[Variant]:
    mask = case.masks["self_attn"]
    if mask.causal:
        yield _own(case, "attention is not causal", {"causal": False}, is_causal=False)
    else:
        yield _own(
            case, "attention is causal", {"causal": True, "align_end": False}, is_causal=True, causal_align="top_left"
        )
        if (mask.spans.key_count > mask.spans.query_count).any():
            fields = {"causal": True, "align_end": True}
            what = "attention is causal, as against a KV cache"
            yield _own(case, what, fields, is_causal=True, causal_align="bottom_right").audited(None)
    for name, site, words in ("cross_attn", "cross_attn.", "cross-attention"), ("encoder", "encoder.", "the encoder"):
        if name in case.masks:
            yield _changing(f"{words} is causal", lambda mask: mask._replace(causal=True), (site,))


def _offsets(case: Case) -> Iterator[Variant]:
    mask = case.masks["self_attn"]
    if not mask.causal:
        return
    if mask.corners_differ:
        corner = "top_left" if mask.align_end else "bottom_right"
        variant = _own(
            case, f"the causal mask is aligned {corner.replace('_', ' ')}", {"align_end": not mask.align_end}
        )
        yield replace(variant, settings={"causal_align": corner}, audited_as="the causal mask is in the other corner")
    if mask.align_end and needs.has_unused_slots(case):
        what = "the causal mask is aligned to the last slot of k, not to each sample's last key"
        yield _changing(what, _aligned_to_last_slot).audited(None)
    yield _own(case, "each query also sees the next key", {"shift": 1})
    if mask.positions(0, mask.queries).max() > 0:  # or it would match any fault that loses the whole attention
        yield _own(case, "no query sees its own key", {"shift": -1})


def _aligned_to_last_slot(mask: Mask) -> Mask:
    spans = mask.spans
    return mask._replace(sequences=spans._replace(query_index=spans.query_index + mask.keys - spans.key_count))


def _windows(case: Case) -> Iterator[Variant]:
    settings = case.settings

    def changed(what: str, **changes: Any) -> Variant:
        other = case.masks["self_attn"].with_settings(settings._replace(**changes))
        return _own(case, what, {"left": other.left, "right": other.right}, **changes)

    windows = {"sliding_window": "the sliding window", "window_left": "the window's left side"}
    windows["window_right"] = "the window's right side"
    for key, words in windows.items():
        if (size := getattr(settings, key)) == (no_limit := Settings._field_defaults[key]):
            continue
        if key == "window_right" and settings.is_causal:  # the causal mask hides that side anyway
            continue
        yield changed(f"{words} is one key too wide", **{key: size + 1})
        if size - 1 != no_limit:
            yield changed(f"{words} is one key too narrow", **{key: size - 1})
        yield changed(f"{words} is ignored", **{key: no_limit})
    if min(settings.window_left, settings.window_right) >= 0 and not settings.is_causal:
        left, right = settings.window_left, settings.window_right
        yield changed("the window's sides are exchanged", window_left=right, window_right=left).audited(None)
        yield changed("the window is ignored", window_left=-1, window_right=-1).audited(None)


def _ignored(case: Case) -> Iterator[Variant]:
    yield from _on_arrays(case, "the {} is ignored", lambda _: None)
    if needs.has_unused_slots(case):

        def all_slots(mask: Mask) -> Mask:
            return mask._replace(sequences=mask.spans._replace(key_count=np.array([[mask.keys]])))

        yield _changing("key_lengths is ignored", all_slots)
    if case.masks["self_attn"].spans.first_key.any():

        def one_sequence(mask: Mask) -> Mask:
            return mask._replace(sequences=None)

        yield _changing("the packed sequences are taken for one, and see each other", one_sequence)


def _scaled_by(case: Case, words: str, factor: float) -> Iterator[Variant]:
    return _on_floats(case, f"the mask is multiplied by {words}", lambda part: part * factor)


def _scaled(case: Case) -> Iterator[Variant]:
    scale = case.settings.scale or case.dims.head_dim**-0.5
    yield from _on_floats(case, "the mask is scaled with the scores", lambda part: part * abs(scale))
    for variant in _scaled_by(case, "ln 2, as when it is added to scores that exp2 will take", math.log(2)):
        yield variant if is_bare(case) else variant.audited(None)


def _fitted_factors(case: Case) -> Iterator[Fit]:
    if any(map(needs.has_finite_bias, needs.mask_arrays(case))) and case.dims.queries * (case.dims.keys - 1) >= 3:
        yield Fit(lambda factor: next(_scaled_by(case, f"{factor:.4g}", factor)), 0.02, 50)


# What implementations do with a query that sees no key.
AS_UNMASKED = replacing("", steps.clear_empty_rows, lambda probabilities, bias: probabilities)
GIVES_NAN = both("", AS_UNMASKED, replacing("", steps.open_blind_rows, lambda bias, _: bias))
GIVES_MEAN = both(
    "",
    replacing("", steps.open_blind_rows, lambda bias, _: bias.clamp_min(steps.LOWEST_SCORE)),
    replacing(
        "", steps.clear_empty_rows, lambda p, bias: torch.where(bias.amax(-1, True) > -math.inf, p, 1 / p.shape[-1])
    ),
)
GIVES_ZEROS = both("", GIVES_NAN, wrapping("", steps.softmax, lambda step, scores: step(scores).nan_to_num(0)))
BLIND_ROW_HABITS = (GIVES_NAN, GIVES_MEAN, GIVES_ZEROS)

CAUSES = [
    Cause(
        "causal",
        "is causal when it should not be, or the reverse",
        "Hide later keys only in the self-attention of a causal case",
        _causal,
        needs=(needs.KEYS,),
        empties_rows=True,
    ),
    Cause(
        "causal-offset",
        "shifts the causal diagonal by one, or aligns it to the other corner",
        "Let query i see the keys up to i, or up to i + S - L against a KV cache",
        _offsets,
        needs=(needs.CAUSAL, needs.KEYS),
        empties_rows=True,
    ),
    Cause(
        "mask-ignored",
        "drops a mask",
        "Apply every mask to the scores",
        _ignored,
        needs=(needs.MASK,),
    ),
    Cause(
        "mask-inverted",
        "reads True in a mask the other way",
        "Invert the mask: True hides a key in torch.nn, but 1 keeps it in attention_mask",
        _inverted,
        needs=(needs.BOOLEAN_MASK,),
        empties_rows=True,
    ),
    Cause(
        "mask-after-softmax",
        "masks the probabilities",
        "Mask the scores before the softmax",
        _after_softmax,
        needs=(needs.MASK,),
    ),
    Cause(
        "mask-as-boolean",
        "treats a finite additive mask as hiding",
        "Add a float mask to the scores, whatever its values",
        _as_boolean,
        needs=(needs.FINITE_MASK,),
        empties_rows=True,
    ),
    Cause(
        "mask-added",
        "adds a mask of 0 and 1 to the scores",
        "Give hidden keys a score of -inf",
        _added,
        needs=(needs.BOOLEAN_MASK,),
    ),
    Cause(
        "mask-scaled",
        "multiplies an additive mask by a factor, which is fitted: the scale, or ln 2 in an exp2 kernel",
        "Add the mask after scaling the scores and, for exp2, multiply both by log2(e)",
        _scaled,
        fits=_fitted_factors,
        needs=(needs.FINITE_MASK, needs.HEAD_DIM),
    ),
    Cause(
        "mask-indexing",
        "uses the first sample's mask for all, or mixes up batch and head",
        "Index the mask by sample, then by head: b*H + h",
        _indexing,
        needs=(needs.DIFFERING_MASKS,),
        empties_rows=True,
    ),
    Cause(
        "window",
        "has a window that is off by one, or none",
        "Let query i see the keys from i - sliding_window + 1, or from i - window_left to i + window_right",
        _windows,
        applies=lambda case: case.settings.has_window,
        needs=(needs.WINDOW,),
    ),
]
