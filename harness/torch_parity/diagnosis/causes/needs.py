"""What cases must have for faults to show. An audit turns these into its reasons and remedies."""

from collections.abc import Iterator

import numpy as np

from ...formats.precision import Array
from ...models.model import Case
from ...numerics.masks import hidden
from .entry import Need


def _values(case: Case, part: str, leaf: str) -> Iterator[Array]:
    return (case.weights.read(name) for name in case.weights.parameters if part in name and name.endswith(leaf))


def mask_arrays(case: Case) -> list[Array]:
    return [part for mask in case.masks.values() for part in mask.arrays]


def has_finite_bias(part: Array) -> bool:
    return part.dtype != bool and bool(((part != 0) & ~hidden(part)).any())


def _most_keys(case: Case) -> int:
    return max(mask.keys for mask in case.masks.values())


def has_unused_slots(case: Case) -> bool:
    """Keys past a sample's length, which its queries could read."""
    mask = case.masks["self_attn"]
    return bool((mask.spans.key_count < mask.keys).any() and not mask.spans.first_key.any())


def _is_longer_than_window(case: Case) -> bool:
    mask = case.masks["self_attn"]
    return any(side is not None and side + 1 < _most_keys(case) for side in (mask.left, mask.right))


KEYS = Need(lambda case: _most_keys(case) > 1, "every case has one key, so scores cannot matter", "use several keys")
QUERIES = Need(lambda case: case.dims.queries > 1, "every case has one query", "use several queries")
HEADS = Need(lambda case: case.dims.heads > 1, "every case has one head", "use several heads")
HEAD_DIM = Need(lambda case: case.dims.head_dim > 1, "every head has one feature", "use a larger head size")
SAMPLES = Need(lambda case: case.dims.batch > 1, "every case has one sample", "add a case with a batch of two or more")
MORE_KEYS = Need(
    lambda case: any(mask.keys > mask.queries and not mask.causal for mask in case.masks.values()),
    "no case has more keys than queries",
    "add a cross-attention case with S > L",
)
RAGGED_KEYS = Need(
    lambda case: any(mask.keys % 8 for mask in case.masks.values()),
    "every key count is a multiple of 8",
    "use an odd number of keys",
)
MASK = Need(lambda case: bool(mask_arrays(case)), "no case has a mask", "add a case with a mask or with padding")
BOOLEAN_MASK = Need(
    lambda case: any(part.dtype == bool for part in mask_arrays(case)),
    "no case has a boolean mask",
    "add a case with one",
)
FINITE_MASK = Need(
    lambda case: any(map(has_finite_bias, mask_arrays(case))),
    "no case has an additive mask with finite values",
    "add a case with one, such as ALiBi's",
)
DIFFERING_MASKS = Need(
    lambda case: any((part != part[:1, :1]).any() for part in mask_arrays(case)),
    "no mask differs by sample or head",
    "pad the samples of a batch to different lengths",
)
CAUSAL = Need(lambda case: case.settings.is_causal, "no case is causal", "add a case with is_causal = true")
PRE_NORM = Need(lambda case: case.settings.norm_first, "no case is pre-norm", "add a case with norm_first = true")
BIASES = Need(
    lambda case: any(bias.any() for part in ("w_", "linear") for bias in _values(case, part, ".bias")),
    "all biases are zero",
    "fill the biases with random values",
)
NORM_WEIGHTS = Need(
    lambda case: any(np.any(weight != 1) for weight in _values(case, "norm", ".weight")),
    "all norm weights are 1",
    "fill each norm's weight and bias with its own random values",
)
GROUPS = Need(
    lambda case: 1 < case.dims.kv_heads < case.dims.heads,
    "no case has several groups of several heads",
    "add a case with 4 query heads and 2 key/value heads",
)
WINDOW = Need(
    _is_longer_than_window,
    "no case is longer than its window",
    "add a case with more tokens than the window",
)
SEVERAL_TILES = Need(
    lambda case: _most_keys(case) > 64, "no case has more keys than a tile of 64", "add a case with 200 keys or more"
)
EMPTY_ROWS = Need(
    lambda case: bool((case.masks["self_attn"].highest_bias() == -np.inf).any()),
    "every query sees a key",
    "add a case whose mask hides every key of one query",
)
# Only the outcome can tell whether these are met.
LARGE_SCORES = Need(lambda case: False, "no score is large enough to overflow", "add a case with scores above 100")
SMALL_INPUTS = Need(
    lambda case: False, "eps is too small beside the variance to show", "add a case with inputs and biases near 0.003"
)
LOW_SCORES = Need(
    lambda case: False, "no row's scores are all far below 0", "add a row whose scores are all below -120"
)
SCORES_NEAR_THE_CAP = Need(lambda case: False, "the scores stay far below the cap", "use scores as large as softcap")
