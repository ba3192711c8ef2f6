"""The size of a token's values, measured so that a few large channels cannot move it."""

import numpy as np

from ..formats.precision import Array

# Normal values almost never exceed this many times their median size: that is 5.4 standard deviations.
OUTLIER = 8


def token_rms(values: Array) -> Array:
    rms: Array = np.sqrt(np.square(values).sum(-1, keepdims=True) / values.shape[-1])
    return rms


def outlier_limit(sizes: Array) -> Array:
    """For each token, the size above which a channel is an outlier."""
    middle = sizes.shape[-1] // 2
    limit: Array = OUTLIER * np.partition(sizes, middle, -1)[..., middle, None]
    return limit


def ordinary_rms(sizes: Array) -> Array:
    """Each token's RMS, with its outliers cut down to the limit."""
    return token_rms(np.minimum(sizes, outlier_limit(sizes)))
