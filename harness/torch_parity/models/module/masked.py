"""Outputs in which a mask has put a constant, such as -1e9 or -inf, beside the values that were computed."""

import numpy as np
import torch

from ...formats.precision import Array, storage_type
from ...numerics.steps import LOWEST_SCORE
from ..outputs import Output

# Up to this many masks may have been added to one element.
MOST_MASKS = 4
# Values of one population leave no empty range this wide below their largest ones.
GAP = 10
# Fewer masked elements in a row are outliers, which its size already leaves out.
FEWEST_OF_ROW = 1 / 8


def lowest_value(precision: str) -> float:
    """This and any lower value, -inf too, all say "hidden"."""
    return max(LOWEST_SCORE, torch.finfo(getattr(torch, storage_type(precision))).min)


def with_masked_elements(output: Output, exact: Array, precision: str) -> Output:
    """The noise of a row is measured by its other elements, and all ways of saying "hidden" count as the same."""
    low, high = float(exact.min()), float(exact.max())
    if low <= (lowest := lowest_value(precision)):
        values = None if output.values is None else np.maximum(output.values.astype(np.float64), lowest)
        return output._replace(values=values, masked=exact <= lowest, holds_lowest=True)
    largest = max(low, high, key=abs)
    masked = exact <= largest / MOST_MASKS if largest < 0 else exact >= largest / MOST_MASKS
    masked &= np.count_nonzero(masked, -1, keepdims=True) >= FEWEST_OF_ROW * exact.shape[-1]
    if not masked.any():
        return output
    others = np.abs(exact[~masked]).max(initial=0)
    return output._replace(masked=masked) if 0 < GAP * others < np.abs(exact[masked]).min() else output
