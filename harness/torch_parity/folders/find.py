"""Finds the case folders below a path, with the settings that each inherits."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from ..errors import CaseError
from ..formats import raw
from ..formats.files import is_array_file, read_arrays
from ..formats.stored import Origin, Wanted
from ..naming.names import KnownArray, is_ignored, place
from ..paths import is_within, relative
from ..settings import toml_file
from ..settings.stated import Stated, override, stated_value

# Files that belong to a case, but are none by themselves.
_COMPANIONS = {toml_file.FILE_NAME, "config.json", "tokens.txt", "traces.txt"}


class Folder(NamedTuple):
    """A case that has been found but not read. One that cannot be a case says why in `error`."""

    path: str
    files: tuple[str, ...] = ()  # every visible file in it
    stated: Stated = {}  # noqa: RUF012 (it is never changed, and a read-only view could not be sent to a job)
    error: str = ""
    title: str = ""  # what reports call it, if not its path
    inherited_dumps: frozenset[str] = frozenset()  # those that the folders above list under [raw]


def find_cases(paths: Iterable[str], overrides: Stated) -> list[Folder]:
    """The cases at or below each path, each once, in order. No path is passed over in silence."""
    found: dict[str, Folder] = {}
    for path in paths:
        real = os.path.realpath(path)
        for folder in _cases_below(path, overrides):
            found.setdefault(real.rstrip(os.sep) + folder.path[len(path.rstrip(os.sep)) :].rstrip(os.sep), folder)
    return list(found.values())


def only_case(path: str, overrides: Stated) -> Folder:
    first, *others = find_cases([path], overrides)
    if others and not (first.path == path and first.files):
        raise CaseError(f"{path} holds {len(others) + 1} cases. Name one of them, such as {first.path}.")
    return first


def find_again(folder: Folder, overrides: Stated) -> Folder:
    """The case as its folder and the settings above it are now."""
    found = _cases_below(folder.path, overrides)[0]
    if found.path != folder.path:
        found = Folder(folder.path, error=f"{found.path} appeared after the cases were listed. Run again to check it.")
    return found._replace(title=folder.title)


def lone_folder(path: str) -> Folder:
    """The case in `path`, whatever the folders above and below it hold."""
    return _visit(path, Folder(path))[0]


def _cases_below(path: str, overrides: Stated) -> list[Folder]:
    if not os.path.isdir(path):
        return [_not_a_folder(path)]
    folders = _walk(path, _inherited(path), frozenset(), overrides)
    return _without_shared(folders) or [_no_case(path)]


def _not_a_folder(path: str) -> Folder:
    if os.path.exists(path):
        return Folder(path, error=f"{path} is a file. Give the folder that holds it.")
    if os.path.islink(path):
        return Folder(path, error=f"{path} is a link to {os.readlink(path)}, which does not exist.")
    return Folder(path, error=f"{path} does not exist.")


def _no_case(path: str) -> Folder:
    message = f"There is no case in {path}: no .npy, .npz or .safetensors file is at or below it."
    for folder, _, names in os.walk(path):
        if dumps := unlisted_dumps(Folder(folder, tuple(sorted(names)))):
            return Folder(path, error=f"{message} {folder} holds raw dumps. {raw.advice(dumps)}")
    return Folder(path, error=message)


def _inherited(path: str) -> Folder:
    """What the folders above `path` state, up to the repository's root."""
    above, current = [], os.path.abspath(path)
    while not os.path.exists(os.path.join(current, ".git")) and os.path.dirname(current) != current:
        current = os.path.dirname(current)
        above.append(current)
    folder = Folder(path)
    for current in reversed(above):
        if os.path.lexists(os.path.join(current, toml_file.FILE_NAME)):
            folder = _with_settings(folder, current if os.path.isabs(path) else relative(current))
    return folder


def _with_settings(folder: Folder, source: str) -> Folder:
    try:
        return folder._replace(stated=override(folder.stated, toml_file.read_settings(source)))
    except CaseError as error:
        return folder._replace(error=folder.error or str(error))


def _visit(path: str, parent: Folder) -> tuple[Folder, list[os.DirEntry[str]]]:
    """One folder, and the folders in it. A link to nothing counts as a folder, since it may have led to a case."""
    try:
        with os.scandir(path) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
    except OSError as error:
        return Folder(path, error=f"{path} cannot be read: {error.strerror}."), []
    if any(entry.name == ".git" for entry in entries):
        parent = Folder(path)
    visible = [entry for entry in entries if not entry.name.startswith(".")]
    children = [entry for entry in visible if entry.is_dir() or _is_lost_folder(entry)]
    files = tuple(sorted({entry.name for entry in visible} - {entry.name for entry in children}))
    listed_above = frozenset(raw_layouts(parent.stated))
    folder = Folder(path, files, parent.stated, parent.error, inherited_dumps=listed_above)
    if toml_file.FILE_NAME in folder.files:
        folder = _with_settings(folder, path)
    elif wrong := [name for name in folder.files if name.lower() in ("parity.toml", "parity.toml.txt")]:
        folder = folder._replace(error=f"{os.path.join(path, wrong[0])} is not read. Rename it to parity.toml.")
    return folder, children


