"""A sweep's example computed as a careful user would: whole `torch.nn` modules, loaded from a state_dict.

It shares no code with the package's own mapping, so the tests use it as an independent reference.
"""

import functools

import torch
from torch import nn
from torch.nn import functional

ACTIVATIONS = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "gelu_quick": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": functional.silu,
}


def module(s):
    width, heads, kind = s["embed_dim"], s["num_heads"], s["kind"]
    common = {"dropout": 0.0, "batch_first": s["batch_first"], "bias": s["bias"], "device": "meta"}
    if kind == "mha":
        extra = {"kdim": s["kdim"], "vdim": s["vdim"], "add_zero_attn": s.get("add_zero_attn", False)}
        return nn.MultiheadAttention(width, heads, **common, **extra)
    common |= {key: s[key] for key in ("dim_feedforward", "norm_first", "layer_norm_eps")}
    common["activation"] = ACTIVATIONS[s["activation"]]

    def stack(side):
        norm = (
            nn.LayerNorm(width, s["layer_norm_eps"], bias=s["bias"], device="meta") if kind == "transformer" else None
        )
        if side == "decoder":
            return nn.TransformerDecoder(nn.TransformerDecoderLayer(width, heads, **common), s["num_layers"], norm)
        layer = nn.TransformerEncoderLayer(width, heads, **common)
        return nn.TransformerEncoder(layer, s["num_layers"], norm, enable_nested_tensor=False)

    if kind == "transformer":
        return nn.ModuleDict({side: stack(side) for side in ("encoder", "decoder")})
    return stack(kind.removesuffix("_layer")).layers[0] if kind.endswith("_layer") else stack(kind)


def state_dict(model, tensors):
    """torch's names, with packed projections."""
    found = {}
    for name in model.state_dict():
        ours = name.replace("multihead_attn", "cross_attn").replace("out_proj", "w_o")
        owner, packed, leaf = ours.partition("in_proj_")
        if packed:
            found[name] = torch.cat([tensors[f"{owner}w_{part}.{leaf}"] for part in "qkv"])
        else:
            found[name] = tensors[f"w_{ours[0]}.weight" if ours.endswith("_proj_weight") else ours]
    return found


def _masks(tensors, s, dtype, pairs, padding, causal_shape=None):
    def additive(name):
        if (mask := tensors.get(name)) is None or mask.dtype != torch.bool:
            return mask
        hidden = ~mask if s.get("mask_true") == "attend" else mask
        return torch.zeros(mask.shape, dtype=dtype).masked_fill(hidden, -torch.inf)

    mask = additive(pairs)
    if causal_shape and s["is_causal"]:
        offset = causal_shape[1] - causal_shape[0] if s.get("causal_align") == "bottom_right" else 0
        causal = torch.full(causal_shape, -torch.inf, dtype=dtype).triu(1 + offset)
        mask = causal if mask is None else mask + causal
    return mask, additive(padding)


def outputs(arrays, s, dtype=torch.float32):
    """`y` and, if the example has `grad.y`, every gradient."""
    tensors = {name: torch.tensor(array) for name, array in arrays.items()}
    tensors = {name: t.to(dtype) if t.is_floating_point() else t for name, t in tensors.items()}
    upstream = tensors.pop("grad.y", None)
    leaves = {name: t.requires_grad_(upstream is not None) for name, t in tensors.items() if "mask" not in name}
    model, masks = module(s), functools.partial(_masks, tensors, s, dtype)
    weights, lengths = state_dict(model, tensors), (s["query_len"], s["key_len"])

    def call(part, *inputs, prefix=""):
        own = {name.removeprefix(prefix): t for name, t in weights.items() if name.startswith(prefix)}
        return torch.func.functional_call(part, own, inputs, strict=True)

    if s["kind"] == "mha":
        pairs, padding = masks("attn_mask", "key_padding_mask", lengths)
        y = call(model, tensors["q"], tensors["k"], tensors["v"], padding, False, pairs)[0]
    elif "x" in tensors:
        y = call(model, tensors["x"], *masks("attn_mask", "key_padding_mask", lengths))
    else:
        own = masks("tgt_mask", "tgt_key_padding_mask", lengths[:1] * 2)
        cross = masks("memory_mask", "memory_key_padding_mask")
        rest = own[0], cross[0], own[1], cross[1]
        if "src" in tensors:
            memory = call(
                model["encoder"], tensors["src"], *masks("src_mask", "src_key_padding_mask"), prefix="encoder."
            )
            y = call(model["decoder"], tensors["tgt"], memory, *rest, prefix="decoder.")
        else:
            y = call(model, tensors["tgt"], tensors["mem"], *rest)
    if upstream is None:
        return {"y": y.detach()}
    y.backward(upstream)
    return {"y": y.detach()} | {f"grad.{name}": leaf.grad for name, leaf in leaves.items()}


def fused_attention(arrays, s):
    """A sweep's subject for bare attention: torch's own kernel."""
    dtype = getattr(torch, s["precision"])
    tensors = {name: torch.tensor(array) for name, array in arrays.items()}
    tensors = {name: t.to(dtype) if t.is_floating_point() else t for name, t in tensors.items()}
    q, k, v = (tensors[name].requires_grad_(s["gradients"]) for name in "qkv")
    mask = tensors.get("attn_mask")
    if mask is not None and s["is_causal"]:  # torch takes only one of the two
        mask = mask.masked_fill(torch.ones(mask.shape).triu(1) > 0, 0 if mask.dtype == torch.bool else -torch.inf)
    options = {"is_causal": s["is_causal"] and mask is None, "scale": s.get("scale"), "enable_gqa": True}
    y = functional.scaled_dot_product_attention(q, k, v, mask, **options)
    if not s["gradients"]:
        return {"y": y}
    y.backward(tensors["grad.y"])
    return {"y": y, "grad.q": q.grad, "grad.k": k.grad, "grad.v": v.grad}
