"""Lets Hypothesis draw from a sweep's space."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import hypothesis
import numpy as np
from hypothesis import strategies as st

from .space import Choice, Space

SEEDS = 2**31  # fits the int of any adapter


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


def draws(space: Space, seed: int, count: int) -> Iterator[tuple[Choice, int]]:
    """Endless choices, `count` at a time, each with a seed for its values."""
    rng = np.random.default_rng(seed)
    for _ in itertools.count():
        drawn: list[Choice] = []

        @hypothesis.seed(int(rng.integers(SEEDS)))
        @hypothesis.settings(
            max_examples=count,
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
            drawn.append(choice)  # noqa: B023

        collect()
        yield from ((choice, int(rng.integers(SEEDS))) for choice in drawn)
