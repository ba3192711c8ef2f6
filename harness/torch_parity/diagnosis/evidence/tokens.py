"""The labels in a case's tokens.txt, and the axes that they belong to."""

import numpy as np

from ...errors import CaseError
from ...formats.files import read_text
from ...models.model import Case

Tokens = tuple[tuple[str, ...], ...]  # one line for each sample, or one for all


def read_tokens(case: Case, path: str | None) -> tuple[Tokens, str]:
    """Also says why there are none, if the file is of no use. Labels must not change a verdict."""
    if path is None:
        return (), ""
    try:
        lines = read_text(path).replace("\r\n", "\n").removesuffix("\n").split("\n")
    except CaseError as problem:
        return (), str(problem)
    length = case.dims.queries if case.model.survey else case.masks["self_attn"].keys
    counts = length, case.dims.batch * length
    while lines and not lines[-1].strip() and len(lines) not in counts:
        lines.pop()  # blank lines at the end, unless they are needed as tokens
    if len(lines) not in counts:
        return (), f"tokens.txt has {len(lines)} lines, but there are {length} tokens."
    return tuple(tuple(lines[start : start + length]) for start in range(0, len(lines), length)), ""


def of_queries(case: Case, tokens: Tokens) -> Tokens:
    """The tokens are the keys'. Separate queries share them only if they come from the same sequence."""
    if case.model.survey or "q" not in case.inputs:
        return tokens
    mask, queries, keys = case.masks["self_attn"], case.dims.queries, case.dims.keys
    if mask.sequences is not None or queries > keys:
        return ()
    if mask.causal:
        return tuple(line[-queries:] if mask.align_end else line[:queries] for line in tokens)
    is_same = np.array_equal(case.inputs["q"], case.inputs["k"]) or not case.model.has_projections
    return tokens if is_same and queries == keys else ()
