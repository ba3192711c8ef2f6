"""Results as JSON."""

import json
import math
from dataclasses import asdict
from typing import Any

from ..results.audits import Audit
from ..results.cases import Result
from ..results.sweeps import SweepResult
from ..results.traces import TraceReport
from .baseline import Growth


def _finite(number: float) -> float | None:
    """JSON has no infinity."""
    return number if math.isfinite(number) else None


def _case(result: Result) -> dict[str, Any]:
    outputs = [
        {key: _finite(value) if isinstance(value, float) else value for key, value in vars(output).items()}
        for output in result.outputs
    ]
    traces = result.diagnosis.traces or TraceReport()
    return {
        "path": result.path,
        "status": result.status,
        "message": result.message,
        "outputs": outputs,
        "explanations": [
            {"causes": one.causes, "summary": one.summary, "fix": one.fix, "settings": one.settings}
            for one in result.explanations
        ],
        "known_failure": result.known_failure or None,
        "pattern": result.diagnosis.pattern,
        "doubt": result.diagnosis.doubt,
        "not_tried": result.diagnosis.not_tried,
        "first_wrong_layer": result.first_wrong_layer,
        "first_wrong_trace": result.first_wrong_trace,
        "last_right_trace": traces.last_right,
        "suspect_steps": traces.suspects,
        "traces": [asdict(match) | {"score": match.score and _finite(match.score)} for match in traces.matches],
        "kind": result.kind,
        "precision": result.precision,
        "shape": result.shape,
        "oracle": result.oracle,
        "rows_left_out": result.rows_left_out,
        "notes": result.notes,
        "settings": {key: {"value": value, "source": source} for key, (value, source) in result.settings.items()},
    }


def cases_json(results: list[Result], grown: list[Growth] | None = None) -> str:
    less_accurate = {} if grown is None else {"less_accurate": [growth._asdict() for growth in grown]}
    return json.dumps({"cases": list(map(_case, results)), **less_accurate})


def sweep_json(sweep: SweepResult) -> str:
    failure = sweep.failure and {
        **_case(sweep.failure.result),
        "path": sweep.failure.path,
        "shape": sweep.failure.shape,
        "replay": sweep.failure.replay,
        "passes_with": sweep.failure.passes_with,
        "equal_sizes": sweep.failure.equal_sizes,
        "repeats": sweep.failure.repeats,
        "earlier_examples": sweep.failure.earlier_examples,
    }
    return json.dumps({**vars(sweep), "failure": failure})


def audit_json(audit: Audit) -> str:
    causes = [{**asdict(cause), "caught": not cause.blind_spots} for cause in audit.causes]
    errors = [{"path": result.path, "message": result.message} for result in audit.skipped]
    return json.dumps({"cases": audit.cases, "percent": audit.percent, "causes": causes, "errors": errors})
