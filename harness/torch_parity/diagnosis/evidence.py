"""Gathers the arrays that a report draws: the error in units of noise, and attention maps."""

import numpy as np

from ..errors import CaseError
from ..formats.files import read_text
from ..formats.precision import Array
from ..models import evaluate
from ..models.model import Case
from ..models.outputs import Output
from ..models.tensors import Tensors
from ..results.cases import AttentionMaps, Evidence
from ..verdict.judge import Comparison

# These keep a report small enough to open, and its maps within 256 MiB while they are computed.
MOST_PROBABILITIES = 2**25
MOST_LAYERS = 12
MOST_HEADS = 32


def gather(case: Case, comparisons: list[Comparison], tokens_file: str | None) -> Evidence:
    """`case` is the part that failed, or a whole passing case with no comparisons."""
    failed = next((one for one in comparisons if one.status == "fail" and one.z is not None), None)
    title, error, axes, sample = "", None, ("", ""), 0
    if failed and failed.z is not None:
        compared = failed.output.compared
        size = np.atleast_2d(np.abs(failed.z) if compared is None else np.where(compared, np.abs(failed.z), np.nan))
        at = np.unravel_index(np.nanargmax(size), size.shape)[:-2]
        names = ["", *failed.output.axes]
        places = [f"{name} {index}" for name, index in zip(names[1:-2], at, strict=False) if name]
        title = f"Error of {failed.output.name}" + (f" in {', '.join(places)}, where it is worst" if places else "")
        error, axes, sample = size[at], (names[-2], names[-1]), int(at[0]) if at else 0
    maps, note = _maps(case, sample, {one.output.name for one in comparisons if one.status != "pass"})
    try:
        tokens = read_text(tokens_file).replace("\r\n", "\n").removesuffix("\n").split("\n") if tokens_file else []
    except CaseError as problem:  # labels must not change a verdict
        tokens, note = [], f"{note} {problem}"
    length = case.masks["self_attn"].keys
    while tokens and not tokens[-1].strip() and len(tokens) not in (length, case.dims.batch * length):
        tokens.pop()  # blank lines at the end, unless they are needed as tokens
    if len(tokens) == case.dims.batch * length:
        tokens = tokens[sample * length :][:length]
    elif tokens and len(tokens) != length:
        tokens, note = [], f"{note} tokens.txt has {len(tokens)} lines, but there are {length} tokens."
    return Evidence(title, error, axes, maps, tuple(tokens), note.strip())


def _maps(case: Case, sample: int, wrong: set[str]) -> tuple[tuple[AttentionMaps, ...], str]:
    mask = case.masks["self_attn"]
    room = min(MOST_LAYERS, MOST_PROBABILITIES // (case.dims.batch * case.dims.heads * mask.queries * mask.keys))
    possible = case.model.attention_maps(case)
    drawn = dict(list(possible.items())[:room])
    note = ""
    if len(drawn) < len(possible):
        note = f"Attention is drawn for {len(drawn)} of {len(possible)} layers, to bound the size."
    if not drawn:
        return (), note
    computed = evaluate.by_equations(case.with_outputs(drawn.values()), Tensors(case.weights))

    def one_sample(output: Output, values: Array) -> Array:
        shown = np.where(True if output.compared is None else output.compared, values.astype(np.float64), np.nan)
        heads: Array = shown[sample].reshape(-1, *values.shape[-2:])[:MOST_HEADS]
        return heads

    maps = []
    for title, output in drawn.items():
        exact = computed[output.name]
        if case.dims.batched:
            title += f", sample {sample}"
        if case.dims.heads > MOST_HEADS:
            title += f", first {MOST_HEADS} heads"
        own = next((one for one in case.outputs if one.keys == output.keys and one.values is not None), None)
        if own is None or own.values is None:
            maps.append(
                AttentionMaps(title, one_sample(output, exact), None, export_as=case.model.map_name(case, output))
            )
        else:
            theirs, yours = one_sample(own, own.select({own.keys[0]: exact})), one_sample(own, own.values)
            maps.append(AttentionMaps(title, theirs, yours, own.averaged, own.name not in wrong))
    return tuple(maps), note
