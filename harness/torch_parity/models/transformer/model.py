"""The Transformer. Its kinds are rows of features, and `gpt2` and `llama` add presets of settings."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...formats.precision import Array
from ...naming.structure import Layer, Stack
from ...numerics import equations
from ...numerics.run import Run
from ...settings.keys import KEYS
from ...settings.stated import Stated
from ..config_json import GPT2_PRESET, LLAMA_PRESET
from ..contents import Contents
from ..model import ATTENTION_KEYS, COMMON_KEYS, MOST_HEADS, Case, Guess, Kind
from . import torch_modules
from .forward import forward
from .parts import first_tokens, split_at_hidden_states
from .read import read_case
from .slots import Blueprint
from .values import TransformerDrawing

_ROTARY_KEYS = {key for key in KEYS if key.startswith("rope_")}
_PROJECTION_KEYS = {"embed_dim", "bias", "batch_first", "weight_layout", "key_padding_mask", "add_zero_attn"}
_PROJECTION_KEYS |= {"w_qkv", "scale_by_layer", "position_offset", *_ROTARY_KEYS}
_LAYER_KEYS = {"dim_feedforward", "norm_first", "norm_type", "layer_norm_eps", "activation"}
# A sweep states these for every kind, so that one adapter can read them all.
_ALWAYS_STATED = ("batch_first", "is_causal", "norm_first", "activation", "layer_norm_eps")
_STATED_IF_ROTARY = ("rope_base", "rope_pairing", "position_offset", "sliding_window")
_READINGS: dict[str, list[Any]] = {
    "batch_first": [False],
    "mask_true": ["ignore", "attend"],
    "weight_layout": ["in_out", "out_in"],
}


@dataclass(eq=False)
class Transformer(Kind):
    kind: str
    has_layers: bool = True
    stacked: bool = False  # any number of layers, not just one
    has_memory: bool = False  # a second sequence, which its layers attend to
    has_encoder: bool = False  # which makes the memory
    is_language_model: bool = False
    learns_positions: bool = False
    packs_projections: bool = False  # in a sweep, as one [in, 3 * out] matrix
    gated: bool = False
    has_biases: bool = True
    groups_heads: bool = False
    preset: Mapping[str, Any] = field(default_factory=dict)

    has_projections = True

    def __post_init__(self) -> None:
        keys = set(COMMON_KEYS | ATTENTION_KEYS | _PROJECTION_KEYS)
        keys |= _LAYER_KEYS if self.has_layers else {"kdim", "vdim", "self_attention"}
        if self.has_memory or not self.has_layers:
            keys.add("key_len")
        if self.stacked:
            keys.add("num_layers")
        if self.is_language_model:
            keys |= {"vocab_size", "tie_word_embeddings"}
        self.keys = frozenset(keys)
        self.attentions_per_layer = 1 + self.has_memory + self.has_encoder

    def _blueprint(self, stack: Stack, encoder: Stack, *, has_x: bool, needs_head: bool) -> Blueprint:
        if self.has_memory:
            inputs: tuple[str, ...] = ("tgt", "src" if self.has_encoder else "mem")
        elif not has_x and self.is_language_model:
            inputs = ("input_ids",)
        elif not has_x and not self.has_layers:
            inputs = ("q", "k", "v")
        else:
            inputs = ("x",)
        return Blueprint(inputs, stack, encoder, self.gated, self.is_language_model, self.learns_positions, needs_head)

    def read(self, contents: Contents) -> Case:
        structure = contents.structure
        has_x = "x" in structure.data and not structure.data.keys() >= {"q", "k", "v"}
        has_logits = "logits" in structure.data or "logits" in structure.gradients
        untied = contents.settings.tie_word_embeddings is False or "embed.weight" not in structure.parameters
        blueprint = self._blueprint(structure.stack, structure.encoder, has_x=has_x, needs_head=has_logits and untied)
        return read_case(self, blueprint, contents)

    def forward(
        self, case: Case, run: Run, inputs: dict[str, Tensor], wanted: set[str], dtype: torch.dtype, *, oracle: bool
    ) -> dict[str, Tensor]:
        return forward(case, run, torch_modules if oracle else equations, inputs, wanted, dtype)

    def parts(self, case: Case) -> list[Case]:
        return split_at_hidden_states(case)

    def shortened(self, case: Case, first_wrong_query: int, count: int) -> Case | None:
        """Later tokens cannot change earlier ones in a causal model that attends to itself."""
        if not case.settings.is_causal or "q" in case.inputs or any(output.first_row for output in case.outputs):
            return None
        return first_tokens(case, min(first_wrong_query + count, case.dims.queries))

    def sketch(self, case: Case, count: int) -> Case | None:
        return (
            None
            if "q" in case.inputs or any(output.first_row for output in case.outputs)
            else first_tokens(case, count)
        )

    def map_name(self, case: Case) -> str:
        if self.stacked:
            return "" if self.has_encoder else "attentions.N"
        return "" if self.has_memory else "attn_weights"

    def readings(self, stated: Stated) -> Iterator[list[Guess]]:
        choices = [[{}, *({key: one} for one in values if key not in stated)] for key, values in _READINGS.items()]
        for parts in sorted(itertools.product(*choices), key=lambda parts: sum(map(len, parts))):
            base = {key: value for part in parts for key, value in part.items()}
            yield [base]
            if "num_heads" not in stated:
                yield [base | {"num_heads": heads} for heads in range(1, MOST_HEADS + 1)]

    def sweep_defaults(self) -> dict[str, Any]:
        defaults = self.settings({})
        keys = _ALWAYS_STATED + _STATED_IF_ROTARY if defaults.rope_base else _ALWAYS_STATED
        return {key: getattr(defaults, key) for key in keys} | {"bias": self.has_biases, "key_padding_mask": "none"}

    def sweep_options(self) -> dict[str, Sequence[Any]]:
        # Small inputs show a wrong eps, which only layers have.
        normal, small = (5, 2) if self.has_layers else (7, 1)
        return super().sweep_options() | {"values": ["normal"] * normal + ["small"] * small + ["large"] * 2}

    def complete(self, drawn: Mapping[str, Any]) -> dict[str, Any]:
        width = drawn["num_heads"] * drawn["head_dim"]
        implied = {"key_len": drawn["query_len"], "embed_dim": width, "dim_feedforward": 0, "num_layers": 1}
        settings = dict(drawn)
        if not self.has_layers:
            implied |= {"kdim": width, "vdim": width}
            if drawn.get("self_attention"):
                settings |= {key: implied[key] for key in ("key_len", "kdim", "vdim")}
            if drawn.get("w_qkv"):  # one matrix takes inputs of one width
                settings |= {"kdim": width, "vdim": width}
        return settings | {key: value for key, value in implied.items() if key not in settings}

    def needs_a_key_for_each_query(self, drawn: Mapping[str, Any]) -> bool:
        windowed = not self.has_layers and self.settings(drawn).has_window
        return windowed or drawn.get("causal_align") == "bottom_right"

    def draw(self, settings: Mapping[str, Any]) -> dict[str, Array]:
        def stack(prefix: str) -> Stack:
            if not self.stacked:
                return Stack((Layer("", 0, 0),) if self.has_layers else ())
            layers = tuple(Layer(f"{prefix}layers.{n}.", n, n) for n in range(settings["num_layers"]))
            has_norm = self.has_encoder or self.is_language_model  # as in torch, a bare stack has no final norm
            return Stack(layers, f"{prefix}norm." if has_norm else "")

        stacks = (stack("decoder."), stack("encoder.")) if self.has_encoder else (stack(""), Stack())
        has_x = not self.has_layers and bool(settings.get("self_attention"))
        blueprint = self._blueprint(*stacks, has_x=has_x, needs_head=not self.learns_positions)
        return TransformerDrawing(settings, blueprint, self.packs_projections).draw()


_LANGUAGE_MODEL: dict[str, Any] = {"stacked": True, "is_language_model": True}
MODELS = (
    Transformer("mha", has_layers=False),
    Transformer("encoder_layer"),
    Transformer("decoder_layer", has_memory=True),
    Transformer("encoder", stacked=True),
    Transformer("decoder", stacked=True, has_memory=True),
    Transformer("transformer", stacked=True, has_memory=True, has_encoder=True),
    Transformer("gpt2", **_LANGUAGE_MODEL, learns_positions=True, packs_projections=True, preset=GPT2_PRESET),
    Transformer("llama", **_LANGUAGE_MODEL, gated=True, has_biases=False, groups_heads=True, preset=LLAMA_PRESET),
)
