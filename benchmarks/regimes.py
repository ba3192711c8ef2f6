"""Seeded examples for the accuracy benchmarks: a sweep's shapes, with more sorts of values than a sweep uses."""

import itertools

import numpy as np

from torch_parity.formats.precision import round_to
from torch_parity.sweeps.drawing import plain_draws
from torch_parity.sweeps.example import Example, make_arrays
from torch_parity.sweeps.kind_space import make_space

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
    for choice, values_seed in itertools.islice(plain_draws(space, seed), 1, count + 1):
        yield with_values(space.settings(choice), values_seed)


def _long(kind, rng):
    sizes = {"batch": 1, "num_heads": rng.choice([1, 2]), "head_dim": rng.choice([16, 32]), "dim_feedforward": 64}
    if kind == "encoder_layer":
        return sizes | {"query_len": rng.choice([512, 1024, 2048])}
    return sizes | {"query_len": rng.integers(1, 65), "key_len": rng.choice([1024, 2048, 4096, 8192, 8192])}


def _wide(kind, rng):
    heads = rng.choice([8, 8, 16, 16, 32, 64])
    lengths = {"query_len": rng.integers(2, 9), "key_len": rng.integers(2, 9)}
    return {"batch": 2, "num_heads": heads, "head_dim": 64, "dim_feedforward": 64 * min(2 * heads, 64), **lengths}


def _middling(kind, rng):
    heads = rng.choice([1, 2, 4, 8])
    lengths = {"query_len": rng.integers(8, 41), "key_len": rng.integers(8, 41)}
    return {"batch": 3, "num_heads": heads, "head_dim": 64, "dim_feedforward": 128 * heads, **lengths}


def _zero_padding(arrays, rng):
    masks = {"tgt": "tgt_key_padding_mask", "mem": "memory_key_padding_mask"}
    for name in arrays.keys() & set(INPUTS) - {"q"}:
        arrays[name] = arrays[name] * (arrays[masks.get(name, "key_padding_mask")] == 0)[..., None]


def _outlier_channel(arrays, rng):
    """As in trained language models: one channel is huge in every token, and the weights that read it are small."""
    channel, size = rng.integers(64), rng.choice([30, 100, 1000])
    for name, array in arrays.items():
        if name in INPUTS:
            array[..., channel] += size
        elif name.endswith(("w_q.weight", "w_k.weight", "w_v.weight")):
            array[:, channel] /= size


# The sizes of each group, its fixed features, and a change to its arrays.
EXTREMES = {
    "long sequences": (_long, {}, None),
    "wide layers": (_wide, {}, None),
    "zero padding": (_middling, {"key_padding_mask": "bool"}, _zero_padding),
    "outlier channels": (_middling, {}, _outlier_channel),
}


def extreme_examples(group, count, seed, **fixed):
    """The first two groups have the harder values of `examples` too."""
    rng, (sizes, features, change) = np.random.default_rng(seed), EXTREMES[group]
    for _ in range(count):
        given = {key: int(size) for key, size in sizes(fixed["kind"], rng).items()} | features | fixed
        space = make_space({"gradients": False} | given, [key for key in FEATURES if key not in given], "the benchmark")
        settings = space.settings(space.draw(lambda options: options[rng.integers(len(options))]))
        values_seed = int(rng.integers(2**31))
        if change is None:
            yield with_values(settings, values_seed)
            continue
        settings |= {"seed": values_seed, "values": "normal"}
        arrays = make_arrays(settings)
        change(arrays, rng)
        yield Example(
            settings,
            {name: round_to(a, fixed["precision"]) if a.dtype.kind == "f" else a for name, a in arrays.items()},
        )
