"""Finds the outputs that a case holds, and the shape that each must have."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ...errors import CaseError
from ...formats.precision import Array
from ...formats.stored import Stored, as_floats
from ...naming.names import GRADIENT
from ...naming.structure import SINGLE_LAYERS, Structure
from ...settings.keys import LANGUAGE_MODELS, Settings
from ..model import Dimensions, Output
from ..weights import Parameter, Weights, unpacked_names
from .inputs import Batching, read_floats


@dataclass(frozen=True)
class OutputShapes:
    """Everything that decides the shapes of the outputs."""

    structure: Structure
    settings: Settings
    dims: Dimensions
    batching: Batching
    weights: Weights
    widths: Mapping[str, int]  # of "y" and "logits"

    def take_forward(self, data: dict[str, Stored]) -> list[Output]:
        """Remove the forward pass's outputs from `data`."""
        outputs = [output for name, stored in data.items() if (output := self.forward(name, stored.shape))]
        outputs.sort(key=_forward_order)
        return [self._filled(output, data.pop(output.name)) for output in outputs]

    def forward(self, name: str, exported: tuple[int, ...] = ()) -> Output | None:
        """The output of this name, if the kind has it. The exported shape chooses between the forms it may take."""
        kind, layers = self.structure.kind, self.structure.stack.layers
        family, _, number = name.partition(".")
        stacked = kind not in ("mha", "transformer", *SINGLE_LAYERS)
        if name in ("y", "logits") and (last := self._last_token(name, exported)):
            return last
        if name == "y" or (family == "hidden_states" and stacked and int(number) <= len(layers)):
            return self._tokens(name, self.widths["y"], exported)
        if name == "logits" and kind in LANGUAGE_MODELS and self.widths["logits"]:
            return self._tokens(name, self.widths["logits"], exported)
        if name == "attn_weights" and kind in ("mha", "encoder_layer", *LANGUAGE_MODELS) and len(layers) <= 1:
            return self._attention(name, 0, exported)
        if family == "attentions" and stacked and int(number) < len(layers):
            return self._attention(name, int(number), exported)
        return None

    def _last_token(self, name: str, exported: tuple[int, ...]) -> Output | None:
        """An inference engine returns only the row from which it samples the next token."""
        batch, width = self.dims.batch, self.widths[name]
        forms = [(batch, width), (batch, 1, width) if self.settings.batch_first else (1, batch, width)]
        if batch == 1:
            forms.append((width,))
        if self.structure.kind not in LANGUAGE_MODELS or not self.settings.is_causal or exported not in forms:
            return None

        def view(array: Array) -> Array:
            return array.reshape(batch, 1, width)

        return Output(name, "tokens", (name,), exported, view, first_row=self.dims.queries - 1)

    def _rows(self, exported: tuple[int, ...], axis: int) -> int:
        """Against a KV cache, a self-attending model may export its last steps alone."""
        settings, queries = self.settings, self.dims.queries
        decoding = settings.is_causal and settings.causal_align == "bottom_right" and "q" not in self.structure.data
        return min(exported[axis], queries) if decoding and len(exported) >= -axis else queries

    def _tokens(self, name: str, width: int, exported: tuple[int, ...]) -> Output:
        rows = self._rows(exported, -3 if self.batching == (True, False) else -2)
        shape = self.batching.exported(self.dims.batch, rows, width)
        return Output(name, "tokens", (name,), shape, self.batching.view, first_row=self.dims.queries - rows)

    def _attention(self, name: str, place: int, exported: tuple[int, ...]) -> Output:
        dims, layers = self.dims, self.structure.stack.layers
        prefix = f"{layers[place].prefix}self_attn." if layers else ""
        keys = (
            (dims.queries if layers else dims.keys) + (f"{prefix}bias_k" in self.weights) + self.settings.add_zero_attn
        )
        batch_first = Batching(dims.batched, True)  # as in torch, whatever batch_first says
        averaged, rows = len(exported) == 2 + dims.batched, self._rows(exported, -2)
        shape = batch_first.exported(dims.batch, *([] if averaged else [dims.heads]), rows, keys)
        key = f"attentions.{place}"
        return Output(name, "attention", (key,), shape, batch_first.view, None, None, averaged, dims.queries - rows)

    def gradients(
        self, inputs: Mapping[str, Array], parameters: Mapping[str, Parameter]
    ) -> Iterator[tuple[str, Output]]:
        """Every gradient that the case could hold, by the canonical name of what it belongs to."""
        for name, values in inputs.items():
            if name != "input_ids":
                shape = self.batching.exported(*values.shape)
                yield name, Output(GRADIENT + name, "input gradient", (GRADIENT + name,), shape, self.batching.view)
        for name, parameter in parameters.items():
            keys = tuple(GRADIENT + part for part in unpacked_names(name))
            spelling = GRADIENT + self.structure.parameters[name].spelling
            yield name, Output(spelling, "weight gradient", keys, parameter.stored.shape, parameter.view)

    def take_gradients(self, exported: dict[str, Stored], possible: Mapping[str, Output]) -> list[Output]:
        """Remove the gradients of inputs and parameters from `exported`."""
        return [
            self._filled(output._replace(name=self.structure.gradients[name].spelling), exported.pop(name))
            for name, output in possible.items()
            if name in exported
        ]

    def take_upstream(self, exported: dict[str, Stored]) -> tuple[str, Array] | None:
        """Remove `grad.y` or `grad.logits` from `exported`."""
        for name in "logits", "y":
            if name in exported and (output := self.forward(name)):
                stored = exported.pop(name)
                if stored.shape != output.shape:
                    raise CaseError(
                        f"{stored.origin} has the shape {list(stored.shape)}, but {name} has {list(output.shape)}."
                    )
                return name, output.view(read_floats(stored, self.settings))
        return None

    def _filled(self, output: Output, stored: Stored) -> Output:
        stored = as_floats(stored, self.settings.precision)
        is_vector = output.role == "weight gradient" and np.prod(output.shape) == max(output.shape, default=1)
        if is_vector and np.prod(stored.shape) == max(stored.shape, default=1) == np.prod(output.shape):
            return output._replace(stored=stored, values=output.view(stored.read().reshape(output.shape)))
        values = output.view(stored.read()) if stored.shape == output.shape else None
        return output._replace(stored=stored, values=values)


def _forward_order(output: Output) -> tuple[float, int]:
    family, _, number = output.name.partition(".")
    if number:
        return 1, 2 * int(number) + (family == "attentions")
    return 0, ("y", "logits", "attn_weights").index(family)
