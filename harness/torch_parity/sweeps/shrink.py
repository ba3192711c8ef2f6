"""Finds the smallest example that still fails clearly.

Hypothesis's shrinker assumes that failures grow with size. A tail or a tile edge fails at 5 and 9 but not at 8, so each
key is tried from its simplest value upwards instead. Many faults also need luck with the values, so the last step down
is always tried on several draws.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import hypothesis

from ..progress import track
from .attempt import Attempt
from .drawing import BATCH_SEED, DRAWN_ARRAYS, SEEDS, run_batch
from .runner import Runner
from .space import Choice, Draw

MOST_ATTEMPTS = 2000
# A shape passes only if this many draws do. One that fails on a tenth of all draws is then taken for right one time in
# twenty.
DRAWS = 28
# A smaller example must keep this share of the highest score so far, up to a score that is clear enough.
KEPT_SHARE, CLEAR_SCORE = 0.1, 100
_FIRST = ("num_layers", "batch", "num_heads")  # these make every later attempt cheaper


class Shrunk(NamedTuple):
    smallest: Attempt
    passes_with: Choice  # for each key, the nearest simpler value with which every draw passes
    equal: tuple[tuple[str, str], ...] = ()  # the sizes that must be equal


def shrink(failure: Attempt, runner: Runner) -> Shrunk:
    if DRAWN_ARRAYS in failure.choice:
        return Shrunk(_by_hypothesis(failure, runner), {})
    search = _Shrinker(failure, runner)
    for _ in track(search.steps(), "shrinking"):
        pass
    return Shrunk(search.smallest, search.neighbours, search.equal_sizes())


def _by_hypothesis(failure: Attempt, runner: Runner) -> Attempt:
    """Only it knows how to shrink what the user's own strategy draws. Its last failure is the smallest."""
    failures, attempts = [failure], itertools.count()

    def body(choice: Choice) -> None:
        if next(attempts) < MOST_ATTEMPTS and (outcome := runner.one(Draw(choice, failure.draw.seed))).failed:
            failures.append(outcome)
            raise AssertionError

    with contextlib.suppress(AssertionError, hypothesis.errors.Flaky):
        run_batch(runner.space, failure.choice[BATCH_SEED], body, shrinks=True)
    return failures[-1]


