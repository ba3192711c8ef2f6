"""Makes the choices that rounding leaves open, such as between two nearly equal experts, as the user's code did."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..formats.precision import Array
from ..numerics import steps
from ..numerics.run import Patch, Step
from ..progress import track
from .choices import Choice, Key
from .expectation import Expectation
from .judge import RMS_Z, Comparison, difference, judge

MOST_ROUNDS = 3  # a flipped choice moves the scores of later layers, which may then have new ties
MOST_SINGLE_FLIPS = 16  # of one choice whose rows are not the output's tokens
# An error of this many times what all open ties together can do has another cause.
BEYOND_TIES = 3


class Settled(NamedTuple):
    expectation: Expectation
    comparisons: list[Comparison]
    flips: int = 0
    doubt: str = ""  # why a failure may only be a tie


def settle_ties(expectation: Expectation, comparisons: list[Comparison]) -> Settled:
    flips, reach = 0, 0.0
    for _ in range(MOST_ROUNDS):
        failed = next((one for one in comparisons if one.status == "fail" and one.runs and one.score < math.inf), None)
        tied = {key: choice for key, choice in expectation.choices.made.items() if choice.ties.any()}
        if failed is None or not tied:
            return Settled(expectation, comparisons, flips)
        search = _Search(expectation, failed)
        for key, choice in track(tied.items(), "trying near ties"):
            search.try_ties(key, choice)
        reach = search.reach
        if not search.flips:
            break
        flips, expectation = flips + search.flips, Expectation(search.best.case)
        comparisons = judge(expectation)
    failed = next((one for one in comparisons if one.status == "fail" and one.z is not None), None)
    if failed is None or not _may_be_ties(expectation, failed, reach):
        return Settled(expectation, comparisons, flips)
    doubt = (
        f"{failed.output.name} differs only in tokens for which two choices, such as two experts, tie within rounding, "
        "and the reference has not found which your code took. Use another input, or a wider type."
    )
    return Settled(expectation, comparisons, flips, doubt)


def _may_be_ties(expectation: Expectation, failed: Comparison, reach: float) -> bool:
    assert failed.z is not None
    by_token = np.square(failed.z).mean(-1).reshape(-1)
    tied = np.zeros(len(by_token), bool)
    for choice in expectation.choices.made.values():
        if choice.ties.numel() == len(tied):
            tied |= choice.ties.reshape(-1).numpy()
    wrong = by_token > min(RMS_Z**2, by_token.max() / 2)
    return bool(tied[wrong].all() and np.square(failed.z).sum() < BEYOND_TIES**2 * reach)


class _Search:
    def __init__(self, expectation: Expectation, failed: Comparison) -> None:
        self.best, self._output = expectation, failed.output
        self._sigma = expectation.best_level().sigma[failed.output.name]
        self.flips = 0
        self.reach = 0.0  # the squared effect of all ties that were tried, in units of noise

    def _errors(self, expectation: Expectation) -> Array:
        """For each token."""
        output = self._output
        assert output.values is not None
        z = difference(output, output.values, expectation.exact[output.name]) / self._sigma
        errors: Array = np.square(z).sum(-1).reshape(-1)
        return errors

    def _with(self, key: Key, rows: Tensor) -> Expectation:
        indices = self.best.choices.made[key].flipped(rows)

        def forced(step: Step, scores: Tensor, count: int, at: Key) -> Tensor:
            own: Tensor = step(scores, count, at)
            return torch.where(rows[..., None], indices, own) if at == key and own.shape == indices.shape else own

        case = self.best.case
        return Expectation(
            replace(case, patches=(*case.patches, Patch(steps.choose, forced))), tensors=self.best.tensors
        )

    def try_ties(self, key: Key, noisy: Choice) -> None:
        choice = self.best.choices.made.get(key)
        if choice is None or choice.lead.shape != noisy.lead.shape:
            return
        ties, before = replace(noisy, lead=choice.lead).ties, self._errors(self.best)
        if not ties.any():
            return
        name, every = self._output.name, self._with(key, ties)
        self.reach += float(np.square((every.exact[name] - self.best.exact[name]) / self._sigma).sum())
        groups = []
        if ties.numel() == len(before):  # a flip changes its own token far more than any other
            groups.append(ties & torch.from_numpy(self._errors(every) < before).reshape(ties.shape))
        else:
            for place in ties.flatten().nonzero()[:MOST_SINGLE_FLIPS]:
                groups.append(torch.arange(ties.numel()).reshape(ties.shape) == place)
        for rows in groups:
            if rows.any() and self._errors(trial := self._with(key, rows)).sum() < self._errors(self.best).sum():
                self.best, self.flips = trial, self.flips + int(rows.sum())
