"""The error that bad input raises, and the helpers that word it."""

import difflib
from collections.abc import Iterable


class CaseError(Exception):
    """A case or a request cannot be judged. The message names the file, the fault and the way out."""


class MissingArray(CaseError):
    """A case lacks an array that it needs."""


class Unsupported(Exception):
    """Raised by the function under a sweep for a shape that it does not handle."""


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)), None)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence with a leading space, or nothing when no known word is close."""
    match = nearest(word, known)
    return f' Did you mean "{match}"?' if match else ""
