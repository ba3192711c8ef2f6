"""Settings from a transformers `config.json`."""

import json
from typing import Any

from ..errors import CaseError
from .files import read_text
from .settings import KIND_DEFAULTS, Stated, state

FILE_NAME = "config.json"

_DECODER = {"tie_word_embeddings": "tie_word_embeddings", "is_causal": "is_causal"}
_GPT2 = {
    "n_head": "num_heads",
    "n_embd": "embed_dim",
    "n_inner": "dim_feedforward",
    "n_layer": "num_layers",
    "layer_norm_epsilon": "layer_norm_eps",
    "activation_function": "activation",
    "scale_attn_by_inverse_layer_idx": "scale_by_layer",
    **_DECODER,
}
_COMMON = {
    "num_attention_heads": "num_heads",
    "hidden_size": "embed_dim",
    "intermediate_size": "dim_feedforward",
    "num_hidden_layers": "num_layers",
    "hidden_act": "activation",
}
_LLAMA = _COMMON | _DECODER | {"rms_norm_eps": "layer_norm_eps"}
_BERT = _COMMON | {"layer_norm_eps": "layer_norm_eps", "is_decoder": "is_causal"}
_BERT_DEFAULTS = {"activation": "gelu", "layer_norm_eps": 1e-12}
_ROPE = {
    "rope_theta": "rope_base",
    "factor": "rope_factor",
    "low_freq_factor": "rope_low_freq_factor",
    "high_freq_factor": "rope_high_freq_factor",
    "original_max_position_embeddings": "rope_original_length",
}
# model_type: (its keys, the settings that it implies)
_MODELS: dict[str, tuple[dict[str, str], dict[str, Any]]] = {
    "gpt2": (_GPT2, KIND_DEFAULTS["gpt2"]),
    "llama": (_LLAMA, KIND_DEFAULTS["llama"]),
    "mistral": (_LLAMA | {"sliding_window": "sliding_window"}, KIND_DEFAULTS["llama"]),
    "qwen2": (_LLAMA, KIND_DEFAULTS["llama"]),
    "bert": (_BERT, _BERT_DEFAULTS),
    "roberta": (_BERT, _BERT_DEFAULTS),
    "xlm-roberta": (_BERT, _BERT_DEFAULTS),
}
_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "gelu_quick",
    "silu": "silu",
    "swish": "silu",
}
_ROPE_TYPES = {"default": "none", "linear": "linear", "llama3": "llama3"}
# Options that change the numbers unless they have this value or are null.
_NEUTRAL: dict[str, Any] = {
    "add_cross_attention": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "partial_rotary_factor": 1,
    "position_embedding_type": "absolute",
    "pruned_heads": {},
    "quantization_config": None,
    "rope_interleaved": False,
    "use_sliding_window": False,
}


def read_config(path: str) -> Stated:
    """Nothing for a file that is not transformers': other programs use this name too."""
    try:
        config = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise CaseError(f"{path} is not valid JSON: {error}. Save it again.") from None
    if not isinstance(config, dict) or "model_type" not in config:
        return {}

    def unsupported(key: str, value: Any) -> CaseError:
        return CaseError(
            f"{path} has {key} = {json.dumps(value)}, which changes the numbers in a way that is not supported. "
            f'If it does not touch this case, add "{FILE_NAME}" to `ignore` and state the settings in parity.toml.'
        )

    def look_up(table: dict[str, Any], key: str, value: Any) -> Any:
        if str(value) not in table:
            raise unsupported(key, value)
        return table[value]

    keys, implied = look_up(_MODELS, "model_type", config["model_type"])
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise unsupported("rope_parameters", rope)
    for key, value in (config | rope).items():
        if key in _NEUTRAL and value not in (None, _NEUTRAL[key]):
            raise unsupported(key, value)

    values = {ours: config[theirs] for theirs, ours in keys.items() if config.get(theirs) is not None}
    if "activation" in values:
        theirs = next(key for key, ours in keys.items() if ours == "activation")
        values["activation"] = look_up(_ACTIVATIONS, theirs, values["activation"])
    if config.get("scale_attn_weights") is False:
        values["scale"] = 1.0
    if "rope_base" in implied:
        rope = {"rope_theta": config.get("rope_theta")} | rope
        values |= {ours: rope[theirs] for theirs, ours in _ROPE.items() if rope.get(theirs) is not None}
        values["rope_scaling"] = look_up(_ROPE_TYPES, "rope_type", rope.get("rope_type", rope.get("type", "default")))
    return state(implied | values, path)
