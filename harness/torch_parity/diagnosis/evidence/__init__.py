"""Gathers what a report draws: the error by layer and by element, and attention maps."""

from collections.abc import Mapping, Sequence

from ...models.model import Case
from ...numerics.run import Patch
from ...results.cases import OutputResult
from ...results.pictures import Evidence, LayerScore
from ...verdict.judge import Comparison
from .attention import attention_pictures
from .errors import error_picture
from .tokens import read_tokens


def gather(
    case: Case,
    results: Mapping[str, OutputResult],
    failure: tuple[Case, list[Comparison]] | None,
    cause: Sequence[Patch],
    tokens_file: str | None,
) -> Evidence:
    """`failure` has the first part that fails, and `cause` the changes with which the reference reproduces it."""
    part, comparisons = failure or (case, [])
    tokens, token_note = read_tokens(case, tokens_file)
    wrong = [one for one in comparisons if one.status == "fail" and one.z is not None]
    error = error_picture(part, wrong[0], tokens) if wrong else None
    sample = error.samples[error.worst[0]] if error and error.worst else 0
    maps, first, map_note = attention_pictures(case, part, results, cause, tokens, sample)
    return Evidence(_by_layer(case, results), error, maps, first, tuple(filter(None, [map_note, token_note])))


def _by_layer(case: Case, results: Mapping[str, OutputResult]) -> tuple[LayerScore, ...]:
    scores = []
    for part in case.model.parts(case):
        for output in part.outputs:
            if output.role == "tokens" and output.depth is not None:
                words, result = case.model.narrowed(part, output).part.words, results[output.name]
                scores.append(LayerScore(words, output.name, result.status, result.score))
    return tuple(scores) if len(scores) > 1 else ()
