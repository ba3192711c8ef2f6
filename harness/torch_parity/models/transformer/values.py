"""The arrays of one example of a Transformer sweep."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...formats.precision import Array
from ...naming.structure import exported_name
from ..drawing import BIAS_SPREAD, HIDDEN_SHARE, SHARP, Drawing
from ..slots import Slot
from .slots import INPUTS, Blueprint, attention_prefixes, parameter_slots

SMALL = 3e-3  # inputs of this size have a variance near the usual eps
AIMED_QUERIES = 8
STANDING_OUT = 3  # times the size of the other tokens
SPARE_POSITIONS = 3  # rows of the table past the last token, so that a wrong offset reads something


class TransformerDrawing(Drawing):
    def __init__(self, settings: Mapping[str, Any], blueprint: Blueprint, packs_projections: bool) -> None:
        super().__init__(settings)
        self._blueprint, self._packs_projections = blueprint, packs_projections
        self._size = SMALL if settings["values"] == "small" else 1.0
        width, shared = (
            settings["embed_dim"],
            settings.get("num_kv_heads", settings["num_heads"]) * settings["head_dim"],
        )
        self._sizes = {
            **settings,
            **dict.fromkeys(["memory_dim", "out_dim", "query_features", "merged_features"], width),
            **dict.fromkeys(["key_features", "value_features"], shared),
            "batch": self.samples,
            "max_positions": settings["query_len"] + settings.get("position_offset", 0) + SPARE_POSITIONS,
        }

    def draw(self) -> dict[str, Array]:
        self._parameters()
        self._data()
        return self.arrays

    def _parameters(self) -> None:
        slots = [slot for slot in parameter_slots(self._blueprint) if self._is_drawn(slot)]
        drawn = {slot.name: self._parameter(slot) for slot in slots}
        first = attention_prefixes(self._blueprint)[0]
        self._query_weight, self._key_weight = drawn[f"{first}w_q.weight"], drawn[f"{first}w_k.weight"]
        self._query_bias = drawn.get(f"{first}w_q.bias", 0)
        is_packed = self._packs_projections or (self.settings.get("w_qkv") and not self._blueprint.is_language_model)
        for prefix in attention_prefixes(self._blueprint) if is_packed else ():
            for leaf in "weight", "bias":
                if f"{prefix}w_q.{leaf}" in drawn:
                    drawn[f"{prefix}w_qkv.{leaf}"] = np.concatenate([drawn.pop(f"{prefix}w_{p}.{leaf}") for p in "qkv"])
        tables = [slot.name for slot in slots if slot.role == "table"]
        is_in_out = self.settings.get("weight_layout", "in_out" if self._packs_projections else "out_in") == "in_out"
        for name, values in drawn.items():
            turned = is_in_out and name not in tables
            self.arrays[exported_name(name, self.settings["kind"])] = values.T if turned else values

    def _is_drawn(self, slot: Slot) -> bool:
        if slot.role == "norm bias" and self._blueprint.gated:  # Llama's norms never have one
            return False
        return not slot.optional or slot.role == "norm weight" or bool(self.settings.get(slot.switch))

    def _parameter(self, slot: Slot) -> Array:
        shape = slot.shape(self._sizes)
        match slot.role:
            case "weight":
                return self.normal(shape[1] ** -0.5, *shape) * self._gain(slot.name)
            case "bias":
                return self.normal(0.4 * self._size, *shape)
            case "norm weight":
                return self.rng.uniform(0.5, 1.5, shape)
            case "norm bias":
                return self.normal(0.3, *shape)
            case "slopes":
                return self.slopes()
            case "sinks":
                return self.sinks(SHARP**2)
        return self.normal(self._size if slot.name == "embed.weight" else self._size / 2, *shape)

    def _gain(self, name: str) -> float:
        if not name.endswith(("w_q.weight", "w_k.weight")):
            return 1
        # Huge scores in one attention show an overflow. In several, they would amplify rounding beyond judging.
        if not name.startswith(f"{attention_prefixes(self._blueprint)[0]}w_"):
            return SHARP
        return math.sqrt(self.spread_of_scores())

    def _sequence(self, name: str, values: Array) -> None:
        """[B, L, ...] in the example's batch order."""
        if not self.settings["batch"]:
            self.arrays[name] = values[0]
        else:
            self.arrays[name] = values if self.settings["batch_first"] else values.swapaxes(0, 1)

    def _data(self) -> None:
        inputs, queries, keys = self._blueprint.inputs, self.settings["query_len"], self.settings["key_len"]
        drawn: dict[str, Array] = {}
        for slot in (INPUTS[name] for name in inputs):
            if slot.role == "token ids":
                self._sequence(slot.name, self.rng.integers(self.settings["vocab_size"], size=slot.shape(self._sizes)))
            else:
                drawn[slot.name] = self.normal(self._size, *slot.shape(self._sizes))
        if self.settings["values"] == "peaked" and drawn:
            self._make_single_keys_matter(drawn)
        for name, values in drawn.items():
            self._sequence(name, values)
        if "tgt" in inputs:
            padded = self._masks("tgt_mask", "tgt_key_padding_mask", queries, queries)
            self._masks("memory_mask", "memory_key_padding_mask", queries, keys)
        else:
            padded = self._masks("attn_mask", "key_padding_mask", queries, keys)
        if self.settings["gradients"]:
            upstream = self.normal(1, self.samples, queries, self.settings["embed_dim"])
            if "q" not in inputs:  # padded queries have no single right answer
                upstream[padded] = 0
            self._sequence("grad.y", upstream)
        if "src" in inputs:
            self._masks("src_mask", "src_key_padding_mask", keys, keys)
            if "src_key_padding_mask" in self.arrays:
                self.arrays["memory_key_padding_mask"] = self.arrays["src_key_padding_mask"]

    def _make_single_keys_matter(self, inputs: dict[str, Array]) -> None:
        """Each of the last queries gets a key that takes half of its attention, or else a few tokens stand out."""
        keys, count = self.settings["key_len"], min(self.settings["query_len"], AIMED_QUERIES)
        chosen = self.telling_keys(1, count)[0] % keys
        if "q" not in inputs or self._key_weight.shape[0] != self._query_weight.shape[0]:
            list(inputs.values())[-1][:, np.unique(chosen)] *= STANDING_OUT
            return
        queries = inputs["q"][:, -count:] @ self._query_weight.T + self._query_bias
        directions = queries @ self._key_weight  # in which a key's input raises these scores fastest
        mean_scores = (
            np.square(directions).sum(-1, keepdims=True)
            / math.sqrt(self.settings["head_dim"])
            / self.settings["num_heads"]
        )
        wanted = math.log(keys) + SHARP**4 / 2 + 1  # the logarithm of the other keys' sum, and a little more
        inputs["k"][:, chosen] = directions * wanted / (mean_scores + 0.1)

    def _masks(self, pairs_name: str, padding_name: str, queries: int, keys: int) -> Array:
        """Gives the padded keys, [B, S]. No mask hides the first key or a whole window, so each query sees one."""
        padded = np.zeros((self.samples, keys), bool)
        true_attends = self.settings.get("mask_true") == "attend"
        sides = [self.settings.get("sliding_window", 0), self.settings.get("window_left", -1) + 1]
        window = min(filter(None, sides), default=0)  # the keys that a query sees up to its own
        if (style := self.settings["attn_mask"]) != "none":
            hidden = self.rng.random((queries, keys)) < HIDDEN_SHARE
            hidden[:, 0] = False
            hidden &= not window
            self.arrays[pairs_name] = self.mask(style, hidden, self.normal(BIAS_SPREAD, queries, keys), true_attends)
        if (style := self.settings["key_padding_mask"]) != "none":
            shortest = max(1, keys - window + 1) if window else 1
            lengths = self.rng.permutation(np.arange(shortest, keys + 1))
            lengths = np.resize(np.roll(lengths, int(lengths[0] == keys)), self.samples)  # the first sample is padded
            padded = np.arange(keys) >= lengths[:, None]
            hidden = padded if self.settings["batch"] else padded[0]
            if self._blueprint.is_language_model:
                self.arrays["attention_mask"] = (~hidden).astype(np.int64)
            else:
                self.arrays[padding_name] = self.mask(style, hidden, np.zeros(hidden.shape), true_attends)
        return padded
