"""Tiny random GPT-2 and Llama models, held to transformers' own classes."""

import numpy as np
import pytest
import torch
import transformers

import torch_parity
from helpers import causes
from torch_parity.formats.stored import to_numpy

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
MODELS = {
    "gpt2": ("gpt2", {}),
    "gpt2, scaled by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"}),
    "gpt2, unscaled": ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False}),
    "llama": ("llama", {}),
    "multi-query, own head size": ("llama", {"num_key_value_heads": 1, "head_dim": 6, "tie_word_embeddings": True}),
    "linear scaling": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}}),
    "llama3 scaling": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 100.0, **LLAMA3}}),
    "sliding window": ("mistral", {"sliding_window": 3}),
    "not causal": ("llama", {"is_causal": False}),
    "biases": ("qwen2", {}),
}
IDS = torch.tensor(np.random.default_rng(0).integers(29, size=(2, 11)))


def tiny(name, folder, dtype=torch.float32, **options):
    family, own = MODELS[name]
    sizes = {"vocab_size": 29, "hidden_size": 16, "num_attention_heads": 4, "num_hidden_layers": 3}
    sizes |= {"max_position_embeddings": 128, "bos_token_id": 0, "eos_token_id": 0}
    if family != "gpt2":
        sizes |= {"intermediate_size": 23, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, **sizes | own | options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1) / 2, std=0.3)
    model.to(dtype).save_pretrained(folder)
    return model


def check(folder, arrays, **settings):
    for name, tensor in arrays.items():
        np.save(folder / f"{name}.npy", to_numpy(tensor))
    return torch_parity.check(folder, **settings)


def everything(model, **inputs):
    found = model(IDS, output_hidden_states=True, output_attentions=True, **inputs)
    arrays = {"input_ids": IDS, "logits": found.logits, "y": found.hidden_states[-1], **inputs}
    return arrays | {f"{key}.{n}": t for key in ("hidden_states", "attentions") for n, t in enumerate(found[key])}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", MODELS)
def test_every_output_with_no_settings(tmp_path, name, dtype):
    result = check(tmp_path, everything(tiny(name, tmp_path, dtype)))
    assert result, result
    assert len(result.outputs) == 9
    assert result.oracle == ("torch.nn" if name.startswith("gpt2") else "equations")


@pytest.mark.parametrize("name", MODELS)
def test_the_exact_logits(tmp_path, name):
    logits = tiny(name, tmp_path, torch.float64)(IDS).logits
    # transformers' Llama keeps its norms, angles and softmax in float32.
    assert check(tmp_path, {"input_ids": IDS, "logits": logits}, rtol=0, atol=1e-11 if "gpt2" in name else 2e-5)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize("side", [slice(0, 4), slice(7, None)])
def test_padding(tmp_path, name, side):
    mask = torch.ones_like(IDS)
    mask[1, side] = 0
    result = check(tmp_path, everything(tiny(name, tmp_path), attention_mask=mask))
    assert (result.status, result.rows_left_out) == ("pass", 4)


@pytest.mark.parametrize("name", ["gpt2", "llama", "multi-query, own head size"])
def test_gradients(tmp_path, name):
    model = tiny(name, tmp_path)
    logits = model(IDS).logits
    logits.backward(upstream := torch.randn_like(logits))
    arrays = {f"grad.{key}": parameter.grad for key, parameter in model.named_parameters()}
    assert check(tmp_path, arrays | {"input_ids": IDS, "grad.logits": upstream})
    last = list(arrays)[-2]
    outputs = check(tmp_path, {last: arrays[last] * 1.01}, diagnose=False).outputs
    assert [out.name for out in outputs if out.status == "fail"] == [last]


@pytest.mark.parametrize("name", ["gpt2", "llama", "sliding window"])
def test_decoding_with_a_cache(tmp_path, name):
    model = tiny(name, tmp_path)
    cache = transformers.DynamicCache(config=model.config)
    steps = [model(ids, cache=cache).logits for ids in IDS.split([8, 1, 1, 1], 1)]
    assert check(tmp_path, {"input_ids": IDS, "logits": torch.cat(steps, 1)})
    assert check(tmp_path, {"logits": torch.cat(steps[-2:], 1)}, causal_align="bottom_right")
    assert torch_parity.check(tmp_path, diagnose=False).status == "fail"
    assert check(tmp_path, {"logits": steps[-2]}, causal_align="bottom_right", diagnose=False).status == "fail"


def test_one_block_alone(tmp_path):
    block, x = tiny("gpt2", tmp_path).transformer.h[1], torch.randn(2, 5, 16)
    y = block(x, attention_mask=torch.full((1, 1, 5, 5), -torch.inf).triu(1))
    torch_parity.assert_parity(block.state_dict() | {"x": x, "y": y}, num_heads=4)


