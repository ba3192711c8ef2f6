"""What becomes of a sweep's first failure: it is confirmed, shrunk, explained and saved."""

import contextlib
import itertools
import os
import shlex
import shutil
from dataclasses import replace

from .. import atomic
from ..errors import CaseError
from ..results.sweeps import SweepFailure
from .attempt import Attempt, make_example
from .confirming import confirm, fails_after
from .drawing import draws
from .explain import explained
from .runner import Runner
from .shrink import Shrunk, shrink

EARLIER = ".earlier"  # in a saved case: the examples that must come before it. Being hidden, they are no cases


def check_destination(save: str) -> None:
    if os.path.exists(save) and not os.path.isdir(save):
        raise CaseError(f"{save} is a file, so a failure could not be saved in it. Name a folder.")


def investigate(runner: Runner, first: Attempt, seed: int, save: str, rerun: str, *, diagnose: bool) -> SweepFailure:
    subject, space = runner.subject, runner.space
    confirmation = confirm(runner, first)
    shrunk = shrink(first, runner) if confirmation.repeats else Shrunk(first, {})
    if shrunk.smallest.ran.earlier and shrunk.smallest is not first and not fails_after(runner, (), shrunk.smallest):
        shrunk = Shrunk(first, {})  # what the process had computed before made that one fail
    smallest = shrunk.smallest
    path = _keep(smallest.folder, save, f"{space.name}-{seed}")
    earlier = [os.path.join(path, EARLIER, str(number)) for number in range(1, len(confirmation.earlier) + 1)]
    for folder, draw in zip(earlier, confirmation.earlier, strict=True):
        make_example(space, draw, self_export=subject.self_export).write(folder)
    result = smallest.result
    if diagnose:
        more = itertools.islice(draws(space, seed + 1), 1, None) if confirmation.repeats else iter(())
        with contextlib.closing(runner.each(more)) as others:
            result = explained(smallest, first, others)
    assert result is not None
    if result.error and smallest.ran.stderr:
        result = replace(result, error=f"{result.error}\nIts last output:\n{smallest.ran.stderr}")
    is_users = not str(smallest.settings.get("reference", "torch.")).startswith("torch.")
    check = shlex.join(["parity", "check", path, *(["--references", "FILE"] if is_users else [])])
    return SweepFailure(
        path,
        shape={key: smallest.settings[key] for key in space.described_keys(self_export=subject.self_export)},
        result=replace(result, path=path),
        replay=(*subject.replay([*earlier, path], smallest.settings), check, rerun),
        passes_with=shrunk.passes_with,
        equal_sizes=shrunk.equal,
        repeats=confirmation.repeats or bool(earlier),
        earlier_examples=len(earlier),
        failed_again=(confirmation.failed_runs, confirmation.runs),
    )


def _keep(folder: str, save: str, name: str) -> str:
    """Copy a case to a name that is not taken yet."""
    draft = atomic.draft_path(os.path.join(save, name))
    try:
        os.makedirs(draft)
        for file in os.scandir(folder):
            if file.is_file():
                shutil.copyfile(file, os.path.join(draft, file.name))
        names = (name if number == 1 else f"{name}-{number}" for number in itertools.count(1))
        path = next(path for path in (os.path.join(save, one) for one in names) if not os.path.lexists(path))
        os.rename(draft, path)
    except OSError as error:
        raise CaseError(f"The sweep failed, but its case cannot be saved in {save}: {error.strerror}.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return path
