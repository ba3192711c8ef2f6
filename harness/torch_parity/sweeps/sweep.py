"""A whole sweep: draw, run and check examples until enough have passed or one fails."""

import functools
import itertools
import os
import secrets
import shlex
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from .. import atomic
from ..errors import CaseError
from ..progress import track
from ..results.sweeps import SweepFailure, SweepResult
from .attempt import Attempt, attempt
from .drawing import draws
from .explain import explained
from .shrink import shrink
from .space import Space
from .subjects import Command, Subject

DRAWS_PER_EXAMPLE = 4  # at most, to make up for unsupported and inconclusive ones


def run_sweep(
    subject: Subject,
    space: Space,
    *,
    examples: int,
    seed: int | None,
    save: str,
    diagnose: bool,
    rerun: Callable[[int], str],
) -> SweepResult:
    if examples < 1 or (seed is not None and seed < 0):
        raise CaseError("A sweep needs at least one example, and a seed of 0 or more.")
    if os.path.exists(save) and not os.path.isdir(save):
        raise CaseError(f"{save} is a file, so a failure could not be saved in it. Name a folder.")
    seed = secrets.randbelow(10**6) if seed is None else seed
    counts: Counter[str] = Counter()
    passed: list[Attempt] = []
    failure = None
    varied = sorted((key for key in space.options if key != "values" or not subject.self_export), key="values".__eq__)
    with tempfile.TemporaryDirectory(prefix="parity-", ignore_cleanup_errors=True) as scratch:
        run = functools.partial(attempt, subject, space, scratch)
        attempts = itertools.starmap(run, draws(space, seed))
        judged = _judged(itertools.islice(attempts, examples * DRAWS_PER_EXAMPLE), counts)
        for outcome in track(itertools.islice(judged, examples), "sweeping", examples):
            if not outcome.failed:
                passed.append(outcome)
                continue
            smallest, passes_with = shrink(outcome, space, functools.partial(run, seed=outcome.settings["seed"]))
            path = _keep(smallest.folder, save, f"{space.name}-{seed}")
            result = explained(smallest, outcome, attempts) if diagnose else smallest.result
            assert result is not None
            if result.error and smallest.stderr:
                result = replace(result, error=f"{result.error}\nIts last output:\n{smallest.stderr}")
            shape = {key: smallest.settings[key] for key in (*space.shape_keys, *varied)}
            replay = (*_replay(subject, smallest, path), rerun(seed))
            failure = SweepFailure(path, shape, replace(result, path=path), replay, passes_with)
            break

    keys = dict.fromkeys([*space.shape_keys, *varied, "precision"]) if passed else {}
    names = [[output.name for output in one.result.outputs] for one in passed if one.result]
    return SweepResult(
        "fail" if failure else "pass" if 2 * len(passed) >= examples else "inconclusive",
        space.name,
        seed,
        examples=len(passed) + bool(failure),
        unsupported=counts["unsupported"],
        inconclusive=counts["inconclusive"],
        covered={key: tuple(sorted({one.settings[key] for one in passed})) for key in keys},
        compared=tuple(name for name in (names[0] if names else ()) if all(name in others for others in names)),
        failure=failure,
    )


def _judged(attempts: Iterator[Attempt], counts: Counter[str]) -> Iterator[Attempt]:
    for outcome in attempts:
        if outcome.result is None or outcome.result.status == "inconclusive":
            counts["unsupported" if outcome.result is None else "inconclusive"] += 1
        else:
            yield outcome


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


def _replay(subject: Subject, smallest: Attempt, path: str) -> list[str]:
    again = [shlex.join(subject.command_line(path, smallest.settings))] if isinstance(subject, Command) else []
    is_users = not str(smallest.settings.get("reference", "torch.")).startswith("torch.")
    return [*again, shlex.join(["parity", "check", path, *(["--references", "FILE"] if is_users else [])])]
