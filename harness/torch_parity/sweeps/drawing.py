"""Lets Hypothesis draw from a sweep's space."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import hypothesis
import numpy as np
from hypothesis import strategies as st

from .space import Choice, Space

SEEDS = 2**31  # fits the int of any adapter
BATCH = 10  # in a longer run, Hypothesis spends most examples on near copies of earlier ones


def choices(space: Space) -> st.SearchStrategy[Choice]:
    @st.composite
    def strategy(draw: st.DrawFn) -> Choice:
        # By halving, since Hypothesis favours the lowest integers, and mixes in constants from whichever modules are
        # loaded, after which a seed would not repeat a run. It still shrinks towards the first option.
        def pick(options: Sequence[Any]) -> Any:
            while options[0] != options[-1]:
                half = len(options) // 2
                options = options[half:] if draw(st.booleans()) else options[:half]
            return options[0]

        return space.draw(pick)

    return strategy()


def _batch(space: Space, seed: int) -> list[Choice]:
    """The simplest choice, then fresh ones."""
    drawn: list[Choice] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=BATCH,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
        backend="hypothesis",
    )
    @hypothesis.given(choices(space))
    def collect(choice: Choice) -> None:
        drawn.append(choice)

    collect()
    return drawn


def draws(space: Space, seed: int) -> Iterator[tuple[Choice, int]]:
    """Endless choices, each with a seed for its values."""
    rng = np.random.default_rng(seed)
    for number in itertools.count():
        batch = _batch(space, int(rng.integers(SEEDS)))
        for choice in batch[1:] if number and len(batch) == BATCH else batch:
            yield choice, int(rng.integers(SEEDS))
