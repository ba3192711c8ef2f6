"""Makes a program of a transformers checkpoint. No code comes from the case's folder, and nothing from the network."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import CaseError, MissingArray, blaming, did_you_mean, require
from ...formats.stored import Stored, read_integers
from ...naming.names import GRADIENT
from ...numerics.lowering.marks import Mark
from ...settings.stated import Stated
from ..config_json import Config
from .building import in_float64
from .deferred import Deferring
from .naming import by_name
from .program import Program, flattened
from .signatures import parameters_of

MOST_LAYERS = 2000  # each takes a millisecond to build, before any weight is missed
# Keys that could make transformers fetch code or weights, or that only say how to compute the same numbers.
_REMOVED_KEYS = re.compile(r"_?(attn|experts)_implementation\w*|auto_map|transformers_weights|use_pretrained_backbone")
_REMOVED_KEYS_TOO = ("return_dict", "output_attentions", "output_hidden_states", "dtype", "torch_dtype", "use_kernels")
OWN_CODE = "config.json points to the model's own code, which was not run; transformers' class stood in for it"
UNMASKED_PADDING = "input_ids is padded, but there is no attention_mask, so torch attends to the padding"
NO_INPUTS = ("labels", "past_key_values")


def pretrained_program(config: Config, arrays: list[Stored], stated: Stated) -> Program:
    transformers = require(
        "transformers", f"{config.path} describes a model that transformers must run", "transformers"
    )
    kind = _model_class(transformers, config)
    name, accepted = kind.__name__, [one.name for one in parameters_of(kind.forward)[1:]]
    left = by_name(arrays, stated)
    inputs = {key: _as_input(key, left.pop(key)) for key in accepted if key in left and key not in NO_INPUTS}
    if not inputs:
        message = f"The case has none of the inputs of {name}, such as {kind.main_input_name}. Export them."
        if config.problem:
            message += (
                f" Single layers can be checked only with a config that our own kinds understand: {config.problem}"
            )
        raise MissingArray(message)
    if not any("." in key and not key.startswith((GRADIENT, "hidden_states.")) for key in left):
        raise MissingArray(
            f"The case has no weights for {name}. Put its .safetensors files beside {config.path}, or name their "
            "folder under `include`. A pytorch_model.bin is a pickle, which is never opened: save it again with "
            "save_pretrained."
        )
    wanted = [key.removeprefix(GRADIENT) for key in left]
    wants_maps = any("attentions." in key and key[-1].isdecimal() for key in wanted)
    deferring = Deferring()
    with torch.inference_mode(False):  # the host's, in which no parameter could be made of them
        checkpoint = {key: deferring.placeholder(one) for key, one in left.items() if not key.startswith(GRADIENT)}
    with deferring:
        model, report = _load(transformers, kind, config, checkpoint, wants_maps=wants_maps)
    _check_report(name, config, report, left)
    weights, marks = _placed(name, model, deferring)
    by_origin = {id(stored): key for key, stored in weights.items()}
    names = {key: by_origin[id(stored)] for key, stored in left.items() if id(stored) in by_origin}
    names |= {key: marks[id(one)].weight for key, one in model.state_dict(keep_vars=True).items() if id(one) in marks}
    used = {stored.origin for stored in weights.values()}
    others = {
        key: stored
        for key, stored in left.items()
        if key.startswith(GRADIENT) or (stored.origin not in used and _is_reported(key, report["unexpected_keys"]))
    }
    options = {"use_cache": False} if "use_cache" in accepted else {}
    options |= {"output_attentions": True} if wants_maps else {}
    options |= {"output_hidden_states": True} if any("hidden_states." in key for key in wanted) else {}

    def call(tensors: dict[str, Tensor]) -> dict[str, Any]:
        with _quiet(transformers):
            return _outputs(transformers, model, tensors | options)

    generates, notes = model.can_generate(), _notes(config, inputs)
    return Program(
        name, "transformers", model, call, weights, marks, inputs, others, names, generates=generates, notes=notes
    )


def _notes(config: Config, inputs: dict[str, Stored]) -> tuple[str, ...]:
    notes = [OWN_CODE] if config.values.get("auto_map") else []
    ids = inputs["input_ids"].read() if "input_ids" in inputs and "attention_mask" not in inputs else None
    if ids is not None and ids.ndim == 2 and len(ids) > 1 and config.values.get("pad_token_id") in ids[:, [0, -1]]:
        notes.append(UNMASKED_PADDING)
    return tuple(notes)


def _load(transformers: Any, kind: Any, config: Config, checkpoint: dict[str, Tensor], *, wants_maps: bool) -> Any:
    """The model, and transformers' report on its weights."""
    failure = f"transformers cannot load {kind.__name__} from {config.path}"
    with _quiet(transformers), blaming(failure, "Check that file."), in_float64():
        return kind.from_pretrained(
            None,
            config=kind.config_class.from_dict(_cleaned(config.path, config.values)),
            state_dict=checkpoint,
            dtype=torch.float64,
            attn_implementation="eager" if wants_maps or _caps_scores(config.values) else None,
            experts_implementation="eager",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            local_files_only=True,
        )


