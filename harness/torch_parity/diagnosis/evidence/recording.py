"""Runs a case, and keeps the probabilities of every attention in it."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...formats.precision import Array
from ...models.model import Case
from ...models.tensors import Tensors
from ...numerics import steps
from ...numerics.attention import Context, attend
from ...numerics.run import Patch, Run, Step
from ...verdict.expectation import working_type
from ..probe import try_changes

_WRITTEN_OUT = " (softmax)"  # ends the name of that value in a module


class Recording:
    def __init__(self, case: Case, room: int, changes: Sequence[Patch] = ()) -> None:
        """It keeps at most `room` probabilities."""
        self.maps: dict[str, Array] = {}  # [B, H, L, S], by the attention's path, such as "layers.1.self_attn"
        self.left_out = 0
        self._paths, self.room = case.part.paths, room
        outputs = tuple(output for output in case.outputs if not output.is_gradient) or case.outputs
        survey = case.model.survey
        self.outputs = None
        if survey is None or steps.softmax in survey.paths:
            patches = [*changes, Patch(attend, self._attend)]
            watch = self._watch if survey else None
            self.outputs = try_changes(
                replace(case, outputs=outputs), Tensors(case.weights), patches, working_type(case), watch
            )

    def _wants(self, path: str, size: int) -> bool:
        if self._paths and not any(f"{path}.".startswith(f"{own}.") for own in self._paths):
            return False
        if size > self.room:
            self.left_out += 1
            return False
        self.room -= size
        return True

    def _keep(self, path: str, probabilities: Tensor) -> None:
        while path in self.maps:  # a module that is called again
            path += "'"
        self.maps[path] = probabilities.detach().to(torch.float32, copy=True).numpy()

    def _attend(self, step: Step, run: Run, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        path = run.site.strip("./")
        is_wanted = q.ndim == 4 and self._wants(path, q[..., 0].numel() * k.shape[-2])
        if is_wanted and context.keep is None:
            context = context._replace(keep=[])
        mixed: Tensor = step(run, q, k, v, context)
        if is_wanted and context.keep:
            self._keep(path, context.keep[-1])
        return mixed

    def _watch(self, name: str, value: Tensor) -> None:
        path, found, _ = f" {name}".partition(_WRITTEN_OUT)
        if found and value.ndim == 4 and self._wants(path.strip(), value.numel()):
            self._keep(path.strip(), value)
