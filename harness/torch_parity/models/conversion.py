"""Holds a GGUF to the model that it was converted from: each setting, and each tensor."""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..errors import require
from ..formats.gguf.model import GgufModel, Weight, permuted
from ..formats.precision import FORMATS, Array
from ..formats.stored import Stored
from ..progress import track
from ..results.text import counted
from ..settings.stated import Stated
from .config_json import CONFIG, MODEL
from .model import MOST_HEADS

ROWS_AT_ONCE = 2**21  # elements
MOST_LISTED = 4
BLOCK_STEPS = 2  # a single block may be further off than its whole row
SMALLEST_KEPT = 1e-3  # below this, a block's float16 scale may be zero
FREE_FACTOR = 0.03  # MXFP4 cuts its largest values off, which shrinks a tensor by about 0.02
# What a rotary setting is, if a config does not state it.
_ROTARY_DEFAULTS = {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": True, "partial_rotary_factor": 1.0}
# Where a GGUF need not say what its source says: llama.cpp has no window for a Llama, and may store a tied table twice.
_NOT_COMPARED = ("tie_word_embeddings", "max_position_embeddings", "model_type", "architectures", "pad_token_id")


class BadConversion(Exception):
    """It fails the case. The message says what differs."""


def check_conversion(model: GgufModel, own: Stated, source: Stated, weights: Mapping[str, Stored]) -> None:
    """`own` and `source` are what the two configs state. `weights` are the source's."""
    faults = list(_setting_faults(own, source, has_weights=bool(weights))) if source else []
    for name in sorted(weights.keys() - model.weights.keys()):
        table = weights.get("model.embed_tokens.weight")
        if name != "lm_head.weight" or table is None or not np.array_equal(table.read(), weights[name].read()):
            faults.append(f"It lacks {weights[name].origin}.")
    for name, weight in track(model.weights.items(), "comparing with the source") if weights else ():
        original = weights.get(name) or (weights.get("model.embed_tokens.weight") if name == "lm_head.weight" else None)
        if original is None:
            faults.append(f"Its {weight.tensor.stored.origin.key} is not in the source.")
        elif how := _difference(weight, original, weights):
            faults.append(f"Its {weight.tensor.stored.origin.key} ({weight.tensor.type}) {how}.")
    if faults:
        more = f" And {counted(len(faults) - MOST_LISTED, 'more difference')}." if faults[MOST_LISTED:] else ""
        raise BadConversion(
            f"{model.label} is no faithful conversion of the model beside it. {' '.join(faults[:MOST_LISTED])}{more} "
            "Fix the converter. To judge the engine on this file as it is, leave the source model out."
        )


def _setting_faults(own: Stated, source: Stated, *, has_weights: bool) -> Iterator[str]:
    if MODEL in own and MODEL in source:
        ours, theirs = (
            {key: one.value for key, one in side.items() if key not in (MODEL, CONFIG)} for side in (own, source)
        )
        keys = [key for key in ours.keys() & theirs.keys() if key != "sliding_window"]
    else:
        ours, theirs = _complete(own), _complete(source)
        keys = [key for key in own[CONFIG].value.values if key in theirs]
        if "sliding_window" in keys and "layer_types" in theirs:  # llama.cpp has its own rule for which layers slide
            keys.append("layer_types")
    if not has_weights and ours.get("tie_word_embeddings") and theirs.get("tie_word_embeddings") is False:
        yield f"It has no output.weight, but {source[CONFIG].source} has tie_word_embeddings = false."
    for key in sorted(set(keys) - set(_NOT_COMPARED)):
        if not _same(ours.get(key), theirs.get(key)):
            yield f"It has {key} = {ours.get(key, 'none')}, but {source[CONFIG].source} has {theirs.get(key, 'none')}."


def _complete(stated: Stated) -> dict[str, Any]:
    """With transformers' defaults, and its newest spelling of each key."""
    config = stated[CONFIG].value
    transformers = require(
        "transformers", f"{config.path} describes a model that transformers must run", "transformers"
    )
    if config.values.get("model_type") not in transformers.CONFIG_MAPPING:
        return dict(config.values)
    return dict(
        transformers.CONFIG_MAPPING[config.values["model_type"]].from_dict(copy.deepcopy(config.values)).to_dict()
    )


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        defaults = _ROTARY_DEFAULTS if "rope_type" in ours else {}
        theirs = defaults | {key: value for key, value in theirs.items() if value is not None}
        return all(_same(value, theirs.get(key)) for key, value in (defaults | ours).items())
    if isinstance(ours, float) and isinstance(theirs, int | float):
        return math.isclose(ours, theirs, rel_tol=1e-6)  # a GGUF holds float32
    return bool(ours == theirs)


def _wrong_rows(weight: Weight, values: Array, original: Array) -> Array:
    """Those that differ by more than the type of `weight` allows."""
    values, original = np.atleast_2d(values, original)
    pieces = min(len(values), values.size // ROWS_AT_ONCE + 1)
    pairs = zip(np.array_split(values, pieces), np.array_split(original, pieces), strict=True)
    return np.concatenate([_beyond_rounding(weight, *(x.astype(np.float32) for x in pair)) for pair in pairs])


def _beyond_rounding(weight: Weight, values: Array, original: Array) -> Array:
    tensor, error = weight.tensor, np.abs(values - original)
    if tensor.block == 1:  # to the nearest number, or cut off
        roundoff, smallest = FORMATS[tensor.stored.type]
        return ~np.asarray((error <= 2 * roundoff * np.maximum(np.abs(original) + weight.offset, smallest)).all(1))
    # With b bits, values lie a block's largest over 2^(b-1) apart. The RMS error of good quantisers is a third of that
    # step, and that of the worst two thirds. A row that is off by its own size is wrong in any type.
    blocks = len(original), -1, tensor.block
    largest, squares = np.abs(original).reshape(blocks).max(-1), np.square(error).reshape(blocks).mean(-1)
    steps, tiny = largest / 2 ** (int(tensor.bits) - 1), FORMATS["float16"].smallest_normal
    limit = np.sqrt(np.minimum(np.square(steps).mean(1), np.square(original).mean(1))) + tiny
    wrong = ~(np.sqrt(squares.mean(1)) <= limit) | (np.sqrt(squares) > BLOCK_STEPS * steps + tiny).any(1)
    # With two bits, zeros are within those limits. But every type keeps a block's largest value.
    wrong |= (~values.reshape(blocks).any(-1) & (largest > SMALLEST_KEPT)).any(1)
    return np.asarray(wrong | _is_scaled(values, original))


def _is_scaled(values: Array, original: Array) -> bool:
    """A factor of 1.2 is within a row's limit for four bits. Quantising itself shrinks by the square of its error."""
    energy = float(np.square(original).sum(dtype=np.float64))
    if energy < original.size * SMALLEST_KEPT**2:
        return False
    factor = float((values * original).sum(dtype=np.float64)) / energy
    left = float(np.square(values - factor * original).sum(dtype=np.float64)) / energy
    return abs(factor - 1) > FREE_FACTOR + 2 * left


def _difference(weight: Weight, source: Stored, others: Mapping[str, Stored]) -> str:
    """Nothing, or the end of a sentence about the GGUF's tensor."""
    if weight.stored.shape != source.shape:
        return f"has the shape {list(weight.stored.shape)}, but {source.origin} has {list(source.shape)}"
    values, original = weight.stored.read(), source.read()
    if not (wrong := _wrong_rows(weight, values, original)).any():
        return ""
    values, original = values.astype(np.float32), original.astype(np.float32)
    for words, changed in _usual_mistakes(weight, values, original, source, others):
        if not _wrong_rows(weight, values, changed).any():
            return words
    share = np.linalg.norm(values - original) / np.linalg.norm(original)
    rows = np.flatnonzero(wrong)
    where = f", in {len(rows)} of {len(wrong)} rows from row {rows[0]} on" if len(rows) < len(wrong) else ""
    return f"differs from {source.origin} by {share:.2g} of its size, which is more than its type explains{where}"


def _usual_mistakes(
    weight: Weight, values: Array, original: Array, source: Stored, others: Mapping[str, Stored]
) -> Iterator[tuple[str, Array]]:
    """Each with what it makes of the source's tensor, as read back."""
    if heads := weight.permuted_heads:
        yield (
            "lacks the permutation of each head's rows that llama.cpp's rotary positions need",
            permuted(original, heads, back=True),
        )
        yield "has each head's rows permuted twice", permuted(original, heads)
    for count in (
        range(1, len(original) // 2) if ("q_proj" in source.origin.key or "k_proj" in source.origin.key) else ()
    ):
        if len(original) % (2 * count) == 0 and count != heads and count <= MOST_HEADS:
            stored = permuted(original, count)
            yield (
                f"has its rows permuted as for {counted(count, 'head')} of a Llama, which is wrong here",
                (permuted(stored, heads, back=True) if heads else stored),
            )
    if original.ndim == 2:
        yield "is transposed", original.T.reshape(original.shape)
    else:
        yield "lacks the 1 that llama.cpp expects to be added to it", original - 1
        yield "has 1 added to it", original + 1
    factor = float((values * original).sum() / np.square(original).sum())
    yield f"is {factor:.3g} times what it should be", original * factor
    layer = source.origin.key.rsplit(".", 3)[0]
    for name, other in others.items():
        if other is not source and other.shape == source.shape and name.startswith(layer):
            yield f"holds the values of {name}", other.read()
