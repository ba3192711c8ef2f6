"""Models that transformers runs."""

import json
import subprocess
import sys
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import torch_parity
from helpers import PARITY, causes
from tiny_models import inputs_for, outputs_of, save, tiny, with_fault

pytestmark = pytest.mark.filterwarnings("ignore")

CLASSES = [
    "BertModel",
    "Gemma2ForCausalLM",
    "MixtralForCausalLM",
    "T5ForConditionalGeneration",
    "ViTModel",
    "BloomModel",
]


def case(folder, name, computing=None, precision="float32", *, padded=False, states=False):
    model = tiny(name)
    inputs = inputs_for(model, padded=padded)
    return save(folder, model, inputs | outputs_of(computing or model, inputs, precision, states))


def change(path, edit):
    arrays = load_file(path)
    edit(arrays)
    save_file({name: array.contiguous().clone() for name, array in arrays.items()}, path)


def configure(folder, **values):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_model_passes_with_its_hidden_states(name, precision, tmp_path):
    result = torch_parity.check(case(tmp_path, name, None, precision, padded=True, states=True), precision=precision)
    assert result
    assert (result.kind, result.oracle) == ("transformers", name)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("BloomModel", "bias-dropped"),
        ("Gemma2ForCausalLM", "score-scale"),
        ("MixtralForCausalLM", "weight-transposed"),
        ("Qwen3ForCausalLM", "norm-dropped"),
        ("T5ForConditionalGeneration", "norm-eps"),
        ("GPTNeoXForCausalLM", "activation"),
        ("Phi3ForCausalLM", "rope-base"),
    ],
)
def test_a_fault_is_named_with_its_module(name, cause, tmp_path):
    faulty, path = with_fault(tiny(name), cause)
    result = torch_parity.check(case(tmp_path, name, faulty))
    assert causes(result)[0] == (cause,)
    assert path in result.message


def test_an_activation_that_is_written_out_is_recognised(tmp_path):
    faulty = tiny("BloomModel")
    faulty.h[1].mlp.gelu_impl = torch.nn.GELU()
    message = torch_parity.check(case(tmp_path, "BloomModel", faulty)).message
    assert "the exact (erf) GELU, not the tanh approximation of GELU, in h.1.mlp.gelu_impl only" in message


def test_hidden_states_find_the_first_wrong_layer_alone(tmp_path):
    faulty = tiny("BertModel")
    faulty.encoder.layer[0].output.dense.weight.data[3, 5] += 0.01
    result = torch_parity.check(case(tmp_path, "BertModel", faulty, states=True), diagnose=False)
    assert [one.name for one in result.outputs if one.status == "fail"] == ["last_hidden_state", "hidden_states.1"]
    assert (result.first_wrong, result.first_wrong_layer) == ("encoder.layer.0", 0)


@pytest.mark.parametrize(
    ("position", "value", "status"), [(10, 9.0, "pass"), (10, torch.nan, "fail"), (7, 9.0, "fail")]
)
def test_padded_positions_are_left_out_but_must_be_finite(position, value, status, tmp_path):
    case(tmp_path, "BertModel", padded=True)
    change(tmp_path / "case.safetensors", lambda arrays: arrays["last_hidden_state"][1, position].fill_(value))
    assert torch_parity.check(tmp_path, diagnose=False).status == status


def test_the_last_tokens_logits_the_state_under_the_head_and_attention_maps(tmp_path):
    model = tiny("Qwen3ForCausalLM", attention="eager")
    inputs = inputs_for(model)
    with torch.no_grad():
        result = model(**inputs, output_attentions=True)
        outputs = {"logits": result.logits[:, -1], "y": model.model(**inputs)[0], "attentions.1": result.attentions[1]}
    assert torch_parity.check(save(tmp_path, model, inputs | outputs))
    assert not torch_parity.check(save(tmp_path, model, inputs | {"logits": result.logits[:, -2]}), diagnose=False)


def test_outputs_that_stop_at_the_encoder_are_not_enough(tmp_path):
    case(tmp_path, "T5ForConditionalGeneration", states=True)
    assert torch_parity.check(tmp_path, ignore=["logits", "decoder_hidden*"]).status == "inconclusive"


def test_gradients_of_a_checkpoint(tmp_path):
    model = tiny("T5ForConditionalGeneration")
    inputs = inputs_for(model)
    logits = model(**inputs).logits
    logits.backward(upstream := torch.randn_like(logits))
    gradients = {f"grad.{name}": weight.grad for name, weight in model.named_parameters()}
    assert torch_parity.check(save(tmp_path, model, inputs | gradients | {"grad.logits": upstream}))
    name = next(name for name in gradients if "relative_attention_bias" in name)
    change(tmp_path / "case.safetensors", lambda arrays: arrays[name].mul_(1.01))
    assert torch_parity.check(tmp_path, diagnose=False).status == "fail"


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda weights: weights.pop("encoder.layer.1.output.dense.bias"), 'no "encoder.layer.1.output.dense.bias"'),
        (lambda weights: weights.update({"encoder.layer.2.output.dense.bias": torch.ones(32)}), "no weight, input or"),
        (lambda weights: weights.update({"pooler.dense.bias": torch.ones(3)}), "has the shape [3]"),
        (lambda weights: weights["pooler.dense.bias"].fill_(torch.inf), "must be finite"),
    ],
)
def test_weights_that_do_not_fit_are_errors(edit, words, tmp_path):
    change(case(tmp_path, "BertModel") / "model.safetensors", edit)
    result = torch_parity.check(tmp_path)
    assert result.status == "error"
    assert words in result.message


