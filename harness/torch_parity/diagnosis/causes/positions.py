"""Faults in learned and rotary positions."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ...models.model import Case
from ...numerics import steps
from . import needs
from .entry import Cause, Fit, Variant, setting, wrapping

USUAL_BASES = (1e4, 1e5, 5e5, 1e6)


def _offsets(case: Case) -> Iterator[Variant]:
    if case.positions is None:
        return
    stated, rows = case.settings.position_offset, case.weights.shape("positions.weight")[0]
    for shift in sorted({-stated, -1, *range(1, 9), case.dims.queries} - {0}, key=abs):
        if case.positions.min() + shift >= 0 and case.positions.max() + shift < rows:
            what = f"positions start at {stated + shift}, not at {stated}"
            variant = wrapping(what, steps.locate, lambda step, positions, shift=shift: step(positions) + shift)
            yield replace(variant, settings={"position_offset": stated + shift}, audited_as="positions start elsewhere")


def _pairing(case: Case) -> Iterator[Variant]:
    if case.settings.rope_pairing == "halves":
        yield setting("rotary positions pair neighbouring features", rope_pairing="neighbours")
    else:
        yield setting("rotary positions pair the two halves of a head", rope_pairing="halves")


def _base(case: Case, base: float) -> Variant:
    stated = f"{case.settings.rope_base:.7g}"
    variant = setting(f"the rotary base is {base:.7g}, not {stated}", rope_base=base)
    return variant.fixed_by(f"Compute the frequencies from a base of {stated}")


def other_bases(case: Case) -> list[float]:
    stated = case.settings.rope_base
    return [
        base
        for base in dict.fromkeys([*USUAL_BASES, stated / 2, stated * 2])
        if not math.isclose(base, stated, rel_tol=1e-4)
    ]


def _bases(case: Case) -> Iterator[Variant]:
    for base in other_bases(case):
        yield _base(case, base).audited("the rotary base is another")
    if case.settings.rope_scaling != "none":
        yield setting("the rotary frequencies are not scaled", rope_scaling="none")


def _rotates(case: Case) -> bool:
    return case.settings.rope_base > 0


CAUSES = [
    Cause(
        "position-offset",
        "starts learned positions elsewhere",
        "Give the first token the stated position",
        _offsets,
        applies=lambda case: case.adds_positions,
        part="layer",
    ),
    Cause(
        "rope-pairing",
        "rotates neighbouring features where the case pairs halves, or the reverse",
        "Pair the features as the case does, or permute the rows of the query and key weights",
        _pairing,
        applies=_rotates,
        needs=(needs.KEYS,),
    ),
    Cause(
        "rope-base",
        "uses another rotary base, which is fitted, or no scaling",
        "Compute the frequencies from the stated base and scaling",
        _bases,
        applies=_rotates,
        needs=(needs.KEYS,),
        fits=lambda case: [Fit(lambda base: _base(case, base), 10, 1e8)] if case.dims.keys > 2 else [],
    ),
]
