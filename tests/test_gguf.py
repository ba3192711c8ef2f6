"""GGUF files, and the arithmetic of quantised engines."""

import copy
import struct
import sys

import gguf
import numpy as np
import pytest
import torch

import torch_parity
from gguf_files import write_gguf
from helpers import case, causes, damaged, drawn
from llama_cpp import ARCHITECTURES, SIZES, YARN
from tiny_models import inputs_for, outputs_of, tiny

pytestmark = pytest.mark.filterwarnings("ignore")
EXACT = {"precision": "float32", "int8_inputs": "none"}


def model_of(title="Llama"):
    name, options = ARCHITECTURES[title]
    return tiny(name, **SIZES | options)


def write_case(folder, computing, states=False):
    inputs = inputs_for(computing)
    np.savez(folder / "case.npz", **inputs, **outputs_of(computing, inputs, states=states))
    return folder


def through_int8(x, block):
    blocks = x.unflatten(-1, (-1, block))
    step = blocks.abs().amax(-1, keepdim=True) / 127
    return ((blocks / step).round() * step).flatten(-2)


def engine(model, kind="Q8_0", block=32):
    """With dequantised weights, and linear layers that round their inputs to int8."""
    model, stored = copy.deepcopy(model), gguf.GGMLQuantizationType[kind]
    for weight in (weight for weight in model.parameters() if weight.ndim == 2):
        weight.data = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.detach().numpy(), stored), stored))
    for module in (module for module in model.modules() if isinstance(module, torch.nn.Linear) and block):
        module.register_forward_pre_hook(lambda _, x: through_int8(x[0], block))
    return model


@pytest.mark.parametrize("title", ARCHITECTURES)
def test_a_gguf_alone_is_the_model_that_it_was_made_of(title, tmp_path):
    write_gguf(model := model_of(title), tmp_path / "model.gguf")
    assert torch_parity.check(write_case(tmp_path, model), **EXACT)
    model.save_pretrained(tmp_path)
    assert torch_parity.check(tmp_path, **EXACT)


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q5_1", "Q4_0", "MXFP4"])
def test_a_quantised_engine_passes_beside_its_source(kind, tmp_path):
    write_gguf(model := model_of(), tmp_path / "model.gguf", kind)
    model.save_pretrained(tmp_path)
    write_case(tmp_path, engine(model, kind, 0 if "F16" in kind else 32), states=True)
    assert torch_parity.check(tmp_path)


def test_only_quantised_matrices_get_int8_noise(tmp_path):
    write_gguf(model := model_of(), tmp_path / "model.gguf", "F16")
    result = torch_parity.check(write_case(tmp_path, engine(model, "F16"), states=True))
    assert (result.status, result.explanations[0].settings) == ("fail", {"int8_inputs": 32})


@pytest.mark.parametrize("title", ["Llama", "Qwen3 with YaRN"])
def test_faults_are_named_through_int8_noise(title, tmp_path):
    write_gguf(model := model_of(title), tmp_path / "model.gguf", "Q4_0")
    faulty = engine(model, "Q4_0")
    for layer in faulty.model.layers:
        layer.mlp.gate_proj, layer.mlp.up_proj = layer.mlp.up_proj, layer.mlp.gate_proj
    assert causes(torch_parity.check(write_case(tmp_path, faulty, states=True)))[0] == ("gate-swapped",)


@pytest.mark.parametrize("name", ["Llama", "Qwen3 with YaRN"])
def test_an_unstated_int8_run_is_named_as_one(name, tmp_path):
    computing = engine(model_of(name))
    computing.save_pretrained(tmp_path)
    result = torch_parity.check(write_case(tmp_path, computing))
    assert (causes(result), result.explanations[0].settings) == ([("precision",)], {"int8_inputs": 32})


