"""The outputs that a Transformer case may hold, and the shape that each must have."""

from dataclasses import dataclass

from ...formats.precision import Array
from ...formats.stored import Shape
from ...naming.names import GRADIENT
from ...settings.keys import Settings
from ..model import Dimensions
from ..outputs import Output
from ..slots import ATTENTION_MAP, HEADS, Sizes, Slot
from ..weights import Weights
from .inputs import Batching
from .slots import ATTENDED, INPUTS, LOGITS, STATE, VOCABULARY, Blueprint


@dataclass(frozen=True)
class OutputShapes:
    """Everything that decides the shapes of the outputs."""

    blueprint: Blueprint
    shows_layers: bool  # it has hidden states and a map for each layer
    settings: Settings
    dims: Dimensions
    batching: Batching
    weights: Weights
    sizes: Sizes

    def find(self, name: str, exported: Shape) -> Output | None:
        layers = self.blueprint.stack.layers
        family, _, number = name.partition(".")
        if name == "y":
            return self._final(STATE if layers else ATTENDED, exported)
        if name == "logits" and self.sizes.get(VOCABULARY):
            return self._final(LOGITS, exported)
        if name == "attn_weights" and len(layers) <= 1 and "tgt" not in self.blueprint.inputs:
            return self._attention(name, 0, exported)
        if family == "hidden_states" and self.shows_layers and int(number) <= len(layers):
            return self._tokens(STATE._replace(name=name), exported)._replace(depth=int(number))
        if family == "attentions" and self.shows_layers and int(number) < len(layers):
            return self._attention(name, int(number), exported)._replace(depth=int(number) + 1)
        return None

    def input_gradients(self) -> dict[str, Output]:
        found = {}
        for slot in (INPUTS[name] for name in self.blueprint.inputs if name != "input_ids"):
            name, shape = GRADIENT + slot.name, self.batching.exported(*self.sizes.of(slot))
            found[slot.name] = Output(name, "input gradient", (name,), shape, self.batching.view, self._words(slot))
        return found

    def _words(self, slot: Slot) -> tuple[str, ...]:
        return slot.words(self.dims.batched)

    def _final(self, slot: Slot, exported: Shape) -> Output:
        """An inference engine returns only the row from which it samples the next token."""
        batch, queries, width = self.sizes.of(slot)
        one_row: list[Shape] = [(batch, width), (batch, 1, width) if self.settings.batch_first else (1, batch, width)]
        if batch == 1:
            one_row.append((width,))
        if not (self.blueprint.is_language_model and self.settings.is_causal and exported in one_row):
            return self._tokens(slot, exported)

        def view(array: Array) -> Array:
            return array.reshape(batch, 1, width)

        return Output(slot.name, "tokens", (slot.name,), exported, view, self._words(slot), first_row=queries - 1)

    def _rows(self, exported: Shape, axis: int) -> int:
        """Against a KV cache, a self-attending model may export its last steps alone."""
        settings, queries = self.settings, self.dims.queries
        decoding = settings.is_causal and settings.causal_align == "bottom_right" and "q" not in self.blueprint.inputs
        return min(exported[axis], queries) if decoding and len(exported) >= -axis else queries

    def _tokens(self, slot: Slot, exported: Shape) -> Output:
        batch, queries, width = self.sizes.of(slot)
        batching = self.batching
        rows = self._rows(exported, -3 if batching.batched and not batching.batch_first else -2)
        shape, words = batching.exported(batch, rows, width), self._words(slot)
        return Output(slot.name, "tokens", (slot.name,), shape, batching.view, words, first_row=queries - rows)

    def _attention(self, name: str, place: int, exported: Shape) -> Output:
        dims, layers = self.dims, self.blueprint.stack.layers
        prefix = f"{layers[place].prefix}self_attn." if layers else ""
        appended_keys = (f"{prefix}bias_k" in self.weights) + self.settings.add_zero_attn
        batch_first = Batching(dims.batched, True)  # as in torch, whatever batch_first says
        averaged, rows = len(exported) == 2 + dims.batched, self._rows(exported, -2)
        heads = () if averaged else (dims.heads,)
        return Output(
            name=name,
            role="attention",
            keys=(f"attentions.{place}",),
            shape=batch_first.exported(dims.batch, *heads, rows, dims.keys + appended_keys),
            view=batch_first.view,
            axes=tuple(word for word in self._words(ATTENTION_MAP) if not (averaged and word == HEADS.word)),
            averaged=averaged,
            first_row=dims.queries - rows,
        )
