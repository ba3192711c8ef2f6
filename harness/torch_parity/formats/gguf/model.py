"""The model in a GGUF, with transformers' names and layouts."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ...errors import CaseError, require
from ..precision import Array
from ..stored import Stored
from .config import ARCHITECTURES, Architecture, Keys, read_config

if TYPE_CHECKING:
    from .reading import Tensor

MOST_LAYERS = 2000
_OUTSIDE_LAYERS = ("model.embed_tokens", "model.norm", "lm_head")
_SEPARATE = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
_PACKED = ("self_attn.qkv_proj", "mlp.gate_up_proj")
_IN_EVERY_LAYER = ("self_attn.o_proj", "self_attn.q_norm", "self_attn.k_norm", "mlp.down_proj", "input_layernorm")
# Gemma 2 and 3 have a norm after each branch too. The library's map has one entry for each name, whichever is meant.
_SANDWICH = {"pre_feedforward_layernorm": "ffn_norm", "post_attention_layernorm": "post_attention_norm"}
_SANDWICH |= {"post_feedforward_layernorm": "post_ffw_norm"}


class Weight(NamedTuple):
    stored: Stored  # in transformers' layout, and under its name there
    tensor: Tensor  # as it is in the file
    permuted_heads: int  # 0 unless its rows are permuted in the file
    offset: float  # that it has there


class GgufModel(NamedTuple):
    label: str
    config: dict[str, Any]
    weights: Mapping[str, Weight]


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def read_model(paths: dict[str, str]) -> GgufModel:
    label = next(iter(paths))
    gguf = require("gguf", f"{label} is read with the gguf package", "gguf")
    from .reading import read_files

    metadata, tensors = read_files(paths)
    name = str(metadata.get("general.architecture"))
    if name not in ARCHITECTURES or metadata.get("general.type", "model") != "model":
        found = name if name not in ARCHITECTURES else metadata["general.type"]
        raise CaseError(
            f'{label} holds a "{found[:100]}", which is not supported. Supported: {", ".join(ARCHITECTURES)}.'
        )
    architecture, divisors = ARCHITECTURES[name], tensors.pop("rope_freqs.weight", None)
    config = read_config(Keys(label, name, metadata), architecture, divisors and divisors.stored.read())
    if config["num_hidden_layers"] > MOST_LAYERS:
        raise CaseError(f"{label} claims {config['num_hidden_layers']:,} layers; the limit is {MOST_LAYERS:,}.")
    modules = _module_names(gguf, name, config["num_hidden_layers"])
    weights = {}
    for own, tensor in tensors.items():
        module, _, leaf = own.rpartition(".")
        if module not in modules or leaf not in ("weight", "bias"):
            raise CaseError(
                f"{tensor.stored.origin} has no place in a {name} model of {config['num_hidden_layers']} layers, so "
                "this file is not supported."
            )
        weights[f"{modules[module]}.{leaf}"] = _weight(f"{modules[module]}.{leaf}", tensor, architecture, config)
    if "model.embed_tokens.weight" not in weights:
        raise CaseError(f"{label} has no token_embd.weight. Convert the model again.")
    config["vocab_size"] = weights["model.embed_tokens.weight"].stored.shape[0]
    config["tie_word_embeddings"] = "lm_head.weight" not in weights
    if name in ("llama", "qwen3"):
        config["attention_bias"] = any(key.endswith("q_proj.bias") for key in weights)
    if name == "llama":
        config["mlp_bias"] = any(key.endswith("up_proj.bias") for key in weights)
    return GgufModel(label, config, weights)


def _module_names(gguf: Any, architecture: str, layers: int) -> dict[str, str]:
    """transformers' name for each of the file's."""
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    name_map = gguf.get_tensor_name_map(number, layers)
    names = {name_map.get_name(module): module for module in _OUTSIDE_LAYERS}
    for layer in range(layers):
        for module in (*(_PACKED if architecture == "phi3" else _SEPARATE), *_IN_EVERY_LAYER):
            names[name_map.get_name(f"model.layers.{layer}.{module}")] = f"model.layers.{layer}.{module}"
        norms = _SANDWICH if architecture in ("gemma2", "gemma3") else {"post_attention_layernorm": "ffn_norm"}
        names |= {f"blk.{layer}.{own}": f"model.layers.{layer}.{module}" for module, own in norms.items()}
    return names


def permuted(values: Array, heads: int, *, back: bool = False) -> Array:
    """Rows in which each head's two halves take turns, as llama.cpp's rotation of neighbours needs them."""
    halves = (heads, -1, 2) if back else (heads, 2, -1)
    return values.reshape(*halves, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def _weight(name: str, tensor: Tensor, architecture: Architecture, config: dict[str, Any]) -> Weight:
    counts = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    heads = counts.get(name.split(".")[-2], 0) if architecture.pairs_neighbours else 0
    if heads and tensor.stored.shape[0] % (2 * heads):
        raise CaseError(f"{tensor.stored.origin} has {tensor.stored.shape[0]} rows, which make no {heads} whole heads.")
    offset = architecture.norm_offset if name.endswith("norm.weight") else 0

    def read() -> Array:
        values = tensor.stored.read()
        values = permuted(values, heads, back=True) if heads else values
        return values - values.dtype.type(offset) if offset else values

    # ggml rounds the inputs of a quantised matrix to int8: in blocks of 256 for K-quants, and of 32 for the others.
    int8_block = 0 if tensor.block == 1 else 256 if tensor.block == 256 else 32
    origin = tensor.stored.origin._replace(key=name, alias=tensor.stored.origin.key)
    return Weight(tensor.stored._replace(origin=origin, read=read, int8_block=int8_block), tensor, heads, offset)
