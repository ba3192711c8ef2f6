"""One call of an operator, as a rule sees it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..run import Run, Step
from .marks import with_tensors
from .operators import Operator
from .survey import PER_PRODUCT, Survey


@dataclass
class Call:
    function: Callable[..., Any]
    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    run: Run  # at the site of the module that makes the call
    path: str  # of that module
    dtype: torch.dtype
    survey: Survey | None  # only in the first run, which fills it
    choices: Counter[str]  # how many each module has made in this run

    def native(self) -> Any:
        """By torch itself."""
        return self.function(*self.args, **self.kwargs)

    def native_on(self, change: Callable[[Tensor], Tensor]) -> Any:
        return self.function(*with_tensors(self.args, change), **with_tensors(self.kwargs, change))

    def argument(self, place: int, name: str, default: Any = None) -> Any:
        return self.args[place] if place < len(self.args) else self.kwargs.get(name, default)

    def run_with(self, **settings: Any) -> Run:
        """A run that has the operator's own arguments for its settings, where a fault can change them."""
        return self.run._replace(case_settings=self.run.case_settings._replace(**settings))

    def is_patched(self, *steps: Step) -> bool:
        return any(step in self.run.patches for step in steps)

    def next_choice(self) -> tuple[str, int]:
        self.choices[self.path] += 1
        return self.path, self.choices[self.path] - 1

    def note(self, step: Step, **settings: Any) -> None:
        if self.survey:
            self.survey.note(step, self.path, **settings)

    def count_products(self, count: float) -> None:
        if self.survey:
            self.survey.work += count * PER_PRODUCT


Rule = Callable[[Call], Any]  # None if the rule does not fit the call's arguments
