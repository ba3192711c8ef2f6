"""The arrays of one example of a sweep of the attention operator. Their values make each feature matter."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...formats.precision import Array
from ..drawing import BIAS_SPREAD, HIDDEN_SHARE, Drawing
from .layouts import Layout
from .slots import K, Q, V, Y

# Scores this far from zero overflow or underflow exp in float32. The second is beyond the usual stand-in for -inf.
FAR, VERY_FAR = 128, 16_384
PAGE_SIZES = (1, 4, 8, 16)
EMPTY_SHARE = 0.2  # of the rows of a mask, which hide every key


class AttentionDrawing(Drawing):
    """Draws each sequence as one sample of [B, H, L, D], and then lays them out as the example asks."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._queries, self._keys = settings["query_len"], settings["key_len"]
        self._sizes = {**settings, "batch": self.samples}
        self._scale = settings.get("scale") or settings["head_dim"] ** -0.5
        self._spread = self.spread_of_scores()

    def draw(self) -> dict[str, Array]:
        settings = self.settings
        q, k, v = (self.normal(1, *slot.shape(self._sizes)) for slot in (Q, K, V))
        q *= self._spread / (self._scale * math.sqrt(settings["head_dim"]))
        query_counts = self._lengths(self._queries, 1) if settings["cu_seqlens_q"] else None
        key_counts = np.full(self.samples, self._keys)
        if settings["key_lengths"] or settings["cu_seqlens_q"]:
            key_counts = self._lengths(self._keys, 0 if settings["key_lengths"] else 1)
        if settings["values"] == "peaked":
            q = self._aimed_at_single_keys(k, key_counts) + q / 4
        elif settings["values"] == "offset":
            self._offset_rows(q, k)

        self._add_keys(k, v, key_counts)
        self._add_rows("q", q, settings["head_layout"], query_counts)
        if query_counts is not None:
            self.arrays["cu_seqlens_q"] = _boundaries(query_counts)
        if settings["attn_mask"] != "none":
            self._add_mask()
        if settings["alibi_slopes"]:
            self.arrays["alibi_slopes"] = self.slopes()
        if settings["sinks"]:
            self.arrays["sinks"] = self.sinks(self._spread)
        if settings["gradients"]:
            layout = settings.get("output_layout") or settings["head_layout"]
            self._add_rows("grad.y", self.normal(1, *Y.shape(self._sizes)), layout, query_counts)
        return self.arrays

    def _lengths(self, longest: int, shortest: int) -> Array:
        """One sequence is whole, so that the example has the sizes that it states."""
        lengths = self.rng.integers(shortest, longest + 1, self.samples)
        if self.samples > 1:
            lengths[self.rng.integers(self.samples)] = shortest
        lengths[0] = longest
        return lengths

    def _aimed_at_single_keys(self, k: Array, key_counts: Array) -> Array:
        """Queries that each depend on one key: at either end or at a tile's edge, where keys get lost."""
        heads = self.settings["num_heads"]
        chosen = self.telling_keys(self.samples, heads, self._queries)[..., None]
        chosen %= np.maximum(key_counts, 1)[:, None, None, None]
        keys = np.take_along_axis(np.repeat(k, heads // k.shape[1], 1), chosen, 2)
        score = math.log(self._keys) + 1  # which gives that key about half of the attention
        aimed: Array = keys * score / (self._scale * (np.square(keys).sum(-1, keepdims=True) + 1))
        return aimed

    def _offset_rows(self, q: Array, k: Array) -> None:
        """Moves all scores of a row by the same large amount, which softmax must not notice."""
        offsets = [-FAR, -FAR, FAR, 0]
        if self.settings["precision"] in ("float32", "float64"):
            offsets.append(-VERY_FAR)
        k[..., 0] = 8
        q[..., 0] = self.rng.choice(offsets, q.shape[:-1]) / (8 * self._scale)

    def _add_rows(self, name: str, values: Array, letters: str, counts: Array | None) -> None:
        """With `counts`, the first rows of each sample are packed into one."""
        if counts is not None:
            values = np.concatenate([sample[:, :count] for sample, count in zip(values, counts, strict=True)], 1)[None]
        layout = Layout(letters)
        self.arrays[name] = np.empty(layout.shape(values.shape), np.float32)
        layout.view(self.arrays[name], values.shape[1])[...] = values

    def _add_keys(self, k: Array, v: Array, counts: Array) -> None:
        letters, is_packed = self.settings["head_layout"], self.settings["cu_seqlens_q"]
        if self.settings["key_lengths"]:
            self.arrays["key_lengths"] = counts.astype(np.int32)
        if self.settings["block_table"]:
            self._add_pages(k, v, Layout(letters).of_pages.letters)
            return
        if is_packed and self.settings["key_lengths"]:  # each sequence has more room than it uses
            counts = np.full(self.samples, self._keys)
        for name, values in ("k", k), ("v", v):
            self._add_rows(name, values, letters, counts if is_packed else None)
        if is_packed:
            self.arrays["cu_seqlens_k"] = _boundaries(counts)

    def _add_pages(self, k: Array, v: Array, letters: str) -> None:
        """In a shuffled order, with one page that no sequence uses."""
        size = int(self.rng.choice(PAGE_SIZES))
        pages = math.ceil(self._keys / size)
        table = self.rng.permutation(self.samples * pages + 1)[:-1].reshape(self.samples, pages)
        for name, values in ("k", k), ("v", v):
            cache = self.normal(1, table.size + 1, values.shape[1], size, values.shape[3])
            for key in range(self._keys):
                cache[table[:, key // size], :, key % size] = values[:, :, key]
            self._add_rows(name, cache, letters, None)
        self.arrays["block_table"] = table.astype(np.int32)

    def _add_mask(self) -> None:
        hidden = self.rng.random((self._queries, self._keys)) < HIDDEN_SHARE
        hidden[self.rng.random(self._queries) < EMPTY_SHARE] = True
        # The query that stands in the corner of the causal mask sees a key, whatever else hides some.
        corner = -1 if self.settings["causal_align"] == "bottom_right" else 0
        hidden[corner, corner] = False
        bias = self.normal(BIAS_SPREAD, self._queries, self._keys)
        true_attends = self.settings.get("mask_true") != "ignore"
        self.arrays["attn_mask"] = self.mask(self.settings["attn_mask"], hidden, bias, true_attends)


def _boundaries(counts: Array) -> Array:
    return np.cumsum([0, *counts], dtype=np.int32)
