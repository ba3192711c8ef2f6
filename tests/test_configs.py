"""config.json means here what it means to transformers, or it is refused."""

import json

import hypothesis
import numpy as np
import pytest
import torch
import transformers
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import torch_parity
from test_models import IDS, check, tiny

ACTIVATIONS = ["relu", "gelu", "gelu_python", "quick_gelu", "silu", "swish", "gelu_new", "gelu_fast", "gelu_accurate"]
ACTIVATIONS += ["gelu_pytorch_tanh", "gelu_python_tanh"]
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 3.0}
ROPES = [None, {"type": "linear", "factor": 3.0}, {"rope_type": "default", "rope_theta": 50.0}, LLAMA3]
ROPES.append(LLAMA3 | {"original_max_position_embeddings": 9})
SIZES = {"vocab_size": 29, "hidden_size": 16, "num_attention_heads": 4, "num_hidden_layers": 2}
COMMON = {"tie_word_embeddings": [True, False], "is_causal": [True, False], "use_cache": [False]}
FAMILY = COMMON | {"hidden_act": ACTIVATIONS, "rms_norm_eps": [1e-2], "head_dim": [6], "max_position_embeddings": [20]}
FAMILY |= {"rope_theta": [300.0], "rope_scaling": ROPES, "rope_parameters": ROPES}
FAMILY |= {"original_max_position_embeddings": [None, 12]}
WINDOWS = {"sliding_window": [None, 3], "layer_types": [["full_attention"] * 2, ["sliding_attention"] * 2]}
# For each model type, the keys that a drawn config may have, and their values.
OPTIONS = {
    "gpt2": COMMON
    | {"n_inner": [None, 7], "activation_function": ACTIVATIONS, "layer_norm_epsilon": [1e-2]}
    | {"scale_attn_weights": [False], "scale_attn_by_inverse_layer_idx": [True], "reorder_and_upcast_attn": [True]},
    "llama": FAMILY | {"attention_bias": [True], "mlp_bias": [True], "num_key_value_heads": [None, 1, 2]},
    "mistral": FAMILY | WINDOWS,
    "qwen2": FAMILY | WINDOWS | {"use_sliding_window": [True], "max_window_layers": [0, 2]},
}


def edit(folder, change):
    """A value of ... deletes its key."""
    config = json.loads((folder / "config.json").read_text()) | change
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))


@pytest.mark.parametrize("model_type", OPTIONS)
@hypothesis.settings(max_examples=40)
@hypothesis.given(data=st.data())
def test_a_config_means_what_it_means_to_transformers(tmp_path_factory, model_type, data):
    optional = {key: st.sampled_from(values) for key, values in OPTIONS[model_type].items()}
    config = data.draw(st.fixed_dictionaries({}, optional=optional)) | SIZES | {"model_type": model_type}
    config |= {} if model_type == "gpt2" else {"intermediate_size": 11}
    config |= {"num_key_value_heads": 2} if model_type in ("mistral", "qwen2") else {}
    folder = tmp_path_factory.mktemp("config")
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    try:
        loaded = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(loaded, attn_implementation="eager").eval()
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1) / 2, std=0.3)
        logits = model(IDS, use_cache=False).logits
    except Exception:  # a combination that transformers itself cannot run
        hypothesis.reject()
    result = check(folder, dict(model.named_parameters()) | {"input_ids": IDS, "logits": logits})
    assert result, result


