"""The inputs, parameters and outputs of the Transformer, with their axes."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from ...naming.structure import Stack
from ..slots import BATCH, PER_HEAD, Axis, Slot

POSITIONS, KEY_POSITIONS = Axis("query_len", "position"), Axis("key_len", "position")
WIDTH, MEMORY_WIDTH = Axis("embed_dim", "channel"), Axis("memory_dim", "channel")
KEY_WIDTH, VALUE_WIDTH, OUTPUT_WIDTH = Axis("kdim", "channel"), Axis("vdim", "channel"), Axis("out_dim", "channel")
VOCABULARY, TABLE_ROWS = Axis("vocab_size", "channel"), Axis("max_positions", "position")

INPUTS = {
    "x": Slot("x", "input", (BATCH, POSITIONS, WIDTH)),
    "input_ids": Slot("input_ids", "token ids", (BATCH, POSITIONS)),
    "q": Slot("q", "input", (BATCH, POSITIONS, WIDTH)),
    "k": Slot("k", "input", (BATCH, KEY_POSITIONS, KEY_WIDTH)),
    "v": Slot("v", "input", (BATCH, KEY_POSITIONS, VALUE_WIDTH)),
    "tgt": Slot("tgt", "input", (BATCH, POSITIONS, WIDTH)),
    "mem": Slot("mem", "input", (BATCH, KEY_POSITIONS, MEMORY_WIDTH)),
    "src": Slot("src", "input", (BATCH, KEY_POSITIONS, MEMORY_WIDTH)),
}
STATE = Slot("y", "output", (BATCH, POSITIONS, WIDTH))
ATTENDED = Slot("y", "output", (BATCH, POSITIONS, OUTPUT_WIDTH))  # of attention alone, which need not keep the width
LOGITS = Slot("logits", "output", (BATCH, POSITIONS, VOCABULARY))


class Blueprint(NamedTuple):
    """All that decides which parameters a case has."""

    inputs: tuple[str, ...]
    stack: Stack
    encoder: Stack
    gated: bool
    is_language_model: bool
    learns_positions: bool
    needs_head: bool  # it has logits, and no table of embeddings to take them from


class AttentionAxes(NamedTuple):
    """The widths of all heads together, in one attention."""

    queries: Axis
    keys: Axis
    values: Axis
    merged: Axis

    @classmethod
    def at(cls, prefix: str) -> AttentionAxes:
        return cls(*(Axis(f"{name}_features", "feature", prefix) for name in ("query", "key", "value", "merged")))


def hidden_axis(prefix: str) -> Axis:
    return Axis("dim_feedforward", "feature", prefix)


def attention_prefixes(blueprint: Blueprint) -> list[str]:
    names = ["self_attn.", "cross_attn."] if "tgt" in blueprint.inputs else ["self_attn."]
    in_encoder = [f"{layer.prefix}self_attn." for layer in blueprint.encoder.layers]
    return in_encoder + [layer.prefix + name for layer in blueprint.stack.layers for name in names] or [""]


@functools.lru_cache(maxsize=64)
def parameter_slots(blueprint: Blueprint) -> tuple[Slot, ...]:
    return tuple(_parameters(blueprint))


def _parameters(blueprint: Blueprint) -> Iterator[Slot]:
    yield from PER_HEAD  # in a stack, all self-attentions share these
    if not blueprint.stack.layers:
        sources = (WIDTH, KEY_WIDTH, VALUE_WIDTH) if "q" in blueprint.inputs else (WIDTH, WIDTH, WIDTH)
        yield from _attention("", *sources, OUTPUT_WIDTH)
        return
    from_tokens = "input_ids" in blueprint.inputs
    yield from _stack(blueprint, blueprint.encoder, MEMORY_WIDTH, cross=False)
    yield from _stack(blueprint, blueprint.stack, WIDTH, cross="tgt" in blueprint.inputs)
    if blueprint.stack.norm or from_tokens:
        yield from _norm(blueprint.stack.norm or "norm.", WIDTH, optional=not from_tokens)
    if blueprint.is_language_model:
        yield Slot("embed.weight", "table", (VOCABULARY, WIDTH), optional=not from_tokens)
        if blueprint.learns_positions:
            yield Slot("positions.weight", "table", (TABLE_ROWS, WIDTH), optional=not from_tokens)
        yield Slot("lm_head.weight", "weight", (VOCABULARY, WIDTH), optional=not blueprint.needs_head)
        yield Slot("lm_head.bias", "bias", (VOCABULARY,), optional=True)


def _stack(blueprint: Blueprint, stack: Stack, width: Axis, *, cross: bool) -> Iterator[Slot]:
    for prefix, _, _ in stack.layers:
        yield from _attention(f"{prefix}self_attn.", width, width, width, width)
        yield from (slot._replace(name=f"{prefix}self_attn.{slot.name}", switch="") for slot in PER_HEAD)
        if cross:
            yield from _attention(f"{prefix}cross_attn.", width, MEMORY_WIDTH, MEMORY_WIDTH, width)
        yield from _linear(f"{prefix}linear1.", width, hidden_axis(prefix))
        if blueprint.gated:
            yield from _linear(f"{prefix}gate.", width, hidden_axis(prefix))
        yield from _linear(f"{prefix}linear2.", hidden_axis(prefix), width)
        for number in (1, 2, 3) if cross else (1, 2):
            yield from _norm(f"{prefix}norm{number}.", width)
    if stack is blueprint.encoder and stack.norm:
        yield from _norm(stack.norm, width)


def _attention(prefix: str, query: Axis, key: Axis, value: Axis, result: Axis) -> Iterator[Slot]:
    axes = AttentionAxes.at(prefix)
    yield from _linear(f"{prefix}w_q.", query, axes.queries)
    yield from _linear(f"{prefix}w_k.", key, axes.keys)
    yield from _linear(f"{prefix}w_v.", value, axes.values)
    yield from _linear(f"{prefix}w_o.", axes.merged, result)
    yield Slot(f"{prefix}bias_k", "bias", (axes.keys,), optional=True)
    yield Slot(f"{prefix}bias_v", "bias", (axes.values,), optional=True)


def _linear(prefix: str, fan_in: Axis, fan_out: Axis) -> Iterator[Slot]:
    yield Slot(f"{prefix}weight", "weight", (fan_out, fan_in))
    yield Slot(f"{prefix}bias", "bias", (fan_out,), optional=True, switch="bias")


def _norm(prefix: str, width: Axis, *, optional: bool = True) -> Iterator[Slot]:
    yield Slot(f"{prefix}weight", "norm weight", (width,), optional)
    yield Slot(f"{prefix}bias", "norm bias", (width,), optional=True, switch="bias")
