"""Checks what the slots cannot say: that projections split into heads, and that they are what a `config.json` says."""

from ...errors import CaseError, MissingArray
from ...naming.structure import exported_name, missing_error
from ...settings.keys import Settings
from ...settings.stated import Stated
from ..config_json import MODEL
from ..slots import Sizes, Slot
from ..weights import Weights
from .slots import AttentionAxes


def check_heads(prefix: str, weights: Weights, sizes: Sizes, settings: Settings) -> None:
    """That the projections of one attention split into whole heads, and whole groups of them."""
    heads = settings.num_heads
    queries, keys, values, merged = (sizes[axis] for axis in AttentionAxes.at(prefix))
    if queries % heads:
        raise CaseError(f"num_heads = {heads} does not divide the {queries} outputs of {prefix}w_q. Correct it.")
    head_dim = queries // heads
    kv_heads = keys // head_dim
    if keys % head_dim or heads % kv_heads or values % kv_heads:
        raise CaseError(
            f"With num_heads = {heads}, a head has {head_dim} features, so the {keys} outputs of {prefix}w_k "
            f"and the {values} of {prefix}w_v make no whole groups of heads. Check these three."
        )
    if merged != heads * values // kv_heads:
        raise CaseError(
            f"{weights.parameters[f'{prefix}w_o.weight'].stored.origin} takes {merged} features, but the heads give "
            f"{heads * values // kv_heads}. Check its shape and weight_layout."
        )
    if settings.rope_base and head_dim % 2:
        raise CaseError(f"Rotary positions need an even head size, but num_heads = {heads} gives {head_dim}.")
    for name, other in ("bias_k", "bias_v"), ("bias_v", "bias_k"):
        if prefix + other in weights and prefix + name not in weights:
            raise missing_error(prefix + name, settings.kind)


def check_against_config(slots: tuple[Slot, ...], weights: Weights, stated: Stated, kind: str) -> None:
    """An absent bias is zero, and an absent norm weight is one, unless a config says that the model has them."""
    facts, source = stated[MODEL]
    for slot in slots:
        if slot.role == "norm weight":
            belongs = True
        elif slot.role in ("bias", "norm bias") and "bias" not in stated:
            belongs = slot.name.endswith(tuple(f"{module}.bias" for module in facts.biased))
        else:
            continue
        if belongs and slot.name not in weights:
            name = exported_name(slot.name, kind)
            raise MissingArray(f'The case has no "{name}", but the model in {source} has it. Export it, and use it.')
        if slot.name in weights and not belongs:
            origin = weights.parameters[slot.name].stored.origin
            raise CaseError(f"The model in {source} has no place for the bias {origin}.")
