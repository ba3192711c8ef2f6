"""torch's own outputs for a case."""

from collections.abc import Callable

import numpy as np

from ..formats.precision import Array
from ..models import evaluate
from ..models.model import Case
from ..models.tensors import Tensors
from ..numerics.host import named_failures


def exact_outputs(load: Callable[[], Case]) -> dict[str, Array]:
    """In float64 and in the case's own layout, with NaN in the rows that have no single right answer."""
    with named_failures():
        case = load()
        with case.isolated():
            exact = evaluate.exact(case, Tensors(case.weights))
    found = {}
    for output in case.outputs:
        values = exact[output.name]
        found[output.name] = output.as_exported(
            np.where(output.rows.undefined, np.nan, values) if output.rows else values
        )
    return found
