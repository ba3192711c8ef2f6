"""Makes a case of a program and its arrays. A first run shows which outputs it has, and what it is made of."""

import functools
import math
from collections.abc import Mapping

import numpy as np

from ...errors import CaseError, did_you_mean
from ...formats.precision import FORMATS, Array
from ...formats.stored import Stored, as_floats, check_finite
from ...naming.names import GRADIENT, skipping_advice
from ...naming.structure import Layer, Stack
from ...numerics.lowering.survey import Survey
from ...numerics.masks import Mask
from ...settings.keys import Settings
from ...settings.stated import Stated
from ..contents import check_complete, filled, forward_order
from ..infer_precision import infer_precision
from ..model import Case, Dimensions
from ..outputs import Output, Rows
from ..weights import Parameter, Weights
from .first_run import first_run, run_exactly, with_own_limits
from .masked import with_masked_elements
from .model import WEIGHED, ModuleModel
from .outputs import Offered, canonical_shape, plain_output
from .pretrained import NO_INPUTS
from .program import Outcome, Program, has_fractions


def read_case(program: Program, stated: Stated, *, every_output: bool) -> Case:
    model = ModuleModel(program, set())
    settings = model.settings({key: statement.value for key, statement in stated.items()})
    inputs = {name: _input(stored, settings.precision) for name, stored in program.inputs.items()}
    model.data = _data(program, inputs)
    weights = Weights(_parameters(program, settings.precision), keeps_types=True)
    run = functools.partial(run_exactly, model, weights, inputs)
    outcome, doubt = first_run(program, functools.partial(run, settings))
    model.first_outputs = outcome.outputs
    offered = Offered(program, outcome, inputs)
    outputs, upstream = _take_outputs(model, offered, settings.precision, every_output)
    if not settings.precision:
        settings = settings._replace(precision=infer_precision(outputs, _input_types(program, model.data)))
    if program.survey.reads_small_limits:
        model.first_outputs, of_limits = with_own_limits(program, outcome, run, settings)
        doubt = doubt or of_limits
    outputs = [_with_masked_elements(model, output, settings.precision) for output in outputs]
    dims = _dimensions(program, outputs)
    mask = _typical_mask(program.survey, dims)
    return Case(
        model=model,
        settings=_described(settings, program.survey, mask),
        stated=stated,
        dims=dims,
        weights=weights,
        inputs=inputs,
        masks={"self_attn": mask},
        rows=offered.padding() or Rows(*np.zeros((3, 1, 1, 1), bool)),
        outputs=tuple(outputs),
        upstream=None if upstream is None else (WEIGHED, upstream),
        torch_oracle=program.name,
        stack=Stack(tuple(Layer(path, place, place) for place, path in enumerate(program.survey.layers))),
        mask_true_applies=False,
        notes=(*program.notes, *_head_note(outcome, outputs)),
        doubt=doubt,
    )


def _head_note(outcome: Outcome, outputs: list[Output]) -> list[str]:
    if "logits" in outcome.outputs and not any("logits" in output.keys for output in outputs):
        return ["the logits were not exported, so the head that computes them was not checked"]
    return []


def _is_float(stored: Stored, precision: str) -> bool:
    return stored.type in FORMATS or (stored.type == "uint16" and precision in ("float16", "bfloat16"))


def _input(stored: Stored, precision: str) -> Array:
    if not _is_float(stored, precision):
        return stored.read() if stored.type == "bool" else stored.read().astype(np.int64)
    values = as_floats(stored, precision).read().astype(np.float64 if stored.type == "float64" else np.float32)
    check_finite(stored.origin, np.where(values == -np.inf, 0, values))  # as in an additive mask
    return values


def _parameters(program: Program, precision: str) -> dict[str, Parameter]:
    trained = {mark.weight for mark in program.marks.values() if mark.is_data}
    parameters = {}
    for name, stored in program.weights.items():
        if name in trained or _is_float(stored, precision):
            stored = as_floats(stored, precision)
        if program.is_users:  # whose code may write to a weight
            stored = stored._replace(read=lambda read=stored.read: read().copy())  # type: ignore[misc]
        parameters[name] = Parameter(stored, stored.shape, np.asarray)
    return parameters


def _data(program: Program, inputs: Mapping[str, Array]) -> set[str]:
    """The inputs whose results get noise. Whole numbers are positions or a mask, unless they are the first: pixels."""
    data = {name for name, values in inputs.items() if has_fractions(values) or GRADIENT + name in program.others}
    first = next(iter(inputs), None)
    if first is not None and (inputs[first].dtype.kind == "f" or program.inputs[first].type == "uint8"):
        data.add(first)
    return data


def _with_masked_elements(model: ModuleModel, output: Output, precision: str) -> Output:
    exact = model.first_outputs.get(output.keys[0])
    if exact is None or not output.is_final or not exact.numel():
        return output
    values = exact.reshape(canonical_shape(tuple(exact.shape))).numpy()
    output = with_masked_elements(output, output.select({output.keys[0]: values}), precision)
    if output.holds_lowest:
        model.masked.add(output.keys[0])
    return output


