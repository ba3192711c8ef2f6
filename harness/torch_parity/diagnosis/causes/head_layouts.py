"""A kernel that takes its arrays for another order of axes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from ...models.model import Case
from ...numerics.attention import Context, attend
from ...numerics.masks import Mask
from ...numerics.run import Run, Step
from . import needs
from .entry import Cause, Variant, both, wrapping


def _layouts(case: Case) -> Iterator[Variant]:
    stated = case.settings.head_layout
    other = {"bhld": "blhd", "blhd": "bhld", "hld": "lhd", "lhd": "hld"}[stated]
    heads_first = stated.index("h") < stated.index("l")

    def as_read(x: Tensor) -> Tensor:
        """What a kernel with the other strides finds in the same memory."""
        *front, heads, length, features = x.shape
        if heads_first:
            return x.reshape(*front, length, heads, features).transpose(-2, -3)
        return x.transpose(-2, -3).reshape(x.shape)

    def as_written(y: Tensor) -> Tensor:
        *front, heads, length, features = y.shape
        if heads_first:
            return y.transpose(-2, -3).reshape(y.shape)
        return y.reshape(*front, length, heads, features).transpose(-2, -3)

    def over_heads(step: Step, run: Run, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        mask = Mask(q.shape[-3], k.shape[-3]).with_settings(run.settings)
        y: Tensor = step(run, *(x.transpose(-2, -3) for x in (q, k, v)), context._replace(mask=mask))
        return y.transpose(-2, -3)

    def reads(step: Step, run: Run, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Any:
        return step(run, as_read(q), as_read(k), as_read(v), context)

    ours, theirs = (f"[{','.join(letters.upper())}]" for letters in (stated, other))
    inputs = wrapping(f"q, k and v are read with the strides of {theirs}, not of {ours}", attend, reads)
    output = wrapping(f"y is written as {theirs}, not as {ours}", attend, lambda step, *given: as_written(step(*given)))
    yield both(f"all arrays are indexed with the strides of {theirs}, not of {ours}", inputs, output)
    yield inputs
    yield output
    if case.dims.queries % case.dims.keys == 0:  # the keys would be the heads of k, which those of q share
        exchanged = wrapping(f"your arrays are {theirs}, though the case takes them for {ours}", attend, over_heads)
        yield replace(exchanged, settings={"head_layout": other}, audited_as=None)


CAUSES = [
    Cause(
        "head-layout",
        "takes `[B,H,L,D]` for `[B,L,H,D]`, or the reverse",
        "Index q, k, v and y in the order that head_layout states",
        _layouts,
        applies=lambda case: case.settings.head_layout in ("bhld", "blhd", "hld", "lhd"),
        needs=(needs.HEADS, needs.QUERIES),
        changes_shapes=True,
        mixes_queries=True,
    ),
]
