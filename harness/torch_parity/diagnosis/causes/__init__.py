"""Every cause that a diagnosis can name. To add one, add an entry to the list of the file that fits."""

from . import attention, backward, kernels, layers, masks, parameters, positions, rounding
from .entry import Cause

# A search with too little time for all of them takes them in this order.
CAUSES: tuple[Cause, ...] = tuple(
    cause
    for group in (backward, layers, attention, masks, positions, parameters, kernels, rounding)
    for cause in group.CAUSES
)
