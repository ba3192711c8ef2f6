"""Sorts the cases that did not pass by their cause, so that thirty copies of one bug read as one."""

from collections.abc import Iterable
from typing import NamedTuple

from ..results.cases import Result
from ..results.text import counted, printable

MOST_LINES = 20  # of the terminal's summary
_ORDER = ("fail", "error", "inconclusive", "known", "pass")
_TITLES = {"error": "errors", "inconclusive": "inconclusive", "known": "known failures", "pass": "passed"}


class Member(NamedTuple):
    """A case in its group. Members sort from the smallest, which is the best one to start with."""

    status: str
    title: str  # of its group
    size: float
    path: str


def member(result: Result) -> Member:
    status = "known" if result.known_failure else result.status
    return Member(status, _TITLES.get(status) or _cause(result), float(result.size), result.path)


def _cause(result: Result) -> str:
    diagnosis = result.diagnosis
    if result.explanations:
        return " + ".join(result.explanations[0].causes)
    if diagnosis.only_dump:
        return "a hidden state from another point"
    if any(output.wrong_shape for output in result.outputs):
        return "wrong shape"
    if diagnosis.traces and diagnosis.traces.step:
        return f"no known cause, in {diagnosis.traces.step}"
    return "no known cause" if diagnosis.pattern else "other failures"


def grouped(members: Iterable[Member]) -> list[list[Member]]:
    """Failures first, and of those the largest group."""
    groups: dict[tuple[str, str], list[Member]] = {}
    for one in sorted(members):
        groups.setdefault((one.status, one.title), []).append(one)
    return sorted(groups.values(), key=lambda group: (_ORDER.index(group[0].status), -len(group)))


def format_groups(members: Iterable[Member]) -> list[str]:
    """Nothing for a single failure, which speaks for itself."""
    groups = grouped(one for one in members if one.status == "fail")
    if (total := sum(map(len, groups))) < 2:
        return []
    shown = groups[:MOST_LINES]
    width = max(len(group[0].title) for group in shown)
    lines = [f"{counted(total, 'failure')} by cause, each with its smallest case:"]
    lines += [printable(f"{len(group):6}  {group[0].title.ljust(width)}  {group[0].path}") for group in shown]
    if left := len(groups) - len(shown):
        lines.append(f"        and {counted(left, 'more cause')}")
    return lines
