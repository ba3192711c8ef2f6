"""The last lines of a run."""

from collections import Counter
from collections.abc import Iterable

from ..results.cases import Result
from ..results.text import counted, printable


def format_summary(results: Iterable[Result]) -> str:
    return format_counts("known" if result.known_failure else result.status for result in results)


def format_counts(statuses: Iterable[str]) -> str:
    counts = Counter(statuses)
    parts = [f"{counts['pass']} passed", f"{counts['fail']} failed"]
    if counts["known"]:
        parts.append(counted(counts["known"], "known failure"))
    if counts["inconclusive"]:
        parts.append(f"{counts['inconclusive']} inconclusive")
    if counts["error"]:
        parts.append(counted(counts["error"], "error"))
    return ", ".join(parts)


def format_notes(passes: Iterable[tuple[str, Iterable[str]]]) -> list[str]:
    """One line for each note of the cases that passed, given as (path, notes). Failures show their own."""
    paths: dict[str, list[str]] = {}
    for path, notes in passes:
        for note in notes:
            paths.setdefault(note, []).append(path)
    lines = []
    for note, (first, *others) in paths.items():
        more = f" and {counted(len(others), 'more case')}" if others else ""
        lines.append(printable(f"note: in {first}{more}, {note}"))
    return lines
