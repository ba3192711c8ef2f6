"""Which rows of an output have a single right answer."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...errors import CaseError
from ...formats.precision import Array
from ...naming.structure import DECODERS, Structure
from ...numerics.masks import HIDING_BIAS, Mask, hidden
from ...settings.keys import Settings
from ..weights import Weights

# In float16, a mask value this low overflows to -inf, by itself or once a score is added.
FLOAT16_OVERFLOW = -6e4


class Rows(NamedTuple):
    """Each array is [B, L]."""

    left_out: Array  # undefined rows, and padded queries of a self-attention
    undefined: Array  # queries that see no key, and those that see such a row in a later layer
    may_be_nan: Array  # the undefined rows for which torch itself gives NaN on one of its paths
    lost_samples: tuple[int, ...] = ()  # left out as a whole, only because an undefined row spread through them

    def first(self, count: int) -> "Rows":
        return Rows(self.left_out[:, :count], self.undefined[:, :count], self.may_be_nan[:, :count])


def find_rows(
    structure: Structure, masks: Mapping[str, Mask], weights: Weights, settings: Settings, inputs: Mapping[str, Array]
) -> Rows:
    none = np.zeros(next(iter(inputs.values())).shape[:2], bool)

    def undefined_rows(hiding: float = HIDING_BIAS, *, spreading: bool = True) -> Array:
        return none | _undefined(structure, masks, weights, settings, hiding, spreading)

    padded, padding = none, masks["self_attn"].padding
    if padding is not None and ("q" not in inputs or np.array_equal(inputs["q"], inputs["k"])):
        padded = none | hidden(padding)[:, 0, 0]
    undefined = undefined_rows()
    rows = Rows(undefined | padded, undefined, undefined)
    if undefined.any():
        had_answers = ~(undefined_rows(spreading=False) | padded).all(1)
        rows = rows._replace(lost_samples=tuple(np.flatnonzero(rows.left_out.all(1) & had_answers).tolist()))
        # An encoder layer's fast path reads any additive mask as boolean. Elsewhere, a finite one gives finite values.
        if structure.kind == "mha" or structure.kind in DECODERS[:2]:
            overflow = FLOAT16_OVERFLOW if settings.precision == "float16" else -np.inf
            rows = rows._replace(may_be_nan=undefined_rows(overflow))
    if rows.left_out.all() and not rows.lost_samples:
        raise CaseError(
            "The masks leave no row with a single right answer: every query is padded or sees no key. "
            'If True or 1 means "attend" in your masks, set mask_true = "attend".'
        )
    return rows


def _undefined(
    structure: Structure,
    masks: Mapping[str, Mask],
    weights: Weights,
    settings: Settings,
    hiding: float,
    spreading: bool,
) -> Array:
    """[B or 1, L]. An additive mask value of `hiding` or less hides its key."""

    def through(prefix: str, mask: Mask, keys: Array | None) -> Array:
        has_spare_key = settings.add_zero_attn or f"{prefix}bias_k" in weights
        return mask.undefined_rows(keys if spreading else None, has_spare_key, hiding)

    if structure.kind == "mha":
        return through("", masks["self_attn"], None)
    memory = None
    for stack, mask in (structure.encoder, masks.get("encoder")), (structure.stack, masks["self_attn"]):
        if mask is None:
            continue
        rows = np.zeros((1, mask.queries), bool)
        for layer in stack.layers:
            before, rows = rows, rows | through(f"{layer.prefix}self_attn.", mask, rows)
            if stack is structure.stack and "cross_attn" in masks:
                rows = rows | through(f"{layer.prefix}cross_attn.", masks["cross_attn"], memory)
            if not (rows ^ before).any():
                break
        memory = rows
    return rows
