"""Holds stated sizes and features against the arrays, so that a case never looks like one that it is not."""

from collections.abc import Collection
from typing import Any

from ..errors import CaseError, MissingArray
from ..naming.schemes import spell
from ..settings.keys import LANGUAGE_MODELS
from ..settings.toml_file import toml_line
from .config_json import MODEL
from .model import Case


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


def check_model_facts(case: Case) -> None:
    """An absent bias is zero, and an absent norm weight is one, unless a config says that the model has them."""
    if MODEL not in case.stated:
        return
    facts, source = case.stated[MODEL]
    parameters = case.weights.parameters
    norms = [f"{layer.prefix}norm{number}" for layer in case.stack.layers for number in (1, 2)]
    modules = dict.fromkeys([*norms, *(name.rpartition(".")[0] for name in parameters if "." in name)])
    for module in modules:
        has_bias = module.rpartition(".")[2] in facts.biased
        for name, belongs in (f"{module}.weight", True), (f"{module}.bias", has_bias):
            if (name in parameters) == belongs or (name.endswith("bias") and "bias" in case.stated):
                continue
            if not belongs:
                raise CaseError(f"The model in {source} has no place for the bias {parameters[name].stored.origin}.")
            kind = case.settings.kind
            spelt = spell(name, kind) if kind in LANGUAGE_MODELS else name
            raise MissingArray(f'The case has no "{spelt}", but the model in {source} has it. Export it, and use it.')