def _is_lost_folder(entry: os.DirEntry[str]) -> bool:
    """A lost array file or parity.toml is reported when its case is read."""
    is_read = is_array_file(entry.name) or entry.name.lower() in _COMPANIONS
    return entry.is_symlink() and not is_read and not os.path.exists(entry.path)


def _walk(path: str, parent: Folder, links_above: frozenset[str], overrides: Stated) -> list[Folder]:
    folder, children = _visit(path, parent)
    case = folder._replace(stated=override(folder.stated, overrides))
    is_case = bool(array_files(case) or dumps_with_known_names(case))
    below, lost = [], []
    for child in children:
        if not child.is_dir():
            lost.append(_not_a_folder(child.path))
            continue
        links = links_above
        if child.is_symlink():
            if (target := os.path.realpath(child.path)) in links_above or is_within(os.path.realpath(path), target):
                continue
            links = links_above | {target}
        found = _walk(child.path, folder, links, overrides)
        below += found
        if not found and _is_emptied(child.path):
            lost.append(
                Folder(
                    child.path, error=f"{child.path} holds no arrays. Did its export run? If it is no case, delete it."
                )
            )
    # Build trees and model snapshots have empty folders too, so one counts only where a case would be expected.
    among_cases = any(os.path.dirname(one.path) == path.rstrip(os.sep) for one in below)
    if lost and not is_case and (among_cases or _COMPANIONS.issuperset(folder.files)):
        below = sorted([*below, *lost], key=lambda one: one.path.split(os.sep))
    if is_case or (folder.error != parent.error and not below):
        return [case, *below]
    if toml_file.FILE_NAME in folder.files and not below:
        message = f"{os.path.join(path, toml_file.FILE_NAME)} has no case at or below it. Did the export run?"
        dumps = unlisted_dumps(case)
        return [case._replace(error=f"{message} {raw.advice(dumps)}" if dumps else message)]
    return below


def _is_emptied(path: str) -> bool:
    return all(name.startswith(".") or name.lower() in _COMPANIONS for name in os.listdir(path))


def _without_shared(folders: list[Folder]) -> list[Folder]:
    """Drop the folders whose array files are all included by other cases, unless they hold an output of their own."""
    includers: dict[str, set[str]] = {}
    for folder in folders:
        for path in stated_value(folder.stated, "include", ()):
            includers.setdefault(os.path.abspath(path), set()).add(folder.path)

    def shared(folder: Folder) -> bool:
        def included(path: str) -> bool:
            return any(other != folder.path for other in includers.get(os.path.abspath(path), ()))

        arrays = array_files(folder).values()
        return bool(arrays) and (included(folder.path) or all(map(included, arrays))) and not _holds_output(folder)

    return [folder for folder in folders if not shared(folder)] if includers else folders


def _holds_output(folder: Folder) -> bool:
    try:
        arrays = read_arrays(array_files(folder), not_ignored(folder.stated), raw_layouts(folder.stated))
    except CaseError:
        return False  # the cases that include it will say so
    return any(item.is_output for item in place_arrays([stored.origin for stored in arrays], folder.stated))


def not_ignored(stated: Stated) -> Wanted:
    patterns = stated_value(stated, "ignore", ())
    return lambda origin: not is_ignored(origin, patterns)


def raw_layouts(stated: Stated) -> dict[str, raw.Layout]:
    return dict(stated_value(stated, "raw", ()))


def place_arrays(origins: list[Origin], stated: Stated) -> list[KnownArray]:
    """Those whose names are known."""
    return place(tuple(origins), stated_value(stated, "names", ()))[0]


def array_files(folder: Folder) -> dict[str, str]:
    """{name: path} of the folder's own."""
    listed = raw_layouts(folder.stated)
    return {name: os.path.join(folder.path, name) for name in folder.files if is_array_file(name) or name in listed}


def unlisted_dumps(folder: Folder) -> list[str]:
    """The paths of files that look like raw dumps, and that neither `[raw]` nor `ignore` lists."""
    listed, wanted = raw_layouts(folder.stated), not_ignored(folder.stated)
    names = [name for name in folder.files if raw.looks_like_dump(name) and name not in listed]
    paths = [os.path.join(folder.path, name) for name in names if wanted(Origin(name, ""))]
    return list(filter(os.path.isfile, paths))


def dumps_with_known_names(folder: Folder) -> list[KnownArray]:
    origins = [Origin(os.path.basename(path), "") for path in unlisted_dumps(folder)]
    return place_arrays(origins, folder.stated) if origins else []