def _model_class(transformers: Any, config: Config) -> Any:
    names = config.values.get("architectures")
    if not isinstance(names, list) or not names or not isinstance(names[0], str):
        raise CaseError(
            f"{config.path} does not say which class runs the model. Add it, as in "
            f'"architectures": ["BertModel"], or save the whole model with save_pretrained. {config.problem}'.strip()
        )
    if config.values.get("quantization_config"):
        raise CaseError(
            f"{config.path} has a quantization_config, whose packed weights cannot be read. Export them dequantised, "
            "and delete that key."
        )
    with _quiet(transformers), blaming(f"transformers cannot import {names[0]}", "Install what it asks for."):
        kind = getattr(transformers, names[0], None) if names[0][:1].isupper() else None
    if not isinstance(kind, type) or not issubclass(kind, transformers.PreTrainedModel):
        raise CaseError(
            f'{config.path} names the class "{names[0]}", which transformers {transformers.__version__} does not have.'
            f"{did_you_mean(names[0], dir(transformers))} A model's own code is never run from its folder: upgrade "
            "transformers, or give the class with --references."
        )
    return kind


def _cleaned(path: str, values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    for key, value in values.items():
        if re.search(r"(layers|n_layer|depth)$", key) and isinstance(value, int) and value > MOST_LAYERS:
            raise CaseError(f"{path} has {key} = {value}; the limit is {MOST_LAYERS:,}.")
    kept = [key for key in values if not _REMOVED_KEYS.fullmatch(key) and key not in _REMOVED_KEYS_TOO]
    return {key: _cleaned(path, values[key]) for key in kept}


def _caps_scores(values: dict[str, Any]) -> bool:
    """torch's fused attention has no cap, and some versions of transformers then leave it out without a word."""
    return any(
        _caps_scores(value) if isinstance(value, dict) else "softcap" in key and bool(value)
        for key, value in values.items()
    )


def _as_input(name: str, stored: Stored) -> Stored:
    """Ids and padding masks are whole numbers, in whatever type they were saved."""
    if name.endswith("_ids") or (name.endswith("attention_mask") and len(stored.shape) <= 2 and stored.type != "bool"):
        return stored._replace(type="int64", read=lambda: read_integers(stored))
    return stored


@contextlib.contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """What it would log about the weights becomes an error here."""
    logging = transformers.logging
    verbosity, shows_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if shows_bars:
        logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if shows_bars:
            logging.enable_progress_bar()


def _check_report(name: str, config: Config, report: dict[str, Any], arrays: dict[str, Stored]) -> None:
    """transformers fills a weight that is missing or has another shape with random numbers."""
    if mismatched := sorted(report["mismatched_keys"]):
        key, found, expected = mismatched[0]
        raise CaseError(
            f"{key} has the shape {list(found)}, but {name} needs {list(expected)} for {config.path}. Export it in "
            "transformers' layout, with the config that belongs to it."
        )
    if missing := sorted(report["missing_keys"]):
        unused = [key for key in arrays if _is_reported(key, report["unexpected_keys"])]
        more = f" {len(missing) - 1} more are missing too." if missing[1:] else ""
        raise MissingArray(
            f'The case has no "{missing[0]}", which {name} needs.'
            f"{did_you_mean(missing[0], unused, 'Is it')}{more} Export every weight, or name "
            f"the class that they belong to under architectures in {config.path}."
        )


def _is_reported(key: str, unexpected: set[str]) -> bool:
    """The report has the names after transformers' own renaming, which may change both ends of one."""
    words = set(key.split(".")[1:-1])
    return key in unexpected or any(
        key.endswith(f".{one}") or (words and words <= set(one.split("."))) for one in unexpected
    )


def _placed(name: str, model: nn.Module, deferring: Deferring) -> tuple[dict[str, Stored], dict[int, Mark]]:
    weights: dict[str, Stored] = {}
    marks: dict[int, Mark] = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) in marks or not isinstance(tensor, Tensor):
            continue
        if source := deferring.source(tensor):
            weights[key], marks[id(tensor)] = source, Mark(isinstance(tensor, nn.Parameter), key)
        elif tensor.is_meta or tensor.isnan().any():
            raise CaseError(f"transformers converts the weight {key} of {name} in a way that is not supported.")
    return weights, marks


def _outputs(transformers: Any, model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """A model with a head also offers the last hidden state of the model under it."""
    inner: dict[str, Any] = {}

    def keep(module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, dict) and "last_hidden_state" in output:
            inner.clear()
            inner.update({key: output[key] for key in ("last_hidden_state", "pooler_output") if key in output})

    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module.register_forward_hook(keep)  # the lowering removes it again
    outputs = flattened("", model(**arguments))
    return outputs | {key: value for key, value in inner.items() if key not in outputs}
