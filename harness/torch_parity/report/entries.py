"""A result as the page shows it: plain data, which can pass between processes."""

import base64
import json
import math
import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ..results.cases import Result, describe_case, findings, measure
from ..results.pictures import Evidence, Picture
from ..results.text import printable, times
from ..results.traces import TraceReport
from ..settings.toml_file import toml_line
from .groups import member

Entry = dict[str, Any]
LOWEST_BAR = 0.01  # of a score; the bars are logarithmic


def make_entry(result: Result, options: Sequence[str]) -> Entry:
    """`options` are those of `parity check` that repeat the run's settings."""
    worst = max(result.outputs, key=lambda output: output.score, default=None)
    path = os.path.join(os.curdir, result.path) if result.path.startswith("-") else result.path
    known = [f"Known failure: {result.known_failure}"] if result.known_failure else []
    return {
        "member": list(member(result)._replace(path=printable(result.path))),
        "case": describe_case(result),
        "score": measure(result, worst) if worst else "",
        "causes": [cause for explanation in result.explanations for cause in explanation.causes],
        "findings": [printable(line) for line in (*findings(result), *known)],
        "command": printable(shlex.join(["parity", "check", path, *options])),
        "outputs": [
            [printable(out.name), out.status, measure(result, out), f"{out.max_abs_error:.3g}", out.detail]
            for out in result.outputs
        ],
        "traces": _traces(result.diagnosis.traces or TraceReport()),
        "notes": [printable(note) for note in (*result.notes, *(result.evidence.notes if result.evidence else ()))],
        "oracle": result.oracle,
        "settings": [
            [printable(toml_line(key, value)), printable(source)] for key, (value, source) in result.settings.items()
        ],
        "bars": _bars(result.evidence) if result.evidence else [],
        "pictures": _pictures(result.evidence, result.rule) if result.evidence else "",
    }


def _traces(report: TraceReport) -> list[dict[str, Any]]:
    return [
        {
            "name": printable(match.name),
            "status": match.status,
            "is_first_wrong": match.name == report.first_wrong,
            "score": times(match.score) if match.score is not None and match.score < math.inf else "",
            "step": printable(", ".join(filter(None, [match.step, match.layout]))),
        }
        for match in report.matches
    ]


def _bars(evidence: Evidence) -> list[dict[str, Any]]:
    highest = max([10, *(layer.score for layer in evidence.by_layer if layer.score < math.inf)])

    def percent(score: float) -> float:
        return round(100 * math.log(min(max(score, LOWEST_BAR), highest) / LOWEST_BAR, highest / LOWEST_BAR), 1)

    return [
        {
            "words": printable(layer.words),
            "output": layer.output,
            "status": layer.status,
            "score": times(layer.score) if layer.score < math.inf else "wrong",
            "percent": percent(layer.score),
            "limit": percent(1),
        }
        for layer in evidence.by_layer
    ]


def _pictures(evidence: Evidence, rule: str) -> str:
    """JSON for the page's script. It holds no "<", so no text of a user's can end the element that it stands in."""
    if not evidence.error and not evidence.maps:
        return ""
    data = {
        "error": _picture(evidence.error) if evidence.error else None,
        "unit": "rounding noise" if rule == "noise" else "the tolerance",
        "maps": [_picture(picture) for picture in evidence.maps],
        "firstMap": evidence.first_map,
    }
    return json.dumps(data).replace("<", "\\u003c")


def _picture(picture: Picture) -> dict[str, Any]:
    panes = {name: base64.b64encode(values.astype("<f4").tobytes()).decode() for name, values in picture.panes.items()}
    return vars(picture) | {"panes": panes, "rows": asdict(picture.rows), "columns": asdict(picture.columns)}
