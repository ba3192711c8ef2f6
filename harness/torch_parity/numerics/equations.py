"""Multi-head attention and the Transformer layer, written out."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from . import steps
from .attention import Context, attend
from .run import Run

BEFORE_WEIGHT = "before its weight"  # names a norm's value


def project(run: Run, name: str, x: Tensor) -> Tensor:
    return run.named(name, lambda: run(steps.linear, x, run.required(f"{name}.weight"), run.weight(f"{name}.bias")))


def attention(run: Run, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
    settings = run.settings
    q = project(run, "w_q", run(steps.fork, query, "queries"))
    k = project(run, "w_k", run(steps.fork, key, "keys"))
    v = project(run, "w_v", run(steps.fork, value, "values"))
    if run.tap is not None and q.shape[:-1] == k.shape[:-1]:
        run.offer("w_qkv", lambda: torch.cat([q, k, v], -1))
    q = run(steps.split_heads, q, settings.num_heads)
    head_dim = q.shape[-1]
    kv_heads = k.shape[-1] // head_dim
    k, v = run(steps.split_heads, k, kv_heads), run(steps.split_heads, v, kv_heads)

    if settings.rope_base and context.positions is not None:
        per_position = run(steps.frequencies, settings, head_dim)
        at_keys = at_queries = context.positions
        if q.shape[-2] != k.shape[-2]:
            at_queries = at_keys[:, :1] + torch.from_numpy(context.mask.positions(0, q.shape[-2]))
        q = _rotated(run, "rotated queries", q, at_queries, per_position)
        k = _rotated(run, "rotated keys", k, at_keys, per_position)
    if (bias_k := run.weight("bias_k")) is not None:
        k, v = _append(k, bias_k), _append(v, run.required("bias_v"))
    if settings.add_zero_attn:
        k, v = functional.pad(k, (0, 0, 0, 1)), functional.pad(v, (0, 0, 0, 1))
    mixed = run.named("weighted values", lambda: run(attend, run, q, k, v, context))
    return project(run, "w_o", run(steps.merge_heads, mixed))


def _rotated(run: Run, name: str, x: Tensor, positions: Tensor, per_position: Tensor) -> Tensor:
    angle = run(steps.angles, positions, per_position)
    return run.named(name, lambda: run(steps.rotate, x, angle, run.settings.rope_pairing))


def _append(x: Tensor, row: Tensor) -> Tensor:
    """One more key or value for every sample."""
    return torch.cat([x, row.reshape(x.shape[-3], 1, -1).expand(*x.shape[:-2], 1, -1)], -2)


def normalized(run: Run, x: Tensor) -> Tensor:
    settings = run.settings
    centred = x - run(steps.mean, x) if settings.norm_type == "layer" else x
    return run(steps.normalize, centred, run(steps.variance, centred, x), settings.layer_norm_eps)


def norm(run: Run, x: Tensor) -> Tensor:
    normed = run.named(BEFORE_WEIGHT, lambda: normalized(run, x))
    return run(steps.affine, normed, run.weight("weight"), run.weight("bias"))


def norm_at(run: Run, x: Tensor) -> Tensor:
    return run.named("", lambda: run(norm, run, x))


def feed_forward(run: Run, x: Tensor) -> Tensor:
    up = project(run, "linear1", x)
    gate = project(run, "gate", x) if run.has("gate.weight") else up
    hidden = activated = run.named("activation", lambda: run(steps.activate, gate, run.settings.activation))
    if run.has("gate.weight"):
        hidden = run.named("gated product", lambda: run(steps.multiply, activated, up))
    return project(run, "linear2", hidden)


def sublayer(run: Run, x: Tensor, branch: Callable[[Tensor], Tensor], normed: Callable[[Tensor], Tensor]) -> Tensor:
    skip, x = run(steps.fork, x, "skip connection"), run(steps.fork, x, "branch")
    if run.settings.norm_first:
        return run.named("residual", lambda: run(steps.residual, skip, branch(normed(x))))
    return normed(run.named("residual", lambda: run(steps.residual, skip, branch(x))))


def layer(run: Run, x: Tensor, own: Context, memory: tuple[Tensor, Context] | None) -> Tensor:
    """An encoder layer or, with a memory, a decoder layer."""
    self_attn, cross_attn = run.at("self_attn."), run.at("cross_attn.")
    branches: dict[str, Callable[[Tensor], Tensor]] = {
        "self_attn.": lambda h: self_attn(attention, self_attn, h, h, h, own)
    }
    if memory is not None:
        branches["cross_attn."] = lambda h: cross_attn(attention, cross_attn, h, memory[0], memory[0], memory[1])
    branches["feed_forward."] = lambda h: feed_forward(run, h)
    for number, (name, branch) in enumerate(branches.items(), 1):
        here = run.at(name)
        x = here(sublayer, here, x, branch, functools.partial(norm_at, run.at(f"norm{number}.")))
    return x
