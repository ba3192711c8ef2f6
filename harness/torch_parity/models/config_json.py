"""Settings from a transformers `config.json`.

Our own kinds take a config only if they understand each of its keys; transformers runs the others. A key that is absent
has transformers' own default.
"""

import fnmatch
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from ..errors import CaseError
from ..formats.files import read_text
from ..settings.stated import Stated, Statement, state

GPT2_PRESET: dict[str, Any] = {"norm_first": True, "is_causal": True, "activation": "gelu_tanh"}
LLAMA_PRESET = GPT2_PRESET | {"activation": "silu", "norm_type": "rms", "layer_norm_eps": 1e-6, "rope_base": 10000.0}
MODEL = "transformers model"  # the key of the `ModelFacts` among the statements; no user can state it
ATTENTION_MODULES, FEED_FORWARD_MODULES = ("w_q", "w_k", "w_v", "w_o"), ("linear1", "linear2", "gate")
NORMS = ("norm1", "norm2", "norm")


CONFIG = "transformers config"  # and the key of the `Config`


class Config(NamedTuple):
    path: str
    values: dict[str, Any]
    problem: str  # why our own kinds cannot stand in for it, if they cannot


class _NotUnderstood(CaseError):
    pass


class ModelFacts(NamedTuple):
    """What a config says that no setting can."""

    biased: frozenset[str]  # the modules that have a bias; the others have none
    computes_in_float32: bool = False  # in part, even if the model is cast to float64


_ACTIVATIONS = {"relu": "relu", "quick_gelu": "gelu_quick", "silu": "silu", "swish": "silu"}
_ACTIVATIONS |= dict.fromkeys(["gelu", "gelu_python"], "gelu")
_ACTIVATIONS |= dict.fromkeys(
    ["gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"], "gelu_tanh"
)
# Patterns of keys that change no number of a forward pass in eval mode.
_HARMLESS = """
    _* *_token_id *dropout* *_pdrop *_version *dtype architectures model_type use_cache initializer_range pretraining_tp
    id2label label2id num_labels problem_type finetuning_task task_specific_params tokenizer_class prefix summary_*
    return_dict output_* torchscript use_bfloat16 tf_legacy_loss gradient_checkpointing chunk_size_feed_forward
    tie_encoder_decoder attn_implementation cache_implementation transformers.js_config is_llama_config unsloth_*
    max_position_embeddings n_positions n_ctx n_special predict_special_tokens reorder_and_upcast_attn type_vocab_size
    pooler_* directionality do_sample temperature top_k top_p typical_p *_penalty max_length min_length num_beam*
    early_stopping *no_repeat_ngram_size num_return_sequences remove_invalid_values return_dict_in_generate
""".split()  # noqa: SIM905
# Options that change nothing while they have this value. Any option may also be null.
_SWITCHED_OFF: dict[str, Any] = {
    "add_cross_attention": False,
    "is_decoder": False,
    "is_encoder_decoder": False,
    "partial_rotary_factor": 1,
    "position_embedding_type": "absolute",
    "pruned_heads": {},
    "rope_interleaved": False,
    "use_mrope": False,
}


class _Keys:
    """Hands out the values of one JSON object, and remembers which were never asked for."""

    def __init__(self, path: str, values: Any, title: str = "") -> None:
        self.path = path
        if not isinstance(values, dict):
            raise self.unsupported(title, values)
        self._left = dict(values)

    def take(self, key: str, default: Any = None) -> Any:
        return self._left.pop(key, default)

    def size(self, key: str, default: int | None) -> int:
        """A null stands for 0 here; the caller knows what that means."""
        value = self.take(key, default)
        if value is not None and (type(value) is not int or value < 1):
            raise CaseError(f"{self.path}: {key} must be a whole number, 1 or more, not {value!r}.")
        return value or 0

    def choice(self, key: str, default: Any, options: dict[str, Any]) -> Any:
        if str(value := self.take(key, default)) not in options:
            raise self.unsupported(key, value)
        return options[value]

    def unsupported(self, key: str, value: Any) -> CaseError:
        return _NotUnderstood(
            f"{self.path} has {key} = {json.dumps(value)[:200]}, which is not supported. A check without it could pass "
            "code that is wrong."
        )

    def refuse_the_rest(self) -> None:
        for key, value in self._left.items():
            if value not in (None, _SWITCHED_OFF.get(key)) and not any(fnmatch.fnmatchcase(key, p) for p in _HARMLESS):
                raise _NotUnderstood(
                    f"{self.unsupported(key, value)} If that key changes no number, delete it from the file."
                )


