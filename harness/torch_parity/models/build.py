"""Makes a `Case` of arrays and settings, or says what is wrong with them."""

import contextlib
import os
import re
from dataclasses import replace

from ..errors import CaseError, MissingArray
from ..folders.contents import is_expected_file, read_contents
from ..folders.find import Folder, unlisted_dumps
from ..formats import raw
from ..formats.files import read_text
from ..formats.stored import Stored
from ..naming.names import as_written
from ..naming.structure import Structure, find_structure
from ..naming.traces import ORDER_FILE, TRACE, split_traces
from ..settings.stated import Stated, Statement, override, state, stated_value
from .config_json import CONFIG, read_configs
from .contents import Contents
from .features import check_stated_features
from .from_gguf import SOURCE, with_gguf
from .kinds import MODELS
from .model import Case, Kind
from .module.plain import plain_program
from .module.pretrained import pretrained_program
from .module.read import read_case
from .weights import DenseOrder, dense_order

TRACE_ORDER = "trace order"  # its key among the statements


def read_folder(folder: Folder) -> tuple[list[Stored], Stated]:
    """A folder's arrays, its own and those it includes, and its settings with those of any `config.json`."""
    arrays, configs, gguf = read_contents(folder)
    if gguf:
        arrays, stated = with_gguf(gguf, arrays, read_configs(configs), folder.stated)
    else:
        stated = override(read_configs(configs), folder.stated) if configs else folder.stated
    if ORDER_FILE in folder.files:
        with contextlib.suppress(CaseError):  # traces never change a verdict
            names = read_text(os.path.join(folder.path, ORDER_FILE)).splitlines()
            stated = {
                **stated,
                TRACE_ORDER: Statement([name.strip().removeprefix(TRACE) for name in names], ORDER_FILE),
            }
    return arrays, stated


def load_case(folder: Folder, *, every_output: bool = False, outer_first: bool = False, to_judge: bool = False) -> Case:
    """With `to_judge`, a GGUF is first held to its source, which may raise `BadConversion`."""
    arrays, stated = read_folder(folder)
    if to_judge and SOURCE in stated:
        stated[SOURCE].value.check()
    try:
        return build_case(arrays, stated, every_output=every_output, outer_first=outer_first)
    except MissingArray as error:
        if any(map(is_expected_file, folder.files)):
            raise CaseError(f"{error} In a generated case, parity.h leaves that only after a failure.") from None
        if dumps := unlisted_dumps(folder):
            raise CaseError(f"{error} {raw.advice(dumps)}") from None
        raise


def model_of(arrays: list[Stored], stated: Stated) -> Kind:
    return MODELS[_structure(split_traces(arrays, stated_value(stated, "names", ()))[0], stated).kind]


def build_case(arrays: list[Stored], stated: Stated, *, every_output: bool = False, outer_first: bool = False) -> Case:
    """With `every_output`, the case also asks for the outputs that it does not hold, and need hold none.

    `outer_first` chooses the other order for a feed-forward network whose names and shapes allow both.
    """
    arrays, traces = split_traces(arrays, stated_value(stated, "names", ()), stated_value(stated, TRACE_ORDER, ()))
    case = _build(arrays, stated, every_output=every_output, outer_first=outer_first)
    return replace(case, traces=traces) if traces.arrays else case


def _build(arrays: list[Stored], stated: Stated, *, every_output: bool, outer_first: bool) -> Case:
    if "reference" in stated:
        return read_case(plain_program(arrays, stated), stated, every_output=every_output)
    if needs_transformers(arrays, stated):
        return read_case(pretrained_program(stated[CONFIG].value, arrays, stated), stated, every_output=every_output)
    structure = _structure(arrays, stated)
    order = dense_order(structure, arrays)
    if order is DenseOrder.OUTER_FIRST or (order is DenseOrder.EITHER and outer_first):
        structure = _structure(arrays, stated, outer_first=True)
    if structure.settings:
        stated = override(_stated_by_arrays(structure, arrays), stated)
    model = MODELS[structure.kind]
    settings = model.settings({key: statement.value for key, statement in stated.items()})
    case = model.read(Contents(structure, arrays, settings, stated, every_output=every_output))
    check_stated_features(case)
    return replace(case, either_dense_order=True) if order is DenseOrder.EITHER else case


def needs_transformers(arrays: list[Stored], stated: Stated) -> bool:
    """The files decide this, and never what is installed."""
    if CONFIG not in stated:
        return False
    config = stated[CONFIG].value
    names = {as_written(stored.origin, stated_value(stated, "names", ()))[-1] for stored in arrays}
    is_whole_model = bool(names & {"input_ids", "inputs_embeds"})
    if config.problem:
        return True
    if "bert" in config.values["model_type"]:  # our kinds have only its layers
        return is_whole_model
    classes = config.values.get("architectures") or [""]
    has_other_head = isinstance(classes, list) and bool(re.search(r"For(?!CausalLM)|DoubleHeads", str(classes[0])))
    return is_whole_model and (has_other_head or "token_type_ids" in names)


def _structure(arrays: list[Stored], stated: Stated, *, outer_first: bool = False) -> Structure:
    origins = tuple(stored.origin for stored in arrays)
    names, kind = stated_value(stated, "names", ()), stated_value(stated, "kind", "")
    return find_structure(origins, names, kind, outer_first=outer_first)


def _stated_by_arrays(structure: Structure, arrays: list[Stored]) -> Stated:
    stated: dict[str, Statement] = {}
    for item in structure.settings:
        key, values = item.name.setting, arrays[item.at].read()
        found = state({key: values.item() if values.size == 1 else values.shape}, str(item.origin))[key]
        if (first := stated.setdefault(key, found)).value != found.value:
            raise CaseError(f"{first.source} and {found.source} differ, but a case has only one {key}.")
    return stated
