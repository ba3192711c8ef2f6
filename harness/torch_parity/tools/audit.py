"""Mutation testing for a suite: for each known fault, would some case have failed?"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from ..diagnosis.causes import CAUSES, causes_of, needs
from ..diagnosis.causes.entry import Cause, Need, Variant
from ..diagnosis.probe import KEPT_BYTES, try_changes
from ..errors import CaseError, did_you_mean
from ..folders.contents import is_expected_file
from ..folders.find import Folder
from ..formats.precision import round_to
from ..models.build import load_case
from ..models.model import Case
from ..models.tensors import Tensors
from ..numerics.host import named_failures
from ..progress import track
from ..results.audits import Audit, BlindSpot, CauseCoverage
from ..results.cases import Result
from ..results.text import times
from ..verdict.expectation import Expectation
from ..verdict.judge import judge

_MASK_NEEDS = {needs.MASK, needs.BOOLEAN_MASK, needs.FINITE_MASK, needs.DIFFERING_MASKS, needs.EMPTY_ROWS}


@dataclass
class _Tally:
    """What the cases so far say about one cause."""

    caught: dict[str, str] = field(default_factory=dict)  # fault: the first case that fails on it
    missed: dict[str, tuple[float, str]] = field(default_factory=dict)  # fault: its highest score, and the precision
    met: set[Need] = field(default_factory=set)


def audit_folders(folders: Iterable[Folder], without: Sequence[str] = ()) -> Audit:
    """`without` names causes that are not asked for; "masks" stands for all that need a mask array."""
    known = [cause.id for cause in CAUSES]
    if unknown := [name for name in without if name not in ("masks", *known)]:
        raise CaseError(f'"{unknown[0]}" is no cause, and not "masks".{did_you_mean(unknown[0], ["masks", *known])}')
    left_out = {*without, *(cause.id for cause in CAUSES if "masks" in without and _MASK_NEEDS & set(cause.needs))}
    tallies: dict[str, _Tally] = {}
    count, skipped = 0, []
    for folder in track(folders, "auditing"):
        try:
            with named_failures():
                _audit_case(
                    load_case(folder, every_output=any(map(is_expected_file, folder.files))),
                    folder.path,
                    tallies,
                    left_out,
                )
            count += 1
        except CaseError as error:
            skipped.append(Result(folder.path, "error", str(error)))
    return Audit(
        tuple(_coverage(cause, tallies[cause.id]) for cause in CAUSES if cause.id in tallies), count, tuple(skipped)
    )


def _audit_case(case: Case, path: str, tallies: dict[str, _Tally], left_out: set[str]) -> None:
    open_faults = []
    if case.doubt:
        raise CaseError(case.doubt)
    for cause in causes_of(case):
        if cause.audited(case) and cause.id not in left_out:
            tally = tallies.setdefault(cause.id, _Tally())
            tally.met.update(need for need in cause.needs if need not in tally.met and need.met(case))
            named = [(one.audited_as or one.what, one) for one in cause.variants(case) if one.audited_as is not None]
            open_faults += [(tally, name, variant) for name, variant in named if name not in tally.caught]
    with case.isolated():
        for part in case.model.parts(case) if open_faults else ():
            tensors = Tensors(case.weights, KEPT_BYTES)
            expectation = Expectation(part, tensors=tensors)
            for tally, name, variant in track(open_faults, "planting faults"):
                if name in tally.caught or (score := _score(expectation, tensors, variant)) is None:
                    continue
                if score > 1:
                    tally.caught[name] = path
                else:
                    tally.missed[name] = max(tally.missed.get(name, (0, "")), (score, case.settings.precision))


def _score(expectation: Expectation, tensors: Tensors, variant: Variant) -> float | None:
    """The verdict's score for an implementation with this fault, or 0 if the fault changes nothing here."""
    outputs = try_changes(expectation.case, tensors, variant.patches, torch.float64)
    if outputs is None:
        return None
    if any(outputs[name].shape != exact.shape for name, exact in expectation.exact.items()):
        return math.inf
    if all(abs(outputs[name] - exact).max() <= 1e-13 * abs(exact).max() for name, exact in expectation.exact.items()):
        return 0
    exported = {name: round_to(values, expectation.case.settings.precision) for name, values in outputs.items()}
    return max(comparison.score for comparison in judge(expectation, exported))


def _coverage(cause: Cause, tally: _Tally) -> CauseCoverage:
    missed = {name: found for name, found in tally.missed.items() if name not in tally.caught}
    if not missed and not tally.caught:
        missed = {f"the implementation {cause.description}": (0, "")}
    unmet = next((need for need in cause.needs if need not in tally.met), None)
    spots = []
    for name, (score, precision) in missed.items():
        if unmet:
            reason, remedy = unmet.reason, unmet.remedy
        elif score:
            reason = f"it hides in {precision} rounding noise, at {times(score)} of what would fail"
            remedy = "use weights near 1/sqrt(fan-in), and inputs and biases near 1"
            if precision not in ("float32", "float64"):
                remedy += ", or add a float32 case"
        else:
            reason = "it changes no output of these cases"
            remedy = "use random values everywhere, and make batch, lengths, head count and head size all differ"
        spots.append(BlindSpot(name, reason, remedy))
    return CauseCoverage(cause.id, tuple(dict.fromkeys(tally.caught.values())), tuple(spots))
