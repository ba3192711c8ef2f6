"""Holds stated sizes and features against the arrays, so that a case never looks like one that it is not."""

from collections.abc import Collection
from typing import Any

from ..errors import CaseError
from .case import Case
from .toml_file import toml_line


def check_stated_features(case: Case) -> None:
    for key, (value, source) in case.stated.items():
        found = _found(case, key)
        if found is not None and value not in found:
            raise CaseError(
                f"{source} has {toml_line(key, value)}, but the arrays have {toml_line(key, min(found))}. "
                "Export the case that it describes, or correct the line."
            )


def _found(case: Case, key: str) -> Collection[Any] | None:
    """The values of `key` that describe the arrays. None if the arrays do not show it, or the kind does not have it."""
    dims, weights = case.dims, case.weights
    match key:
        case "batch":
            return [dims.batch * dims.batched]
        case "query_len":
            return [dims.queries]
        case "key_len":
            return [dims.keys]
        case "head_dim":
            return [dims.head_dim]
        case "num_kv_heads":
            return [case.kv_heads]
        case "gradients":
            return [case.wants_gradients]
        case "bias":
            linears = [name for name in weights.parameters if "w_" in name or "linear" in name]
            return [any(name.endswith(".bias") for name in linears)]
        case "vocab_size" if "embed.weight" in weights:
            return [weights.shape("embed.weight")[0]]
        case "kdim" | "vdim" if not case.layers:
            return [weights.shape(f"w_{key[0]}.weight")[1]]
        case "self_attention" if not case.layers:
            return [len(case.inputs) == 1]
        case "attn_mask" | "key_padding_mask":
            return _mask_styles(case, key)
    return None


def _mask_styles(case: Case, key: str) -> set[str]:
    parts = [mask.pairs if key == "attn_mask" else mask.padding for mask in case.masks.values()]
    styles = {"bool" if part.dtype == bool else "additive" for part in parts if part is not None}
    if styles and not case.obeys_mask_true:  # transformers' attention_mask stands for either style
        return {"bool", "additive"}
    return styles or {"none"}
