"""Tiny random models of transformers, with inputs for them, and faults to plant in them."""

import copy
import inspect

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

VOCABULARY = 41
# Every name that configs have for a size. A config gets those that it knows.
SIZES = {
    32: "hidden_size d_model n_embd dim embed_dim hidden_dim embedding_size pooler_hidden_size word_embed_proj_dim",
    48: "intermediate_size d_ff ffn_dim n_inner encoder_ffn_dim decoder_ffn_dim moe_intermediate_size ffn_hidden_size "
    "shared_expert_intermediate_size",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers "
    "num_key_value_heads num_experts_per_tok",
    4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads num_local_experts "
    "num_experts n_routed_experts patch_size sliding_window rotary_dim",
    8: "head_dim d_kv num_mel_bins",
    12: "image_size max_source_positions",
    VOCABULARY: "vocab_size",
    0: "pad_token_id",
    1: "bos_token_id eos_token_id decoder_start_token_id",
}
SPECIAL = {
    "DeepseekV3ForCausalLM": {
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
    },
    "GPTNeoForCausalLM": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "SwinModel": {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 3, "patch_size": 2},
    "ResNetModel": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "ConvNextModel": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "patch_size": 2},
    "Wav2Vec2Model": {
        "conv_dim": (8, 8),
        "conv_stride": (3, 2),
        "conv_kernel": (5, 3),
        "num_conv_pos_embeddings": 4,
        "num_conv_pos_embedding_groups": 2,
    },
    "DebertaV2Model": {"relative_attention": True, "position_buckets": 6, "pos_att_type": ["p2c", "c2p"]},
    "ModernBertModel": {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 1},
    "Gemma3ForCausalLM": {"layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 8},
    "Gemma2ForCausalLM": {"query_pre_attn_scalar": 8, "attn_logit_softcapping": 3.0},
    "MptForCausalLM": {"max_seq_len": 64},
}


def tiny(name, seed=0, attention=None, **options):
    """Its weights are of a size at which faults show, and fit bfloat16 exactly."""
    kind = getattr(transformers, name)
    known = inspect.signature(kind.config_class.__init__).parameters
    sizes = {key: size for size, keys in SIZES.items() for key in keys.split() if key in known}
    torch.manual_seed(seed)
    config = kind.config_class(**sizes | SPECIAL.get(name, {}) | options)
    config._attn_implementation, config._experts_implementation = attention, "eager"
    model = kind(config).eval()
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if weight.ndim > 1 and weight.requires_grad:
                is_table = isinstance(model.get_submodule(key.rpartition(".")[0]), torch.nn.Embedding)
                fan_in = weight[0].numel() if "conv" in key or weight.ndim == 4 else min(weight.shape[-2:])
                weight.normal_(0, 0.3 if is_table else max(fan_in, 8) ** -0.5)
            elif weight.requires_grad:
                weight.add_(0.2 * torch.randn_like(weight))
            if weight.requires_grad:
                weight.copy_(weight.bfloat16())
    return model


def inputs_for(model, seed=0, length=11, padded=False):
    torch.manual_seed(seed)
    ids = torch.randint(2, VOCABULARY, (2, length))
    shapes = {"pixel_values": (2, 3, 12, 12), "input_features": (2, 8, 24), "input_values": (2, 70)}
    main = model.main_input_name
    inputs = {main: torch.randn(shapes[main]).bfloat16().float() if main in shapes else ids}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids[:, :7].flip(1)
    if padded and main == "input_ids":
        inputs["attention_mask"] = (torch.arange(length) < torch.tensor([[length], [length - 3]])).long()
    return inputs


@torch.no_grad()
def outputs_of(model, inputs, dtype="float32", states=False):
    dtype = getattr(torch, dtype)
    given = {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    result = copy.deepcopy(model).to(dtype)(**given, output_hidden_states=states)
    main = "logits" if "logits" in result else "last_hidden_state"
    outputs = {main: result[main]}
    for key, values in result.items():
        if key.endswith("hidden_states") and isinstance(values, tuple):
            outputs |= {f"{key}.{number}": value for number, value in enumerate(values)}
    return outputs


def save(folder, model, arrays):
    model.save_pretrained(folder)
    save_file({name: x.contiguous().clone() for name, x in arrays.items()}, f"{folder}/case.safetensors")
    return folder


def with_fault(model, cause, seed=0):
    """A copy with the fault, and the module that has it; or None if the model has no place for it."""
    model, rng = copy.deepcopy(model), np.random.default_rng(seed)
    modules = {path: module for path, module in model.named_modules() if any(map(str.isdigit, path))}

    def pick(test):
        paths = [path for path, module in modules.items() if test(path, module)]
        return str(rng.choice(paths)) if paths else None

    def is_linear(module):
        return type(module).__name__ in ("Linear", "Conv1D", "FalconLinear")

    if cause == "activation" and (path := pick(lambda _, m: type(m).__module__ == "transformers.activations")):
        modules[path].forward = torch.nn.functional.relu
    elif cause == "bias-dropped" and (
        path := pick(
            lambda p, m: is_linear(m) and m.bias is not None and not p.endswith(("key", "k_proj", "k_lin", ".k"))
        )
    ):
        modules[path].bias.data.zero_()
    elif cause == "weight-transposed" and (path := pick(lambda _, m: is_linear(m) and len(set(m.weight.shape)) == 1)):
        modules[path].weight.data = modules[path].weight.data.T.contiguous()
    elif cause == "norm-dropped" and (path := pick(lambda _, m: type(m).__name__.endswith(("RMSNorm", "LayerNorm")))):
        modules[path].forward = lambda x: x
    elif cause == "norm-eps" and pick(lambda _, m: type(m).__name__.endswith(("RMSNorm", "LayerNorm"))):
        path = ""
        for module in model.modules():
            for key in {"eps", "variance_epsilon"} & vars(module).keys():
                setattr(module, key, 3e-3)
    elif cause == "score-scale" and (path := pick(lambda _, m: isinstance(getattr(m, "scaling", None), float))):
        modules[path].scaling *= 1.7
    elif cause == "rope-base" and (tables := [b for key, b in model.named_buffers() if key.endswith(".inv_freq")]):
        path = ""
        for table in tables:
            table *= 4 ** (torch.arange(len(table)) / len(table))
    else:
        return None
    return model, path
