"""The few examples of each sweep that plain draws would hardly reach: long sequences, wide heads and equal sizes."""

import itertools
from collections.abc import Iterator

import numpy as np

from .space import Choice

TILES = (128, 256, 512, 1024)  # that a long example reaches past
LONGEST = TILES[-1] * 9 // 8
WIDE_HEADS = (96, 128)
# Of each 25 examples: three are long, one has wide heads, and five have equal sizes.
PERIOD, LONG_AT, WIDE_AT, EQUAL_AT = 25, (5, 13, 21), (9,), (3, 7, 11, 17, 23)
# Beside a long sequence or a wide head, no size is larger than this.
_SMALL = {"query_len": 5, "key_len": 20, "num_heads": 2, "num_kv_heads": 2, "head_dim": 16, "batch": 2}
_SMALL |= {"num_layers": 1, "dim_feedforward": 16, "vocab_size": 30}
FEWEST_TO_AIM = 9  # in a narrower head, no query can single out one of a thousand keys
_EQUAL_KEYS = ("query_len", "key_len", "num_heads", "head_dim", "batch")


def rare_sizes(
    number: int, choice: Choice, rng: np.random.Generator, *, sees_first_keys_only: bool
) -> Iterator[Choice]:
    """Changes to the drawn example with this number, the best first. Most examples get none."""
    turn, place = divmod(number, PERIOD)
    small = {key: int(rng.integers(1, most + 1)) for key, most in _SMALL.items() if choice.get(key, 0) > most}
    if place in LONG_AT:
        count = turn * len(LONG_AT) + LONG_AT.index(place)
        tile = TILES[count % len(TILES)]
        length = tile + int(rng.choice([1, 2, *rng.integers(3, tile // 8 + 1, 2)]))
        sizes = small | {"values": "peaked", "head_dim": int(rng.integers(FEWEST_TO_AIM, _SMALL["head_dim"] + 1))}
        if "key_len" in choice and not sees_first_keys_only:  # in every third round, the queries are long instead
            yield sizes | {"query_len" if count // len(TILES) % 3 == 2 else "key_len": length}
            yield sizes | {"key_len": length}
        one_head = {"num_heads": 1, "num_kv_heads": 1, "batch": min(choice["batch"], 1)}
        yield sizes | one_head | {"query_len": length, "key_len": length}
    elif place in WIDE_AT:
        yield small | {"head_dim": WIDE_HEADS[turn % len(WIDE_HEADS)]}
    elif place in EQUAL_AT:
        keys = [key for key in _EQUAL_KEYS if key in choice]
        groups = [keys, *itertools.combinations(keys, 2)]
        group = groups[(turn * len(EQUAL_AT) + EQUAL_AT.index(place)) % len(groups)]
        size = int(rng.integers(2, 6 if "batch" in group else 9))
        yield small | dict.fromkeys(group, size) | ({"num_kv_heads": size} if "num_heads" in group else {})
