"""Holds stated sizes and features against the arrays, so that a case never looks like one that it is not."""

from collections.abc import Collection
from typing import Any

from ..errors import CaseError
from ..naming.schemes import PER_HEAD
from ..settings.keys import SHOWN_BY_ARRAYS
from ..settings.toml_file import toml_line
from .model import Case


def check_stated_features(case: Case) -> None:
    keys = [key for key in case.stated if key in SHOWN_BY_ARRAYS and key in case.model.keys]
    shown = _shown_by_every_model(case) | dict(case.shown) if keys else {}
    for key in keys:
        value, source = case.stated[key]
        if others := [found for found in shown.get(key, ()) if found != value]:
            raise CaseError(
                f"{source} has {toml_line(key, value)}, but the arrays have {toml_line(key, min(others))}. "
                "Export the case that it describes, or correct the line."
            )


def _shown_by_every_model(case: Case) -> dict[str, Collection[Any]]:
    dims = case.dims
    return {
        "batch": [dims.batch if dims.batched else 0],
        "query_len": [dims.queries],
        "key_len": [dims.keys],
        "embed_dim": [dims.width],
        "head_dim": [dims.head_dim],
        "num_kv_heads": [dims.kv_heads],
        **{name: [any(key.endswith(name) for key in case.weights.parameters)] for name in PER_HEAD},
        "gradients": [case.wants_gradients],
        "attn_mask": _styles([mask.pairs for mask in case.masks.values()]),
        "key_padding_mask": _styles([mask.padding for mask in case.masks.values()]),
    }


def _styles(masks: list[Any]) -> set[str]:
    return {"bool" if mask.dtype == bool else "additive" for mask in masks if mask is not None} or {"none"}
