"""Every cause that a diagnosis can name. To add one, add an entry to the list of the file that fits."""

from ...models.model import Case
from . import (
    attention,
    backward,
    head_layouts,
    layers,
    masks,
    modules,
    online_softmax,
    parameters,
    positions,
    rounding,
    score_features,
)
from .entry import Cause

# A search with too little time for all of them takes them in this order.
_GROUPS = (
    backward,
    layers,
    attention,
    masks,
    positions,
    parameters,
    score_features,
    online_softmax,
    head_layouts,
    rounding,
)
CAUSES: tuple[Cause, ...] = tuple(cause for group in _GROUPS for cause in group.CAUSES)


def causes_of(case: Case) -> list[Cause]:
    """Those that apply to its model, whatever its data."""
    return [cause for cause in (modules.CAUSES if case.model.survey else CAUSES) if cause.applies(case)]