@pytest.mark.parametrize(("setting", "block"), [(16, 16), ("token", 32), ("tensor", 32)])
def test_an_int8_cache_must_be_stated_and_sweeps_respect_it(setting, block, tmp_path):
    def kernel(arrays, settings):
        q, k, v = (torch.from_numpy(arrays[name]) for name in "qkv")
        return torch.nn.functional.scaled_dot_product_attention(q, through_int8(k, block), through_int8(v, block))

    options = {
        "kind": "attention",
        "head_dim": 32,
        "num_heads": 1,
        "values": "normal",
        "seed": 0,
        "examples": 8,
        "save": tmp_path,
    }
    assert torch_parity.sweep(kernel, int8_cache=setting, **options)
    made = drawn("attention", head_dim=32, num_heads=1, query_len=9)
    assert made.having({"y": kernel(made.arrays, None).numpy()}).check().explanations[0].settings == {
        "int8_cache": block
    }


def test_the_audit_respects_int8_noise(parity, tmp_path):
    case("encoder_layer", activation="gelu").write(tmp_path)

    def is_caught(*options):
        return next(
            one["caught"]
            for one in parity("audit", ".", "--json", *options).json["causes"]
            if one["cause"] == "activation"
        )

    assert (is_caught(), is_caught("--set", "int8_inputs=token")) == (True, False)


def swap(tensors):
    tensors["blk.1.ffn_up.weight"], tensors["blk.1.ffn_gate.weight"] = (
        tensors["blk.1.ffn_gate.weight"],
        tensors["blk.1.ffn_up.weight"],
    )


@pytest.mark.parametrize(
    ("title", "options", "words"),
    [
        ("Llama", {"permutes": False}, "blk.0.attn_q.weight (Q4_0) lacks the permutation"),
        ("Llama", {"metadata": {"rope.freq_base": 500.0}}, "rope_base = 500.0"),
        ("Llama 3", {"edit": lambda tensors: tensors.pop("rope_freqs.weight")}, "rope_scaling = none"),
        ("Llama", {"edit": swap}, "holds the values of model.layers.1.mlp.up_proj.weight"),
        ("Llama", {"edit": lambda tensors: tensors.pop("output.weight")}, 'lacks "lm_head.weight"'),
        ("Llama", {"edit": lambda tensors: tensors["blk.0.attn_v.weight"][5].fill(0)}, "1 of 32 rows from row 5"),
        (
            "Qwen2",
            {"edit": lambda t: t.update({"blk.1.attn_output.weight": t["blk.1.attn_output.weight"].T})},
            "is transposed",
        ),
        ("Gemma", {"edit": lambda tensors: tensors["output_norm.weight"].__isub__(1)}, "lacks the 1"),
        ("Qwen3 with YaRN", {"metadata": {"attention.layer_norm_rms_epsilon": 1e-5}}, "rms_norm_eps = 1e-05"),
    ],
)
def test_a_converters_bug_fails_the_case_and_is_named(title, options, words, tmp_path):
    write_gguf(model := model_of(title), tmp_path / "model.gguf", "Q4_0", **options)
    model.save_pretrained(tmp_path)
    result = torch_parity.check(write_case(tmp_path, engine(model, "Q4_0")))
    assert result.status == "fail"
    assert words in result.message


def test_verbose_gives_what_quantisation_itself_does(parity, tmp_path):
    write_gguf(model := model_of(), tmp_path / "model.gguf", "Q4_0")
    model.save_pretrained(tmp_path)
    write_case(tmp_path, engine(model, "Q4_0"))
    exact, quantised = (outputs_of(one, inputs_for(model))["logits"] for one in (model, engine(model, "Q4_0", 0)))
    assert f"moves the logits by {(quantised - exact).norm() / exact.norm():.2g} of" in parity("check", ".", "-v").out
    assert "moves the logits" not in parity("check", ".").out


