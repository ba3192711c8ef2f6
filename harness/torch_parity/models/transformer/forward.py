"""The whole forward pass: embeddings, stacks of layers, the final norm and the logits."""

from types import ModuleType

import torch
from torch import Tensor

from ...naming.structure import Stack
from ...numerics import steps
from ...numerics.arrays import to_tensor
from ...numerics.attention import Context
from ...numerics.masks import Mask
from ...numerics.run import Run
from ..model import Case

LOGITS_PER_CHUNK = 4096  # so that the table is never whole in float64


def forward(
    case: Case, run: Run, backend: ModuleType, inputs: dict[str, Tensor], wanted: set[str], dtype: torch.dtype
) -> dict[str, Tensor]:
    """`backend` has the functions `attention`, `layer` and `norm_at`."""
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
                x = backend.norm_at(run.at(stack.norm), x)
            if own.keep:
                values[f"attentions.{place}"] = own.keep[0]
            if f"hidden_states.{place + 1}" in wanted:
                values[f"hidden_states.{place + 1}"] = x
        return x

    if not case.model.has_layers:
        own = context(case.masks["self_attn"], 0, "attentions.0")
        values["y"] = run(backend.attention, run, x, *(others or (x, x)), own)
        return values | {"attentions.0": own.keep[0]} if own.keep else values

    if "input_ids" in inputs:
        x = _embedded(case, run, x, dtype)
    if case.adds_positions and positions is not None:
        learned = _rows(run, "positions", run(steps.locate, positions), dtype)
        placed = run(steps.residual, x, learned)
        x = run.named("embeddings with positions", lambda: placed)
    values["hidden_states.0"] = x
    memory = others[0] if others else None
    if case.encoder.layers:
        memory = through(case.encoder, others[0], case.masks["encoder"], None)
    values["y"] = through(case.stack, x, case.masks["self_attn"], memory)
    if "logits" in wanted:
        values["logits"] = run.named("lm_head", lambda: _logits(run, values["y"]))
    return values


def _embedded(case: Case, run: Run, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """Of a large vocabulary, the rows in use serve as the table, unless its gradient may be needed."""
    used, places = ids.unique(return_inverse=True)
    if case.wants_gradients or (rows := case.weights.read_rows("embed.weight", used.tolist())) is None:
        return _rows(run, "embed", ids, dtype)
    return _rows(run._replace(lookup=lambda _: to_tensor(rows, dtype)), "embed", places, dtype)


def _rows(run: Run, table: str, ids: Tensor, dtype: torch.dtype) -> Tensor:
    return run.named(table, lambda: run(steps.load, run(steps.embed, run.required(f"{table}.weight"), ids, dtype)))


def _logits(run: Run, y: Tensor) -> Tensor:
    table, bias = run.weight("lm_head.weight"), run.weight("lm_head.bias")
    chunks = (run.required("embed.weight") if table is None else table).split(LOGITS_PER_CHUNK)
    biases = [None] * len(chunks) if bias is None else bias.split(LOGITS_PER_CHUNK)
    return torch.cat(
        [run(steps.linear, y, rows.to(y.dtype), part) for rows, part in zip(chunks, biases, strict=True)], -1
    )
