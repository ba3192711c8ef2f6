"""Checks that the parameters fit the inputs and each other, and that each has a use."""

from collections.abc import Mapping

from ...errors import CaseError
from ...naming.structure import DECODERS, Stack, Structure, missing_error, unused_error
from ...settings.keys import LANGUAGE_MODELS, Settings
from ..weights import Weights, unpacked_names


class ShapeCheck:
    """Walks the model once. Afterwards, its attributes say what it found."""

    def __init__(self, structure: Structure, weights: Weights, settings: Settings, widths: Mapping[str, int]) -> None:
        self._parameters, self._settings, self._kind = weights.parameters, settings, structure.kind
        self._used: set[str] = set()
        self.torch_has_module = not settings.rope_base
        self.feedforward_widths: set[int] = set()
        self.vocabulary = 0

        if self._kind == "mha":
            q, k, v = (widths.get(name) or widths["x"] for name in "qkv")
            self.width, self.output_width = q, self._attention("", q, k, v, None)
        else:
            self.width = self.output_width = widths.get("x") or widths.get("tgt") or self._length("embed.weight", 1)
            if self._kind in LANGUAGE_MODELS:
                self._language_model(structure, "input_ids" in widths)
            self._stack(structure.encoder, widths.get("src", 0), None)
            memory = (widths.get("mem") or widths["src"]) if self._kind in DECODERS else None
            self._stack(structure.stack, self.width, memory)
        if len(self._used) < len(self._parameters):
            for name, item in structure.parameters.items():
                if not self._used.issuperset(unpacked_names(name)):
                    raise unused_error(item, self._kind)

    def _length(self, name: str, axis: int) -> int:
        if name not in self._parameters:
            raise missing_error(name, self._kind)
        return self._parameters[name].shape[axis]

    def _expect(self, name: str, *shape: int) -> None:
        """Hold a parameter to a shape, if the case has it."""
        if (parameter := self._parameters.get(name)) is None:
            return
        self._used.add(name)
        if parameter.shape != shape:
            layout = " as [out, in]" if len(shape) == 2 else ""
            turned = len(shape) == 2 and shape[1] == parameter.shape[0]
            raise CaseError(
                f"{parameter.stored.origin} has the shape {list(parameter.stored.shape)}, which gives {name} "
                f"{list(parameter.shape)}{layout}; the inputs and the other weights need {list(shape)}. "
                + ('If it is transposed, set weight_layout to "in_out" or "out_in".' if turned else "Export it again.")
            )

    def _linear(self, name: str, fan_in: int, fan_out: int | None = None) -> int:
        rows = self._length(f"{name}.weight", 0)
        self._expect(f"{name}.weight", fan_out or rows, fan_in)
        self._expect(f"{name}.bias", rows)
        return rows

    def _norm(self, prefix: str, width: int) -> None:
        self._expect(f"{prefix}weight", width)
        self._expect(f"{prefix}bias", width)

    def _attention(self, prefix: str, q: int, k: int, v: int, out: int | None) -> int:
        heads = self._settings.num_heads
        queries, keys, values = (
            self._linear(f"{prefix}w_{p}", width) for p, width in zip("qkv", (q, k, v), strict=True)
        )
        if queries % heads:
            raise CaseError(f"num_heads = {heads} does not divide the {queries} outputs of {prefix}w_q. Correct it.")
        head_dim = queries // heads
        kv_heads = keys // head_dim
        if keys % head_dim or heads % kv_heads or values % kv_heads:
            raise CaseError(
                f"With num_heads = {heads}, a head has {head_dim} features, so the {keys} outputs of {prefix}w_k "
                f"and the {values} of {prefix}w_v make no whole groups of heads. Check these three."
            )
        if self._settings.rope_base and head_dim % 2:
            raise CaseError(f"Rotary positions need an even head size, but num_heads = {heads} gives {head_dim}.")
        out = self._linear(f"{prefix}w_o", heads * values // kv_heads, out)
        for name, other, width in ("bias_k", "bias_v", keys), ("bias_v", "bias_k", values):
            if prefix + other in self._parameters:
                self._length(prefix + name, 0)
                self._expect(prefix + name, width)
        self.torch_has_module &= q == queries == keys == values == out
        return out

    def _stack(self, stack: Stack, width: int, memory: int | None) -> None:
        for prefix, _, _ in stack.layers:
            self._attention(f"{prefix}self_attn.", width, width, width, width)
            if memory is not None:
                self._attention(f"{prefix}cross_attn.", width, memory, memory, width)
                self._norm(f"{prefix}norm3.", width)
            hidden = self._linear(f"{prefix}linear1", width)
            self._linear(f"{prefix}linear2", hidden, width)
            self._norm(f"{prefix}norm1.", width)
            self._norm(f"{prefix}norm2.", width)
            if self._kind == "llama":
                self._linear(f"{prefix}gate", width, hidden)
            self.feedforward_widths.add(hidden)
            self.torch_has_module &= self._kind != "llama" and self._settings.norm_type == "layer"
        if stack.norm:
            self._norm(stack.norm, width)

    def _language_model(self, structure: Structure, from_tokens: bool) -> None:
        if from_tokens:  # a whole model
            self._length("norm.weight", 0)
        if from_tokens or "embed.weight" in self._parameters:
            self.vocabulary = self._length("embed.weight", 0)
            self._expect("embed.weight", self.vocabulary, self.width)
        if self._kind == "gpt2" and (from_tokens or "positions.weight" in self._parameters):
            self._expect("positions.weight", self._length("positions.weight", 0), self.width)
        has_logits = "logits" in structure.data or "logits" in structure.gradients
        untied = self._settings.tie_word_embeddings is False or not self.vocabulary
        if "lm_head.weight" in self._parameters or (has_logits and untied):
            self.vocabulary = self._linear("lm_head", self.width)
