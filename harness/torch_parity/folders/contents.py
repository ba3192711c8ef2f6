"""Reads what a case's folder holds and includes: its arrays, and any model's `config.json`."""

import os
from typing import NamedTuple

import numpy as np

from ..errors import CaseError
from ..formats import raw
from ..formats.files import is_array_file, read_arrays
from ..formats.gguf.model import GgufModel, is_gguf, read_model
from ..formats.stored import Origin, Stored
from ..naming.traces import is_trace_file
from ..paths import relative
from ..settings.stated import Stated, stated_value
from .find import Folder, array_files, dumps_with_known_names, not_ignored, place_arrays, raw_layouts, unlisted_dumps

CONFIG_NAME = "config.json"
EXPECTED = "expected."  # begins the files that `parity generate` writes for native tests


class FolderContents(NamedTuple):
    arrays: list[Stored]
    configs: list[str]  # the paths of the config.json files beside them
    gguf: GgufModel | None


def read_contents(folder: Folder) -> FolderContents:
    if folder.error:
        raise CaseError(folder.error)
    stated, paths, layouts = folder.stated, array_files(folder), raw_layouts(folder.stated)
    paths = {name: path for name, path in paths.items() if not is_expected_file(name)}
    configs = _configs(folder.path, folder.files)
    included = _included_files(stated, layouts)
    for path in included:
        paths.setdefault(relative(path, folder.path), path)
    for other in dict.fromkeys(map(os.path.dirname, included)):
        configs += _configs(other, os.listdir(other or os.curdir))
    if CONFIG_NAME in map(str.lower, stated_value(stated, "ignore", ())):
        configs = []

    if layouts and os.path.dirname(stated["raw"].source) == folder.path.rstrip(os.sep):
        _check_all_exist(stated, folder, set(map(os.path.basename, paths.values())))
    dumps = {os.path.basename(path): path for path in unlisted_dumps(folder)}
    traces = {label: path for label, path in (paths | dumps).items() if is_trace_file(os.path.basename(path))}
    arrays = read_arrays({label: paths[label] for label in paths if label not in traces}, not_ignored(stated), layouts)
    arrays += [stored for label, path in traces.items() for stored in _read_trace(label, path, stated)]
    if named := dumps_with_known_names(folder):
        # A dump beside an array of the same name is only what that array was converted from.
        held = {(item.name, item.gradient) for item in place_arrays([one.origin for one in arrays], stated)}
        if missed := [item for item in named if (item.name, item.gradient) not in held]:
            raise CaseError(f"{missed[0].origin} is not read. {raw.advice(unlisted_dumps(folder))}")
    wanted = not_ignored(stated)
    models = {
        label: path for label, path in paths.items() if is_gguf(path) and wanted(Origin("", os.path.basename(path)))
    }
    return FolderContents(arrays, configs, read_model(models) if models else None)


def is_expected_file(name: str) -> bool:
    """`expected.npy` is a name like any other."""
    return name.startswith(EXPECTED) and name.removeprefix(EXPECTED).endswith(".npy")


def _read_trace(label: str, path: str, stated: Stated) -> list[Stored]:
    """Its shape does not matter, so a raw dump needs none. A damaged one must not change the verdict."""
    name, layouts = os.path.basename(path), raw_layouts(stated)
    try:
        if not is_array_file(name) and name not in layouts:
            layouts[name] = raw.Layout((os.path.getsize(path) // 4,), "float32")
        return read_arrays({label: path}, not_ignored(stated), layouts)
    except CaseError, OSError:
        return [Stored(Origin(label, ""), (0,), "float32", lambda: np.zeros(0))]


def _configs(folder: str, names: tuple[str, ...] | list[str]) -> list[str]:
    return [os.path.join(folder, name) for name in sorted(names) if name.lower() == CONFIG_NAME]


def _check_all_exist(stated: Stated, folder: Folder, present: set[str]) -> None:
    """A folder above may list the dumps of many cases, but a case's own list is what its export should have left."""
    for name, _ in stated["raw"].value:
        if name not in present and name not in folder.inherited_dumps:
            raise CaseError(f"{stated['raw'].source} lists {name} under [raw], but there is no such file.")


def _included_files(stated: Stated, layouts: dict[str, raw.Layout]) -> list[str]:
    def is_read(name: str) -> bool:
        return is_array_file(name) or name in layouts

    files = []
    for path in stated_value(stated, "include", ()):
        if os.path.isdir(path):
            files += [
                os.path.join(path, name)
                for name in sorted(os.listdir(path))
                if is_read(name) and not is_expected_file(name)
            ]
        elif os.path.isfile(path) and is_read(os.path.basename(path)):
            files.append(path)
        else:
            raise CaseError(
                f"{stated['include'].source} includes {path!r}, which is neither an array file nor a folder. "
                "Paths start at the folder of that file, and use /."
            )
    return files
