"""The outputs that a reference offers: their names, shapes and axes, and which of their rows are compared."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ...errors import CaseError
from ...formats.precision import Array
from ...formats.stored import Shape
from ...numerics.lowering.modules import layer_input_name
from ..evaluate import NAMED
from ..outputs import Output, Role, Rows
from ..slots import ATTENTION_MAP
from .program import Outcome, Program

_NUMBERED = re.compile(r"(.*)(hidden_states|attentions)\.(\d+)")
_ALONG_THE_WAY = re.compile(r"hidden_states|\.\d+$")  # such as image_hidden_states and router_logits.0
_TOKEN_AXES = ("sample", "position", "channel")


def canonical_shape(shape: Shape) -> Shape:
    """The verdict works on rows, so a number or a vector becomes one."""
    return shape if len(shape) > 1 else (1, math.prod(shape))


def plain_output(name: str, role: Role, key: str, shape: Shape) -> Output:
    canonical = canonical_shape(shape)
    axes = tuple(f"axis-{axis} index" for axis in range(len(shape))) if len(shape) > 1 else ("", "element")
    return Output(name, role, (key,), shape, lambda array: array.reshape(canonical), axes)


@dataclass(frozen=True)
class Offered:
    program: Program
    outcome: Outcome
    inputs: Mapping[str, Array]

    @property
    def usual(self) -> list[str]:
        """What `parity reference` gives."""
        names = [name for name, value in self.outcome.outputs.items() if value.is_floating_point()]
        return ["y" if name == self._main else name for name in names]

    @property
    def _main(self) -> str:
        """The output that `y` stands for."""
        outputs = self.outcome.outputs
        return next((name for name in ("y", "last_hidden_state") if name in outputs), next(iter(outputs), ""))

    def find(self, name: str, exported: Shape) -> Output | None:
        key = self._main if name == "y" else name
        if (value := self.outcome.outputs.get(key)) is None:
            return None
        if not value.is_floating_point():
            raise CaseError(
                f"{name} of {self.program.name} holds {str(value.dtype).removeprefix('torch.')} values, which rounding "
                "cannot judge. Compare them yourself, and add the array to `ignore`."
            )
        output = plain_output(name, "tokens", key, tuple(value.shape))
        if self.program.kind != "transformers":
            return output
        if value.ndim == 3:
            output = output._replace(axes=_TOKEN_AXES)
        elif value.ndim == 2:
            output = output._replace(axes=("sample", "channel"))
        if numbered := _NUMBERED.fullmatch(key):
            output = self._numbered(output, numbered[1], numbered[2], int(numbered[3]))
        elif key == "encoder_last_hidden_state":
            output = output._replace(depth=self._depth("encoder_", math.inf))
        elif _ALONG_THE_WAY.search(key):
            output = output._replace(is_intermediate=True)
        elif self.program.generates and value.ndim == 3:
            output = _last_token(output, exported)
        return self._without_padding(output, key, tuple(value.shape))

    def _numbered(self, output: Output, side: str, family: str, number: int) -> Output:
        if family == "attentions":
            axes = ATTENTION_MAP.words(batched=True) if len(output.shape) == 4 else output.axes
            return output._replace(
                role="attention", axes=axes, depth=self._depth(side.replace("cross", "decoder"), number + 1)
            )
        layer = self.outcome.layers.get(output.keys[0])
        keys = (NAMED + layer_input_name(layer),) if layer and len(output.shape) > 1 else output.keys
        return output._replace(keys=keys, depth=self._depth(side, number))

    def _depth(self, side: str, number: float) -> int:
        """How many layers have run when this hidden state is known."""
        layers = self.program.survey.layers
        if layer := self.outcome.layers.get(f"{side}hidden_states.{number}"):
            return layers.index(layer)
        own = [path for path in layers if "encoder" in path and "decoder" not in path] if side == "encoder_" else layers
        is_last = f"{side}hidden_states.{number + 1}" not in self.outcome.outputs
        return len(own) if is_last else int(min(number, len(own) - 1))

    def _without_padding(self, output: Output, key: str, shape: Shape) -> Output:
        rows = self.padding(key)
        if rows is None or "vision" in key or "image" in key:
            return output
        batch, _, length = rows.left_out.shape
        if len(shape) == 2 and key.endswith("_logits") and shape == (batch, length):  # of an answer's start or end
            return output._replace(rows=rows.changed(lambda flags: flags[:, 0]))
        if len(shape) != len(ATTENTION_MAP.axes if output.role == "attention" else _TOKEN_AXES):
            return output
        return output.leaving_out(rows) if (shape[0], shape[-2]) == (batch, length) else output

    def padding(self, key: str = "") -> Rows | None:
        """A padded position has no use. One before the first token sees no key in a causal model, and may be NaN."""
        is_decoded = any(name.startswith("decoder_input") for name in self.inputs) and not key.startswith("encoder_")
        mask = self.inputs.get("decoder_attention_mask" if is_decoded else "attention_mask")
        if mask is None or mask.ndim != 2 or self.program.kind != "transformers" or mask.all():
            return None
        if not mask.any():
            raise CaseError("attention_mask is 0 everywhere, so it hides every token. 1 attends.")
        padded = mask[:, None] == 0
        blind = (
            np.logical_and.accumulate(padded, -1) if self.program.generates else padded & padded.all(-1, keepdims=True)
        )
        return Rows(padded, blind, blind)


def _last_token(output: Output, exported: Shape) -> Output:
    """An inference engine returns only the row from which it samples the next token."""
    batch, length, width = output.shape
    if exported not in [(batch, width), (batch, 1, width), *([(width,)] if batch == 1 else [])]:
        return output
    return output._replace(shape=exported, view=lambda array: array.reshape(batch, 1, width), first_row=length - 1)
