"""The error of a wrong output, element by element."""

import math

import numpy as np

from ...models.model import Case
from ...results.pictures import Axis, Picture
from ...verdict.judge import MAX_Z, Comparison
from .cells import fitted, labelled, pooled, some_samples, worst_cell
from .tokens import Tokens, of_queries

MOST_VALUES = 2**17


def error_picture(case: Case, wrong: Comparison, tokens: Tokens) -> Picture:
    output = wrong.output
    assert wrong.z is not None
    sizes = np.abs(wrong.z) / MAX_Z
    if output.compared is not None:  # a row that is left out must still be finite
        sizes = np.where(output.compared | np.isinf(sizes), sizes, np.nan)
    names = [*[""] * sizes.ndim, *output.axes][-sizes.ndim :]
    if output.role == "row statistic":  # one number for each query, which makes one column
        sizes, names = sizes[..., None], [*names, ""]
    sizes = np.atleast_2d(sizes)
    *outer, row_name, column_name = ["", *names] if len(names) < 2 else names
    has_heads = len(outer) == 2 and outer[1] == "head"
    heads = sizes.shape[1] if has_heads else 1
    sizes = sizes.reshape(math.prod(sizes.shape[:-2]) // heads, heads, *sizes.shape[-2:])

    rows, columns = Axis(row_name, sizes.shape[2], output.first_row), Axis(column_name, sizes.shape[3])
    rows, columns, count = fitted(rows, columns, heads, MOST_VALUES)
    samples = some_samples(len(sizes), count, worst_cell(sizes)[0])
    cells = pooled(sizes[list(samples)], rows, columns)
    if row_name in ("position", "query") and not output.name.startswith("encoder_"):
        rows = labelled(rows, of_queries(case, tokens), samples)
    sample_name = outer[0] if len(outer) == 1 + has_heads else "matrix"
    return Picture(
        panes={"error": cells},
        samples=samples,
        sample_name=sample_name if len(sizes) > 1 else "",
        heads=tuple(f"head {head}" for head in range(heads)) if has_heads else ("",),
        rows=rows,
        columns=columns,
        worst=worst_cell(cells),
        title=f"Error of {output.name}",
    )