@pytest.mark.parametrize("hidden_states", [True, False])
def test_the_wrong_layer_is_named(tmp_path, hidden_states):
    model = tiny("gpt2", tmp_path)
    model.transformer.h[1].mlp.act = torch.nn.GELU()
    arrays = everything(model)
    result = check(tmp_path, arrays if hidden_states else {"input_ids": IDS, "y": arrays["y"]})
    assert causes(result) == [("activation",)]
    assert "layer 1" in result.message
    if hidden_states:
        assert result.first_wrong_layer == 1
        assert [out.name for out in result.outputs if out.status == "fail"] == ["y", "logits", "hidden_states.2"]


@pytest.mark.parametrize(
    ("name", "stated", "cause"),
    [
        ("llama", {"rope_pairing": "neighbours"}, "rope-pairing"),
        ("linear scaling", {"rope_base": 10000}, "rope-base"),
        ("llama", {"rope_scaling": "linear", "rope_factor": 2}, "rope-base"),
        ("sliding window", {"sliding_window": 4}, "window"),
        ("gpt2", {"position_offset": 2}, "position-offset"),
    ],
)
def test_a_convention_that_differs_is_named(tmp_path, name, stated, cause):
    result = check(tmp_path, {"input_ids": IDS, "logits": tiny(name, tmp_path)(IDS).logits}, **stated)
    assert causes(result) == [(cause,)]
    assert torch_parity.check(tmp_path, **stated | result.explanations[0].settings)


def test_a_sharded_model(tmp_path):
    model = tiny("llama", tmp_path / "whole")
    model.save_pretrained(tmp_path / "shards", max_shard_size="10KB")
    assert len(list(tmp_path.glob("shards/*.safetensors"))) > 2
    assert check(tmp_path / "shards", {"input_ids": IDS, "logits": model(IDS).logits})


@pytest.mark.parametrize(
    ("ids", "shape"), [(IDS, (2, 29)), (IDS, (2, 1, 29)), (IDS[:1], (29,)), (IDS[0], (29,)), (IDS[0], (1, 1, 29))]
)
def test_the_last_token_s_logits_alone(tmp_path, ids, shape):
    logits = tiny("llama", tmp_path)(torch.atleast_2d(ids)).logits
    result = check(tmp_path, {"input_ids": ids, "logits": logits[:, -1].reshape(shape)})
    assert (result.status, result.notes) == ("pass", ("only the last token was compared",))
    assert torch_parity.check(tmp_path, is_causal=False, diagnose=False).status == "fail"
    assert check(tmp_path, {"logits": logits[:, -2].reshape(shape)}, diagnose=False).status == "fail"


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_sweep_of_transformers(kind):
    def function(arrays, s):
        sizes = {"vocab_size": s["vocab_size"], "hidden_size": s["embed_dim"], "num_attention_heads": s["num_heads"]}
        sizes |= {"num_hidden_layers": s["num_layers"], "bos_token_id": 0, "eos_token_id": 0}
        if kind == "gpt2":
            sizes |= {"n_inner": s["dim_feedforward"], "n_positions": len(arrays["wpe.weight"])}
        else:
            sizes |= {"intermediate_size": s["dim_feedforward"], "num_key_value_heads": s["num_kv_heads"]}
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes)).eval()
        model.load_state_dict({name: torch.tensor(arrays[name]) for name in model.state_dict()})
        y = model(torch.tensor(np.atleast_2d(arrays["input_ids"]))).last_hidden_state
        return y if s["batch"] else y[0]

    assert torch_parity.sweep(function, kind=kind, examples=25, seed=0).examples == 25


def test_packed_sequences_need_a_mask(tmp_path):
    model, positions = tiny("llama", tmp_path), (torch.arange(11) % 6).expand(2, 11)
    logits = torch.cat([model(ids).logits for ids in IDS.split(6, 1)], 1)
    assert "attn_mask" in check(tmp_path, {"input_ids": IDS, "position_ids": positions, "logits": logits}).error
    assert check(tmp_path, {"attn_mask": torch.arange(11)[:, None] // 6 != torch.arange(11) // 6})


def test_an_inverted_attention_mask_has_no_setting(tmp_path):
    mask = (torch.arange(11) % torch.tensor([[2], [3]]) == 0).long()
    y = tiny("llama", tmp_path, is_causal=False).model(IDS, attention_mask=1 - mask).last_hidden_state
    (explanation,) = check(tmp_path, {"input_ids": IDS, "attention_mask": mask, "y": y}).explanations
    assert (explanation.causes, explanation.settings) == (("mask-inverted",), {})


def test_a_weight_that_no_output_needs_must_be_finite(tmp_path):
    model = tiny("llama", tmp_path)
    torch.nn.init.constant_(model.lm_head.weight, torch.nan)
    model.save_pretrained(tmp_path)
    assert "must be finite" in check(tmp_path, {"input_ids": IDS, "y": model.model(IDS).last_hidden_state}).error


def test_a_token_outside_the_vocabulary(tmp_path):
    assert "only rows 0 to 28" in check(tmp_path, everything(tiny("gpt2", tmp_path)) | {"input_ids": IDS + 9}).error