def _take_outputs(
    model: ModuleModel, offered: Offered, precision: str, every_output: bool
) -> tuple[list[Output], Array | None]:
    program, outputs = model.program, []
    gradients = _gradients(program, offered.inputs)
    upstream: dict[str, Array] = {}
    for name, stored in program.others.items():
        bare = name.removeprefix(GRADIENT)
        if output := offered.find(name, stored.shape) or gradients.get(name):
            outputs.append(filled(output, stored, precision))
        elif name != bare and (output := offered.find(bare, ())) and output.depth is None:
            if stored.shape != output.shape:
                raise CaseError(
                    f"{stored.origin} has the shape {list(stored.shape)}, but {bare} has {list(output.shape)}."
                )
            upstream[output.keys[0]] = _input(as_floats(stored, precision), precision).reshape(-1)
        else:
            raise _unused_error(program, name, stored, [*offered.outcome.outputs, *program.weights, *gradients])
    outputs.sort(key=lambda output: (output.is_gradient, forward_order(output)))
    if every_output:
        wanted = [*(offered.find(name, ()) for name in offered.usual), *(gradients.values() if upstream else ())]
        held = {output.keys for output in outputs}
        outputs += {output.keys: output for output in wanted if output and output.keys not in held}.values()
    check_complete(outputs, bool(upstream))
    model.weighed = tuple(upstream)
    return outputs, np.concatenate(list(upstream.values())) if upstream else None


def _gradients(program: Program, inputs: Mapping[str, Array]) -> dict[str, Output]:
    found = {}
    for name, values in inputs.items():
        if values.dtype.kind == "f":
            found[GRADIENT + name] = plain_output(GRADIENT + name, "input gradient", GRADIENT + name, values.shape)
    trained = {mark.weight for mark in program.marks.values() if mark.is_data}
    for name, own in program.weight_names.items():
        if own in trained:
            shape = program.weights[own].shape
            found[GRADIENT + name] = plain_output(GRADIENT + name, "weight gradient", GRADIENT + own, shape)
    return found


def _unused_error(program: Program, name: str, stored: Stored, known: list[str]) -> CaseError:
    advice = skipping_advice(name.lower())
    if program.kind == "transformers" and name.endswith(("weight", "bias", "gamma", "beta")):
        advice = (
            "If the model uses it, config.json names the wrong class or has the wrong sizes. If it belongs to another "
            "head, such as a pooler, add it to `ignore`."
        )
    if program.kind == "transformers" and name in NO_INPUTS:
        return CaseError(f"{stored.origin} is not supported: a model runs without a loss or a cache. {advice}")
    return CaseError(
        f'{stored.origin} is "{name}", which is no weight, input or output of {program.name}.'
        f"{did_you_mean(name, known)} {advice}"
    )


def _input_types(program: Program, data: set[str]) -> list[str]:
    """The number types that the computation starts from."""
    types = [program.inputs[name].type for name in data if program.inputs[name].type != "uint8"]
    if not types:
        types = [
            stored.type for stored in [*program.weights.values(), *program.inputs.values()] if stored.type in FORMATS
        ]
    return [*types, "float32"] if program.survey.casts_to_float32 and "float64" in types else types


def _dimensions(program: Program, outputs: list[Output]) -> Dimensions:
    """As far as a module has them."""
    survey = program.survey
    shapes = [output.shape for output in outputs if output.role in ("tokens", "input gradient")]
    widest = max(shapes or [()], key=lambda shape: math.prod(shape[:-1]))
    batch, queries, has_tokens = 1, math.prod(widest[:-1]), False
    for name in "input_ids", "decoder_input_ids":
        if name in program.inputs and len(program.inputs[name].shape) == 2:
            (batch, queries), has_tokens = program.inputs[name].shape, True
    heads, head_dim = survey.usual("num_heads", 1), survey.usual("head_dim", 1)
    keys = max(survey.settings.get("key_len", [1]))
    return Dimensions(batch, queries, keys, heads * head_dim, heads, heads, head_dim, has_tokens)


def _typical_mask(survey: Survey, dims: Dimensions) -> Mask:
    """The one with the most for a fault to change."""
    return max(
        survey.masks,
        key=lambda mask: (mask.has_window, mask.causal, len(mask.arrays)),
        default=Mask(dims.queries, dims.keys),
    )


def _described(settings: Settings, survey: Survey, mask: Mask) -> Settings:
    """With the usual arguments of the module's operators, which messages compare a fault with. They change no run."""
    keys = "activation", "layer_norm_eps", "norm_type", "rope_base"
    settings = settings._replace(**{key: survey.usual(key, getattr(settings, key)) for key in keys})
    if mask.causal and mask.left is not None:
        return settings._replace(is_causal=True, sliding_window=mask.left + 1)
    sides = (-1 if side is None else side for side in (mask.left, mask.right))
    return settings._replace(is_causal=mask.causal, window_left=next(sides), window_right=next(sides))
