"""A program as a `Model`."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ...formats.precision import Array
from ...numerics.run import Run
from ..evaluate import NAMED
from ..model import ARITHMETIC_KEYS, Case, Model, Part
from ..outputs import Output
from .masked import lowest_value
from .outputs import canonical_shape
from .program import Program, execute, has_fractions

WEIGHED = "outputs with a gradient"  # all of them, in one vector


@dataclass(eq=False)
class ModuleModel(Model):
    program: Program
    data: set[str]  # the inputs whose results get noise
    first_outputs: dict[str, Tensor] = field(default_factory=dict)  # of the survey, which was an exact run
    weighed: tuple[str, ...] = ()  # the outputs whose upstream gradients the case has
    masked: set[str] = field(default_factory=set)  # the outputs that hold -inf, or the lowest number of their type

    keys = ARITHMETIC_KEYS
    has_projections = has_layers = True
    runs_together = False

    def __post_init__(self) -> None:
        self.kind, self.title, self.survey, self.preset = self.program.kind, self.program.name, self.program.survey, {}

    def gets_noise(self, name: str, values: Array) -> bool:
        return name in self.data and has_fractions(values)

    def forward(
        self, case: Case, run: Run, inputs: dict[str, Tensor], wanted: set[str], dtype: torch.dtype, *, oracle: bool
    ) -> dict[str, Tensor]:
        is_plain = oracle and not run.patches and run.tap is None and not case.wants_gradients
        outputs = self.first_outputs if is_plain else execute(self.program, run, inputs, self.data, dtype).outputs
        values = {name: value.reshape(canonical_shape(tuple(value.shape))) for name, value in outputs.items()}
        for name in self.masked & values.keys():
            values[name] = values[name].clamp_min(lowest_value(case.settings.precision))
        if WEIGHED in wanted:
            values[WEIGHED] = torch.cat([outputs[name].flatten() for name in self.weighed])
        return values

    def parts(self, case: Case) -> list[Case]:
        """One run judges all layers, each from the user's own input to it. Another goes from end to end."""
        states = [output for output in case.outputs if output.depth is not None]
        feeds = {
            output.keys[0].removeprefix(NAMED): values
            for output in states
            if output.keys[0].startswith(NAMED) and (values := output.as_feed(case.settings.precision)) is not None
        }
        if not feeds:
            return [case]
        final = tuple(output for output in case.outputs if output.depth is None)
        layers = replace(case, outputs=tuple(states), feeds=feeds, upstream=None)
        return [layers, replace(case, outputs=final)] if final else [layers]

    def narrowed(self, case: Case, output: Output) -> Case:
        if output.depth is None:
            return case
        paths = self.program.survey.layers
        fed = [one for one in case.outputs if one.keys[0].removeprefix(NAMED) in case.feeds]
        start = max((one.depth for one in fed if one.depth is not None and one.depth < output.depth), default=None)
        between = paths[start : output.depth]
        if not between:
            return replace(case, outputs=(output,), part=Part(f"the input to {paths[0] if paths else 'the layers'}"))
        words = between[0] if len(between) == 1 else f"{between[0]} to {between[-1]}"
        extras = ["what comes before"] if start is None else []
        if not output.keys[0].startswith(NAMED) and output.role == "tokens":
            extras.append("any final norm")
        words += f" (with {' and '.join(extras)})" if extras else ""
        number = between[0].rpartition(".")[2]
        layer = int(number) if len(between) == 1 and number.isdecimal() else None
        share = output.depth / len(paths)
        part = Part(words, layer, tuple(between) if not extras else ())
        return replace(case, outputs=(output,), part=part, share_of_work=share)

    def map_name(self, case: Case) -> str:
        return "attentions.N" if self.kind == "transformers" and "decoder_input_ids" not in case.inputs else ""

    def sizes(self, case: Case) -> dict[str, int]:
        sizes = {"B": case.dims.batch, "L": case.dims.queries} if case.dims.batched else {}
        return sizes | {"layers": case.layers} if case.layers > 1 else sizes
