"""A whole sweep: draw, run and check examples until enough have passed or one fails."""

import contextlib
import itertools
import secrets
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..errors import CaseError
from ..progress import track
from ..results.sweeps import SweepResult
from .attempt import Attempt
from .drawing import draws
from .failure import check_destination, investigate
from .runner import Runner, running
from .space import Draw, Space
from .subjects import Subject

DRAWS_PER_EXAMPLE = 4  # at most, to make up for unsupported and inconclusive ones
TRIES_PER_VALUE = 12  # for one that was asked for, and that no example has tested yet
MOST_JOBS = 256


@dataclass
class _Tally:
    passed: list[Attempt] = field(default_factory=list)
    failure: Attempt | None = None
    counts: Counter[str] = field(default_factory=Counter)

    def run(self, runner: Runner, examples: Iterable[Draw], enough: int) -> None:
        """Until so many more have passed, or one fails."""
        with contextlib.closing(runner.each(examples)) as outcomes:
            for outcome in track(itertools.islice(self._judged(outcomes), enough), "sweeping", enough):
                if outcome.failed:
                    self.failure = outcome
                    return
                self.passed.append(outcome)

    def _judged(self, attempts: Iterator[Attempt]) -> Iterator[Attempt]:
        for outcome in attempts:
            if outcome.result is None or outcome.result.status == "inconclusive":
                self.counts["unsupported" if outcome.result is None else "inconclusive"] += 1
            else:
                yield outcome

    def values_of(self, key: str) -> set[Any]:
        return {one.settings[key] for one in self.passed}

    def untested(self, space: Space) -> list[tuple[str, Any]]:
        """A span of sizes needs only two different ones."""
        missing = []
        for key, wanted in space.varied.items():
            tested = self.values_of(key)
            if not wanted and len(tested) < 2:
                wanted = [value for value in space.options[key] if value not in tested][:1]
            missing += [(key, value) for value in wanted if value not in tested and space.allows({key: value})]
        return missing


def run_sweep(
    subject: Subject,
    space: Space,
    *,
    examples: int,
    seed: int | None,
    save: str,
    diagnose: bool,
    rerun: Callable[[int], str],
    jobs: int = 1,
) -> SweepResult:
    if examples < 1 or (seed is not None and seed < 0):
        raise CaseError("A sweep needs at least one example, and a seed of 0 or more.")
    if not 1 <= jobs <= MOST_JOBS:
        raise CaseError(f"A sweep takes from 1 to {MOST_JOBS} jobs, not {jobs}.")
    check_destination(save)
    if seed is None:
        seed = secrets.randbelow(10**6)
        print(f"parity: sweeping with seed {seed}", file=sys.stderr, flush=True)  # a subject may crash this process
    tally, failure = _Tally(), None
    with running(subject, space, jobs) as runner:
        tally.run(runner, itertools.islice(draws(space, seed), examples * DRAWS_PER_EXAMPLE), examples)
        is_enough = 2 * len(tally.passed) >= examples
        for number, (key, value) in enumerate(tally.untested(space) if is_enough else ()):
            if tally.failure is None and value not in tally.values_of(key):
                tally.run(runner, _having(space, seed + 2 + number, key, value), 1)
        if tally.failure:
            failure = investigate(runner, tally.failure, seed, save, rerun(seed), diagnose=diagnose)
    passed, untested = tally.passed, [] if failure or not is_enough else tally.untested(space)
    keys = dict.fromkeys([*space.described_keys(self_export=subject.self_export), "precision"]) if passed else {}
    names = [[output.name for output in one.result.outputs] for one in passed if one.result]
    return SweepResult(
        "fail" if failure else "pass" if is_enough and not untested else "inconclusive",
        space.name,
        seed,
        examples=len(passed) + bool(failure),
        unsupported=tally.counts["unsupported"],
        inconclusive=tally.counts["inconclusive"],
        covered={
            key: tuple(sorted(tally.values_of(key), key=lambda value: (isinstance(value, str), value))) for key in keys
        },
        compared=tuple(name for name in (names[0] if names else ()) if all(name in others for others in names)),
        failure=failure,
        untested=tuple(untested),
    )


def _having(space: Space, seed: int, key: str, value: Any) -> Iterator[Draw]:
    changed = (Draw(choice | {key: value}, own) for choice, own in itertools.islice(draws(space, seed), 1, 200))
    valid = (one for one in changed if space.allows(one.choice) and space.settings(one.choice)[key] == value)
    return itertools.islice(valid, TRIES_PER_VALUE)