Reading = tuple[dict[str, Any], ModelFacts]


def _gpt2(keys: _Keys) -> Reading:
    width = keys.size("hidden_size", keys.take("n_embd", 768))
    settings = GPT2_PRESET | {
        "embed_dim": width,
        "num_heads": keys.size("num_attention_heads", keys.take("n_head", 12)),
        "num_layers": keys.size("num_hidden_layers", keys.take("n_layer", 12)),
        "dim_feedforward": keys.size("n_inner", None) or 4 * width,
        "vocab_size": keys.size("vocab_size", 50257),
        "activation": keys.choice("activation_function", "gelu_new", _ACTIVATIONS),
        "layer_norm_eps": keys.take("layer_norm_epsilon", 1e-5),
        "scale_by_layer": keys.take("scale_attn_by_inverse_layer_idx", False),
        "tie_word_embeddings": keys.take("tie_word_embeddings", True),
        "is_causal": keys.take("is_causal", True),
    }
    if not keys.take("scale_attn_weights", True):
        settings["scale"] = 1.0
    return settings, ModelFacts(frozenset([*ATTENTION_MODULES, *FEED_FORWARD_MODULES, *NORMS]))


def _bert(keys: _Keys) -> Reading:
    """Only its layers are supported, so the embeddings' keys do not matter."""
    keys.take("vocab_size"), keys.take("tie_word_embeddings")
    settings = {
        "embed_dim": keys.size("hidden_size", 768),
        "num_heads": keys.size("num_attention_heads", 12),
        "num_layers": keys.size("num_hidden_layers", 12),
        "dim_feedforward": keys.size("intermediate_size", 3072),
        "activation": keys.choice("hidden_act", "gelu", _ACTIVATIONS),
        "layer_norm_eps": keys.take("layer_norm_eps", 1e-12),
        "is_causal": keys.take("is_decoder", False),
    }
    return settings, ModelFacts(frozenset([*ATTENTION_MODULES, *FEED_FORWARD_MODULES, *NORMS]))


def _llama_family(keys: _Keys, *, hidden: int, kv_heads: int | None, vocabulary: int, length: int) -> dict[str, Any]:
    """The arguments are the defaults in which its members differ."""
    width, heads = keys.size("hidden_size", 4096), keys.size("num_attention_heads", 32)
    return {
        **LLAMA_PRESET,
        "embed_dim": width,
        "num_heads": heads,
        "num_kv_heads": keys.size("num_key_value_heads", kv_heads) or heads,
        "head_dim": keys.size("head_dim", None) or width // max(heads, 1),
        "num_layers": keys.size("num_hidden_layers", 32),
        "dim_feedforward": keys.size("intermediate_size", hidden),
        "vocab_size": keys.size("vocab_size", vocabulary),
        "activation": keys.choice("hidden_act", "silu", _ACTIVATIONS),
        "layer_norm_eps": keys.take("rms_norm_eps", 1e-6),
        "tie_word_embeddings": keys.take("tie_word_embeddings", False),
        "is_causal": keys.take("is_causal", True),
        **_rotary(keys, keys.take("max_position_embeddings", length)),
    }


def _rotary(keys: _Keys, length: Any) -> dict[str, Any]:
    older, newer = keys.take("rope_scaling"), keys.take("rope_parameters")
    rope = _Keys(keys.path, older or newer or {}, "rope_parameters")
    name = rope.take("rope_type", rope.take("type", "default"))
    if name not in ("default", "linear", "llama3"):
        raise keys.unsupported("rope_type", name)
    settings = {"rope_base": rope.take("rope_theta", keys.take("rope_theta", 10000.0))}
    settings["rope_scaling"] = "none" if name == "default" else name
    if name != "default":
        settings["rope_factor"] = rope.take("factor")
    original = keys.take("original_max_position_embeddings", rope.take("original_max_position_embeddings", length))
    if name == "llama3":
        settings["rope_original_length"] = original
        settings["rope_low_freq_factor"] = rope.take("low_freq_factor")
        settings["rope_high_freq_factor"] = rope.take("high_freq_factor")
    rope.refuse_the_rest()
    return settings


