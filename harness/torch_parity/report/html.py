"""The HTML report: one file that needs no network."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import jinja2

from .. import atomic
from ..errors import CaseError
from ..options import Options
from ..results.cases import Result
from .entries import Entry, make_entry
from .groups import Member, grouped
from .summary import format_counts

MARKER = b'<meta name="generator" content="torch-parity">'
PICTURED_PER_CAUSE = 3  # its smallest cases
PICTURED_UNEXPLAINED = 10  # failures without a cause are no copies of each other
PICTURED_PASSES = 30  # in one process
MOST_PICTURE_BYTES = 2**25  # of the whole page, so that it opens quickly


def check_destination(path: str) -> None:
    """Only an earlier report is ever replaced."""
    head = b""
    try:
        if os.path.isfile(path):
            with open(path, "rb") as file:
                head = file.read(500)
        elif os.path.exists(path):
            raise CaseError(f"The report cannot be written to {path}: it is not a regular file.")
        folder = os.path.dirname(os.path.realpath(path))
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # so that a long run does not fail at its very end
    except OSError as error:
        raise CaseError(f"The report cannot be written to {path}: {error.strerror}.") from None
    if head and MARKER not in head:
        raise CaseError(f"{path} exists and is not an earlier report, so it is not overwritten. Choose another name.")


def repeating_options(assignments: Sequence[str], references: str | Path | None) -> list[str]:
    options = [word for assignment in assignments for word in ("--set", assignment)]
    return [*options, "--references", str(references)] if references else options


class Painter:
    """Turns results into entries, in the process that checks the cases."""

    def __init__(self, all_maps: bool, options: Sequence[str]) -> None:
        """`options` are those of `parity check` that repeat the run's settings."""
        self._passes_left, self._options = PICTURED_PASSES if all_maps else 0, options

    def asking(self, options: Options) -> Options:
        return options._replace(pictured=("fail", "pass") if self._passes_left else ("fail",))

    def entry(self, result: Result) -> Entry:
        if result and result.evidence:
            self._passes_left -= 1
        return make_entry(result, self._options)


class Page:
    """Collects the entries, and keeps the pictures of only a few for each cause."""

    def __init__(self) -> None:
        self.entries: dict[Member, Entry] = {}
        self._pictured: dict[str, list[Member]] = {}  # by the title of their group

    def add(self, entry: Entry) -> None:
        self.entries[member := Member(*entry["member"])] = entry
        if entry["pictures"]:
            pictured = self._pictured[member.title] = sorted({*self._pictured.get(member.title, []), member})
            most = PICTURED_PER_CAUSE if entry["causes"] else PICTURED_UNEXPLAINED
            if len(pictured) > (PICTURED_PASSES if member.status == "pass" else most):
                self._drop_pictures(pictured.pop())

    def _drop_pictures(self, member: Member) -> None:
        self.entries[member].update(pictures="", lost_pictures=True)

    def _fit_pictures(self, groups: list[list[Member]]) -> None:
        """The first case of every group comes before the second of any."""
        room = MOST_PICTURE_BYTES
        ranked = [(rank, member) for group in groups for rank, member in enumerate(group)]
        for _, member in sorted(ranked, key=lambda item: item[0]):
            if (size := len(self.entries[member]["pictures"])) > room:
                self._drop_pictures(member)
            else:
                room -= size

    def write(self, path: str, warning: str = "") -> None:
        groups = grouped(self.entries)
        self._fit_pictures(groups)
        loader = jinja2.FileSystemLoader(Path(__file__).parent / "page")
        environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
        page = environment.get_template("page.html").render(
            groups=groups,
            entries=self.entries,
            summary=format_counts(member.status for member in self.entries),
            statuses=list(dict.fromkeys(group[0].status for group in groups)),
            warning=warning,
            anchor=lambda member: f"case/{quote(member.path)}",
            source=lambda name: loader.get_source(environment, name)[0],
        )
        with atomic.writing(path) as file:
            file.write(page.encode())
