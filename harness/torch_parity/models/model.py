"""A case in canonical form: batched, batch-first, with torch's weight layout."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from ..formats.precision import Array
from ..formats.stored import Shape, Stored
from ..naming.structure import Stack
from ..numerics.masks import Mask
from ..settings.keys import Settings, Stated
from .transformer.rows import Rows
from .weights import View, Weights

SMALL_WORK = 5e6
Role = Literal["tokens", "attention", "input gradient", "weight gradient"]


class Output(NamedTuple):
    """One array that the user's code computed, and how to find its counterpart among the reference's values."""

    name: str
    role: Role
    keys: tuple[str, ...]  # several for the gradient of a packed projection
    shape: Shape  # the shape that it must be exported in
    view: View  # from that shape to the canonical one
    stored: Stored | None = None
    values: Array | None = None  # canonical; None if it is absent or has the wrong shape
    averaged: bool = False  # over the heads
    first_row: int = 0  # above 0 for the last steps of a decoding

    @property
    def is_gradient(self) -> bool:
        return self.role.endswith("gradient")

    @property
    def is_final(self) -> bool:
        return self.name in ("y", "logits")

    def select(self, computed: Mapping[str, Array]) -> Array:
        """The counterpart. Noisy runs have one more axis in front."""
        values = computed[self.keys[0]] if len(self.keys) == 1 else np.concatenate([computed[key] for key in self.keys])
        if self.averaged:
            values = values.mean(-3)
        return values[..., self.first_row :, :] if self.first_row else values

    def spread(self, rows: Array) -> Array:
        """[B, L] in a shape that broadcasts to the canonical values."""
        own = rows[:, self.first_row :, None]
        return own[:, None] if self.role == "attention" and not self.averaged else own

    def as_exported(self, canonical: Array) -> Array:
        exported = np.empty(self.shape, canonical.dtype)
        self.view(exported)[...] = canonical
        return exported


class Dimensions(NamedTuple):
    batch: int  # 1 if unbatched
    queries: int
    keys: int
    width: int
    heads: int
    head_dim: int
    batched: bool


@dataclass(frozen=True)
class Case:
    settings: Settings
    stated: Stated  # where the settings that are not defaults come from
    dims: Dimensions
    weights: Weights
    stack: Stack  # empty for mha; a transformer's decoder
    encoder: Stack  # a transformer's
    inputs: Mapping[str, Array]  # the queries' side first
    masks: Mapping[str, Mask]
    positions: Array | None  # [B or 1, S]
    adds_positions: bool  # learned ones, to the input
    rows: Rows
    obeys_mask_true: bool  # an attention_mask does not
    outputs: tuple[Output, ...]
    upstream: tuple[str, Array] | None  # "y" or "logits", and its gradient
    torch_has_module: bool
    either_dense_order: bool  # neither names nor shapes say which layer of the feed-forward network comes first

    @property
    def layers(self) -> int:
        return len(self.stack.layers) + len(self.encoder.layers)

    @property
    def attention_prefixes(self) -> list[str]:
        if self.settings.kind == "mha":
            return [""]
        names = ["self_attn.", "cross_attn."] if "cross_attn" in self.masks else ["self_attn."]
        in_encoder = [f"{layer.prefix}self_attn." for layer in self.encoder.layers]
        return in_encoder + [layer.prefix + name for layer in self.stack.layers for name in names]

    @property
    def kv_heads(self) -> int:
        return self.weights.shape(self.attention_prefixes[0] + "w_k.weight")[0] // self.dims.head_dim

    @property
    def work(self) -> float:
        """A rough cost of one run, in nanoseconds. It bounds searches without a clock, so results can be repeated."""
        dims = self.dims
        rows, keys = dims.batch * dims.queries, max(dims.queries, dims.keys)
        per_attention = 150e3 + rows * keys * dims.heads * (3 + dims.head_dim / 20) + rows * dims.width * 10
        share = max(self.layers, 1) / self.weights.layers
        forward = len(self.attention_prefixes) * per_attention + self.weights.size * share * (0.2 + rows / 60)
        return forward * (3 if self.wants_gradients else 1)

    @property
    def is_small(self) -> bool:
        return self.work < SMALL_WORK

    @property
    def wants_gradients(self) -> bool:
        return any(output.is_gradient for output in self.outputs)

    def with_outputs(self, outputs: Iterable[Output]) -> "Case":
        return replace(self, outputs=tuple(outputs))

    def compared(self, output: Output) -> Array | None:
        """Which of an output's elements are compared, in a shape that broadcasts to it. None for all."""
        if output.is_gradient or not self.rows.left_out.any():
            return None
        return output.spread(~self.rows.left_out)

    def must_be_finite(self, output: Output) -> Array:
        return output.spread(~self.rows.may_be_nan)
