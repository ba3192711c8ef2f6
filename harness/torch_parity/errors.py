"""The error that bad input raises, and the helpers that word it."""

import contextlib
import difflib
import importlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any


class CaseError(Exception):
    """A case or a request cannot be judged. The message names the file, the fault and the way out."""


class MissingArray(CaseError):
    """A case lacks an array that it needs."""


class Unsupported(Exception):
    """Raised by the function under a sweep for a shape that it does not handle."""


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)), None)


def did_you_mean(word: str, known: Iterable[str], opening: str = "Did you mean") -> str:
    """A sentence with a leading space, or nothing when no known word is close."""
    match = nearest(word, known)
    return f' {opening} "{match}"?' if match else ""


def require(package: str, why: str, extra: str) -> Any:
    """Imports a package that only an extra installs."""
    try:
        with warnings.catch_warnings(action="ignore"):  # which a host may have turned into errors
            return importlib.import_module(package)
    except ImportError as error:
        raise CaseError(
            f"{why}, but it cannot be imported ({error}). Run: pip install 'torch-parity[{extra}]'"
        ) from None


@contextlib.contextmanager
def blaming(what: str, remedy: str) -> Iterator[None]:
    """Turns what a reference's own code raises into an error of the case."""
    try:
        yield
    except CaseError, MemoryError:
        raise
    except (Exception, SystemExit) as error:
        raise CaseError(f"{what}: {type(error).__name__}: {str(error).strip()[:400].rstrip('.')}. {remedy}") from None
