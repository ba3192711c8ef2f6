"""Reads a case's inputs and masks into batch-first form."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...errors import CaseError
from ...formats.precision import Array
from ...formats.stored import Shape, read_integers
from ...numerics.masks import Mask
from ..config_json import MODEL
from ..contents import Contents
from ..read_masks import check_score_count, read_mask, shape_padding, shape_pairs
from ..slots import Sizes
from ..weights import Weights
from .slots import INPUTS


class Batching(NamedTuple):
    """How the user lays out a sequence."""

    batched: bool
    batch_first: bool

    def view(self, array: Array) -> Array:
        if not self.batched:
            return array[None]
        return array if self.batch_first else array.swapaxes(0, 1)

    def exported(self, batch: int, length: int, *rest: int) -> Shape:
        if not self.batched:
            return length, *rest
        return (batch, length, *rest) if self.batch_first else (length, batch, *rest)


def take_inputs(contents: Contents, names: tuple[str, ...], sizes: Sizes) -> tuple[dict[str, Array], Batching]:
    """As [B, L, E]; token ids as [B, L]."""
    inputs: dict[str, Array] = {}
    described, fit = [], True
    for slot in (INPUTS[name] for name in names):
        stored = contents.take(slot.name)
        if len(stored.shape) not in (len(slot.axes), len(slot.axes) - 1):
            wanted = "[L] or [B,L]" if slot.role == "token ids" else "[L,E] or [B,L,E]"
            raise CaseError(f"{stored.origin} has the shape {list(stored.shape)}, but must be {wanted}.")
        batched = len(stored.shape) == len(slot.axes)
        if not inputs:
            batching = Batching(batched, contents.settings.batch_first)
        described.append(f"{stored.origin} {list(stored.shape)}")
        values = batching.view(read_integers(stored) if slot.role == "token ids" else contents.floats(stored))
        fit = fit and batched == batching.batched and sizes.expected(slot, values.shape) == values.shape
        inputs[slot.name] = values
    if not fit:
        order = "[B,L,E]" if batching.batch_first else "[L,B,E]"
        raise CaseError(
            f"The inputs do not go together: {', '.join(described)}. They need one batch size, and as many keys as "
            f"values. They are read as {order}; batch_first changes that."
        )
    return inputs, batching


def take_positions(
    contents: Contents, inputs: Mapping[str, Array], batching: Batching, weights: Weights
) -> Array | None:
    """[B or 1, S]: where each key stands, if the model cares."""
    data, settings = contents.data, contents.settings
    tables = []
    if "input_ids" in inputs:
        tables.append(("input_ids", inputs["input_ids"], "embed.weight"))
    positions = None
    if settings.rope_base or "positions.weight" in weights:
        batch, length = inputs.get("k", next(iter(inputs.values()))).shape[:2]
        positions = np.arange(length)[None]
        if stored := data.pop("position_ids", None):
            if stored.shape not in (batching.exported(batch, length), batching.exported(1, length)):
                raise CaseError(f"{stored.origin} has the shape {list(stored.shape)}, but needs one entry per token.")
            positions = batching.view(read_integers(stored))
            # transformers takes any step but 1 for the start of a packed sequence, though only without a cache.
            jumps = np.diff(positions) != 1 if MODEL in contents.stated else np.diff(positions) < 0
            if jumps.any() and not any(name.endswith("mask") for name in data):
                raise CaseError(
                    f"{stored.origin} jumps within a sample, as in packed sequences. Export an attn_mask that says "
                    "which tokens see each other or, if it is one sequence, an attention_mask of ones."
                )
        positions = positions + min(settings.position_offset, 2**53)
        if "positions.weight" in weights:
            tables.append(("The positions", positions, "positions.weight"))
    for title, ids, table in tables:
        if ids.min() < 0 or ids.max() >= weights.shape(table)[0]:
            raise CaseError(
                f"{title} run from {ids.min()} to {ids.max()}, but {weights.parameters[table].stored.origin} "
                f"has only rows 0 to {weights.shape(table)[0] - 1}."
            )
    return positions


def take_masks(contents: Contents, inputs: Mapping[str, Array], batching: Batching) -> dict[str, Mask]:
    """The keys are "self_attn" and, as the model has them, "cross_attn" and "encoder"."""
    data, settings = contents.data, contents.settings
    batch, queries = next(iter(inputs.values())).shape[:2]
    keys = list(inputs.values())[-1].shape[1]
    check_score_count(batch, settings.num_heads, queries, keys if "q" in inputs else max(queries, keys))
    meaning = settings.mask_true, "mask_true" in contents.stated

    def take(pairs_name: str, padding_name: str, rows: int, columns: int, own: bool) -> Mask:
        parts = {name: (data.pop(name), *meaning) for name in (pairs_name, padding_name) if name in data}
        if pairs_name == "attn_mask" and "attention_mask" in data:
            stored = data["attention_mask"]
            is_padding = len(stored.shape) <= 1 + batching.batched or stored.shape == (1, columns)
            if (name := padding_name if is_padding else pairs_name) not in parts:
                parts[name] = data.pop("attention_mask"), "attend", True
                if is_padding and not stored.read().any():
                    raise CaseError(f"{stored.origin} is 0 everywhere, so this mask hides every token. 1 attends.")
        pairs = padding = None
        if part := parts.get(pairs_name):
            pairs = shape_pairs(part[0], read_mask(*part), batch, settings.num_heads, rows, columns)
        if part := parts.get(padding_name):
            padding = shape_padding(part[0], read_mask(*part), batch, columns)
        mask = Mask(rows, columns, pairs, padding)
        return mask.with_settings(settings) if own else mask

    if "tgt" not in inputs:
        return {"self_attn": take("attn_mask", "key_padding_mask", queries, keys, own=True)}
    masks = {
        "self_attn": take("tgt_mask", "tgt_key_padding_mask", queries, queries, own=True),
        "cross_attn": take("memory_mask", "memory_key_padding_mask", queries, keys, own=False),
    }
    if "src" in inputs:
        masks["encoder"] = take("src_mask", "src_key_padding_mask", keys, keys, own=False)
    return masks