class _Shrinker:
    def __init__(self, failure: Attempt, runner: Runner) -> None:
        self.smallest, self._runner, self._space = failure, runner, runner.space
        self.neighbours: Choice = {}
        self._least_score = min(CLEAR_SCORE, failure.score * KEPT_SHARE)
        self._known: dict[tuple[Any, ...], Attempt] = {}

    def steps(self) -> Iterator[None]:
        keys = [key for key in dict.fromkeys([*_FIRST, *self._space.options]) if key in self._space.options]
        keys = [key for key in keys if key != "values"]  # telling values stay until the end
        self._make_clearer()
        before = None
        while before is not self.smallest:
            before = self.smallest
            for group in [(key,) for key in keys]:
                yield from self._lower(group)
            for pair in itertools.combinations(self._sizes, 2):
                yield from self._lower(pair)
            choice = self.smallest.choice
            if choice.get("query_len", 0) > choice.get("key_len", math.inf):  # of two equals, always give the same
                self._shrinks_to({"query_len": choice["key_len"], "key_len": choice["query_len"]})
            if before is self.smallest:
                yield from self._test_neighbours(keys)
        if "values" in self._space.options:
            simplest = self._space.options["values"][0]
            if simplest != self.smallest.choice["values"] and self._is_passing({"values": simplest}, may_shrink=True):
                self.neighbours["values"] = simplest

    def _make_clearer(self) -> None:
        """The first failure may be faint only because of its values, such as small ones."""
        if self._least_score < CLEAR_SCORE:
            others = self._outcomes(self._draws({}, len(self._space.value_styles()) + 1)[1:])
            self._takes(max([self.smallest, *(one for one in others if one.failed)], key=lambda one: one.score))

    @property
    def _sizes(self) -> list[str]:
        return [key for key, value in self.smallest.choice.items() if type(value) is int and self._space.is_size(key)]

    def _simpler(self, key: str) -> list[Any]:
        current, values = self.smallest.choice[key], list(dict.fromkeys(self._space.options[key]))
        return (
            [value for value in values if value < current] if type(current) is int else values[: values.index(current)]
        )

    def _lower(self, keys: tuple[str, ...]) -> Iterator[None]:
        if len({self.smallest.choice[key] for key in keys}) > 1:
            return
        changes = [dict.fromkeys(keys, value) for value in self._simpler(keys[0])]
        draws = [draw for change in changes for draw in self._draws(change, 1)]
        passed = None
        for outcome in self._outcomes(draws):
            yield
            if self._takes(outcome):
                break
            passed = outcome.choice[keys[0]]
        # A long range lists only some of its values: bisect the gap below the one that fails.
        while len(keys) == 1 and passed is not None:
            gap = [
                value for value in self._space.ranges.get(keys[0], ()) if passed < value < self.smallest.choice[keys[0]]
            ]
            if not gap:
                break
            yield
            if not self._shrinks_to({keys[0]: gap[len(gap) // 2]}, 3):
                passed = gap[len(gap) // 2]

    def _test_neighbours(self, keys: list[str]) -> Iterator[None]:
        """Until one of them fails after all, and becomes the smallest."""
        self.neighbours, before = {}, self.smallest
        for key in keys:
            current = before.choice[key]
            values = [*self._simpler(key), *(value for value in self._space.ranges.get(key, ()) if value < current)]
            valid = [value for value in values if self._draws({key: value}, 1)]
            if not valid:
                continue
            yield
            nearest = max(valid) if type(current) is int else valid[0]
            if self._is_passing({key: nearest}, may_shrink=True):
                self.neighbours[key] = nearest
            if self.smallest is not before:
                return

    def equal_sizes(self) -> tuple[tuple[str, str], ...]:
        """Pairs of sizes that pass if either grows by one, and fail if both do."""
        choice = self.smallest.choice
        pairs = [(a, b) for a, b in itertools.combinations(self._sizes, 2) if choice[a] == choice[b]]
        return tuple(
            (a, b)
            for a, b in ([] if self.smallest.ran.timed_out else pairs)
            if all(self._is_passing({key: choice[key] + 1}) for key in (a, b))
            and self._often_fails(dict.fromkeys((a, b), choice[a] + 1))
        )

    def _often_fails(self, change: Choice) -> bool:
        """A fault that needs luck with the values fails on a few draws of any shape."""
        return sum(one.failed for one in self._outcomes(self._draws(change, DRAWS))) >= DRAWS / 3

    def _draws(self, change: Choice, count: int) -> list[Draw]:
        """The smallest one's own values first, and then others. None if the space has no such example."""
        space, choice = self._space, self.smallest.choice | change
        inside = all(value in space.options[key] or value in space.ranges.get(key, ()) for key, value in change.items())
        if not inside or not space.allows(choice):
            return []
        styles = [{}] if "values" in change else [{}, *({"values": style} for style in space.value_styles())]
        seed = self.smallest.draw.seed
        return [Draw(choice | styles[n % len(styles)], (seed + n) % SEEDS) for n in range(count)]

    def _outcomes(self, draws: list[Draw]) -> Iterator[Attempt]:
        """Each example is run once. They end early if the attempts are used up."""
        keys = [(*draw.choice.values(), draw.seed) for draw in draws]
        new = [draw for draw, key in zip(draws, keys, strict=True) if key not in self._known]
        with contextlib.closing(self._runner.each(new)) as fresh:
            for key in keys:
                if key not in self._known:
                    if len(self._known) >= MOST_ATTEMPTS:
                        return
                    self._known[key] = next(fresh)
                yield self._known[key]

    def _takes(self, outcome: Attempt) -> bool:
        if outcome.failed and outcome.score >= self._least_score:
            self.smallest = outcome
            self._least_score = max(self._least_score, min(CLEAR_SCORE, outcome.score * KEPT_SHARE))
        return self.smallest is outcome

    def _shrinks_to(self, change: Choice, draws: int = 1) -> bool:
        return any(map(self._takes, self._outcomes(self._draws(change, draws))))

    def _is_passing(self, change: Choice, *, may_shrink: bool = False) -> bool:
        """No draw may fail, and half must pass: the subject may decline the others, or they may be inconclusive."""
        passes = failures = 0
        for outcome in self._outcomes(self._draws(change, DRAWS)):
            if outcome.failed and (not may_shrink or self._takes(outcome)):
                return False
            failures += outcome.failed  # too faintly to be the smallest
            passes += bool(outcome.result)
        return not failures and passes >= DRAWS / 2
