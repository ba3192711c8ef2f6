"""Patches that add the noise of rounding activations to int8, as quantised engines do."""

import math
from typing import Any

from torch import Tensor

from ..models.weights import Weights
from ..numerics import steps
from ..numerics.int8 import int8_step
from ..numerics.run import Patch, Step
from ..settings.keys import BY_MATRIX, Settings
from .rounding import Rounding

# A rounding to steps has an RMS of step / sqrt(12). That is the real error, while the verdict's limits expect an upper
# estimate, as the other terms are: with no margin, correct llama.cpp runs score up to 0.92.
MARGIN = 1.5
ERROR = MARGIN / math.sqrt(12)


class Int8Noise:
    def __init__(self, rounding: Rounding, settings: Settings, weights: Weights) -> None:
        self._rounding, self._settings, self._weights = rounding, settings, weights
        self._block_of_matrix = 0  # of the one that was looked up last

    def patches(self) -> list[Patch]:
        """They go around those of the other roundings."""
        patches = []
        if self._settings.int8_inputs:
            patches += [Patch(steps.parameter, self._parameter), Patch(steps.linear, self._linear)]
        if self._settings.int8_cache:
            patches += [Patch(steps.share_heads, self._cached), Patch(steps.score, self._score)]
        return patches

    def _rounded(self, x: Tensor, block: int | str) -> Tensor:
        return self._rounding.moved(x, int8_step(x.detach(), block), ERROR) if block else x

    def _parameter(self, step: Step, lookup: Step, name: str) -> Any:
        if name in self._weights and len(self._weights.shape(name)) > 1:
            self._block_of_matrix = self._weights.parameters[name].stored.int8_block
        return step(lookup, name)

    def _linear(self, step: Step, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        block = self._settings.int8_inputs
        return step(self._rounded(x, self._block_of_matrix if block == BY_MATRIX else block), weight, bias)

    def _cached(self, step: Step, x: Tensor, heads: int) -> Any:
        """A cache holds each token's heads side by side."""
        return step(
            steps.split_heads(self._rounded(steps.merge_heads(x), self._settings.int8_cache), x.shape[-3]), heads
        )

    def _score(self, step: Step, q: Tensor, k: Tensor, scale: float) -> Any:
        """For a product with int8 keys, the queries are rounded too."""
        return step(self._rounded(q, self._settings.int8_cache), k, scale)
