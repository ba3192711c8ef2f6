"""What the sweeps of all models draw alike."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..formats.precision import Array

# Gains of the queries and of the keys. Their square is the spread of the scores: enough for each key to get its own
# weight, or for exp to overflow in float32.
SHARP, OVERFLOWING = 1.4, 9.0
HIDDEN_SHARE = 0.3  # of the entries of a random mask
BIAS_SPREAD = 1.5  # of the finite entries of an additive one


class Drawing:
    """The arrays of one example, as they are drawn."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings
        self.arrays: dict[str, Array] = {}
        self.rng = np.random.default_rng(settings["seed"])
        self.samples = max(1, settings["batch"])

    def normal(self, scale: float, *shape: int) -> Array:
        return self.rng.standard_normal(shape, np.float32) * scale

    def spread_of_scores(self) -> float:
        """A cap shows only on scores of about its own size."""
        usual = OVERFLOWING**2 if self.settings["values"] == "large" else SHARP**2
        return max(usual, 0.7 * float(self.settings.get("softcap", 0)))

    def telling_keys(self, *shape: int) -> Array:
        """Where keys get lost: at either end, and at the edges of tiles. The last is -1."""
        keys = self.settings["key_len"]
        tiles = [2**power for power in range(3, max(4, keys.bit_length()))]
        edges = [start + side for tile in tiles for start in (tile, (keys - 1) // tile * tile) for side in (-1, 0)]
        places = [0] * (len(edges) // 3) + [-1] * len(edges) + edges + [*self.rng.integers(keys, size=2)]
        chosen: Array = self.rng.choice(places, shape)
        chosen[..., 0, -1] = -1  # the last query sees the last key, if any does
        return chosen

    def slopes(self) -> Array:
        """Falling from head to head, as ALiBi's do, but steep enough to matter in every head of a short sequence."""
        heads = self.settings["num_heads"]
        slopes: Array = 0.5 ** (1 + 3 * np.arange(heads) / heads)
        return slopes

    def sinks(self, spread: float) -> Array:
        """Near the logarithm of a row's sum, so that a sink takes a good share of the attention."""
        keys = self.settings["key_len"]
        highest = min(spread * math.sqrt(2 * math.log(keys)), self.settings.get("softcap") or math.inf)
        return self.normal(1, self.settings["num_heads"]) + float(highest)

    def mask(self, style: str, hidden: Array, bias: Array, true_attends: bool) -> Array:
        if style == "additive":  # a lone 1.0 would be taken for a boolean mask
            return np.where(hidden, -np.inf, np.where(abs(bias - 1) < 0.01, 0.9, bias))
        return ~hidden if true_attends else hidden
