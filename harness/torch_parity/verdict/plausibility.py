"""Guards against a check that cannot fail. A module that nobody has studied may magnify rounding without limit."""

import numpy as np

from ..formats.precision import FORMATS
from ..numerics.int8 import LARGEST
from ..settings.keys import Settings
from .expectation import Expectation
from .judge import Comparison, live_error, uses_allclose
from .scale import token_rms

# Deep pretrained models turn one float32 rounding into a few hundred. This many is 0.1% of the output.
MOST_ROUNDINGS = 2**14
# In any type, noise of half the output would pass one that has nothing to do with the right one.
MOST_SHARE = 0.5


def _unit(settings: Settings) -> float:
    """The largest relative error that the case states for one step."""
    accumulator = settings.accumulator if settings.accumulator != "float32" else settings.precision
    types = [settings.precision, accumulator, *({settings.value_accumulator} - {"float32"})]
    int8 = 1 / LARGEST if settings.int8_inputs or settings.int8_cache else 0
    return max(*(FORMATS[name].roundoff for name in types), settings.function_error, int8)


def implausible_noise(expectation: Expectation, comparisons: list[Comparison]) -> tuple[str, str] | None:
    """An output that passes only because its noise is too wide to mean anything, and the words for that."""
    case = expectation.case
    if case.model.survey is None or uses_allclose(case):
        return None
    for one in comparisons:
        output = one.output
        if one.status != "pass" or one.error is None or output.is_gradient:
            continue
        stored = FORMATS[output.stored.type].roundoff if output.stored else 0
        limit = min(MOST_SHARE, MOST_ROUNDINGS * max(_unit(case.settings), stored, FORMATS["float32"].roundoff ** 2))
        compared = output.compared_in(one.error.shape).any(-1)
        sizes = token_rms(output.unmasked(np.abs(expectation.exact[output.name])))[compared]
        if not sizes.any():
            continue
        sizes = np.maximum(sizes, np.sqrt(np.square(sizes).mean()) / 2)  # a row may be small by chance
        noise = np.median(token_rms(output.unmasked(expectation.best_level().sigma[output.name]))[compared] / sizes)
        share = max(float(noise), float((token_rms(live_error(one))[compared] / sizes).max()))
        if not share <= limit:
            return output.name, (
                f"{case.torch_oracle} turns {case.settings.precision} rounding into noise of {share:.2g} times the "
                f"size of {output.name}, so this check could hardly fail. Look for a step that magnifies errors, such "
                "as the sine of a large value, or a difference of nearly equal ones. Use other inputs or a wider type."
            )
    return None
