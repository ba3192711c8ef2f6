"""What a check of a case leaves unchecked, in the words of its result."""

import numpy as np

from .model import Case
from .outputs import Rows

ROWS_LEFT_OUT = "some rows were left out, because they are padded or see no key"
LAST_TOKEN_ONLY = "only the last token was compared"
LAST_TOKENS_ONLY = "only the last tokens were compared"


def first_row(case: Case) -> int:
    """The first position whose final output is compared."""
    return min((output.first_row for output in case.outputs if output.is_final), default=0)


def notes(case: Case) -> tuple[str, ...]:
    """What a user should know about a pass. Cases with the same note share its text, so a summary can count them."""
    found = list(case.notes)
    if case.rows.left_out.any() or any(
        output.rows and (output.is_gradient or case.model.survey) for output in case.outputs
    ):
        found.append(ROWS_LEFT_OUT)
    if first := first_row(case):
        found.append(LAST_TOKEN_ONLY if first == case.dims.queries - 1 else LAST_TOKENS_ONLY)
    if "precision" not in case.stated and case.settings.precision != "float32":
        found.append(f"the precision, {case.settings.precision}, was inferred from the arrays' types")
    return tuple(found)


def gaps(case: Case) -> tuple[str, ...]:
    """Why the case cannot pass even if all of its outputs do, each with the remedy."""
    found = []
    if samples := case.lost_samples:
        where = f"sample {samples[0]}" if case.dims.batched else "the sequence"
        found.append(
            f"Nothing of {where} can be compared: one of its queries sees no key, so it has no single right answer, "
            "and later layers spread that to every other row. Let each query see a key, such as its own, or hide that "
            "token from the other queries too."
        )
    for output in case.outputs:
        if output.first_row and output.rows and (sample := _sample_with_padded_end(case, output.rows)) is not None:
            found.append(
                f"{output.name} holds only the last positions, and in sample {sample} those are padding, so nothing of "
                "it is compared. Export all positions, or pad on the left."
            )
    if case.upstream is not None and not case.upstream[1].any():
        found.append("The upstream gradient is zero, so every gradient is, whatever your code does. Use random values.")
    depth = len(case.stack.layers)
    reaches_end = any(
        output.is_final or output.is_gradient or (output.role == "tokens" and output.depth == depth)
        for output in case.outputs
    )
    if not reaches_end and not case.settings.partial_outputs:
        found.append(
            f"The outputs stop at {case.outputs[-1].name}, so the steps after it are not checked. Did the export "
            'finish? Export "y" too or, if you mean to stop there, set partial_outputs = true.'
        )
    return tuple(found)


def _sample_with_padded_end(case: Case, rows: Rows) -> int | None:
    """One that has tokens, but none among the exported rows."""
    unseen, empty = (flags.reshape(len(flags), -1).all(-1) for flags in (rows.left_out, case.rows.left_out))
    samples = np.flatnonzero(unseen & ~empty)
    return int(samples[0]) if samples.size else None
