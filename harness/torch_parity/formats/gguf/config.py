"""A GGUF's metadata as a transformers config. A key that could change a number must be understood."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...errors import CaseError
from ..precision import Array

Config = dict[str, Any]

_SIZES = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
_HARMLESS = ("vocab_size", "rope.scaling.finetuned")
# Options that change nothing while they have this value.
_SWITCHED_OFF = {"expert_count": 0, "expert_used_count": 0, "attention.causal": True, "use_parallel_residual": False}
_SWITCHED_OFF |= {"tensor_data_layout": "Meta AI original pth", "rope.scaling.attn_factor": 1}  # type: ignore[dict-item]


class Keys:
    """Hands out the keys of one architecture, and remembers which were never asked for."""

    def __init__(self, label: str, architecture: str, metadata: dict[str, Any]) -> None:
        self.label, self._prefix = label, f"{architecture}."
        self._left = {
            key.removeprefix(self._prefix): one for key, one in metadata.items() if key.startswith(self._prefix)
        }

    def number(self, key: str, default: float | None = None) -> Any:
        if key not in self._left and default is None:
            raise CaseError(f"{self.label} has no {self._prefix}{key}. Convert the model again.")
        value = self._left.pop(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise self.unsupported(key, value)
        return float(str(np.float32(value))) if isinstance(value, float) else value  # 1e-5, not 9.9999997e-6

    def word(self, key: str, default: str) -> Any:
        return self._left.pop(key, default)

    def unsupported(self, key: str, value: Any) -> CaseError:
        return CaseError(
            f"{self.label} has {self._prefix}{key} = {str(value)[:100]}, which is not supported. A check without it "
            "could pass code that is wrong."
        )

    def refuse_the_rest(self) -> None:
        for key, value in self._left.items():
            if key not in _HARMLESS and (key not in _SWITCHED_OFF or value != _SWITCHED_OFF[key]):
                raise self.unsupported(key, value)


def _gemma(keys: Keys, config: Config) -> Config:
    return {"hidden_act": "gelu_pytorch_tanh"}


def _gemma2(keys: Keys, config: Config) -> Config:
    # llama.cpp knows the 27B models, which scale their scores otherwise, by their depth.
    is_27b = config["num_hidden_layers"] == (46 if config["model_type"] == "gemma2" else 62)
    caps = (50.0, 30.0) if config["model_type"] == "gemma2" else (0.0, 0.0)
    return {
        "query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]
        if is_27b
        else config["head_dim"],
        "sliding_window": keys.number("attention.sliding_window", 4096 if config["model_type"] == "gemma2" else None),
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", caps[0]) or None,
        "final_logit_softcapping": keys.number("final_logit_softcapping", caps[1]) or None,
    }


def _gemma3(keys: Keys, config: Config) -> Config:
    local = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 10000.0)}
    rope = {"full_attention": config["rope_parameters"], "sliding_attention": local}
    own = _gemma2(keys, config)
    if cap := own["attn_logit_softcapping"]:  # Gemma 3 has none
        raise keys.unsupported("attn_logit_softcapping", cap)
    return own | {"rope_parameters": rope}


def _phi3(keys: Keys, config: Config) -> Config:
    """llama.cpp ignores its window, but the model has it."""
    return {"sliding_window": keys.number("attention.sliding_window", 0) or None, "pad_token_id": None}


class Architecture(NamedTuple):
    model_type: str
    model_class: str
    own_keys: Callable[[Keys, Config], Config] = lambda keys, config: {}
    pairs_neighbours: bool = False  # the rows of its query and key weights are permuted for that
    norm_offset: float = 0  # that its norms' weights have in the file


ARCHITECTURES = {
    "llama": Architecture("llama", "LlamaForCausalLM", pairs_neighbours=True),  # Mistral too
    "qwen2": Architecture("qwen2", "Qwen2ForCausalLM"),
    "qwen3": Architecture("qwen3", "Qwen3ForCausalLM"),
    "gemma": Architecture("gemma", "GemmaForCausalLM", _gemma, norm_offset=1),
    "gemma2": Architecture("gemma2", "Gemma2ForCausalLM", _gemma2, norm_offset=1),
    "gemma3": Architecture("gemma3_text", "Gemma3ForCausalLM", _gemma3, norm_offset=1),
    "phi3": Architecture("phi3", "Phi3ForCausalLM", _phi3),
}


def read_config(keys: Keys, architecture: Architecture, divisors: Array | None) -> Config:
    """`divisors` are those of the rotary frequencies, which Llama 3 files hold as a tensor."""
    config: Config = {"model_type": architecture.model_type, "architectures": [architecture.model_class]}
    for key, name in _SIZES.items():
        config[name] = keys.number(key)
        if not isinstance(config[name], int) or not config[name]:
            raise keys.unsupported(key, config[name])
    heads = config["num_attention_heads"]
    config["num_key_value_heads"] = keys.number("attention.head_count_kv", heads)
    config["head_dim"] = head_dim = keys.number("attention.key_length", config["hidden_size"] // heads)
    config["max_position_embeddings"] = keys.number("context_length", 2048)
    config["rms_norm_eps"] = keys.number("attention.layer_norm_rms_epsilon")
    if (size := keys.number("attention.value_length", head_dim)) != head_dim:
        raise keys.unsupported("attention.value_length", size)
    config["rope_parameters"] = rope = _rotary(keys, config, divisors)
    if (size := keys.number("rope.dimension_count", head_dim)) != head_dim:
        if architecture.model_type != "phi3":
            raise keys.unsupported("rope.dimension_count", size)
        rope["partial_rotary_factor"] = size / head_dim
    config |= architecture.own_keys(keys, config)
    keys.refuse_the_rest()
    return config


def _rotary(keys: Keys, config: Config, divisors: Array | None) -> Config:
    rope = {"rope_type": "default", "rope_theta": float(keys.number("rope.freq_base", 10000.0))}
    kind = keys.word("rope.scaling.type", "linear")
    factor = float(keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0.0)) or 1)
    original = keys.number("rope.scaling.original_context_length", config["max_position_embeddings"])
    if kind not in ("none", "linear", "yarn") or (divisors is not None and kind != "none" and factor != 1):
        raise keys.unsupported("rope.scaling.type", kind)
    if divisors is not None:
        return rope | _llama3(keys.label, rope["rope_theta"], divisors, config["head_dim"])  # type: ignore[arg-type]
    if kind == "none" or factor == 1:
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    return rope | {"original_max_position_embeddings": original} if kind == "yarn" else rope


def _llama3(label: str, base: float, divisors: Array, head_dim: int) -> Config:
    """The file has only the result of Llama 3's formula, so its numbers are looked for."""
    factor, frequencies = float(str(divisors.max())), base ** -(np.arange(0, head_dim, 2) / head_dim)
    for length in (8192, *(2**power for power in range(3, 21))) if divisors.shape == frequencies.shape else ():
        for low, high in (1.0, 4.0), (1.0, 32.0), (1.0, 2.0), (1.0, 8.0):
            share = np.clip((length * frequencies / (2 * math.pi) - low) / (high - low), 0, 1)
            if np.allclose(divisors, 1 / ((1 - share) / factor + share), rtol=1e-5, atol=0):
                scaling = {"factor": factor, "low_freq_factor": low, "high_freq_factor": high}
                return {"rope_type": "llama3", "original_max_position_embeddings": length, **scaling}
    raise CaseError(f"rope_freqs.weight in {label} does not follow Llama 3's formula, so it is not supported.")
