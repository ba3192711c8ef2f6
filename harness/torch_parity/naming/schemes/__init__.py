"""Translates one exported name into its canonical form, by the schemes in this folder's `.toml` files."""

import functools
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

DATA_NAMES = (
    *("x", "q", "k", "v", "src", "tgt", "mem", "input_ids", "position_ids"),
    *("attn_mask", "key_padding_mask", "attention_mask", "src_mask", "src_key_padding_mask"),
    *("tgt_mask", "tgt_key_padding_mask", "memory_mask", "memory_key_padding_mask"),
    *("key_lengths", "cu_seqlens_q", "cu_seqlens_k", "block_table"),
    *("y", "logits", "attn_weights", "lse"),
)
_ALIASES = {"memory": "mem", "inputs_embeds": "x", "last_hidden_state": "y"}
_PER_LAYER = re.compile(r"(hidden_states|attentions)\.([0-9]{1,6})")
PER_HEAD = ("sinks", "alibi_slopes")  # parameters that bare attention may have too
_ONE_ARRAY = (".weight", ".bias", "bias_k", "bias_v", *PER_HEAD)


class Name(NamedTuple):
    part: str  # "self_attn.w_q.weight", "norm.bias" or, for data, "x"
    scheme: str = ""  # empty for data: inputs, masks and outputs
    in_out: bool = False
    kind: str = ""  # the kind that this name gives away
    buffer: bool = False  # saved with the model, but no parameter
    stack: str = ""  # "encoder." or "decoder."
    layer: int | None = None
    setting: str = ""  # the one that this array, a single number, states
    numbered: bool = False  # named by the order of its creation, which need not be the order of its use


@functools.cache
def _schemes() -> dict[str, dict[str, Any]]:
    return {file.stem: tomllib.loads(file.read_text()) for file in sorted(Path(__file__).parent.glob("*.toml"))}


def _every(key: str) -> list[str]:
    return [item for scheme in _schemes().values() for item in scheme.get(key, ())]


def _merged(key: str) -> dict[str, str]:
    return {theirs: ours for scheme in _schemes().values() for theirs, ours in scheme.get(key, {}).items()}


@functools.cache
def _parts() -> dict[str, Name]:
    """Every name that can follow the layer's number."""
    leaves, in_out_leaves = _merged("leaves"), _every("in_out_leaves")
    attentions = [("", ""), *((f"{theirs}.", f"{ours}.") for theirs, ours in _merged("attention").items())]
    combined, exact = {}, {}
    for title, scheme in _schemes().items():
        modules = [(theirs, ours, scheme.get("kind", "")) for theirs, ours in scheme.get("modules", {}).items()]
        for theirs, ours in scheme.get("projections", {}).items():
            modules += [(their_owner + theirs, our_owner + ours, "") for their_owner, our_owner in attentions]
        in_out = scheme.get("layout") == "in_out"
        for theirs, ours, kind in modules:
            if ours.endswith(_ONE_ARRAY):
                exact[theirs] = Name(ours, title, in_out, kind)
                continue
            numbered = theirs in scheme.get("either_order", ())
            for leaf, our_leaf in leaves.items():
                is_in_out = in_out or leaf in in_out_leaves
                combined[f"{theirs}.{leaf}"] = Name(f"{ours}.{our_leaf}", title, is_in_out, kind, numbered=numbered)
        exact |= {theirs: Name(theirs, title, setting=key) for theirs, key in scheme.get("settings", {}).items()}
        exact |= {buffer: Name(buffer, title, buffer=True) for buffer in scheme.get("buffers", ())}
    return combined | exact


@functools.cache
def _full_name() -> re.Pattern[str]:
    wrappers, layers = (
        "|".join(map(re.escape, sorted(_every(key), key=len, reverse=True))) for key in ("wrappers", "layers")
    )
    return re.compile(rf"((?:(?:{wrappers})\.)*(encoder\.|decoder\.)?(?:(?:{layers})([0-9]{{1,6}})\.)?)(.*)", re.DOTALL)


def _split(name: str) -> tuple[str, str, str | None, str]:
    """The whole prefix, the stack and the layer's number in it, and the rest."""
    match = _full_name().fullmatch(name)
    assert match, "every part of the pattern is optional"
    return match[1], match[2] or "", match[3], match[4]


def translate(name: str) -> Name | None:
    name = _ALIASES.get(name, name)
    if name in DATA_NAMES:
        return Name(name)
    if numbered := _PER_LAYER.fullmatch(name):
        return Name(f"{numbered[1]}.{int(numbered[2])}")
    _, stack, layer, rest = _split(name)
    part = _parts().get(rest)
    return part and part._replace(stack=stack, layer=None if layer is None else int(layer))


def exchanged(name: Name) -> Name:
    """The other linear layer of the feed-forward network, if the name does not say which of the two it is."""
    module, _, leaf = name.part.partition(".")
    return name._replace(part=f"{'linear1' if module == 'linear2' else 'linear2'}.{leaf}") if name.numbered else name


def without_owners(name: str) -> str:
    """A Keras path starts with the names of the layers that hold the weight, which users choose freely."""
    match = re.search(rf"(?<![^.])({'|'.join(_every('counted'))})(_[0-9]+)?\.", name)
    return name[match.start() :] if match else name


def similar_names(name: str) -> list[str]:
    """Known names that stand where `name` does, to choose a suggestion from."""
    prefix = _split(name)[0]
    plain = [prefix + part for part in _parts() if not part.endswith((":0", ".value"))]
    return [*DATA_NAMES, "hidden_states.0", "attentions.0", *plain]


def spell(canonical: str, scheme: str) -> str:
    """A canonical parameter's name as `scheme` would export it."""
    _, _, layer, rest = _split(canonical)
    table = _schemes()[scheme]
    theirs = {ours: name for key in ("attention", "projections", "modules") for name, ours in table[key].items()}
    if "w_qkv" in theirs:
        theirs |= dict.fromkeys(("w_q", "w_k", "w_v"), theirs["w_qkv"])
    prefix = "" if layer is None else f"{table['layers'][0]}{layer}."
    return prefix + ".".join(theirs.get(word, word) for word in rest.split("."))


def recount(names: Iterable[str]) -> dict[str, str]:
    """{name: the same with its counted modules numbered from the start}. Flax's `dense_0` marks names that are."""
    words = {word for name in names for word in name.split(".")}
    renumbered: dict[str, str] = {}
    for base in _every("counted"):
        if f"{base}_0" not in words:
            found = (word for word in words if re.fullmatch(rf"{base}(_[0-9]+)?", word))
            ordered = sorted(found, key=lambda word: (len(word), word))
            renumbered |= {word: f"{base}_{rank}" if rank else base for rank, word in enumerate(ordered)}
    return {name: ".".join(renumbered.get(word, word) for word in name.split(".")) for name in names}
