"""Writes a transformers model as a GGUF without a tokenizer, for the tests and the benchmarks."""

import gguf
import numpy as np
import torch

ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}


def write_gguf(model, path, kind="F32", *, permutes=True, metadata=None, edit=None, **writer_options):
    """`metadata` adds or changes keys, without the architecture's prefix. `edit` changes the tensors by their names."""
    config = model.config
    name = ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, name, **writer_options)
    writer.add_tokenizer_model("none")
    for key, value in (_metadata(model, name) | (metadata or {})).items():
        add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string, list: writer.add_array}
        add[type(value)](key if key.startswith("tokenizer.") else f"{name}.{key}", value)
    tensors = _tensors(model, name, permutes)
    if edit:
        edit(tensors)
    for key, values in tensors.items():
        stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        writer.add_tensor(key, gguf.quantize(np.ascontiguousarray(values), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _metadata(model, name):
    config = model.config
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    found = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "vocab_size": config.vocab_size,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.dimension_count": int(head_dim * rope.get("partial_rotary_factor", 1)),
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        found |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(rope["factor"])}
    if rope["rope_type"] == "yarn":
        found["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if name in ("gemma2", "gemma3"):
        found["attention.sliding_window"] = config.sliding_window
    if name == "gemma2":
        found |= {key: getattr(config, key) for key in ("attn_logit_softcapping", "final_logit_softcapping")}
    return found


def _tensors(model, name, permutes):
    config, tensors = model.config, {}
    number = next(key for key, own in gguf.MODEL_ARCH_NAMES.items() if own == name)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for key, weight in model.named_parameters():
        values = weight.detach().float().numpy().copy()
        if name == "llama" and permutes and (count := heads.get(key.split(".")[-2])):
            rows = np.arange(len(values)).reshape(count, 2, -1).transpose(0, 2, 1).reshape(-1)
            values = values[rows]
        is_shifted = name.startswith("gemma") and key.endswith("norm.weight")
        tensors[names.get_name(key, try_suffixes=(".weight", ".bias"))] = values + np.float32(is_shifted)
    if config.rope_parameters.get("rope_type") == "llama3":
        scaled = model.model.rotary_emb.inv_freq.double()
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(len(scaled)).double() / len(scaled))
        tensors["rope_freqs.weight"] = (plain / scaled).float().numpy()
    return tensors
