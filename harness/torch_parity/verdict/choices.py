"""Keeps a module's discrete choices, such as each token's experts, the same in every noisy run.

Otherwise noise would flip a near tie now and then, and the spread of those runs would pass any wrong expert.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..models.model import Case
from ..numerics import steps
from ..numerics.run import Patch, Step

# Two scores tie if they lie within this many standard deviations of the noise. Real errors stay below a half of one.
TIE_Z = 3

Key = tuple[str, int]  # a module, and how many choices were made there before


@dataclass
class Choice:
    indices: Tensor  # [..., count], of the exact run
    rivals: Tensor  # [..., 2]: the lowest that is chosen, and the highest that is not
    lead: Tensor  # [...]: of the one over the other
    squares: Tensor | float = 0  # how far noisy runs have moved that lead
    runs: int = 0

    @property
    def ties(self) -> Tensor:
        return self.lead.abs() <= TIE_Z * (self.squares / max(self.runs, 1)) ** 0.5

    def flipped(self, rows: Tensor) -> Tensor:
        """The indices, with the rival chosen in these rows."""
        replaced = rows[..., None] & (self.indices == self.rivals[..., :1])
        return torch.where(replaced, self.rivals[..., 1:], self.indices)


class Choices:
    def __init__(self, case: Case) -> None:
        self._has_any = bool(case.model.survey and steps.choose in case.model.survey.paths)
        self.made: dict[Key, Choice] = {}

    def recording(self) -> list[Patch]:
        def record(step: Step, scores: Tensor, count: int, key: Key) -> Tensor:
            indices: Tensor = step(scores, count, key)
            lowest = indices.gather(-1, scores.gather(-1, indices).argmin(-1, keepdim=True))
            rivals = torch.cat([lowest, scores.scatter(-1, indices, -torch.inf).argmax(-1, keepdim=True)], -1)
            self.made[key] = Choice(indices, rivals, _lead(scores, rivals))
            return indices

        return [Patch(steps.choose, record)] if self._has_any else []

    def replaying(self) -> list[Patch]:
        def replay(step: Step, scores: Tensor, count: int, key: Key) -> Tensor:
            choice = self.made.get(key)
            if choice is None or choice.lead.shape != scores.shape[:-1]:
                indices: Tensor = step(scores, count, key)
                return indices
            choice.squares += (_lead(scores, choice.rivals) - choice.lead).square()
            choice.runs += 1
            return choice.indices.clone()

        return [Patch(steps.choose, replay)] if self._has_any else []


def _lead(scores: Tensor, rivals: Tensor) -> Tensor:
    return -scores.gather(-1, rivals).diff()[..., 0].double()
