"""`.npy` and `.npz` files. NumPy parses the headers; the sizes, which it does not check, are checked here."""

import functools
import io
import math
import struct
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import CaseError
from .precision import Array, numpy_type
from .stored import Origin, Shape, Stored, Wanted, check_header, check_members

MAGIC = b"\x93NUMPY"
MAX_UNPACKED_BYTES = 16 * 2**30
HEAD_BYTES = 2**16  # this much of each array is read at once: any header, and the whole of a small array
DEFLATE_BEST_RATIO = 1032
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, RuntimeError, ValueError, OverflowError)
DIRECTORY_ENTRY = b"PK\x01\x02"


class _Header(NamedTuple):
    shape: Shape
    order: str
    dtype: np.dtype
    type: str
    data_bytes: int


def read_npy(path: str, label: str, head: bytes, size: int) -> Stored:
    return _array(Origin(label, ""), head, size, Path(path).read_bytes)


def read_npz(path: str, label: str, head: bytes, size: int, wanted: Wanted) -> list[Stored]:
    try:
        archive = zipfile.ZipFile(io.BytesIO(head) if len(head) == size else path)  # closes with its last array
        listed = archive.infolist()
        # zipfile takes a damaged length at its word, and the entries that follow for a part of this one.
        if any(DIRECTORY_ENTRY in info.comment + info.extra + info.orig_filename.encode() for info in listed):
            raise zipfile.BadZipFile("its directory is damaged")
    except ZIP_ERRORS as error:
        raise CaseError(
            f"{label} is not a complete .npz archive ({error}). Export it again, and close it before the program ends."
        ) from None
    # Folders and dot files come from zipping by hand.
    members = [info for info in listed if info.filename.rpartition("/")[2][:1] not in ("", ".")]
    keys = [info.filename.removesuffix(".npy") for info in members]
    if any(key.endswith("/data.pkl") for key in keys):
        raise CaseError(f"{label} was written by torch.save, and is never unpickled. Use numpy.savez or safetensors.")
    check_members(label, keys)
    _check_sizes(label, members, size)
    origins = [Origin(label, key) for key in keys]
    return [_member(origin, archive, info) for origin, info in zip(origins, members, strict=True) if wanted(origin)]


def _check_sizes(label: str, members: list[zipfile.ZipInfo], size: int) -> None:
    packed = unpacked = 0
    for info in members:
        packed += info.compress_size
        compressed = info.compress_type != zipfile.ZIP_STORED
        if compressed and info.compress_type != zipfile.ZIP_DEFLATED:
            raise CaseError(f"{label} is compressed with a method other than deflate. Save it as numpy.savez does.")
        if packed > size or info.file_size > info.compress_size * (DEFLATE_BEST_RATIO if compressed else 1):
            raise CaseError(f'{label} claims more data for "{info.filename}" than it holds. Export it again.')
        unpacked += info.file_size * compressed
    if unpacked > MAX_UNPACKED_BYTES:
        raise CaseError(
            f"{label} unpacks to {unpacked >> 30} GiB; the limit is {MAX_UNPACKED_BYTES >> 30} GiB. "
            "Save it without compression."
        )


def _member(origin: Origin, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Stored:
    def read(count: int = info.file_size) -> bytes:
        try:
            with archive.open(info) as member:
                return member.read(count)
        except ZIP_ERRORS as error:
            raise CaseError(f"{origin} is damaged ({error}). Export it again.") from None

    return _array(origin, read(min(HEAD_BYTES, info.file_size)), info.file_size, read)


def _array(origin: Origin, head: bytes, size: int, read_all: Callable[[], bytes]) -> Stored:
    if not head.startswith(MAGIC):
        raise CaseError(f"{origin} has no .npy header. Write it with numpy.save, parity.h or another .npy writer.")
    length_end = 10 if head[6:7] == b"\x01" else 12
    start = length_end + int.from_bytes(head[8:length_end], "little")
    try:
        header = _parse_header(head[:start])
    except (ValueError, TypeError, SyntaxError, OverflowError, RecursionError, tokenize.TokenError) as error:
        reason = str(error).partition("\n")[0][:160]
        raise CaseError(f"{origin} has a damaged .npy header ({reason}). Check the code that writes it.") from None
    check_header(origin, header.shape, header.type, header.dtype.itemsize)
    if size - start != header.data_bytes:
        raise CaseError(
            f"{origin} holds {size - start:,} bytes of data, but its header says {header.type} {list(header.shape)}, "
            f"which takes {header.data_bytes:,}. {_size_advice(head[start:], size - start, header.data_bytes)}"
        )

    def read() -> Array:
        content = head if len(head) == size else read_all()
        if len(content) != size:
            raise CaseError(f"{origin} is cut short, or changed while it was read. Export it again.")
        return np.ndarray(header.shape, header.dtype, content, start, order="F" if header.order == "F" else "C")

    return Stored(origin, header.shape, header.type, read)


@functools.lru_cache(maxsize=4096)
def _parse_header(header: bytes) -> _Header:
    file = io.BytesIO(header)
    major, minor = np.lib.format.read_magic(file)
    if major not in (1, 2, 3) or minor:
        raise ValueError(f"unknown format version {major}.{minor}")
    reader = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    if b"bfloat16" in header:
        numpy_type("bfloat16")  # after which NumPy knows the name
    with warnings.catch_warnings(action="ignore"):
        shape, fortran_order, dtype = reader(file)
    if len(shape) > 32 or not all(0 <= length < 2**62 for length in shape):
        raise ValueError(f"impossible shape {shape}")
    if dtype == "V2":  # how NumPy spells bfloat16 for MLX and JAX
        if b">V2" in header:
            raise ValueError("big-endian bfloat16 is not supported")
        dtype = numpy_type("bfloat16")
    name = "pickled Python" if dtype.hasobject else dtype.name
    shape = tuple(map(int, shape))
    return _Header(shape, "F" if fortran_order else "C", dtype, name, math.prod(shape) * dtype.itemsize)


def _size_advice(data: bytes, found: int, expected: int) -> str:
    if found == 2 * expected or 2 * found == expected:
        return "The header probably names the wrong type: make it agree with the values that are written."
    if found < expected:
        return "The file is cut short: export it again, and close it before the program ends."
    if data[expected:].startswith(MAGIC):
        return "A second array was appended: write each array to a fresh file."
    return "Check the shape in the header (no thousands separators), and open the file in binary mode."
