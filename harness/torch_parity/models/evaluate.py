"""Runs a whole case: embeddings, stacks of layers, the final norm, logits, and the backward pass."""

from collections.abc import Iterable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from ..formats.precision import Array
from ..naming.names import GRADIENT
from ..naming.structure import Stack
from ..numerics import equations, steps
from ..numerics.equations import Context
from ..numerics.masks import Mask
from ..numerics.run import Patch, Run, by_step
from .model import Case
from .tensors import Tensors, to_tensor
from .transformer import torch_modules as modules

LOGITS_PER_CHUNK = 4096  # so that the table is never whole in float64


def oracle_name(case: Case) -> str:
    return "torch.nn" if case.torch_has_module else "equations"


def exact(case: Case, tensors: Tensors) -> dict[str, Array]:
    """The outputs in float64, by `torch.nn` wherever it has the module."""
    return _evaluate(case, tensors, modules if case.torch_has_module else equations, (), torch.float64)


def by_equations(
    case: Case, tensors: Tensors, patches: Sequence[Patch] = (), dtype: torch.dtype = torch.float64
) -> dict[str, Array]:
    return _evaluate(case, tensors, equations, patches, dtype)


def _evaluate(
    case: Case, tensors: Tensors, backend: ModuleType, patches: Iterable[Patch], dtype: torch.dtype
) -> dict[str, Array]:
    wanted = {key for output in case.outputs for key in output.keys}
    upstream = case.upstream if case.wants_gradients else None
    leaves: dict[str, Tensor] = {}

    def tracked(name: str, tensor: Tensor) -> Tensor:
        if upstream is None or (key := GRADIENT + name) not in wanted:
            return tensor
        if key not in leaves:
            leaves[key] = tensor.detach().to(dtype).requires_grad_()
        return leaves[key]

    def lookup(name: str) -> Tensor | None:
        return None if (tensor := tensors.get(name, dtype)) is None else tracked(name, tensor)

    run = Run(case.settings, lookup, by_step(patches))
    inputs = {
        name: torch.from_numpy(values)
        if name == "input_ids"
        else run(steps.load, tracked(name, to_tensor(values, dtype)))
        for name, values in case.inputs.items()
    }
    values = _forward(case, run, backend, inputs, wanted | {upstream[0]} if upstream else wanted, dtype)
    if upstream is not None:
        for key in wanted - values.keys() - leaves.keys():  # weights that the output does not depend on
            lookup(key.removeprefix(GRADIENT))
        total = (values[upstream[0]] * to_tensor(upstream[1], dtype)).sum()
        found = torch.autograd.grad(total, list(leaves.values()), allow_unused=True) if total.requires_grad else ()
        for (key, leaf), gradient in zip(leaves.items(), found or [None] * len(leaves), strict=True):
            values[key] = torch.zeros_like(leaf) if gradient is None else gradient
    return {
        output.name: output.select({key: values[key].detach().numpy() for key in output.keys})
        for output in case.outputs
    }


def _forward(
    case: Case, run: Run, backend: ModuleType, inputs: dict[str, Tensor], wanted: set[str], dtype: torch.dtype
) -> dict[str, Tensor]:
    values: dict[str, Tensor] = {}
    positions = None if case.positions is None else torch.from_numpy(case.positions)
    x, *others = inputs.values()

    def context(mask: Mask, number: int, key: str) -> Context:
        in_encoder = positions is not None and mask is case.masks.get("encoder")
        at = torch.arange(mask.keys, device="cpu")[None] if in_encoder else positions
        return Context(mask, at, number, [] if key in wanted else None)

    def through(stack: Stack, x: Tensor, mask: Mask, memory: Tensor | None) -> Tensor:
        for prefix, number, place in stack.layers:
            own = context(mask, number, f"attentions.{place}")
            cross = None if memory is None else (memory, Context(case.masks["cross_attn"], None, number))
            x = backend.layer(run.at(prefix), x, own, cross)
            if stack.norm and prefix == stack.layers[-1].prefix:  # as in transformers, the last state is normed
                x = backend.norm(run.at(stack.norm), x)
            if own.keep:
                values[f"attentions.{place}"] = own.keep[0]
            if f"hidden_states.{place + 1}" in wanted:
                values[f"hidden_states.{place + 1}"] = x
        return x

    if case.settings.kind == "mha":
        own = context(case.masks["self_attn"], 0, "attentions.0")
        values["y"] = run(backend.attention, run, x, *(others or (x, x)), own)
        return values | {"attentions.0": own.keep[0]} if own.keep else values

    if "input_ids" in inputs:
        x = run(steps.load, run(steps.embed, run.required("embed.weight"), x, dtype))
    if case.adds_positions and positions is not None:
        learned = run(steps.embed, run.required("positions.weight"), run(steps.locate, positions), dtype)
        x = run(steps.residual, x, run(steps.load, learned))
    values["hidden_states.0"] = x
    memory = others[0] if others else None
    if case.encoder.layers:
        memory = through(case.encoder, others[0], case.masks["encoder"], None)
    values["y"] = through(case.stack, x, case.masks["self_attn"], memory)
    if "logits" in wanted:
        values["logits"] = _logits(run, values["y"])
    return values


def _logits(run: Run, y: Tensor) -> Tensor:
    table, bias = run.weight("lm_head.weight"), run.weight("lm_head.bias")
    chunks = (run.required("embed.weight") if table is None else table).split(LOGITS_PER_CHUNK)
    biases = [None] * len(chunks) if bias is None else bias.split(LOGITS_PER_CHUNK)
    return torch.cat(
        [run(steps.linear, y, rows.to(y.dtype), part) for rows, part in zip(chunks, biases, strict=True)], -1
    )
