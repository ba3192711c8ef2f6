"""Attention maps: torch's, beside the user's own or those that the cause of a failure would give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...formats.precision import Array
from ...models.model import Case
from ...models.outputs import Output
from ...numerics.run import Patch
from ...results.cases import OutputResult
from ...results.pictures import Axis, Picture
from .cells import fitted, labelled, pooled, some_samples, worst_cell
from .recording import Recording
from .tokens import Tokens, of_queries

MOST_PROBABILITIES = 2**25  # that are held at once: 128 MiB
MOST_VALUES = 2**20  # of one case: 5 MiB of the page
MOST_MAPS = 48  # with more, each would have too few cells
VISIBLE = 1e-3  # a smaller change of a probability is not worth a picture
_CROSS_WORDS = ("cross", "encoder_attn", "encdec", "multihead_attn")  # what modules call a cross-attention


@dataclass(eq=False)
class _Map:
    path: str
    exact: Array  # [B, H or 1, L, S]
    other: Array | None = None
    output: Output | None = None  # if `other` is the user's own

    @property
    def difference(self) -> Array | None:
        return None if self.other is None else np.nan_to_num(self.other - self.exact, nan=np.inf, posinf=np.inf)


def attention_pictures(
    case: Case,
    failing: Case,
    results: Mapping[str, OutputResult],
    cause: Sequence[Patch],
    tokens: Tokens,
    sample: int,
) -> tuple[tuple[Picture, ...], int, str]:
    """`failing` is a part of the case. Also gives the one to show first, and words for what was left out."""
    maps, nearest, left_out = _recorded(_layer_parts(case), failing, cause)
    wrong = [
        one for one in maps if one.other is not None and not (one.output and results[one.output.name].status == "pass")
    ]
    first = next(iter([*wrong, *nearest, *maps]), None)
    pictures = []
    for one in maps:
        room = MOST_VALUES // 2 if one is first else MOST_VALUES // (2 * len(maps))
        room //= 1 if one.other is None else 3  # panes
        pictures.append(_picture(case, one, tokens, sample, room, is_wrong=one in wrong))
    note = f"{left_out} of the attention maps are not drawn, to bound the size." if left_out else ""
    return tuple(pictures), maps.index(first) if first else 0, note


def _layer_parts(case: Case) -> list[Case]:
    """Those that start from the user's hidden states, without the last one, which goes through all layers again."""
    parts = case.model.parts(case)
    return [part for part in parts if any(output.depth is not None for output in part.outputs)] or parts


def _recorded(parts: list[Case], failing: Case, cause: Sequence[Patch]) -> tuple[list[_Map], list[_Map], int]:
    """The maps in the order of the layers, those of the failing part, and how many found no room."""
    own = Recording(failing, MOST_PROBABILITIES)
    with_cause = Recording(failing, MOST_PROBABILITIES, cause).maps if cause and own.maps else {}
    is_whole = len(parts) == 1 and not failing.part.paths
    maps: list[_Map] = []
    room, left_out = own.room, 0
    for part in [failing] if is_whole else parts:
        recording = own if is_whole else Recording(part, room)
        room, left_out = recording.room, left_out + recording.left_out
        maps += [one for path in recording.maps for one in _compared(part, recording, path, with_cause.get(path))]
    missing = own.maps.keys() - {one.path for one in maps}
    maps += [one for path in own.maps if path in missing for one in _compared(failing, own, path, with_cause.get(path))]
    nearest = [one for one in maps if one.path in own.maps][:MOST_MAPS]
    kept = nearest + [one for one in maps if one.path not in own.maps][: MOST_MAPS - len(nearest)]
    return [one for one in maps if one in kept], nearest, max(0, left_out - len(missing)) + len(maps) - len(kept)