def test_a_split_file_needs_all_its_parts(tmp_path):
    (tmp_path / "case").mkdir()
    write_gguf(model := model_of(), tmp_path / "model.gguf", split_max_tensors=8)
    first, *_, last = sorted(tmp_path.glob("*.gguf"))
    assert torch_parity.check(write_case(tmp_path / "case", model), include=first, **EXACT)
    last.unlink()
    assert f"{last.name} is missing" in torch_parity.check(tmp_path / "case", include=first).message


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"metadata": {"expert_count": 8}}, "llama.expert_count = 8"),
        ({"metadata": {"rope.scaling.type": "longrope"}}, "rope.scaling.type"),
        ({"metadata": {"rope.dimension_count": 16}}, "rope.dimension_count"),
        ({"metadata": {"attention.head_count": [2, 1]}}, "attention.head_count"),
        ({"metadata": {"block_count": 1}}, "has no place"),
        ({"metadata": {"block_count": 10**9}}, "the limit is"),
        (
            {"edit": lambda tensors: tensors.update({"rope_freqs.weight": np.arange(1, 17, dtype="f4")})},
            "Llama 3's formula",
        ),
        ({"edit": lambda tensors: tensors.pop("blk.1.ffn_norm.weight")}, "The case has no"),
    ],
)
def test_what_is_not_understood_is_an_error(options, words, tmp_path):
    write_gguf(model := model_of(), tmp_path / "model.gguf", **options)
    result = torch_parity.check(write_case(tmp_path, model))
    assert result.status == "error"
    assert words in result.message


def test_a_tokenizer_is_passed_over_and_damage_is_an_error(tmp_path, monkeypatch):
    tokenizer = {"tokenizer.ggml.tokens": [f"t{n}" for n in range(3000)], "tokenizer.ggml.scores": [0.5] * 3000}
    path = write_gguf(model := model_of(), tmp_path / "model.gguf", metadata=tokenizer)
    content = path.read_bytes()
    assert torch_parity.check(write_case(tmp_path, model), **EXACT)
    endless = content.replace(struct.pack("<IQ", 8, 3000), struct.pack("<IQ", 8, 2**60))
    other = content.replace(b"\5\0\0\0\0\0\0\0llama", b"\5\0\0\0\0\0\0\0mamba", 1)
    for broken in content[:-100], content[:20], content[:8] + b"\xff" * 8 + content[16:], endless, other:
        path.write_bytes(broken)
        assert torch_parity.check(tmp_path).status == "error"
    for broken in damaged(content, 60):  # never a traceback
        path.write_bytes(broken)
        assert torch_parity.check(tmp_path, diagnose=False).status in ("pass", "fail", "error", "inconclusive")
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "pip install 'torch-parity[gguf]'" in torch_parity.check(tmp_path).message


@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [
        ("TQ2_0", lambda matrix: matrix.fill(0), "ffn_down"),
        ("Q4_0", lambda matrix: matrix[:, -32:].fill(0), "ffn_down"),
        ("Q4_0", lambda matrix: matrix.__imul__(1.1), "times what it should be"),
    ],
)
def test_a_converters_bug_that_is_small_for_its_type(kind, change, words, tmp_path):
    model = tiny(
        "LlamaForCausalLM", **SIZES | {"hidden_size": 256, "intermediate_size": 2048, "num_attention_heads": 8}
    )
    model.save_pretrained(tmp_path)
    write_case(tmp_path, engine(model, kind, 0))
    write_gguf(model, tmp_path / "model.gguf", kind)
    assert torch_parity.check(tmp_path, **EXACT)
    write_gguf(model, tmp_path / "model.gguf", kind, edit=lambda tensors: change(tensors["blk.1.ffn_down.weight"]))
    assert words in torch_parity.check(tmp_path, diagnose=False).error


@pytest.mark.parametrize(
    ("title", "source", "words"),
    [
        ("Qwen3 with YaRN", {"rope_parameters": YARN | {"beta_fast": 16.0}}, "beta_fast"),
        ("Gemma 3", {"layer_types": ["full_attention"] + ["sliding_attention"] * 6}, "layer_types"),
    ],
)
def test_a_setting_that_the_gguf_has_lost(title, source, words, tmp_path):
    name, options = ARCHITECTURES[title]
    write_gguf(model := tiny(name, **SIZES | options | source), tmp_path / "model.gguf")
    model.save_pretrained(tmp_path)
    assert words in torch_parity.check(write_case(tmp_path, model)).error


def test_a_lost_output_layer_shows_against_the_config_alone(tmp_path):
    write_gguf(tied := tiny("LlamaForCausalLM", **SIZES, tie_word_embeddings=True), tmp_path / "model.gguf")
    model_of().config.save_pretrained(tmp_path)
    assert "no output.weight" in torch_parity.check(write_case(tmp_path, tied)).error