def _window(keys: _Keys, settings: dict[str, Any], window: int, first_sliding_layer: Any) -> dict[str, Any]:
    """Every layer must have the same one."""
    sliding = {bool(window) and number >= first_sliding_layer for number in (0, settings["num_layers"] - 1)}
    if (types := keys.take("layer_types")) is not None:
        if types not in ([name] * settings["num_layers"] for name in ("full_attention", "sliding_attention")):
            raise keys.unsupported("layer_types", types)
        sliding = {types[0] == "sliding_attention"}
    if len(sliding) > 1:
        raise keys.unsupported("max_window_layers", first_sliding_layer)
    if not (window and sliding.pop()):
        return {}
    # Without a causal mask, transformers lets a query see `window` keys on each side, besides its own.
    return {"sliding_window": window if settings["is_causal"] else window + 1}


def _llama(keys: _Keys) -> Reading:
    settings = _llama_family(keys, hidden=11008, kv_heads=None, vocabulary=32000, length=2048)
    biased: set[str] = set()
    if keys.take("attention_bias"):
        biased.update(ATTENTION_MODULES)
    if keys.take("mlp_bias"):
        biased.update(FEED_FORWARD_MODULES)
    return settings, ModelFacts(frozenset(biased), computes_in_float32=True)


def _mistral(keys: _Keys) -> Reading:
    settings = _llama_family(keys, hidden=14336, kv_heads=8, vocabulary=32000, length=131072)
    settings |= _window(keys, settings, keys.size("sliding_window", 4096), 0)
    return settings, ModelFacts(frozenset(), computes_in_float32=True)


def _qwen2(keys: _Keys) -> Reading:
    settings = _llama_family(keys, hidden=22016, kv_heads=32, vocabulary=151936, length=32768)
    window, first_sliding_layer = keys.size("sliding_window", 4096), keys.take("max_window_layers", 28)
    if type(first_sliding_layer) is not int:
        raise keys.unsupported("max_window_layers", first_sliding_layer)
    settings |= _window(keys, settings, window if keys.take("use_sliding_window") else 0, first_sliding_layer)
    return settings, ModelFacts(frozenset(["w_q", "w_k", "w_v"]), computes_in_float32=True)


_MODELS: dict[str, Callable[[_Keys], Reading]] = {"gpt2": _gpt2, "llama": _llama, "mistral": _mistral, "qwen2": _qwen2}
_MODELS |= dict.fromkeys(["bert", "roberta", "xlm-roberta"], _bert)


def read_config(path: str) -> Stated:
    """Nothing for a file that is not transformers': other programs use this name too."""
    try:
        config = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise CaseError(f"{path} is not valid JSON: {error}. Save it again.") from None
    if not isinstance(config, dict) or not config.keys() & {"model_type", "architectures", "transformers_version"}:
        return {}
    return config_statements(path, config)


def config_statements(path: str, config: dict[str, Any]) -> Stated:
    keys = _Keys(path, config)
    try:
        if str(config.get("model_type")) not in _MODELS:
            raise keys.unsupported("model_type", config.get("model_type"))
        settings, facts = _MODELS[config["model_type"]](keys)
        keys.refuse_the_rest()
    except _NotUnderstood as problem:
        return {CONFIG: Statement(Config(path, config, str(problem)), path)}
    return state(settings, path) | {MODEL: Statement(facts, path), CONFIG: Statement(Config(path, config, ""), path)}


def _same_model(first: Stated, second: Stated) -> bool:
    if MODEL not in first or MODEL not in second:
        return bool(first[CONFIG].value.values == second[CONFIG].value.values)
    return first.keys() == second.keys() and all(
        first[key].value == second[key].value for key in first if key != CONFIG
    )


def read_configs(paths: list[str]) -> Stated:
    """Of the one model that these files describe."""
    models = [stated for stated in map(read_config, paths) if stated]
    for other in models[1:]:
        if not _same_model(models[0], other):
            raise CaseError(
                f"{models[0][CONFIG].source} and {other[CONFIG].source} describe different models. "
                "Keep only the one that belongs to the weights."
            )
    return models[0] if models else {}
