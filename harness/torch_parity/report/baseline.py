"""Compares each output's accuracy with an earlier run's. A kernel can get worse, and still pass."""

import json
import os
from typing import NamedTuple

from ..errors import CaseError
from ..formats.precision import FORMATS
from ..results.cases import Result

# An error below this share of one rounding is luck, so growth is counted from here.
SMALLEST_SHARE = 0.25

Errors = dict[tuple[str, str], float]  # by case and output


class Growth(NamedTuple):
    path: str
    output: str
    earlier: float
    now: float

    def __str__(self) -> str:
        return f"the relative RMS error of {self.output} grew from {self.earlier:.2g} to {self.now:.2g}"


def read_baseline(path: str) -> Errors:
    try:
        with open(path, "rb") as file:
            cases = json.load(file)["cases"]
        return {
            (os.path.normpath(case["path"]), output["name"]): float(output["relative_rms_error"])
            for case in cases
            for output in case["outputs"]
            if output["status"] == "pass" and output["relative_rms_error"] is not None
        }
    except OSError as error:
        raise CaseError(f"{path} cannot be read: {error.strerror}.") from None
    except ValueError, KeyError, TypeError, RecursionError:
        raise CaseError(f"{path} is not what `parity check --json` prints. Save that as the baseline.") from None


def check_overlap(baseline: Errors, paths: list[str], source: str) -> None:
    if not {path for path, _ in baseline} & set(map(os.path.normpath, paths)):
        raise CaseError(f"{source} has no passing case of this run. Give the folders by the same paths as then.")


def grown(baseline: Errors, result: Result, factor: float) -> list[Growth]:
    """Of a case that passes."""
    found = []
    for output in result.outputs if result else ():
        earlier = baseline.get((os.path.normpath(result.path), output.name))
        floor = SMALLEST_SHARE * FORMATS[result.precision].roundoff
        if earlier is not None and output.relative_rms_error > factor * max(earlier, floor):
            found.append(Growth(result.path, output.name, earlier, output.relative_rms_error))
    return found
