"""Which rows of an output have a single right answer."""

from collections.abc import Mapping

import numpy as np

from ...errors import CaseError
from ...formats.precision import Array
from ...numerics.masks import Mask, blinding_bias, hidden, overflowing_bias
from ...settings.keys import Settings
from ..outputs import Rows
from ..weights import Weights
from .slots import Blueprint


def find_rows(
    blueprint: Blueprint, masks: Mapping[str, Mask], weights: Weights, settings: Settings, inputs: Mapping[str, Array]
) -> tuple[Rows, tuple[int, ...]]:
    """Also gives the samples that are left out as a whole, only because an undefined row spread through them.

    Undefined rows are those of queries that see no key, and those that see such a row in a later layer. They are left
    out, and so are the padded queries of a self-attention.
    """
    none = np.zeros(next(iter(inputs.values())).shape[:2], bool)

    def undefined_rows(hiding: float, *, spreading: bool = True) -> Array:
        return none | _undefined(blueprint, masks, weights, settings, hiding, spreading)

    padded, padding = none, masks["self_attn"].padding
    if padding is not None and ("q" not in inputs or np.array_equal(inputs["q"], inputs["k"])):
        padded = none | hidden(padding)[:, 0, 0]
    blinding = blinding_bias(settings.precision)
    undefined = undefined_rows(blinding)
    left_out, may_be_nan = undefined | padded, undefined
    lost_samples: tuple[int, ...] = ()
    if undefined.any():
        had_answers = ~(undefined_rows(blinding, spreading=False) | padded).all(1)
        lost_samples = tuple(np.flatnonzero(left_out.all(1) & had_answers).tolist())
        # An encoder layer's fast path reads any additive mask as boolean. Elsewhere, a finite one gives finite values.
        if not blueprint.stack.layers or "mem" in inputs:
            may_be_nan = undefined_rows(overflowing_bias(settings.precision))
    if left_out.all() and not lost_samples:
        raise CaseError(
            "The masks leave no row with a single right answer: every query is padded or sees no key. "
            'If True or 1 means "attend" in your masks, set mask_true = "attend".'
        )
    return Rows(left_out[:, None], undefined[:, None], may_be_nan[:, None]), lost_samples


def _undefined(
    blueprint: Blueprint,
    masks: Mapping[str, Mask],
    weights: Weights,
    settings: Settings,
    hiding: float,
    spreading: bool,
) -> Array:
    """[B or 1, L]. An additive mask value of `hiding` or less hides its key."""

    def through(prefix: str, mask: Mask, keys: Array | None) -> Array:
        """The queries that, in some head, see no key, or see one of these keys, whose own rows are undefined."""
        has_sink = f"{prefix}sinks" in weights or ("sinks" in weights and "cross_attn" not in prefix)
        has_spare_key = settings.add_zero_attn or f"{prefix}bias_k" in weights or has_sink
        rows = np.zeros((1, 1, mask.queries), bool) if has_spare_key else mask.highest_bias() <= hiding
        if spreading and keys is not None and keys.any():
            rows = rows | (mask.highest_bias(among=keys) > hiding)
        return np.asarray(rows.any(1))

    if not blueprint.stack.layers:
        return through("", masks["self_attn"], None)
    memory = None
    for stack, mask in (blueprint.encoder, masks.get("encoder")), (blueprint.stack, masks["self_attn"]):
        if mask is None:
            continue
        rows = np.zeros((1, mask.queries), bool)
        for layer in stack.layers:
            before, rows = rows, rows | through(f"{layer.prefix}self_attn.", mask, rows)
            if stack is blueprint.stack and "cross_attn" in masks:
                rows = rows | through(f"{layer.prefix}cross_attn.", masks["cross_attn"], memory)
            if not (rows ^ before).any():
                break
        memory = rows
    return rows
