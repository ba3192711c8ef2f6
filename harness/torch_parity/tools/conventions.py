"""Finds settings under which a case passes, with the search that diagnoses failures."""

import math
from collections.abc import Iterator

import numpy as np

from ..diagnosis.diagnose import prepare_search
from ..diagnosis.subtle import find_subtle_fault
from ..errors import CaseError
from ..formats.stored import Stored
from ..models.build import build_case, model_of
from ..models.model import MOST_HEADS, Case, Guess
from ..progress import track
from ..settings.stated import Stated, override, state
from ..verdict.expectation import Expectation
from ..verdict.judge import difference, judge

MOST_STEPS = 6  # settings that are added one after the other
STARTS = 3  # first guesses that are followed up


class Conventions:
    def __init__(self, arrays: list[Stored], stated: Stated) -> None:
        self._arrays, self._stated = arrays, stated

    def case(self, guess: Guess) -> Case:
        return build_case(self._arrays, override(self._stated, state(guess, "parity init")))

    def _readable(self, guesses: Iterator[Guess]) -> Iterator[tuple[Guess, Case]]:
        for guess in guesses:
            try:
                yield guess, self.case(guess)
            except CaseError:
                continue

    def starts(self) -> list[Guess]:
        """Guesses under which the case can be read at all, the nearest output first. Raises if there is none."""
        model = model_of(self._arrays, self._stated)
        for rivals in model.readings(self._stated):
            if found := list(self._readable(iter(rivals))):
                distances = [self._distance(case) for _, case in track(found, "trying head counts")]
                return [found[index][0] for index in np.argsort(distances, kind="stable")[:STARTS]]
        # Raises what is wrong with the arrays, rather than that the head count is missing.
        self.case({"num_heads": 1} if model.has_projections and "num_heads" not in self._stated else {})
        raise AssertionError("a case that could not be read has been read")

    def _distance(self, case: Case) -> float:
        with case.isolated():
            exact = Expectation(case).exact
        return sum(
            math.inf if out.values is None else float(np.abs(difference(out, out.values, exact[out.name])).mean())
            for out in case.outputs
        )

    def passes(self, case: Case) -> bool:
        with case.isolated():
            return all(comparison.status == "pass" for comparison in judge(Expectation(case)))

    def improve(self, guess: Guess) -> Guess | None:
        """Add the settings that explain the failure or, failing that, the one that comes nearest, until it passes."""
        for _ in range(MOST_STEPS):
            if (readable := next(self._readable(iter([guess])), None)) is None:
                return None
            with (case := readable[1]).isolated():
                expectation = Expectation(case)
                comparisons = judge(expectation)
                if subtle := find_subtle_fault(expectation, comparisons):
                    if not (settings := subtle.trials[0].faults[0][1].settings):
                        return None
                    guess = guess | dict(settings)
                    continue
                if all(comparison.status == "pass" for comparison in comparisons):
                    return guess
                if (search := prepare_search(expectation, comparisons, settings_only=True)) is None:
                    return None
                nearer = [
                    trial for trial in search.run() or search.singles if trial.distance < search.probe.distance * 0.98
                ]
            if not nearer:
                return None
            best = min(nearer, key=lambda trial: float(f"{trial.distance:.2g}"))
            found = {key: value for _, variant in best.faults for key, value in variant.settings.items()}
            guess = guess | {key: value for key, value in found.items() if value != getattr(case.settings, key)}
        return None

    def matching_head_counts(self, guess: Guess) -> list[int]:
        guesses = (guess | {"num_heads": heads} for heads in range(1, MOST_HEADS + 1))
        return [other["num_heads"] for other, case in self._readable(guesses) if self.passes(case)]