def test_mistral_s_window_is_there_even_if_the_key_is_not(tmp_path):
    logits = tiny("sliding window", tmp_path)(IDS).logits
    edit(tmp_path, {"sliding_window": ...})
    assert check(tmp_path, {"input_ids": IDS, "logits": logits}, diagnose=False).settings["sliding_window"][0] == 4096


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "relu2"}, "hidden_act"),
        ("llama", {"model_type": "qwen3"}, "model_type"),
        ("llama", {"model_type": ...}, "model_type"),
        ("llama", {"a_future_option": 2}, "a_future_option"),
        ("llama", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("sliding window", {"layer_types": ["full_attention"] + ["sliding_attention"] * 2}, "layer_types"),
        (
            "biases",
            {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1, "layer_types": ...},
            "max",
        ),
    ],
)
def test_a_config_that_is_not_understood_goes_to_transformers(tmp_path, name, change, words):
    logits = tiny(name, tmp_path)(IDS).logits
    edit(tmp_path, change)
    assert check(tmp_path, {"input_ids": IDS, "logits": logits}, diagnose=False).kind == "transformers"
    (tmp_path / "input_ids.npy").unlink(missing_ok=True)
    assert words in check(tmp_path, {"x": torch.ones(1, 3, 4), "logits": logits}).error


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("llama", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type"),
        ("llama", {"num_key_value_heads": 4}, "num_kv_heads = 4"),
        ("llama", {"head_dim": 8}, "head_dim = 8"),
        ("llama", {"vocab_size": 30}, "vocab_size = 30"),
        ("llama", {"attention_bias": True}, "q_proj.bias"),
        ("llama", {"mlp_bias": True}, "mlp."),
        ("biases", {"model_type": "mistral", "max_window_layers": ..., "use_sliding_window": ...}, "no place"),
        ("multi-query, own head size", {"tie_word_embeddings": ...}, "lm_head.weight"),
    ],
)
def test_a_config_that_is_not_kept_is_an_error(tmp_path, name, change, words):
    logits = tiny(name, tmp_path)(IDS).logits
    edit(tmp_path, change)
    error = check(tmp_path, {"input_ids": IDS, "logits": logits}).error
    assert words in error
    assert "ignore" not in error


@pytest.mark.parametrize(
    ("name", "lost"),
    [("biases", "1.self_attn.v_proj.bias"), ("gpt2", "ln_f.bias"), ("llama", "2.input_layernorm.weight")],
)
def test_a_lost_bias_or_norm_is_not_taken_for_zero_or_one(tmp_path, name, lost):
    logits = tiny(name, tmp_path)(IDS).logits
    weights = load_file(tmp_path / "model.safetensors")
    save_file({key: array for key, array in weights.items() if not key.endswith(lost)}, tmp_path / "model.safetensors")
    assert lost in check(tmp_path, {"input_ids": IDS, "logits": logits}).error


def test_the_model_s_config_is_found_beside_others_and_in_any_letter_case(tmp_path):
    logits = tiny("linear scaling", tmp_path / "model")(IDS).logits
    (tmp_path / "model/config.json").rename(tmp_path / "model/Config.JSON")
    (folder := tmp_path / "case").mkdir()
    (folder / "config.json").write_text('{"threads": 4}')
    assert check(folder, {"input_ids": IDS, "logits": logits}, include=[tmp_path / "model"], num_heads=4)
    tiny("llama", tmp_path / "other").config.save_pretrained(folder)
    assert "different models" in torch_parity.check(folder, include=[tmp_path / "model"]).error


def test_an_unknown_weight_is_never_offered_to_ignore(tmp_path):
    arrays = {"input_ids": IDS, "logits": tiny("llama", tmp_path)(IDS).logits}
    assert "`ignore`" in check(tmp_path, arrays | {"scratch": np.ones(3)}).error
    assert "ignore" not in check(tmp_path, {"layers.0.self_attn.q_norm.weight": np.ones(4)}, ignore=["scratch"]).error


def test_transformers_float64_llama_is_partly_float32(tmp_path):
    result = check(tmp_path, {"input_ids": IDS, "logits": tiny("llama", tmp_path, torch.float64)(IDS).logits})
    assert (result.status, result.precision) == ("pass", "float32")


@pytest.mark.parametrize("jump", [-1, 5])
def test_positions_that_transformers_may_take_for_packed_sequences(tmp_path, jump):
    positions = (torch.arange(11) + jump * (torch.arange(11) > 3)).expand(2, 11)
    inputs = {"position_ids": positions, "attention_mask": torch.ones_like(IDS)}
    logits = tiny("llama", tmp_path)(IDS, **inputs).logits
    assert "packed" in check(tmp_path, {"input_ids": IDS, "position_ids": positions, "logits": logits}).error
    assert check(tmp_path, inputs)
