"""Annotations and a job summary, under GitHub Actions."""

import html
import os
import sys

from ..results.cases import Result
from ..results.text import printable
from .summary import format_summary

MOST_ANNOTATIONS = 10  # GitHub shows no more for one step
MOST_ROWS, LONGEST_MESSAGE = 200, 1000  # a summary may have 1 MiB


def _escaped(text: str, *, as_property: bool = False) -> str:
    text = printable(text).replace("%", "%25").replace("\n", "%0A")
    return text.replace(":", "%3A").replace(",", "%2C") if as_property else text


def _cell(text: str) -> str:
    """In an HTML block, which Markdown leaves alone as long as it has no blank line."""
    return f"<td>{html.escape(' '.join(printable(text[:LONGEST_MESSAGE]).split()))}</td>"


def report_to_github(results: list[Result]) -> None:
    if os.environ.get("GITHUB_ACTIONS") != "true":
        return
    wrong = [result for result in results if not result.is_as_expected]
    for result in wrong[:MOST_ANNOTATIONS]:  # the runner reads standard error too, so JSON stays alone
        title = _escaped(f"parity {result.status}: {result.path}", as_property=True)
        print(f"::error title={title}::{_escaped(result.message)}", file=sys.stderr)
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        rows = "".join(
            f"<tr>{_cell(one.path)}{_cell(one.status)}{_cell(one.message)}</tr>\n" for one in wrong[:MOST_ROWS]
        )
        table = f"<table>\n<tr><th>Case</th><th>Status</th><th>Finding</th></tr>\n{rows}</table>\n" if rows else ""
        more = f"\nAnd {len(wrong) - MOST_ROWS:,} more.\n" if len(wrong) > MOST_ROWS else ""
        with open(path, "a", encoding="utf-8") as file:
            file.write(f"### torch-parity: {format_summary(results)}\n\n{table}{more}\n")
