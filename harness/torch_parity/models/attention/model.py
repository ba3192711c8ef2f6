"""`kind = "attention"`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from ...formats.precision import Array
from ...numerics.run import Run
from ...settings.keys import HEAD_LAYOUTS
from ...settings.stated import Stated
from ..contents import Contents
from ..model import ATTENTION_KEYS, COMMON_KEYS, MOST_HEADS, Case, Guess, Kind
from .forward import forward
from .layouts import Layout
from .read import read_case
from .values import AttentionDrawing

_ARRAY_SWITCHES = ("key_lengths", "cu_seqlens_q", "block_table", "alibi_slopes", "sinks", "lse")
_ALWAYS_STATED = ("is_causal", "causal_align", "sliding_window", "window_left", "window_right", "softcap")
_LONG_KEYS = (127, 128, 129, 200, 255, 257)  # past the usual tiles of a kernel


class Attention(Kind):
    kind = "attention"
    keys = (
        COMMON_KEYS | ATTENTION_KEYS | {"key_len", "head_layout", "output_layout", "value_head_dim", *_ARRAY_SWITCHES}
    )
    preset = MappingProxyType({"mask_true": "attend"})  # as in torch's function, ONNX and FlashAttention

    def read(self, contents: Contents) -> Case:
        return read_case(self, contents)

    def forward(
        self, case: Case, run: Run, inputs: dict[str, Tensor], wanted: set[str], dtype: torch.dtype, *, oracle: bool
    ) -> dict[str, Tensor]:
        return forward(case, run, inputs, wanted, oracle=oracle)

    def shortened(self, case: Case, first_wrong_query: int, count: int) -> Case | None:
        """Queries do not depend on each other."""
        start = max(0, min(first_wrong_query, case.dims.queries - count))
        stop = min(start + count, case.dims.queries)
        rows = case.rows.changed(lambda flags: flags[..., start:stop])
        outputs = [
            output._replace(values=output.values[:, :, start:stop], rows=None).leaving_out(rows)
            for output in case.outputs
            if output.role == "tokens" and output.values is not None
        ]
        return replace(
            case.with_outputs(outputs),
            dims=case.dims._replace(queries=stop - start),
            inputs={**case.inputs, "q": case.inputs["q"][:, :, start:stop]},
            masks={"self_attn": case.masks["self_attn"].of_queries(start, stop)},
            rows=rows,
            upstream=None,
        )

    def map_name(self, case: Case) -> str:
        return "attn_weights"

    def readings(self, stated: Stated) -> Iterator[list[Guess]]:
        layouts: list[Guess] = [{}] if "head_layout" in stated else [{"head_layout": one} for one in HEAD_LAYOUTS]
        rivals = []
        for guess in layouts:
            letters = guess.get("head_layout") or stated["head_layout"].value
            heads: list[Guess] = [{}]
            if Layout(letters).merged and "num_heads" not in stated:
                heads = [{"num_heads": count} for count in range(1, MOST_HEADS + 1)]
            outputs: list[Guess] = [{}]
            if "output_layout" not in stated and len(letters) == 4:
                outputs += [{"output_layout": one} for one in ("bhld", "blhd", "ble") if one != letters]
            rivals += [guess | count | output for count in heads for output in outputs]
        yield rivals
        for meaning in () if "mask_true" in stated else ("attend", "ignore"):
            yield [guess | {"mask_true": meaning} for guess in rivals]

    def sweep_defaults(self) -> dict[str, Any]:
        defaults = self.settings({})
        return {key: getattr(defaults, key) for key in _ALWAYS_STATED} | dict.fromkeys(_ARRAY_SWITCHES, False)

    def sweep_options(self) -> dict[str, Sequence[Any]]:
        options = super().sweep_options()
        return options | {
            "query_len": [1] * (len(options["query_len"]) // 5) + list(options["query_len"]),  # steps of a decoding
            "key_len": sorted([*options["key_len"], *_LONG_KEYS * 5]),
            "batch": [batch for batch in options["batch"] if batch],
            "values": ["normal"] * 4 + ["peaked"] * 3 + ["large", "offset", "offset"],
        }

    def complete(self, drawn: Mapping[str, Any]) -> dict[str, Any]:
        """Features that cannot go together give way to each other."""
        settings = {"head_layout": "bhld" if drawn["batch"] else "hld", **drawn}
        if settings["cu_seqlens_q"]:
            settings["head_layout"] = "lhd"
        layout = Layout(settings["head_layout"])
        settings["batch"] = max(1, settings["batch"]) if layout.batched or settings["cu_seqlens_q"] else 0
        if "output_layout" in settings and not layout.batched:
            settings["output_layout"] = settings["output_layout"].replace("b", "")
        if layout.letters == "ld":
            settings |= {"num_heads": 1, "num_kv_heads": 1}
        if settings["block_table"]:
            settings["key_lengths"] = True
        if settings["block_table"] or settings["cu_seqlens_q"]:
            settings["attn_mask"] = "none"
        settings.setdefault("num_kv_heads", settings["num_heads"])
        settings.setdefault("value_head_dim", settings["head_dim"])
        return settings

    def needs_a_key_for_each_query(self, drawn: Mapping[str, Any]) -> bool:
        return False  # a query that sees no key gives zeros

    def draw(self, settings: Mapping[str, Any]) -> dict[str, Array]:
        return AttentionDrawing(settings).draw()
