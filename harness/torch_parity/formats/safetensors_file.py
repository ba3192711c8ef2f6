"""`.safetensors` files, whole or in shards."""

import functools
import json
import math
import os
import re
from collections.abc import Callable, Collection

import numpy as np
from safetensors import SafetensorError, safe_open

from ..errors import CaseError
from .precision import Array, numpy_type
from .stored import Origin, RowReader, Shape, Stored, Wanted, check_header, check_members

_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool"}
_TYPES |= {f"{code}{bits}": f"{name}{bits}" for code, name in [("I", "int"), ("U", "uint")] for bits in (8, 16, 32, 64)}
_SHARD = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)")


def read_safetensors(path: str, label: str, head: bytes, wanted: Wanted) -> list[Stored]:
    """The library checks the file. NumPy reads the values, in half the time."""
    version = _version(path)
    try:
        safe_open(path, framework="np", backend="pread")
    except SafetensorError as error:
        raise CaseError(
            f"{label} is not a complete .safetensors file ({error}). Export or download it again."
        ) from None
    header_end = 8 + int.from_bytes(head[:8], "little")
    with open(path, "rb") as file:  # the library keeps the last of two equal keys without a word
        pairs = json.loads(file.read(header_end)[8:], object_pairs_hook=list)
    members = [(key, dict(fields)) for key, fields in pairs if key != "__metadata__"]
    check_members(label, [key for key, _ in members])

    def read(shape: Shape, type_name: str, offset: int) -> Array:
        dtype, count = numpy_type(type_name), math.prod(shape)
        bits = np.fromfile(path, f"<u{dtype.itemsize}", count, offset=header_end + offset)
        if _version(path) != version:
            raise CaseError(f"{label} changed while it was read. Export it again.")
        return bits.astype(bits.dtype.name, copy=False).view(dtype).reshape(shape)

    def read_rows(width: int, type_name: str, offset: int, rows: range) -> Array:
        return read((len(rows), width), type_name, offset + rows.start * width * numpy_type(type_name).itemsize)

    def reader(shape: Shape, type_name: str, offset: int) -> Callable[[], Array]:
        if len(shape) == 2:
            return RowReader(functools.partial(read_rows, shape[1], type_name, offset), shape[0])
        return functools.partial(read, shape, type_name, offset)

    arrays = []
    for key, fields in members:
        if not wanted(origin := Origin(label, key)):
            continue
        code, shape = fields["dtype"], tuple(fields["shape"])
        type_name = _TYPES.get(code, code)
        check_header(origin, shape, type_name, int(re.sub(r"\D", "", code) or 8) // 8)
        arrays.append(Stored(origin, shape, type_name, reader(shape, type_name, fields["data_offsets"][0])))
    return arrays


def _version(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def check_shards(label: str, labels: Collection[str]) -> None:
    """Refuse a shard whose fellows are not all among `labels`."""
    if shard := _SHARD.fullmatch(label):
        for number in range(1, int(shard[4]) + 1):
            if (fellow := f"{shard[1]}{number:05}{shard[3]}") not in labels:
                raise CaseError(f"{fellow} is missing, and {label} is only one shard. Copy every shard of the model.")
