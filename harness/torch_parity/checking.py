"""The one way from a folder or arrays to a result. Every door leads here."""

import contextlib
import gc
import os
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .cases.build import build_case
from .cases.case import Case
from .cases.folders import Folder, read_folder
from .cases.settings import Stated
from .cases.stored import Stored
from .errors import CaseError
from .results import Result


class Options(NamedTuple):
    diagnose: bool = True
    pictured: tuple[str, ...] = ()  # the statuses for which to gather the arrays that a report draws
    owns_process: bool = False  # no code but ours runs in it
    only_small: bool = False  # refuse a case that needs several threads, or much memory


def import_torch(*, freeze: bool = False) -> None:
    """Importing it creates many objects and no garbage, so the collector only slows it down.

    `freeze` hides them from the collector for good, along with everything else that exists by now.
    """
    if "torch" not in sys.modules:
        collecting = gc.isenabled()
        gc.disable()
        try:
            import torch  # noqa: F401

            if freeze:
                gc.freeze()
            elif not gc.get_freeze_count():  # straight into the oldest generation, without three passes over them
                gc.freeze()
                gc.unfreeze()
        finally:
            if collecting:
                gc.enable()


@contextlib.contextmanager
def named_failures() -> Iterator[None]:
    """Turn what the machine can refuse into errors of the case, so that the other cases still run."""
    try:
        with np.errstate(all="ignore"):
            yield
    except OSError as error:
        raise CaseError(f"{error.filename or 'A file'} cannot be read: {error.strerror or error}.") from None
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "allocate" not in str(error):  # how torch runs out of memory
            raise
        raise CaseError("There is not enough memory for this case. Export a shorter or narrower one.") from None


def load_case(folder: Folder, *, every_output: bool = False) -> Case:
    return build_case(*read_folder(folder), every_output=every_output)


def check_folder(folder: Folder, options: Options) -> Result:
    tokens = os.path.join(folder.path, "tokens.txt") if "tokens.txt" in folder.files else None
    return _check(folder.title or folder.path, lambda: load_case(folder), options, tokens)


def check_arrays(read: Callable[[], list[Stored]], stated: Stated, options: Options) -> Result:
    return _check("arrays", lambda: build_case(read(), stated), options, None)


def _check(path: str, load: Callable[[], Case], options: Options, tokens: str | None) -> Result:
    try:
        with named_failures():
            case = load()
            if options.only_small and not case.is_small:
                raise CaseError("The case is not small.")
            import_torch(freeze=options.owns_process)
            from .examining import examine

            return examine(path, case, options, tokens)
    except CaseError as error:
        return Result(path, "error", str(error))
