"""The oracle: the same attention, layer and norm as in `equations.py`, computed by `torch.nn`'s own modules.

Modules are built once, on `meta`, and stay in train mode with no dropout, because the fast path of eval mode reads
additive masks as boolean. Their parameters are deleted, so a weight that is not supplied raises an error. A matrix is
read when its module is called, so a layer is never whole in float64, and each matrix takes the last one's memory.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...numerics import steps
from ...numerics.attention import Context, score_scale
from ...numerics.masks import BLOCK_ELEMENTS, Mask, blocks
from ...numerics.run import Run
from ..skip_init import SkipInit

Values = list[tuple[nn.Module, dict[str, Any]]]


class _Linear(nn.Module):
    run: Run

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.run.required("weight"), self.run.weight("bias"))


class _Attention(nn.MultiheadAttention):
    """Calls torch's forward on blocks of queries, with one explicit float64 mask: no causal hint, no padding mask."""

    run: Run
    context: Context

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        with _holding(_attention_weights(self)):
            return self._attend_by_sample(query, key, value), None

    def _attend_by_sample(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        mask, keep = self.context.mask, self.context.keep
        batch = len(query)
        if mask.planes > 1 and batch * self.num_heads * mask.queries * mask.keys > BLOCK_ELEMENTS:
            # torch copies a mask that differs by sample for every head.
            parts = [self._attend(query[b, None], key[b, None], value[b, None], mask.sample(b)) for b in range(batch)]
        else:
            parts = [self._attend(query, key, value, mask)]
        if keep is not None:
            keep.append(torch.cat([weights for _, weights in parts]))
        return _join([y for y, _ in parts], 0)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> tuple[Tensor, Any]:
        need_weights = self.context.keep is not None
        copies = len(query) * self.num_heads if mask.planes > 1 else 1
        outputs: list[Tensor] = []
        weights: list[Any] = []
        for start, stop in blocks(mask.queries, copies * mask.keys):
            bias = steps.mask_bias(mask, start, stop, torch.float64)
            if bias is not None:
                if self.bias_k is None and not self.add_zero_attn:
                    bias = steps.open_blind_rows(bias, self.run.settings.precision)
                if mask.planes > 1:
                    bias = bias.expand(len(query), self.num_heads, stop - start, -1).flatten(0, 1)
                else:
                    bias = bias[0, 0].expand(stop - start, -1)
            rows = query if stop - start == mask.queries else query[:, start:stop]
            y, block = super().forward(rows, key, value, None, need_weights, bias, average_attn_weights=False)
            outputs.append(y)
            weights.append(block)
        return _join(outputs, 1), _join(weights, 2) if need_weights else None


def _join(tensors: list[Tensor], axis: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, axis)


def _emptied[Module: nn.Module](module: Module) -> Module:
    for child in module.modules():
        for name, _ in list(child.named_parameters(recurse=False)):
            delattr(child, name)
    return module


@functools.lru_cache(maxsize=256)
def _attention_module(width: int, heads: int, add_zero_attn: bool, site: str) -> _Attention:
    """`site` keeps a decoder's two attentions apart.

    With a `kdim` other than its width, torch takes three projections of any input size, and no packed copy of them.
    """
    options: dict[str, Any] = {"kdim": width + 1, "add_zero_attn": add_zero_attn, "batch_first": True}
    with SkipInit():
        return _emptied(_Attention(width, heads, dropout=0.0, device="meta", **options))


@functools.lru_cache(maxsize=256)
def _layer_module(
    width: int, heads: int, has_memory: bool, norm_first: bool, activation: str, eps: float, add_zero_attn: bool
) -> Any:
    module_type = nn.TransformerDecoderLayer if has_memory else nn.TransformerEncoderLayer
    function = steps.ACTIVATIONS[activation]  # never an nn.Module: torch would replace that by ReLU
    with SkipInit():
        module: Any = module_type(
            width, heads, 1, 0.0, function, eps, batch_first=True, norm_first=norm_first, device="meta"
        )
    module.linear1, module.linear2 = _Linear(), _Linear()
    module.self_attn = _attention_module(width, heads, add_zero_attn, "self")
    if has_memory:
        module.multihead_attn = _attention_module(width, heads, add_zero_attn, "cross")
    return _emptied(module)


@contextlib.contextmanager
def _holding(values: Values) -> Iterator[None]:
    for module, attributes in values:
        vars(module).update(attributes)
    try:
        yield
    finally:
        for module, attributes in values:
            for name in attributes:
                del vars(module)[name]


def _weight_and_bias(run: Run, name: str) -> dict[str, Any]:
    return {"weight": run.weight(f"{name}.weight"), "bias": run.weight(f"{name}.bias")}


def _attention_weights(module: _Attention) -> Values:
    run, context = module.run, module.context
    weights = [run.required(f"w_{part}.weight") for part in "qkv"]
    biases = [run.weight(f"w_{part}.bias") for part in "qkv"]
    filled = [weights[0].new_zeros(module.embed_dim) if bias is None else bias for bias in biases]
    if run.settings.scale is not None or run.settings.scale_by_layer:  # torch has no such option
        factor = score_scale(run, module.head_dim, context) * math.sqrt(module.head_dim)
        weights[0], filled[0] = weights[0] * factor, filled[0] * factor
    attributes: dict[str, Any] = {"in_proj_bias": torch.cat(filled)}
    attributes |= {f"{part}_proj_weight": weight for part, weight in zip("qkv", weights, strict=True)}
    for name in "bias_k", "bias_v":
        attributes[name] = None if (row := run.weight(name)) is None else row.reshape(1, 1, -1)
    return [(module, attributes), (module.out_proj, _weight_and_bias(run, "w_o"))]


def attention(run: Run, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
    settings = run.settings
    module = _attention_module(query.shape[-1], settings.num_heads, settings.add_zero_attn, "self")
    with _holding([(module, {"run": run, "context": context})]):
        y: Tensor = module(query, key, value)[0]
    return y


def layer(run: Run, x: Tensor, own: Context, memory: tuple[Tensor, Context] | None) -> Tensor:
    s = run.settings
    module = _layer_module(
        x.shape[-1], s.num_heads, memory is not None, s.norm_first, s.activation, s.layer_norm_eps, s.add_zero_attn
    )
    values: Values = [(module.self_attn, {"run": run.at("self_attn."), "context": own})]
    values += [(getattr(module, name), {"run": run.at(f"{name}.")}) for name in ("linear1", "linear2")]
    norms = ["norm1", "norm2"]
    if memory:
        values.append((module.multihead_attn, {"run": run.at("cross_attn."), "context": memory[1]}))
        norms.append("norm3")
    values += [(getattr(module, name), _weight_and_bias(run, name)) for name in norms]
    with _holding(values):
        y: Tensor = module(x, memory[0]) if memory else module(x)
    return y


def norm_at(run: Run, x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], run.weight("weight"), run.weight("bias"), run.settings.layer_norm_eps)