def test_a_weight_that_the_class_expects_to_be_unused_is_no_error(tmp_path):
    extra = {"gpt_neox.layers.0.attention.masked_bias": torch.ones(())}
    change(case(tmp_path, "GPTNeoXForCausalLM") / "model.safetensors", lambda weights: weights.update(extra))
    assert torch_parity.check(tmp_path)


def test_the_hosts_inference_mode_does_not_matter(tmp_path):
    case(tmp_path, "MixtralForCausalLM")
    with torch.inference_mode():
        assert torch_parity.check(tmp_path)


def test_a_config_never_makes_code_run(tmp_path):
    case(tmp_path, "Qwen3ForCausalLM")
    (tmp_path / "own.py").write_text("raise SystemExit('ran')")
    configure(tmp_path, auto_map={"AutoModel": "own.Own"}, _attn_implementation="someone/kernel")
    assert torch_parity.check(tmp_path)
    for name in "Own", "pipeline", "AutoModel":
        configure(tmp_path, architectures=[name])
        assert "never run from its folder" in torch_parity.check(tmp_path).message


def test_without_transformers_the_error_says_how_to_get_it(tmp_path, monkeypatch):
    case(tmp_path / "other", "Qwen3ForCausalLM")
    case(tmp_path / "own", "LlamaForCausalLM")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install 'torch-parity[transformers]'" in torch_parity.check(tmp_path / "other").message
    assert torch_parity.check(tmp_path / "own").kind == "llama"


def test_reference_and_audit(parity, tmp_path):
    model = tiny("BertModel")
    save(tmp_path, model, inputs := inputs_for(model))
    outputs = torch_parity.reference_outputs(tmp_path)
    assert list(outputs) == ["y", "pooler_output"]
    assert abs(outputs["y"] - outputs_of(model, inputs, "float64")["last_hidden_state"].numpy()).max() < 1e-13
    case(tmp_path, "BertModel")
    caught = {one["cause"]: one["caught"] for one in parity("audit", ".", "--json").json["causes"]}
    assert (caught["activation"], caught["norm-dropped"], caught["mask-ignored"]) == (True, True, False)


@pytest.mark.parametrize("name", ["Qwen3ForCausalLM", "GPT2LMHeadModel"])
def test_last_logits_that_are_padding_are_no_pass(name, tmp_path):
    model = tiny(name)
    inputs = {"input_ids": torch.full((2, 5), 5), "attention_mask": torch.tensor([[1] * 5, [1, 1, 1, 0, 0]])}
    logits = outputs_of(model, inputs, "float32", False)["logits"][:, -1].clone()
    logits[1] = 0
    result = torch_parity.check(save(tmp_path, model, inputs | {"logits": logits}))
    assert result.status == "inconclusive"
    assert "in sample 1 those are padding" in str(result)


def test_padding_without_a_mask_is_noted(tmp_path):
    model = tiny("BertModel")
    inputs = {"input_ids": torch.tensor([[5, 6, 7], [5, 6, model.config.pad_token_id]])}
    assert "no attention_mask" in str(torch_parity.check(save(tmp_path, model, inputs | outputs_of(model, inputs))))


@torch.no_grad()
def test_values_along_the_way_are_not_enough(tmp_path):
    model = tiny("MixtralForCausalLM", output_router_logits=True)
    inputs = inputs_for(model)
    save(tmp_path / "a", model, inputs | {"router_logits.0": model(**inputs).router_logits[0]})
    configs = [tiny("BertModel").config for _ in range(2)]
    model = transformers.EncoderDecoderModel(transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*configs))
    inputs = {"input_ids": inputs["input_ids"], "decoder_input_ids": inputs["input_ids"].clone()}
    state = model.eval()(**inputs).encoder_last_hidden_state
    save(tmp_path / "b", model, inputs | {"encoder_last_hidden_state": state})
    assert [result.status for result in torch_parity.check_all(tmp_path)] == ["inconclusive"] * 2


def test_the_command_ends_without_noise_from_the_libraries(tmp_path):
    done = subprocess.run([*PARITY, "check", case(tmp_path, "BertModel")], capture_output=True, text=True, check=True)
    assert done.stderr == ""


def test_a_warning_while_the_class_is_imported_is_no_error_in_a_strict_host(tmp_path, monkeypatch):
    def importing(package, kind=transformers.BertModel):
        warnings.warn("some dependency is deprecated", DeprecationWarning, stacklevel=1)
        return kind

    folder = case(tmp_path, "BertModel")
    configure(folder, architectures=["NotYetImportedModel"])
    monkeypatch.setattr(type(sys.modules["transformers"]), "NotYetImportedModel", property(importing), raising=False)
    with warnings.catch_warnings(action="error"):
        assert torch_parity.check(folder)
