"""Lets Hypothesis draw from a sweep's space."""

import itertools
from collections.abc import Callable, Iterator

import hypothesis
import numpy as np

from .space import Choice, Draw, Space

SEEDS = 2**31  # fits the int of any adapter
# A choice that the user's own strategy has drawn holds these: its arrays, and the seed with which to draw them again.
DRAWN_ARRAYS, BATCH_SEED = "arrays", "batch seed"
BATCH = 10  # in a longer run, Hypothesis spends most examples on near copies of earlier ones


def run_batch(space: Space, seed: int, body: Callable[[Choice], None], *, shrinks: bool = False) -> None:
    """On the simplest choice, and then on fresh ones."""

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=BATCH,
        phases=[hypothesis.Phase.generate, *([hypothesis.Phase.shrink] if shrinks else [])],
        database=None,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
        backend="hypothesis",
    )
    @hypothesis.given(space.choices())
    def each(choice: Choice) -> None:
        body(choice)

    each()


def plain_draws(space: Space, seed: int) -> Iterator[Draw]:
    """Endless choices, each with a seed for its values."""
    rng = np.random.default_rng(seed)
    for number in itertools.count():
        batch: list[Choice] = []
        run_batch(space, batch_seed := int(rng.integers(SEEDS)), batch.append)
        for choice in batch[1:] if number and len(batch) == BATCH else batch:
            yield Draw(
                choice | {BATCH_SEED: batch_seed} if DRAWN_ARRAYS in choice else choice, int(rng.integers(SEEDS))
            )


def draws(space: Space, seed: int) -> Iterator[Draw]:
    for number, (choice, own_seed) in enumerate(plain_draws(space, seed)):
        yield Draw(space.with_rare_sizes(number, choice, np.random.default_rng([seed, number])), own_seed)
