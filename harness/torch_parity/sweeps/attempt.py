"""One example from start to end: write its folder, run the subject, check the folder."""

import shutil
import tempfile
from dataclasses import replace
from typing import Any, NamedTuple

from ..cases.folders import Folder, lone_folder
from ..cases.settings import override, state
from ..checking import Options, check_folder
from ..errors import Unsupported
from ..results import Result
from .same_case import other_case
from .space import Choice, Space
from .subjects import Subject
from .values import Example, make_arrays


class Attempt(NamedTuple):
    choice: Choice
    settings: dict[str, Any]
    folder: str  # kept only for a failure
    result: Result | None  # None if the subject does not support the shape
    stderr: str = ""

    @property
    def failed(self) -> bool:
        return self.result is not None and self.result.status == "fail"


def case_folder(path: str, settings: dict[str, Any]) -> Folder:
    """The sweep's settings stand, whatever the subject has done to their file."""
    folder = lone_folder(path)
    return folder._replace(stated=override(folder.stated, state(settings, "the sweep")))


def attempt(subject: Subject, space: Space, scratch: str, choice: Choice, seed: int) -> Attempt:
    settings = space.settings(choice) | {"seed": seed}
    example = Example(settings, {} if subject.self_export else make_arrays(settings))
    path = tempfile.mkdtemp(prefix="case-", dir=scratch)
    example.write(path)
    try:
        ran = subject(path, example)
    except Unsupported:
        outcome = Attempt(choice, settings, path, None)
    else:
        result = Result(path, "fail", ran.problem) if ran.problem else _checked(subject, space, path, example)
        outcome = Attempt(choice, settings, path, result, ran.stderr)
    if not outcome.failed:
        shutil.rmtree(path, ignore_errors=True)
    return outcome


def _checked(subject: Subject, space: Space, path: str, example: Example) -> Result:
    folder = case_folder(path, example.settings)
    result = check_folder(folder, Options(diagnose=False))
    if result.status == "error":  # the harness writes nothing wrong, so the subject did
        missing = "" if subject.self_export or "y.npy" in folder.files else "No y.npy was written. "
        return replace(result, status="fail", error=missing + result.error)
    names = [output.name for output in result.outputs]
    problem = ""
    if "y" not in names and "logits" not in names:
        problem = "The output y is missing."
    elif example.settings["gradients"] and not any(name.startswith("grad.") for name in names):
        problem = "No gradient was written."
    else:
        problem = other_case(folder, example, space.options)
    return Result(folder.path, "fail", problem) if problem else result
