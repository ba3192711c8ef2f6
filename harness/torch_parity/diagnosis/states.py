"""A hidden state that is wrong while the final output is right was most likely dumped at another point."""

import numpy as np

from ..models.model import Case
from ..results.cases import OutputResult
from ..results.text import listed
from .traces.locating import Locator
from .traces.matching import Trace
from .traces.table import step_words

# A layer that is wrong by this share would show in the output, in any precision that can judge it.
GROSS = 0.1


def misplaced_state(case: Case, results: dict[str, OutputResult]) -> tuple[str, bool]:
    """What to say first, if anything; and whether that is the whole explanation."""
    wrong = [output for output in case.outputs if results[output.name].status == "fail"]
    finals = [output for output in case.outputs if output.is_final]
    if not finals or any(results[output.name].status != "pass" for output in finals):
        return "", False
    if any(output.role != "tokens" or output.stored is None or output.values is None for output in wrong):
        return "", False
    state = min(wrong, key=lambda output: output.depth or 0)
    assert state.stored is not None
    names = [output.name for output in finals]
    lead = f"{listed(names)} {'are' if names[1:] else 'is'} right"
    trace = Trace(state.name, state.stored, is_output=True)
    judged = Locator(case.with_outputs(finals), [trace]).judged.get(trace)
    # From end to end the noise is wider, so a state that is only a little off is also right as itself.
    is_gross = not results[state.name].relative_rms_error < GROSS and np.isfinite(state.values).all()  # type: ignore[arg-type]
    if not is_gross and results[state.name].score < 1e3:
        return f"{lead}, so the error of {state.name} is small, or is only in its dump.", False
    convention = "State 0 goes into layer 0, each other follows a whole layer, and the last follows any final norm."
    if judged and judged.is_right:
        step = step_words(judged.likeness.value)
        return (
            f"{lead}, and {state.name} is only dumped at another point: it is the result of {step}. {convention}",
            True,
        )
    if not is_gross:
        return f"{lead}, so the error of {state.name} is small, or is only in its dump.", False
    return (
        f"{lead}, which it could not be if your code went on from this {state.name}. That is probably dumped at "
        f"another point, such as before the final norm or without the residual. {convention}"
    ), True
