"""Seeded examples for the accuracy benchmarks: a sweep's shapes, with more sorts of values than a sweep uses."""

import itertools

import numpy as np

from torch_parity.cases.precision import round_to
from torch_parity.sweeps.drawing import draws
from torch_parity.sweeps.space import make_space
from torch_parity.sweeps.values import Example, make_arrays

PRECISIONS = ("float32", "float16", "bfloat16")
INPUTS = ("q", "k", "v", "x", "src", "tgt", "mem")
FEATURES = ("is_causal", "norm_first", "activation", "attn_mask", "key_padding_mask")


def _changed(regime, name, array, rng):
    is_matrix = name.endswith(".weight") and array.ndim == 2
    if regime == "std 0.02" and is_matrix:
        return rng.normal(0, 0.02, array.shape)
    if regime == "constant weights" and is_matrix:
        return np.full(array.shape, 0.7 / array.shape[1])
    if regime == "offset inputs" and name in INPUTS:
        return array + 5
    if regime == "outliers" and name in INPUTS:
        return array * np.where(rng.random(array.shape) < 0.02, 30, 1)
    if regime == "repeated tokens" and name in INPUTS:
        return np.broadcast_to(array[..., :1, :], array.shape)
    return array


REGIMES = ("as in a sweep",) * 5 + ("std 0.02", "constant weights", "offset inputs", "outliers", "repeated tokens")


def regime_of(seed):
    return REGIMES[seed % len(REGIMES)]


def with_values(settings, seed):
    rng, regime = np.random.default_rng(seed), regime_of(seed)
    settings = settings | {"seed": seed} | ({} if regime == REGIMES[0] else {"values": "normal"})
    arrays = make_arrays(settings)
    for name, array in arrays.items():
        if array.dtype.kind == "f":
            arrays[name] = round_to(
                np.array(_changed(regime, name, array, rng), np.float32, order="C"), settings["precision"]
            )
    return Example(settings, arrays)


def examples(count, seed, **fixed):
    """Without the first, which is always the smallest shape."""
    space = make_space({"gradients": False} | fixed, [key for key in FEATURES if key not in fixed], "the benchmark")
    for choice, values_seed in itertools.islice(draws(space, seed), 1, count + 1):
        yield with_values(space.settings(choice), values_seed)
