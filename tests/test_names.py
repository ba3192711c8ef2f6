"""Each scheme's names and layouts, spelt out here as its library saves them."""

import re

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import save_file
from torch import nn

import torch_parity
from helpers import case
from torch_parity.diagnosis.search import Search


def renamed(made, *rules, change=lambda name, array: array):
    """`rules` are (pattern, replacement) for the parameters' names."""
    arrays = {}
    for name, array in made.arrays.items():
        if name.endswith((".weight", ".bias")):
            array = change(name, array)
            for pattern, replacement in rules:
                name = re.sub(pattern, replacement, name)
        arrays[name] = array
    return made._replace(arrays=arrays)


def kernels(name, array):
    """Flax's and Keras's layout for two heads."""
    if re.search(r"w_[qkv]\.", name):
        return array.T.reshape(*array.T.shape[:-1], 2, -1)
    return array.T.reshape(2, -1, len(array)) if name.endswith("w_o.weight") else array.T


WORDS = [("w_q", "query"), ("w_k", "key"), ("w_v", "value")]
KERNEL = (r"(w_.|linear.)\.weight", r"\1.kernel")
SCHEMES = {
    "dfdx": [("cross_attn", "mh_attn"), ("linear1", "ff.0"), ("linear2", "ff.2"), (r"(norm.)\.weight", r"\1.gamma")],
    "mlx": [
        *[(ours, f"{word}_proj") for ours, word in WORDS],
        *[("w_o", "out_proj"), ("_attn", "_attention"), ("norm", "ln")],
    ],
    "flax": [
        *[KERNEL, *WORDS, ("w_o", "out"), ("weight", "scale"), ("linear1", "Dense_0"), ("linear2", "Dense_1")],
        *[("self_attn", "MultiHeadDotProductAttention_0"), ("cross_attn", "MultiHeadDotProductAttention_1")],
        *[(r"norm(.)", lambda match: f"LayerNorm_{int(match[1]) - 1}"), (r"\.", "/"), ("^", "params/")],
    ],
    "keras": [
        *[KERNEL, *WORDS, ("w_o", "attention_output"), ("weight", "gamma"), (r"(norm.)\.bias", r"\1.beta")],
        *[("self_attn", "multi_head_attention_9"), ("cross_attn", "multi_head_attention_10"), ("linear", "dense_3")],
        *[("norm", "layer_normalization_"), (r"\.", "/")],
    ],
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_framework_s_names_and_gradients(scheme):
    made = case("decoder_layer", gradients=True)
    made = renamed(made, *SCHEMES[scheme], **({"change": kernels} if scheme in ("flax", "keras") else {}))
    made = made._replace(arrays={name.replace("params/grad/", "grad/params/"): a for name, a in made.arrays.items()})
    settings = {} if scheme in ("flax", "keras") else {"num_heads": 2}
    result = torch_parity.check(made.arrays, **settings)
    assert result, result
    assert (result.kind, len(result.outputs)) == ("decoder_layer", 29)


def test_dfdx_s_residual_blocks_and_saved_eps():
    made = renamed(case("decoder", layer_norm_eps=0.01), ("layers", "0"), ("linear1", "ff.0.0"), ("linear2", "ff.0.2"))
    saved = {f"0.{layer}.norm{norm}.epsilon": np.array(0.01) for layer in (0, 1) for norm in (1, 2, 3)}
    made = made.having(saved).stating(layer_norm_eps=None)
    assert made.check()
    assert made.check(layer_norm_eps=1e-5).status == "fail"
    assert "only one layer_norm_eps" in made.having({"0.1.norm2.epsilon": np.array(0.02)}).check().error


@pytest.mark.parametrize("scheme", ["flax", "keras"])
@pytest.mark.parametrize("hidden", [8, 11])
@pytest.mark.parametrize("outer_first", [False, True])
def test_dense_layers_in_either_order_of_creation(scheme, hidden, outer_first, monkeypatch):
    monkeypatch.setattr(Search, "_pairs", lambda _: pytest.fail("a long search was spent on the wrong order"))

    def exported(made):
        exchange = [("linear(.)", lambda match: f"linear{3 - int(match[1])}")] if outer_first else []
        return renamed(made, *exchange, *SCHEMES[scheme], change=kernels)

    made = case("encoder_layer", dim_feedforward=hidden)
    result = exported(made).check()
    assert result, result
    assert any("ambiguous" in note for note in result.notes) == (hidden == 8)
    assert exported(made.computed(activation="gelu")).check().explanations[0].causes == ("activation",)


@pytest.mark.parametrize("owner", ["sequential_3/", "my_block/inner_1/"])
def test_keras_paths_inside_other_layers(owner):
    grouped = ("multi_head_attention_9", "grouped_query_attention_2")
    assert renamed(case("encoder_layer"), *SCHEMES["keras"], grouped, ("^", owner), change=kernels).check()


def test_mlx_s_list_of_layers():
    made = case("encoder")
    layers = [{name[9:]: a for name, a in made.arrays.items() if name.startswith(f"layers.{n}")} for n in range(2)]
    assert made._replace(arrays={"layers": layers, "x": made.arrays["x"], "y": made.arrays["y"]}).check()


def test_a_kernel_s_head_count_is_held_against_the_stated_one():
    assert "has 2 heads" in renamed(case(), KERNEL, *WORDS, ("w_o", "out"), change=kernels).check(num_heads=4).error


def test_a_whole_transformer_s_state_dict():
    torch.manual_seed(0)
    model = nn.Transformer(8, 2, 2, 1, 11, dropout=0, batch_first=True)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    src, tgt = torch.randn(3, 7, 8), torch.randn(3, 5, 8)
    y = model(src, tgt, tgt_mask=model.generate_square_subsequent_mask(5))
    torch_parity.assert_parity(model.state_dict() | {"src": src, "tgt": tgt, "y": y}, num_heads=2, is_causal=True)


def test_a_bert_layer_with_its_config(tmp_path):
    torch.manual_seed(0)
    config = transformers.BertConfig(hidden_size=8, num_attention_heads=2, intermediate_size=11, initializer_range=0.5)
    layer = transformers.BertModel(config).eval().encoder.layer[0]
    config.save_pretrained(tmp_path)
    x = torch.randn(2, 5, 8)
    arrays = layer.state_dict() | {"x": x, "y": layer(x)}
    save_file({name: tensor.detach().numpy() for name, tensor in arrays.items()}, tmp_path / "layer.safetensors")
    assert (result := torch_parity.check(tmp_path))
    assert result.settings["layer_norm_eps"] == (1e-12, str(tmp_path / "config.json"))


def test_a_names_table_with_layer_numbers():
    made = renamed(case("encoder", gradients=True), ("layers", "blk"), (r"self_attn\.w_", "att_"), ("linear", "fc"))
    names = {f"layers.{{n}}.self_attn.w_{part}": f"blk.{{n}}.att_{part}" for part in "qkvo"}
    names |= {"layers.{n}.linear1": "blk.{n}.fc1", "layers.{n}.linear2": "blk.{n}.fc2", "layers": "blk"}
    assert made.check(names=names)
    assert "`parity init` lists them" in made.check().error


def test_layouts_and_memory_orders():
    made = case("encoder_layer")
    assert renamed(made, change=lambda _, array: array.T.copy()).check(weight_layout="in_out")
    assert "weight_layout" in renamed(made, change=lambda _, array: array.T.copy()).check().error
    assert renamed(made, change=lambda _, array: array[:, None] if array.ndim == 1 else array).check()
    assert renamed(made, change=lambda _, array: array[None] if array.ndim == 1 else array).check()


def test_an_absent_norm_has_weight_one_and_bias_zero():
    made = case("encoder_layer")
    plain = made.having({"norm1.weight": np.ones(8, np.float32), "norm1.bias": np.zeros(8, np.float32)}).computed()
    assert plain.having({"norm1.weight": None, "norm1.bias": None}).check()
