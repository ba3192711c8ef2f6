"""Evidence that an implementation rounds to int8."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from ..models.model import Case
from ..numerics import steps
from ..numerics.int8 import LARGEST, through_int8
from ..numerics.run import Step
from .causes.entry import Variant, wrapping
from .causes.rounding import PRECISION
from .probe import Probe

BLOCKS: tuple[int | str, ...] = (32, 256, "token", "tensor", 64, 128, 16)
# The same rounding, done again, lines up with the error at least this well, and this many times better than chance.
LEAST_ALIGNMENT, CHANCE_MARGIN = 0.25, 6
GRID_BLOCK, GRID_ROWS = 16, 64  # the fewest values that share a scale in any GGUF type; and the rows looked at


def block_words(block: int | str) -> str:
    return f"in blocks of {block}" if isinstance(block, int) else f"with one scale for each {block}"


def _replay(key: str, block: int | str) -> Variant:
    def linear(step: Step, x: Tensor, *rest: Any) -> Any:
        return step(through_int8(x, block), *rest)

    def cached(step: Step, x: Tensor, heads: int) -> Any:
        return step(steps.split_heads(through_int8(steps.merge_heads(x), block), x.shape[-3]), heads)

    return wrapping("", steps.linear, linear) if key == "int8_inputs" else wrapping("", steps.share_heads, cached)


def replayed_int8(probe: Probe) -> dict[str, Any]:
    """The setting whose very roundings the error shows, if one does."""
    settings = probe.case.settings
    keys = [key for key in ("int8_inputs", "int8_cache") if not getattr(settings, key)]
    if not probe.case.model.has_projections:
        keys = [key for key in keys if key == "int8_cache"]
    found = {(key, block): probe.trial((PRECISION, _replay(key, block))).alignment for key in keys for block in BLOCKS}
    best = max(found, key=lambda one: round(found[one], 3), default=None)
    is_shown = best is not None and found[best] > max(LEAST_ALIGNMENT, CHANCE_MARGIN / math.sqrt(probe.spread))
    return {best[0]: best[1]} if best and is_shown else {}


def has_quantised_weights(case: Case) -> bool:
    """Whether its last matrix lies on a grid, block by block, as dequantised weights do."""
    names = [name for name, one in case.weights.parameters.items() if len(one.shape) == 2 and one.shape[1] % 32 == 0]
    if not names:
        return False
    blocks = case.weights.read(names[-1])[:GRID_ROWS].astype(np.float64).reshape(-1, GRID_BLOCK)
    gaps = np.diff(np.sort(blocks, 1), axis=1)
    counts = gaps / np.where(gaps > 0, gaps, np.inf).min(1, keepdims=True)
    on_grid = (np.abs(counts - counts.round()) < 0.02).all(1) & (counts.sum(1) <= 2 * LARGEST + 1) & counts.any(1)
    return bool(on_grid.mean() > 0.4)
