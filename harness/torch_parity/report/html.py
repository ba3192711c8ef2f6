"""The HTML report: one file that needs no network."""

import os
import tempfile
from pathlib import Path
from typing import Any

from .. import atomic
from ..errors import CaseError
from ..options import Options
from ..results.cases import Result, describe_case, findings, measure
from ..results.text import printable
from ..settings.toml_file import toml_line
from .summary import format_counts

try:
    import jinja2

    from . import plots
except ImportError as missing:
    raise CaseError(
        f"The HTML report needs {missing.name}. Install torch-parity with its `report` extra, "
        "or run `pip install jinja2 matplotlib`."
    ) from None

MOST_PICTURED = 30  # failures, and as many passing cases, in one process
MARKER = b'<meta name="generator" content="torch-parity">'
_ORDER = ("fail", "error", "inconclusive", "pass")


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


class Painter:
    """Turns results into entries of the page: plain data, which can pass between processes."""

    def __init__(self, all_maps: bool) -> None:
        self._left = {"fail": MOST_PICTURED, "pass": MOST_PICTURED * all_maps}

    def asking(self, options: Options) -> Options:
        return options._replace(pictured=tuple(status for status, left in self._left.items() if left))

    def entry(self, result: Result) -> dict[str, Any]:
        if result.evidence:
            self._left[result.status] -= 1
        outputs = [
            [out.name, out.status, measure(result, out), f"{out.max_abs_error:.3g}", out.detail]
            for out in result.outputs
        ]
        worst = max(result.outputs, key=lambda output: output.score, default=None)
        return {
            "path": printable(result.path),
            "status": result.status,
            "case": describe_case(result),
            "score": measure(result, worst) if worst else "",
            "causes": " + ".join(result.explanations[0].causes) if result.explanations else "",
            "findings": [printable(line) for line in findings(result)],
            "outputs": outputs,
            "oracle": result.oracle,
            "rows_left_out": result.rows_left_out,
            "settings": [
                [toml_line(key, value), printable(source)] for key, (value, source) in result.settings.items()
            ],
            "pictures": plots.pictures(result),
            "tokens": [printable(token) for token in result.evidence.tokens] if result.evidence else [],
            "note": result.evidence.note if result.evidence else "",
        }


def write_page(path: str, entries: list[dict[str, Any]]) -> None:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = environment.get_template("page.html").render(
        entries=sorted(entries, key=lambda entry: (_ORDER.index(entry["status"]), entry["path"])),
        summary=format_counts(entry["status"] for entry in entries),
        statuses=[status for status in _ORDER if any(entry["status"] == status for entry in entries)],
        most_pictured=MOST_PICTURED,
    )
    with atomic.writing(path) as file:
        file.write(page.encode())
