"""Finds the case folders below a path, with the settings that each inherits."""

import os
from collections.abc import Iterable
from types import MappingProxyType
from typing import NamedTuple

from ..errors import CaseError
from . import config_json, toml_file
from .files import is_array_file, read_arrays
from .names import place
from .settings import Stated, override, stated_value
from .stored import Stored


class Folder(NamedTuple):
    """A case that has been found but not read. One that cannot be a case says why in `error`."""

    path: str
    files: tuple[str, ...] = ()  # every visible file in it
    stated: Stated = MappingProxyType({})
    error: str = ""
    title: str = ""  # what reports call it, if not its path


def find_cases(paths: Iterable[str], overrides: Stated) -> list[Folder]:
    """The cases at or below each path, each once, in order. No path is passed over in silence."""
    found: dict[str, Folder] = {}
    for path in paths:
        real = os.path.realpath(path)
        for folder in _cases_below(path, overrides):
            found.setdefault(real.rstrip(os.sep) + folder.path[len(path.rstrip(os.sep)) :].rstrip(os.sep), folder)
    return list(found.values())


def lone_folder(path: str) -> Folder:
    """The case in `path`, whatever the folders above and below it hold."""
    return _visit(path, Folder(path))[0]


def _cases_below(path: str, overrides: Stated) -> list[Folder]:
    if not os.path.isdir(path):
        problem = "is a file. Give the folder that holds it" if os.path.exists(path) else "does not exist"
        return [Folder(path, error=f"{path} {problem}.")]
    folders = _walk(path, _inherited(path), frozenset())
    if overrides:
        folders = [folder._replace(stated=override(folder.stated, overrides)) for folder in folders]
    empty = Folder(path, error=f"There is no case in {path}: no .npy, .npz or .safetensors file is at or below it.")
    return _without_shared(folders) or [empty]


def _inherited(path: str) -> Folder:
    """What the folders above `path` state, up to the repository's root."""
    above, current = [], os.path.abspath(path)
    while not os.path.exists(os.path.join(current, ".git")) and os.path.dirname(current) != current:
        current = os.path.dirname(current)
        above.append(current)
    folder = Folder(path)
    for current in reversed(above):
        if os.path.lexists(os.path.join(current, toml_file.FILE_NAME)):
            folder = _with_settings(folder, current if os.path.isabs(path) else os.path.relpath(current))
    return folder


def _with_settings(folder: Folder, source: str) -> Folder:
    try:
        return folder._replace(stated=override(folder.stated, toml_file.read_settings(source)))
    except CaseError as error:
        return folder._replace(error=folder.error or str(error))


def _visit(path: str, parent: Folder) -> tuple[Folder, list[os.DirEntry[str]]]:
    """One folder, and the folders in it."""
    try:
        with os.scandir(path) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
    except OSError as error:
        return Folder(path, error=f"{path} cannot be read: {error.strerror}."), []
    if any(entry.name == ".git" for entry in entries):
        parent = Folder(path)
    visible = [entry for entry in entries if not entry.name.startswith(".")]
    folder = Folder(path, tuple(entry.name for entry in visible if not entry.is_dir()), parent.stated, parent.error)
    if toml_file.FILE_NAME in folder.files:
        folder = _with_settings(folder, path)
    elif wrong := [name for name in folder.files if name.lower() in ("parity.toml", "parity.toml.txt")]:
        folder = folder._replace(error=f"{os.path.join(path, wrong[0])} is not read. Rename it to parity.toml.")
    return folder, [entry for entry in visible if entry.is_dir()]


def _walk(path: str, parent: Folder, links_above: frozenset[str]) -> list[Folder]:
    folder, children = _visit(path, parent)
    below = []
    for child in children:
        if not child.is_symlink():
            below += _walk(child.path, folder, links_above)
        elif (target := os.path.realpath(child.path)) not in links_above and not is_within(
            os.path.realpath(path), target
        ):
            below += _walk(child.path, folder, links_above | {target})
    if any(map(is_array_file, folder.files)) or (folder.error != parent.error and not below):
        return [folder, *below]
    if toml_file.FILE_NAME in folder.files and not below:
        message = f"{os.path.join(path, toml_file.FILE_NAME)} has no case at or below it. Did the export run?"
        return [folder._replace(error=message)]
    return below


def is_within(path: str, root: str) -> bool:
    return path == root or path.startswith(root.rstrip(os.sep) + os.sep)


def _without_shared(folders: list[Folder]) -> list[Folder]:
    """Drop the folders whose array files are all included by other cases, unless they hold an output of their own."""
    includers: dict[str, set[str]] = {}
    for folder in folders:
        for path in stated_value(folder.stated, "include", ()):
            includers.setdefault(os.path.abspath(path), set()).add(folder.path)

    def shared(folder: Folder) -> bool:
        def included(path: str) -> bool:
            return any(other != folder.path for other in includers.get(os.path.abspath(path), ()))

        arrays = _own_arrays(folder).values()
        return bool(arrays) and (included(folder.path) or all(map(included, arrays))) and not _holds_output(folder)

    return [folder for folder in folders if not shared(folder)] if includers else folders


def _holds_output(folder: Folder) -> bool:
    try:
        origins = tuple(stored.origin for stored in read_arrays(_own_arrays(folder)))
    except CaseError:
        return False  # the cases that include it will say so
    placed, _ = place(origins, stated_value(folder.stated, "names", ()), stated_value(folder.stated, "ignore", ()))
    return any(item.is_output for item in placed)


def _own_arrays(folder: Folder) -> dict[str, str]:
    return {name: os.path.join(folder.path, name) for name in folder.files if is_array_file(name)}


def read_folder(folder: Folder) -> tuple[list[Stored], Stated]:
    """A folder's arrays, its own and those it includes, and its settings with those of any `config.json`."""
    if folder.error:
        raise CaseError(folder.error)
    paths = _own_arrays(folder)
    configs = [os.path.join(folder.path, config_json.FILE_NAME)] if config_json.FILE_NAME in folder.files else []
    for path in _included_files(folder.stated):
        label = os.path.relpath(path, folder.path)
        paths.setdefault(label, path)
        if os.path.isfile(config := os.path.join(os.path.dirname(path), config_json.FILE_NAME)):
            configs.append(config)
    stated = folder.stated
    if configs and config_json.FILE_NAME not in stated_value(stated, "ignore", ()):
        stated = override(config_json.read_config(configs[0]), stated)
    return read_arrays(paths), stated


def _included_files(stated: Stated) -> list[str]:
    files = []
    for path in stated_value(stated, "include", ()):
        if os.path.isdir(path):
            files += [os.path.join(path, name) for name in sorted(os.listdir(path)) if is_array_file(name)]
        elif os.path.isfile(path) and is_array_file(os.path.basename(path)):
            files.append(path)
        else:
            raise CaseError(
                f"{stated['include'].source} includes {path!r}, which is neither an array file nor a folder. "
                "Paths start at the folder of that file, and use /."
            )
    return files
