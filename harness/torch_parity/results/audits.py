"""What an audit finds."""

from dataclasses import dataclass

from .cases import Result, format_result
from .text import counted, printable


@dataclass(frozen=True)
class BlindSpot:
    fault: str
    reason: str
    remedy: str


@dataclass(frozen=True)
class CauseCoverage:
    cause: str
    caught_by: tuple[str, ...]  # cases that would fail
    blind_spots: tuple[BlindSpot, ...]


@dataclass(frozen=True)
class Audit:
    causes: tuple[CauseCoverage, ...]
    cases: int
    skipped: tuple[Result, ...]  # cases that could not be read

    @property
    def percent(self) -> float:
        """The share of the causes that have no blind spot."""
        return 100 * sum(not cause.blind_spots for cause in self.causes) / max(len(self.causes), 1)


def format_audit(audit: Audit, *, verbose: bool = False, colour: bool = False) -> str:
    blocks = [format_result(result, colour=colour) for result in audit.skipped]
    for cause in audit.causes:
        if not cause.blind_spots:
            if verbose:
                blocks.append(f"caught {cause.cause}, by {printable(cause.caught_by[0])}")
            continue
        by_reason: dict[str, list[str]] = {}
        for spot in cause.blind_spots:
            by_reason.setdefault(f"Why: {spot.reason}. Remedy: {spot.remedy}.", []).append(spot.fault)
        lines = [f"BLIND {cause.cause}"]
        for reason, faults in by_reason.items():
            lines += [*(f"  No case would fail if {fault}." for fault in faults), f"  {reason}"]
        blocks.append("\n".join(lines))
    caught = sum(not cause.blind_spots for cause in audit.causes)
    summary = (
        f"{counted(audit.cases, 'case')} would catch {caught} of {len(audit.causes)} causes ({int(audit.percent)}%)"
    )
    return "\n".join([*blocks, summary])
