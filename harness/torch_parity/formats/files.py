"""Opens array files: by their suffix, or as `[raw]` describes them."""

import os
import stat
from collections.abc import Mapping
from types import MappingProxyType

from ..errors import CaseError
from .npy import HEAD_BYTES, MAGIC, read_npy, read_npz
from .raw import Layout, read_raw
from .safetensors_file import check_shards, read_safetensors
from .stored import Origin, Stored, Wanted

SUFFIXES = ("npy", "npz", "safetensors", "gguf")
MAX_TEXT_BYTES = 2**20


def _suffix(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""


def is_array_file(name: str) -> bool:
    return not name.startswith(".") and _suffix(name) in SUFFIXES


def read_arrays(
    paths: Mapping[str, str], wanted: Wanted = lambda _: True, raw: Mapping[str, Layout] = MappingProxyType({})
) -> list[Stored]:
    """The arrays of some files, given as {the name that messages use: path}. What is not wanted is never looked at."""
    arrays = []
    for label, path in paths.items():
        name, suffix = os.path.basename(path), _suffix(path)
        is_one_array = suffix == "npy" or name in raw
        if not wanted(Origin(label, "") if is_one_array else Origin("", name)):
            continue
        head, size = _read_head(path, label, HEAD_BYTES)
        if not size:
            raise CaseError(f"{label} is empty. Export it again, and close it before the program ends.")
        if head.startswith(b"version https://git-lfs"):
            raise CaseError(f"{label} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        if suffix == "gguf":  # a whole model, which `gguf.model` reads
            continue
        if name in raw:
            arrays.append(read_raw(path, label, raw[name], size))
            continue
        content = "npy" if head.startswith(MAGIC) else "npz" if head.startswith(b"PK\x03\x04") else suffix
        if content != suffix:
            raise CaseError(f"{label} holds a .{content} file. Give it that suffix.")
        if suffix == "npy":
            arrays.append(read_npy(path, label, head, size))
        elif suffix == "npz":
            arrays += read_npz(path, label, head, size, wanted)
        else:
            check_shards(label, paths)
            arrays += read_safetensors(path, label, head, wanted)
    return arrays


def read_text(path: str) -> str:
    content, size = _read_head(path, path, MAX_TEXT_BYTES)
    if size > MAX_TEXT_BYTES:
        raise CaseError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB for a text file.")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise CaseError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from None


def _read_head(path: str, label: str, count: int) -> tuple[bytes, int]:
    """The first bytes of a file, and its size."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise CaseError(f"{label} is not a regular file.")
        with open(path, "rb", buffering=0) as file:
            return file.read(min(count, status.st_size)), status.st_size
    except OSError as error:
        raise CaseError(f"{label} cannot be read: {error.strerror}.") from None
