"""Reads mask arrays, in which True may hide or attend, into the one form that `Mask` holds."""

import numpy as np

from ..errors import CaseError
from ..formats.precision import FORMATS, Array
from ..formats.stored import Stored

MAX_SCORES = 2**36  # B x H x L x S: 32,768 tokens with 64 heads


def check_score_count(batch: int, heads: int, queries: int, keys: int) -> None:
    if batch * heads * queries * keys > MAX_SCORES:
        raise CaseError(
            f"B={batch}, H={heads}, L={queries} and S={keys} are over the limit of 2^36 scores in one attention. "
            "Export a shorter sequence or a smaller batch."
        )


def read_mask(stored: Stored, mask_true: str, is_stated: bool) -> Array:
    """Booleans in which True hides, or floats to add. `is_stated` says that `mask_true` is no mere default."""
    values = stored.read()
    if stored.type in FORMATS:
        values = values.astype(np.float64 if stored.type == "float64" else np.float32, copy=False)
        highest = values.max()
        if not highest < np.inf:
            raise CaseError(f"{stored.origin} holds {highest}. An additive mask may hold -inf, but not +inf or NaN.")
        if highest != 1 or not ((values == 0) | (values == 1)).all():
            return values
        if not is_stated:
            raise CaseError(
                f"{stored.origin} holds only 0.0 and 1.0, which torch would add to the scores. If it is a boolean "
                'mask, set mask_true = "ignore" (1 hides a key) or "attend" (1 keeps it).'
            )
    elif stored.type != "bool" and (values.min() < 0 or not ((values == 0) | (values == values.max())).all()):
        raise CaseError(
            f"{stored.origin} holds integers other than 0 and 1. Export a boolean mask, or an additive one as floats."
        )
    flags: Array = values == 0 if mask_true == "attend" else values != 0
    return flags


def shape_pairs(stored: Stored, values: Array, batch: int, heads: int, queries: int, keys: int) -> Array:
    if values.ndim == 2:
        values = values[None, None]
    elif values.ndim == 3:
        by_head = len(values) == batch * heads
        values = values.reshape(batch, heads, *values.shape[1:]) if by_head else values[:, None]
    full = (batch, heads, queries)
    if values.shape[3:] != (keys,) or any(n not in (1, whole) for n, whole in zip(values.shape, full, strict=False)):
        raise CaseError(
            f"{stored.origin} has the shape {list(stored.shape)}. With B={batch}, H={heads}, L={queries} and S={keys}, "
            "a mask must be [L,S], [B,L,S], [B*H,L,S] or [B or 1, H or 1, L or 1, S]."
        )
    return values


def shape_padding(stored: Stored, values: Array, batch: int, keys: int) -> Array:
    allowed = [(batch, keys), (batch, 1, 1, keys), *([(keys,)] if batch == 1 else [])]
    if values.shape not in allowed:
        raise CaseError(
            f"{stored.origin} has the shape {list(stored.shape)}, but a padding mask must be [B,S] = {[batch, keys]}, "
            "whatever batch_first says."
        )
    return values.reshape(batch, 1, 1, keys)


def broadcast_pairs(stored: Stored, values: Array, batch: int, heads: int, queries: int, keys: int) -> Array:
    """As torch's `scaled_dot_product_attention` reads a mask."""
    full = batch, heads, queries, keys
    values = values[(None,) * max(0, 4 - values.ndim)]
    if values.ndim > 4 or any(n not in (1, whole) for n, whole in zip(values.shape, full, strict=True)):
        raise CaseError(
            f"{stored.origin} has the shape {list(stored.shape)}, which does not broadcast to [B,H,L,S] = {list(full)}."
        )
    return np.broadcast_to(values, (*values.shape[:3], keys)) if values.shape[3] < keys else values
