"""Reads a case's inputs and masks into batch-first form."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...errors import CaseError
from ...formats.precision import Array
from ...formats.stored import INTEGER_TYPES, Shape, Stored, as_floats, check_finite
from ...naming.structure import DECODERS, missing_error
from ...numerics.masks import Mask, read_mask, shape_padding, shape_pairs
from ...settings.keys import LANGUAGE_MODELS, Settings
from ..weights import Weights

MAX_SCORES = 2**36  # B x H x L x S: 32,768 tokens with 64 heads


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


def input_names(kind: str, data: Mapping[str, Stored]) -> tuple[str, ...]:
    """The queries' side comes first."""
    if kind == "mha":
        return ("x",) if "x" in data and not data.keys() >= set("qkv") else ("q", "k", "v")
    if kind in LANGUAGE_MODELS and "x" not in data:
        return ("input_ids",)
    return ("tgt", "src") if kind == "transformer" else ("tgt", "mem") if kind in DECODERS else ("x",)


def take_inputs(data: dict[str, Stored], settings: Settings) -> tuple[dict[str, Array], Batching]:
    """Remove the inputs from `data`, and give them as [B, L, E]; token ids as [B, L]."""
    inputs: dict[str, Array] = {}
    described = []
    for name in input_names(settings.kind, data):
        if name not in data:
            raise missing_error(name, settings.kind)
        stored = data.pop(name)
        rank = len(stored.shape) + (name == "input_ids")
        if rank not in (2, 3):
            wanted = "[L] or [B,L]" if name == "input_ids" else "[L,E] or [B,L,E]"
            raise CaseError(f"{stored.origin} has the shape {list(stored.shape)}, but must be {wanted}.")
        if not inputs:
            batching = Batching(rank == 3, settings.batch_first)
        described.append(f"{stored.origin} {list(stored.shape)}")
        values = _read_ids(stored) if name == "input_ids" else read_floats(stored, settings)
        inputs[name] = batching.view(values) if (rank == 3) == batching.batched else values[None][:0]
    if len({len(values) for values in inputs.values()}) > 1 or (
        "v" in inputs and inputs["k"].shape[1] != inputs["v"].shape[1]
    ):
        order = "[B,L,E]" if settings.batch_first else "[L,B,E]"
        raise CaseError(
            f"The inputs do not go together: {', '.join(described)}. They need one batch size, and as many keys as "
            f"values. They are read as {order}; batch_first changes that."
        )
    return inputs, batching


def read_floats(stored: Stored, settings: Settings) -> Array:
    values = as_floats(stored, settings.precision).read()
    check_finite(stored.origin, values)
    return values


def _read_ids(stored: Stored) -> Array:
    values = stored.read()
    ids = values.astype(np.int64)
    if stored.type not in INTEGER_TYPES and (stored.type == "bool" or (ids != values).any()):
        raise CaseError(f"{stored.origin} must hold whole numbers. Export it as int32 or int64.")
    return ids


def take_positions(
    data: dict[str, Stored],
    inputs: Mapping[str, Array],
    batching: Batching,
    weights: Weights,
    settings: Settings,
    *,
    is_transformers: bool,
) -> Array | None:
    """[B or 1, S]: where each key stands, if the model cares."""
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
            positions = batching.view(_read_ids(stored))
            # transformers takes any step but 1 for the start of a packed sequence, though only without a cache.
            steps = np.diff(positions)
            if (steps != 1 if is_transformers else steps < 0).any() and not any(name.endswith("mask") for name in data):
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


def take_masks(
    data: dict[str, Stored], inputs: Mapping[str, Array], batching: Batching, settings: Settings
) -> dict[str, Mask]:
    """Remove the masks from `data`. The keys are "self_attn" and, as the kind has them, "cross_attn" and "encoder"."""
    batch, queries = next(iter(inputs.values())).shape[:2]
    keys = list(inputs.values())[-1].shape[1]
    if batch * settings.num_heads * queries * max(keys, 0 if "q" in inputs else queries) > MAX_SCORES:
        raise CaseError(
            f"B={batch}, H={settings.num_heads}, L={queries} and S={keys} are over the limit of 2^36 scores in one "
            "attention. Export a shorter sequence or a smaller batch."
        )

    def take(pairs_name: str, padding_name: str, rows: int, columns: int, own: bool) -> Mask:
        parts = {name: (data.pop(name), settings.mask_true) for name in (pairs_name, padding_name) if name in data}
        if pairs_name == "attn_mask" and "attention_mask" in data:
            stored = data["attention_mask"]
            is_padding = len(stored.shape) <= 1 + batching.batched or stored.shape == (1, columns)
            if (name := padding_name if is_padding else pairs_name) not in parts:
                parts[name] = data.pop("attention_mask"), "attend"
                if is_padding and not stored.read().any():
                    raise CaseError(f"{stored.origin} is 0 everywhere, so this mask hides every token. 1 attends.")
        pairs = padding = None
        if part := parts.get(pairs_name):
            pairs = shape_pairs(part[0], read_mask(*part), batch, settings.num_heads, rows, columns)
        if part := parts.get(padding_name):
            padding = shape_padding(part[0], read_mask(*part), batch, columns)
        if not own:
            return Mask(rows, columns, pairs, padding)
        offset = columns - rows if settings.causal_align == "bottom_right" else 0
        return Mask(rows, columns, pairs, padding, settings.is_causal, offset, min(settings.sliding_window, 2**53))

    if settings.kind not in DECODERS:
        return {"self_attn": take("attn_mask", "key_padding_mask", queries, keys, own=True)}
    masks = {
        "self_attn": take("tgt_mask", "tgt_key_padding_mask", queries, queries, own=True),
        "cross_attn": take("memory_mask", "memory_key_padding_mask", queries, keys, own=False),
    }
    if settings.kind == "transformer":
        masks["encoder"] = take("src_mask", "src_key_padding_mask", keys, keys, own=False)
    return masks
