"""A subject that leaves another case than it was asked for would pass for shapes that it never ran."""

from collections.abc import Collection
from typing import Any

import numpy as np

from ..cases.build import build_case
from ..cases.case import Case
from ..cases.folders import Folder, read_folder
from .space import SHAPE
from .values import Example


def other_case(folder: Folder, example: Example, varied: Collection[str]) -> str:
    """What differs, or nothing. The folder must be readable."""
    arrays, stated = read_folder(folder)
    by_file = {stored.origin.file: stored for stored in arrays}
    for name, written in example.arrays.items():
        if (stored := by_file.get(f"{name}.npy")) is None or not np.array_equal(stored.read(), written):
            return f"The subject changed {name}.npy. If it makes its own weights and inputs, use --self-export."
    case = build_case(arrays, stated)
    if any(output.first_row for output in case.outputs):
        return "The output holds only the last rows. A sweep needs those of every step, joined."
    if example.arrays:
        return ""
    asked, keys = example.settings, {*SHAPE, *varied, "attn_mask", "key_padding_mask"}
    wrong = [
        f"{key} = {value}, not {asked[key]}".lower()
        for key, value in _found(case).items()
        if key in keys and value != asked[key]
    ]
    return f"The exported case is not the one that parity.toml asks for: it has {'; '.join(wrong)}." if wrong else ""


def _found(case: Case) -> dict[str, Any]:
    """The keys that a check does not hold against the arrays."""
    dims, weights, attention = case.dims, case.weights, case.attention_prefixes[0]
    found: dict[str, Any] = {
        "batch": dims.batch * dims.batched,
        "query_len": dims.queries,
        "key_len": dims.keys,
        "head_dim": dims.head_dim,
        "num_kv_heads": case.kv_heads,
        "kdim": weights.shape(f"{attention}w_k.weight")[1],
        "vdim": weights.shape(f"{attention}w_v.weight")[1],
        "bias": f"{attention}w_v.bias" in weights,
        "self_attention": len(case.inputs) == 1,
    }
    if "embed.weight" in weights:
        found["vocab_size"] = weights.shape("embed.weight")[0]
    for key, sort in ("attn_mask", "pairs"), ("key_padding_mask", "padding"):
        parts = [part for mask in case.masks.values() if (part := getattr(mask, sort)) is not None]
        found[key] = "none" if not parts else "bool" if parts[0].dtype == bool else "additive"
    return found
