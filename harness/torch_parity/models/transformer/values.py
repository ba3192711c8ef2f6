"""The arrays of one example: values that make bugs show, and never make correct code fail."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...formats.precision import Array, round_to
from ...naming.schemes import spell
from ...naming.structure import DECODERS, SINGLE_LAYERS
from ...settings.keys import LANGUAGE_MODELS
from ...settings.toml_file import FILE_NAME, toml_text

SMALL = 3e-3  # a variance near the usual eps
SHARP, OVERFLOWING = 1.4, 9.0  # gains of the query and the key weights; their square is the scores' spread


class Example(NamedTuple):
    settings: dict[str, Any]  # what its parity.toml states
    arrays: dict[str, Array]

    def write(self, folder: str | os.PathLike[str]) -> None:
        """As a case folder that lacks only its outputs."""
        os.makedirs(folder, exist_ok=True)
        with open(os.path.join(folder, FILE_NAME), "x", encoding="utf-8") as file:
            file.write(toml_text(self.settings))
        for name, array in self.arrays.items():
            np.save(os.path.join(folder, f"{name}.npy"), array)


def make_arrays(settings: Mapping[str, Any]) -> dict[str, Array]:
    maker = _Maker(settings)
    maker.model()
    maker.data()
    precision = settings["precision"]
    return {
        name: np.ascontiguousarray(round_to(array.astype("<f4"), precision) if array.dtype.kind == "f" else array)
        for name, array in maker.arrays.items()
    }


class _Maker:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.s, self.kind, self.width = settings, settings["kind"], settings["embed_dim"]
        self.arrays: dict[str, Array] = {}
        self._rng = np.random.default_rng(settings["seed"])
        self._size = SMALL if settings["values"] == "small" else 1.0
        self._gain = OVERFLOWING if settings["values"] == "large" else SHARP
        self._samples = max(1, settings["batch"])

    def _normal(self, scale: float, *shape: int) -> Array:
        return self._rng.standard_normal(shape, np.float32) * scale

    def _parameter(self, name: str, values: Array) -> None:
        self.arrays[spell(name, self.kind) if self.kind in LANGUAGE_MODELS else name] = values

    def _linear(self, name: str, fan_in: int, fan_out: int, gain: float | Array = 1) -> None:
        weight = self._normal(fan_in**-0.5, fan_out, fan_in) * gain
        layout = self.s.get("weight_layout", "in_out" if self.kind == "gpt2" else "out_in")
        self._parameter(f"{name}.weight", weight.T if layout == "in_out" else weight)
        if self.s["bias"] and name != "lm_head":
            self._parameter(f"{name}.bias", self._normal(0.4 * self._size, fan_out))

    def _norm(self, name: str) -> None:
        self._parameter(f"{name}.weight", self._rng.uniform(0.5, 1.5, self.width))
        if self.s["bias"] and self.kind != "llama":
            self._parameter(f"{name}.bias", self._normal(0.3, self.width))

    def _attention(self, prefix: str) -> None:
        width, shared = self.width, self.s.get("num_kv_heads", self.s["num_heads"]) * self.s["head_dim"]
        # Huge scores in one attention show an overflow. In several, they would amplify rounding beyond judging.
        gain, self._gain = self._gain, SHARP
        if self.kind == "gpt2":
            self._linear(f"{prefix}w_qkv", width, 3 * width, np.repeat([gain, gain, 1], width)[:, None])
        else:
            self._linear(f"{prefix}w_q", width, width, gain)
            self._linear(f"{prefix}w_k", self.s.get("kdim", width), shared, gain)
            self._linear(f"{prefix}w_v", self.s.get("vdim", width), shared)
        self._linear(f"{prefix}w_o", width, width)

    def _stack(self, prefix: str, *, cross: bool) -> None:
        hidden = self.s["dim_feedforward"]
        for number in range(self.s["num_layers"]):
            layer = "" if self.kind in SINGLE_LAYERS else f"{prefix}layers.{number}."
            for name in ["self_attn.", "cross_attn."][: 1 + cross]:
                self._attention(layer + name)
            for name in ["linear1", "gate"][: 1 + (self.kind == "llama")]:
                self._linear(layer + name, self.width, hidden)
            self._linear(f"{layer}linear2", hidden, self.width)
            for name in ["norm1", "norm2", "norm3"][: 2 + cross]:
                self._norm(layer + name)
        if self.kind in ("transformer", *LANGUAGE_MODELS):  # as in torch, a bare stack has no final norm
            self._norm(f"{prefix}norm")

    def model(self) -> None:
        if self.kind == "mha":
            return self._attention("")
        if self.kind == "transformer":
            self._stack("encoder.", cross=False)
        self._stack("decoder." * (self.kind == "transformer"), cross=self.kind in DECODERS)
        if self.kind in LANGUAGE_MODELS:
            self._parameter("embed.weight", self._normal(self._size, self.s["vocab_size"], self.width))
        if self.kind == "gpt2":
            rows = self.s["query_len"] + self.s.get("position_offset", 0) + 3
            self._parameter("positions.weight", self._normal(self._size / 2, rows, self.width))
        if self.kind == "llama":
            self._linear("lm_head", self.width, self.s["vocab_size"])
        return None

    def _sequence(self, name: str, values: Array) -> None:
        """[B, L, ...] in the example's batch order."""
        self.arrays[name] = (
            values[0] if not self.s["batch"] else values if self.s["batch_first"] else values.swapaxes(0, 1)
        )

    def data(self) -> None:
        queries, keys = self.s["query_len"], self.s["key_len"]
        if self.kind in LANGUAGE_MODELS:
            self._sequence("input_ids", self._rng.integers(self.s["vocab_size"], size=(self._samples, queries)))
            inputs = {}
        elif self.kind == "mha" and not self.s.get("self_attention"):
            inputs = {"q": (queries, self.width), "k": (keys, self.s["kdim"]), "v": (keys, self.s["vdim"])}
        elif self.kind in DECODERS:
            inputs = {"tgt": (queries, self.width), "src" if self.kind == "transformer" else "mem": (keys, self.width)}
        else:
            inputs = {"x": (queries, self.width)}
        for name, shape in inputs.items():
            self._sequence(name, self._normal(self._size, self._samples, *shape))
        if self.kind in DECODERS:
            padded = self._masks("tgt_mask", "tgt_key_padding_mask", queries, queries)
            self._masks("memory_mask", "memory_key_padding_mask", queries, keys)
        else:
            padded = self._masks("attn_mask", "key_padding_mask", queries, keys)
        if self.s["gradients"]:
            upstream = self._normal(1, self._samples, queries, self.width)
            if "q" not in inputs:  # padded queries have no single right answer
                upstream[padded] = 0
            self._sequence("grad.y", upstream)
        if self.kind == "transformer":
            self._masks("src_mask", "src_key_padding_mask", keys, keys)
            if "src_key_padding_mask" in self.arrays:
                self.arrays["memory_key_padding_mask"] = self.arrays["src_key_padding_mask"]

    def _masks(self, pairs_name: str, padding_name: str, queries: int, keys: int) -> Array:
        """Gives the padded keys, [B, S]. No mask hides the first key or a whole window, so each query sees one."""
        padded = np.zeros((self._samples, keys), bool)
        window = self.s.get("sliding_window", 0)
        if (style := self.s["attn_mask"]) != "none":
            hidden = self._rng.random((queries, keys)) < 0.3
            hidden[:, 0] = False
            hidden &= not window
            self.arrays[pairs_name] = self._mask(style, hidden, self._normal(1.5, queries, keys))
        if (style := self.s["key_padding_mask"]) != "none":
            shortest = max(1, keys - window + 1) if window else 1
            lengths = self._rng.permutation(np.arange(shortest, keys + 1))
            lengths = np.resize(np.roll(lengths, int(lengths[0] == keys)), self._samples)  # the first sample is padded
            padded = np.arange(keys) >= lengths[:, None]
            hidden = padded if self.s["batch"] else padded[0]
            if self.kind in LANGUAGE_MODELS:
                self.arrays["attention_mask"] = (~hidden).astype(np.int64)
            else:
                self.arrays[padding_name] = self._mask(style, hidden, np.zeros(hidden.shape))
        return padded

    def _mask(self, style: str, hidden: Array, bias: Array) -> Array:
        if style == "additive":  # a lone 1.0 would be taken for a boolean mask
            return np.where(hidden, -np.inf, np.where(abs(bias - 1) < 0.01, 0.9, bias))
        return ~hidden if self.s.get("mask_true") == "attend" else hidden
