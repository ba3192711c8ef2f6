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


def usual_channel_ratios(sizes: Array, token_sizes: Array) -> Array:
    """For each channel, how many times its token's size it has in the median token of its sequence."""
    ratios = np.divide(sizes, token_sizes, out=np.zeros_like(sizes), where=token_sizes > 0)
    middle = (sizes.shape[-2] - 1) // 2
    medians: Array = np.partition(ratios, middle, -2)[..., middle, None, :]
    return medians
