"""Finds the sums whose roundings do not cancel.

The roundings of a sum of n ordinary terms are independent, so its error grows as sqrt(n). Equal terms all round the
same way, and terms far below the running sum are lost altogether; the error then grows as n. We call that drift.
Whether a sum drifts depends on its own terms, so each is measured by adding them up one by one.
"""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ..formats.precision import numpy_type

# One sum can be exact by luck, as a sum of ones is, while the user's sum of the same terms, scaled otherwise, is not.
# So the terms are summed at several scales, spread over one power of two.
SCALES = 2.0 ** ((np.arange(8) + 0.618) / 8) / 2
# The largest error of a sum of equal terms is a little over twice its RMS error.
MARGIN = 2.5
CHUNK_ELEMENTS = 2**18  # with all its scales, a chunk stays in the cache

Drift = Tensor | None  # a relative error for each sum, or None if no sum drifts


def measure_drift(terms: Tensor, accumulator: str, expected: float) -> Drift:
    """For each sum along the last axis, its error relative to its terms' total size; 0 if that is within `expected`."""
    rows = terms.detach().numpy().reshape(-1, terms.shape[-1])
    per_chunk = max(1, CHUNK_ELEMENTS // rows.shape[1])
    errors = [_errors(rows[start : start + per_chunk], accumulator) for start in range(0, len(rows), per_chunk)]
    drift = np.nan_to_num(np.concatenate(errors) * MARGIN, posinf=1).astype(rows.dtype)
    drift[drift <= expected] = 0
    return torch.from_numpy(drift).reshape(*terms.shape[:-1], 1) if drift.any() else None


def _errors(rows: np.ndarray, accumulator: str) -> np.ndarray:
    size = np.abs(rows).sum(-1)
    columns = np.ascontiguousarray(rows.T) / size  # so that no sum overflows or underflows a narrow type
    scaled = columns[:, None] * (SCALES * len(columns) ** 0.5).astype(rows.dtype)[:, None]  # [terms, scales, rows]
    # Along any axis but the last, NumPy adds one term after the other.
    sequential = np.add.reduce(scaled.astype(numpy_type(accumulator), copy=False))
    exact = np.add.reduce(scaled, dtype=np.longdouble if accumulator == "float64" else np.float64)
    errors = (sequential.astype(exact.dtype) - exact) / (SCALES * len(columns) ** 0.5)[:, None]
    rms: np.ndarray = np.sqrt(np.square(errors).mean(0))
    return rms


class DriftLog:
    """The drift of a model's sums, in the order in which a run meets them.

    It is measured once, in a run without noise, since noise would make equal terms differ. Later runs read it back.
    """

    def __init__(self) -> None:
        self.state: Literal["unmeasured", "measuring", "measured"] = "unmeasured"
        self._entries: list[Drift] = []
        self._place = 0

    @property
    def found_any(self) -> bool:
        return any(entry is not None for entry in self._entries)

    def rewind(self) -> None:
        self._place = 0

    def next(self, measure: Callable[[], Drift]) -> Drift:
        if self.state == "unmeasured":
            return None
        if self.state == "measuring":
            self._entries.append(measure())
        self._place += 1
        return self._entries[self._place - 1]