def _compared(case: Case, recording: Recording, path: str, with_cause: Array | None) -> list[_Map]:
    """An export is recognised by torch's values for it, since only a model knows which attention it comes from."""
    exact = recording.maps[path]
    differs = with_cause is not None and with_cause.shape == exact.shape and not _is_near(with_cause, exact)
    by_head = _Map(path, exact, with_cause if differs else None)
    for output in case.outputs if recording.outputs else ():
        if output.role != "attention" or output.values is None or recording.outputs is None:
            continue
        selected, expected = output.select({output.keys[0]: exact}), recording.outputs[output.name]
        if selected.shape == expected.shape and _is_near(selected, expected):
            shape = len(exact), -1, *selected.shape[-2:]
            own = _Map(path, selected.reshape(shape), output.values.astype(np.float64).reshape(shape), output)
            return [own, by_head] if output.averaged else [own]
    return [by_head]


def _is_near(first: Array, second: Array) -> bool:
    return np.allclose(first, second, rtol=0, atol=VISIBLE, equal_nan=True)


def _picture(case: Case, one: _Map, tokens: Tokens, sample: int, room: int, *, is_wrong: bool) -> Picture:
    batch, heads, queries, keys = one.exact.shape
    first_row = one.output.first_row if one.output else 0
    layer, title = _place(case, one.path)
    has_two_sequences = bool(case.encoder.layers) or any(name.startswith("decoder_input") for name in case.inputs)
    is_encoder = has_two_sequences and "encoder" in layer and "decoder" not in layer
    is_cross = any(word in title.lower() for word in _CROSS_WORDS)

    panes = {"torch": one.exact}
    if one.other is not None and (difference := one.difference) is not None:
        other = np.where(np.isfinite(one.other), one.other, np.inf)
        panes |= {"yours" if one.output else "with the cause": other, "difference": difference}
    left_out = case.rows.left_out[..., first_row:, None]
    if (
        not is_encoder
        and left_out.shape[0] == batch
        and left_out.shape[1] in (1, heads)
        and left_out.shape[2] == queries
    ):
        panes = {name: np.where(left_out, np.nan, values) for name, values in panes.items()}
    if is_wrong:
        sample = worst_cell(np.abs(panes["difference"]))[0]

    rows, columns, count = fitted(Axis("query", queries, first_row), Axis("key", keys), heads, room)
    samples = some_samples(batch, count, min(sample, batch - 1))
    panes = {name: pooled(values[list(samples)], rows, columns) for name, values in panes.items()}
    if not is_encoder:
        rows = labelled(rows, of_queries(case, tokens), samples)
        columns = columns if is_cross else labelled(columns, tokens, samples)
    picture = Picture(
        panes=panes,
        samples=samples,
        sample_name="sample" if batch > 1 else "",
        heads=tuple(f"head {head}" for head in range(heads)),
        rows=rows,
        columns=columns,
        worst=worst_cell(np.abs(panes["difference"])) if is_wrong else None,
        title=title,
        layer=layer,
        caption=_caption(case, one, is_wrong=is_wrong),
    )
    if one.output and one.output.averaged:
        return replace(picture, heads=("mean of the heads",), title=f"{title}, mean of the heads")
    return picture


def _place(case: Case, path: str) -> tuple[str, str]:
    """The layer that an attention lies in, and its name there."""
    for layer in (*case.encoder.layers, *case.stack.layers):
        prefix = layer.prefix.removesuffix(".")
        if prefix and path.startswith(f"{prefix}."):
            return prefix, path.removeprefix(f"{prefix}.")
    return "", path or "attention"


def _caption(case: Case, one: _Map, *, is_wrong: bool) -> str:
    if one.output:
        verdict = "differs from torch's" if is_wrong else "matches torch's within rounding noise"
        return f"Your {one.output.name} {verdict}."
    name = case.model.map_name(case)
    advice = f" Export {name} to see your own." if name and not any(o.role == "attention" for o in case.outputs) else ""
    if one.other is not None:
        return f"The second map is torch's with the cause above planted in it. It is not read from your code.{advice}"
    return f"These are torch's maps.{advice}"
