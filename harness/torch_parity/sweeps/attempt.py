"""One example from start to end: write its folder, run the subject, check the folder."""

import math
import os
import shutil
import tempfile
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..checking import check_folder
from ..errors import CaseError
from ..folders.find import Folder, lone_folder
from ..formats.files import read_arrays
from ..formats.stored import from_memory
from ..models.build import build_case
from ..options import Options
from ..results.cases import Result
from ..settings.stated import override, state
from ..tools.reference import exact_outputs
from .example import Example
from .space import Choice, Draw, Space
from .subjects import RunOutcome, Subject


class Computed(NamedTuple):
    draw: Draw
    example: Example
    folder: str
    ran: RunOutcome


class Attempt(NamedTuple):
    draw: Draw
    settings: dict[str, Any]
    folder: str  # kept only for a failure
    result: Result | None  # None if the subject does not support the shape
    ran: RunOutcome

    @property
    def choice(self) -> Choice:
        return self.draw.choice

    @property
    def failed(self) -> bool:
        return self.result is not None and self.result.status == "fail"

    @property
    def score(self) -> float:
        """Of a failure. A crash has none, and is as clear as one can be."""
        return math.inf if self.result is None or self.result.score is None else self.result.score


def case_folder(path: str, settings: dict[str, Any]) -> Folder:
    """The sweep's settings stand, whatever the subject has done to their file."""
    folder = lone_folder(path)
    return folder._replace(stated=override(folder.stated, state(Example(settings, {}).stated, "the sweep")))


def make_example(space: Space, draw: Draw, *, self_export: bool) -> Example:
    settings = space.settings(draw.choice) | {"seed": draw.seed}
    return Example(settings, {} if self_export else space.arrays(draw.choice, settings))


def compute(subject: Subject, example: Example, scratch: str, draw: Draw) -> Computed:
    path = tempfile.mkdtemp(prefix="case-", dir=scratch)
    example.write(path)
    return Computed(draw, example, path, subject(path, example, draw))


def judged(subject: Subject, computed: Computed) -> Attempt:
    draw, example, path, ran = computed
    result = None
    if not ran.is_unsupported:
        result = Result(path, "fail", ran.problem) if ran.problem else _checked(subject, path, example)
    outcome = Attempt(draw, example.settings, path, result, ran)
    if outcome.failed:
        return outcome
    shutil.rmtree(path, ignore_errors=True)
    return outcome._replace(ran=RunOutcome())


def _checked(subject: Subject, path: str, example: Example) -> Result:
    folder = case_folder(path, example.settings)
    result = check_folder(folder, Options(diagnose=False))
    if problem := _changed_input(folder, example):
        return Result(path, "fail", problem)
    if result.status == "error":  # the harness writes nothing wrong, so the subject did
        if "reference" in example.settings and not _has_answer(example):
            return replace(result, status="inconclusive")
        missing = "" if subject.self_export or "y.npy" in folder.files else "No y.npy was written. "
        return replace(result, status="fail", error=missing + result.error)
    if "reference" not in example.settings and not any(output.name in ("y", "logits") for output in result.outputs):
        return Result(path, "fail", "The output y is missing.")
    if result.first_row:
        return Result(path, "fail", "The output holds only the last rows. A sweep needs those of every step, joined.")
    return result


def _has_answer(example: Example) -> bool:
    """Whether a reference is finite on these inputs. If it cannot run on them, that is no fault of the subject's."""
    stated = state(example.stated, "the sweep")
    outputs = exact_outputs(lambda: build_case(list(from_memory(example.arrays)), stated, every_output=True))
    return all(np.isfinite(values).all() for values in outputs.values())


def _changed_input(folder: Folder, example: Example) -> str:
    """A subject that leaves other inputs than it was given would pass for values that it never ran."""
    for name, written in example.arrays.items():
        try:
            (stored,) = read_arrays({name: os.path.join(folder.path, f"{name}.npy")})
            is_same = np.array_equal(stored.read(), written)
        except CaseError:
            is_same = False
        if not is_same:
            return f"The subject changed {name}.npy. If it makes its own weights and inputs, use --self-export."
    return ""
