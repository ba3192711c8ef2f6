"""Finds the smallest example that still fails.

Hypothesis's shrinker assumes that failures grow with size. A tail or a tile edge fails at 5 and 9 but not at 8, so each
key is tried from its simplest value upwards instead.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator

import hypothesis

from ..progress import track
from .attempt import Attempt
from .drawing import BATCH_SEED, DRAWN_ARRAYS, run_batch
from .space import Choice, Space

MOST_ATTEMPTS = 1000
_FIRST = ("values", "num_layers", "batch", "num_heads")  # these make every later attempt cheaper


def shrink(failure: Attempt, space: Space, run: Callable[[Choice], Attempt]) -> tuple[Attempt, Choice]:
    """The smallest failure, and for each key the nearest value with which it passes."""
    if DRAWN_ARRAYS in failure.choice:
        return _by_hypothesis(failure, space, run), {}
    search = _Shrinker(failure, space, run)
    for _ in track(search.steps(), "shrinking"):
        pass
    nearest: Choice = {}
    for choice in search.passed:
        change = {key: value for key, value in choice.items() if value != search.smallest.choice[key]}
        if len(change) == 1:
            ((key, value),) = change.items()
            nearest[key] = max(value, nearest.get(key, value))
    return search.smallest, nearest


def _by_hypothesis(failure: Attempt, space: Space, run: Callable[[Choice], Attempt]) -> Attempt:
    """Only it knows how to shrink what the user's own strategy draws. Its last failure is the smallest."""
    failures, attempts = [failure], itertools.count()

    def body(choice: Choice) -> None:
        if next(attempts) < MOST_ATTEMPTS and (outcome := run(choice)).failed:
            failures.append(outcome)
            raise AssertionError

    with contextlib.suppress(AssertionError, hypothesis.errors.Flaky):
        run_batch(space, failure.choice[BATCH_SEED], body, shrinks=True)
    return failures[-1]


class _Shrinker:
    def __init__(self, failure: Attempt, space: Space, run: Callable[[Choice], Attempt]) -> None:
        self.smallest, self._space, self._run = failure, space, run
        self.passed: list[Choice] = []
        self._tried = {tuple(failure.choice.values())}

    def steps(self) -> Iterator[None]:
        options = self._space.options
        moves: list[tuple[str, ...]] = [(key,) for key in dict.fromkeys([*_FIRST, *options]) if key in options]
        # Some faults need two sizes to stay equal.
        moves += [
            pair for pair in (("query_len", "key_len"), ("num_heads", "num_kv_heads")) if set(pair) <= options.keys()
        ]
        before = None
        while before is not self.smallest:
            before = self.smallest
            for keys in moves:
                yield from self._lower(keys)
            choice = self.smallest.choice
            if choice.get("query_len", 0) > choice.get("key_len", math.inf):  # of two equals, always give the same
                self._fails({"query_len": choice["key_len"], "key_len": choice["query_len"]})

    def _lower(self, keys: tuple[str, ...]) -> Iterator[None]:
        current = self.smallest.choice[keys[0]]
        if any(self.smallest.choice[key] != current for key in keys):
            return
        values = list(dict.fromkeys(self._space.options[keys[0]]))
        numeric = type(current) is int
        simpler = [value for value in values if value < current] if numeric else values[: values.index(current)]
        passed = None
        for value in simpler:
            yield
            if self._fails(dict.fromkeys(keys, value)):
                break
            passed = value
        # A long range lists only some of its values: bisect the gap below the one that fails.
        span = self._space.ranges.get(keys[0], range(0))
        while len(keys) == 1 and passed is not None:
            gap = [value for value in span if passed < value < self.smallest.choice[keys[0]]]
            if not gap:
                break
            yield
            if not self._fails({keys[0]: gap[len(gap) // 2]}):
                passed = gap[len(gap) // 2]

    def _fails(self, change: Choice) -> bool:
        choice = self.smallest.choice | change
        if (key := tuple(choice.values())) in self._tried or len(self._tried) > MOST_ATTEMPTS:
            return False
        self._tried.add(key)
        space = self._space
        inside = all(value in space.options[key] or value in space.ranges.get(key, ()) for key, value in change.items())
        if not inside or not space.allows(choice):
            return False
        if (outcome := self._run(choice)).failed:
            self.smallest = outcome
        elif outcome.result:
            self.passed.append(choice)
        return outcome.failed
