"""Every cause that a diagnosis can name. To add one, add an entry to the list of the file that fits."""

from . import (
    attention,
    backward,
    head_layouts,
    layers,
    masks,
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
