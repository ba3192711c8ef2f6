"""Works out from the names alone what model a case holds: its kind, its layers, and what each array is for."""

import functools
from typing import NamedTuple

from ..errors import CaseError, MissingArray
from ..formats.stored import Origin
from .names import KnownArray, Renames, place, skipping_advice, unknown_error
from .schemes import PER_HEAD, exchanged, spell

KINDS = ("attention", "mha", "encoder_layer", "decoder_layer", "encoder", "decoder", "transformer", "gpt2", "llama")
LANGUAGE_MODELS = ("gpt2", "llama")  # each is also the name of its scheme
SINGLE_LAYERS = ("encoder_layer", "decoder_layer")
_OUTSIDE_LAYERS = ("norm.", "embed.", "positions.", "lm_head.")
# Encoders take torch's names for their arguments too.
_ENCODER_ALIASES = {"src": "x", "src_mask": "attn_mask", "src_key_padding_mask": "key_padding_mask"}


class Layer(NamedTuple):
    prefix: str  # of its parameters
    number: int
    place: int  # hidden_states.{place} goes in


class Stack(NamedTuple):
    layers: tuple[Layer, ...] = ()
    norm: str = ""  # the final norm's prefix, if there is one


class Structure(NamedTuple):
    kind: str
    stack: Stack  # empty for mha; a transformer's decoder
    encoder: Stack  # a transformer's
    parameters: dict[str, KnownArray]
    data: dict[str, KnownArray]
    gradients: dict[str, KnownArray]  # by the canonical name of what they are the gradient of
    settings: list[KnownArray]  # single numbers that state a setting


@functools.lru_cache(maxsize=64)
def find_structure(origins: tuple[Origin, ...], renames: Renames, kind: str, *, outer_first: bool = False) -> Structure:
    """`outer_first` takes the first of two automatically numbered dense layers for linear2."""
    placed, unknown = place(origins, renames)
    if outer_first:
        placed = [item._replace(name=exchanged(item.name)) for item in placed]
    if unknown:
        raise unknown_error(unknown, placed)
    settings = [item for item in placed if item.name.setting]
    placed = [item for item in placed if not item.name.setting]
    weights = [item for item in placed if item.name.scheme and not item.gradient and item.name.part not in PER_HEAD]
    data_names = {item.name.part for item in placed if not item.name.scheme}
    if not weights and not kind and data_names >= {"q", "k", "v"}:
        kind = "attention"
    if not weights and kind != "attention":
        raise MissingArray(
            "The case has no weights. Export them beside the inputs, or name their file under `include`. "
            "For bare attention, export q, k and v."
        )
    kind = kind or _infer_kind(weights, data_names)

    parameters: dict[str, KnownArray] = {}
    data: dict[str, KnownArray] = {}
    gradients: dict[str, KnownArray] = {}
    for item in placed:
        group = gradients if item.gradient else parameters if item.name.scheme else data
        canonical = _canonical(item, kind)
        if canonical in group:
            raise CaseError(
                f'"{item.spelling}" comes twice: as {group[canonical].origin} and as {item.origin}. '
                "Delete the one that is left from an earlier export."
            )
        group[canonical] = item

    if kind in ("attention", "mha"):
        return Structure(kind, Stack(), Stack(), parameters, data, gradients, settings)
    encoder = _stack("encoder.", parameters, kind) if kind == "transformer" else Stack()
    stack = _stack("decoder." if kind == "transformer" else "", parameters, kind)
    return Structure(kind, stack, encoder, parameters, data, gradients, settings)


def _infer_kind(weights: list[KnownArray], data: set[str]) -> str:
    names = [item.name for item in weights]
    if kind := next((name.kind for name in names if name.kind), ""):
        return kind
    if {"encoder.", "decoder."} <= {name.stack for name in names}:
        return "transformer"
    modules = {name.part.partition(".")[0] for name in names}
    if not modules & {"linear1", "linear2", "norm1", "norm2", "cross_attn"}:
        # Our own `self_attn.w_q` is part of a layer whose other weights are missing. Others wrap a lone attention.
        in_layer = any(name.scheme == "canonical" and name.part.startswith("self_attn.") for name in names)
        if "q" in data or not in_layer:
            return "mha"
    side = "decoder" if "cross_attn" in modules or "mem" in data else "encoder"
    return side if any(name.layer is not None for name in names) else f"{side}_layer"


def _canonical(item: KnownArray, kind: str) -> str:
    name = item.name
    if not name.scheme:
        return _ENCODER_ALIASES.get(name.part, name.part) if kind.startswith("encoder") else name.part
    part = name.part.removeprefix("self_attn.") if kind == "mha" else name.part
    layer = "" if name.layer is None or kind == "mha" else f"layers.{name.layer}."
    return (name.stack if kind == "transformer" else "") + layer + part


def _stack(prefix: str, parameters: dict[str, KnownArray], kind: str) -> Stack:
    names = [item.name for canonical, item in parameters.items() if canonical.startswith(prefix)]
    numbers = sorted({name.layer for name in names if name.layer is not None})
    whole = any(name.layer is None and name.part.startswith(_OUTSIDE_LAYERS) for name in names)
    if kind in SINGLE_LAYERS:
        numbers = numbers[:1]
    # One block cut out of a pretrained model keeps its number.
    cut_out = (
        len(numbers) == 1 and not whole and (kind in (*LANGUAGE_MODELS, *SINGLE_LAYERS) or names[0].scheme == "bert")
    )
    if (
        not cut_out
        and (gap := next((place for place, number in enumerate(numbers) if place != number), None)) is not None
    ):
        raise CaseError(f"{prefix}layers.{gap} has no weights, though layer {numbers[-1]} has. Export every layer.")
    layers = tuple(Layer(f"{prefix}layers.{number}.", number, place) for place, number in enumerate(numbers))
    has_norm = kind not in SINGLE_LAYERS and any(f"{prefix}norm.{leaf}" in parameters for leaf in ("weight", "bias"))
    return Stack(layers or (Layer(prefix, 0, 0),), f"{prefix}norm." if has_norm else "")


def exported_name(canonical: str, kind: str) -> str:
    """The name that messages and sweeps use."""
    return spell(canonical, kind) if kind in LANGUAGE_MODELS else canonical


def missing_error(canonical: str, kind: str) -> CaseError:
    name = exported_name(canonical, kind)
    hint = ' For attention alone, set kind = "mha".' if canonical == "linear1.weight" else ""
    return MissingArray(
        f'The case has no "{name}", which its kind, {kind}, needs. Export it, or map it under [names].{hint}'
    )


def unused_error(item: KnownArray, kind: str) -> CaseError:
    return CaseError(
        f'{item.origin} is "{item.spelling}", which nothing uses in this {kind} case. '
        f"Check `kind` and the name. {skipping_advice('weight' if item.name.scheme else item.spelling)}"
    )
