"""Faults in what some models add to their scores: a cap, ALiBi and sinks."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ...models.model import Case
from ...numerics import steps
from ...numerics.run import Step
from . import needs
from .entry import Cause, Variant, both, dropping, replacing, setting, wrapping
from .masks import GIVES_NAN


def _has(case: Case, name: str) -> bool:
    return any(key.endswith(name) for key in case.weights.parameters)


def _softcaps(case: Case) -> Iterator[Variant]:
    cap = case.settings.softcap
    dropped = replacing("", steps.soft_cap, lambda scores, _: scores)

    def after(what: str, hidden_keys_too: bool) -> Variant:
        def wrap(step: Step, scores: Tensor, bias: Tensor | None) -> Tensor:
            masked: Tensor = step(scores, bias)
            capped = steps.soft_cap(masked, cap)
            return capped if hidden_keys_too else torch.where(masked == -math.inf, masked, capped)

        capped_late = both(what, dropped, wrapping("", steps.add_mask, wrap))
        return both(what, capped_late, GIVES_NAN) if hidden_keys_too else capped_late  # then no row is empty

    yield setting("the scores are not capped", softcap=0.0)
    if any(mask.bias(0, 1) is not None for mask in case.masks.values()):
        yield after("the scores are capped after the mask, so that hidden keys score -softcap", True).audited(None)
    if _has(case, "alibi_slopes") or any(map(needs.has_finite_bias, needs.mask_arrays(case))):
        yield after("the scores are capped after their bias is added", False)


def _slopes(case: Case) -> Iterator[Variant]:
    def changed(what: str, change: Callable[[Tensor], Tensor]) -> Variant:
        return wrapping(what, steps.alibi, lambda step, scores, slopes, offsets: step(scores, change(slopes), offsets))

    yield dropping("the ALiBi slopes are ignored", ("alibi_slopes",))
    yield changed("the ALiBi bias is added, not subtracted", torch.neg)
    if case.dims.heads > 1:
        yield changed("the ALiBi slopes are in the reverse order of the heads", lambda slopes: slopes.flip(0))
    scale = case.settings.scale or case.dims.head_dim**-0.5
    yield changed("the ALiBi bias is scaled with the scores", lambda slopes: slopes * scale).audited(None)
    if not case.settings.is_causal:
        what = "ALiBi takes the distance with its sign, so that it favours later keys"
        signed = replacing(what, steps.alibi, lambda scores, slopes, offsets: scores + slopes[:, None, None] * offsets)
        yield signed.audited(None)


CAUSES = [
    Cause(
        "softcap",
        "drops the cap on the scores, or caps them after the mask",
        "Compute cap * tanh(score / cap) after scaling, and before any mask or bias",
        _softcaps,
        applies=lambda case: case.settings.softcap > 0,
        needs=(needs.KEYS, needs.SCORES_NEAR_THE_CAP),
    ),
    Cause(
        "alibi",
        "drops, reverses, scales or mis-signs the ALiBi slopes",
        "Subtract slope[head] * |query position - key position| from the scaled scores",
        _slopes,
        applies=lambda case: _has(case, "alibi_slopes"),
        needs=(needs.KEYS,),
    ),
    Cause(
        "sink-ignored",
        "leaves the sinks out of the softmax",
        "Add exp(sink[head] - max) to each row's denominator",
        lambda _: [dropping("the sinks are ignored", ("sinks",))],
        applies=lambda case: _has(case, "sinks"),
    ),
]
