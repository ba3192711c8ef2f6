"""Opens a GGUF with the `gguf` package. Import this only once that is known to be installed."""

import functools
import math
import os
import re
import struct
from typing import Any, NamedTuple

import gguf
import numpy as np

from ...errors import CaseError
from ..precision import Array, numpy_type
from ..stored import MAX_MEMBERS, Origin, Stored, check_header

MOST_KEYS = 10_000
MOST_ITEMS = 2**22  # of one array in the metadata: ten times the largest vocabulary
LONGEST_READ = 1024  # longer arrays are a tokenizer's, which no number of the model depends on
_SPLIT = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.gguf)", re.IGNORECASE)
_FLOAT_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class Tensor(NamedTuple):
    stored: Stored  # dequantised, in row-major order, under its own name
    type: str  # such as "Q4_K"
    block: int  # how many values share one scale; 1 for floats
    bits: float  # for each value


class _Reader(gguf.GGUFReader):
    """Passes over a tokenizer's arrays, for which the library takes seconds and hundreds of megabytes."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data = self.data.data
        item_type, count = struct.unpack_from("<IQ", data, orig_offs)
        if count > MOST_ITEMS or item_type == gguf.GGUFValueType.ARRAY:
            raise ValueError(f"its metadata claims an array of {count:,} items, or of arrays")
        if count <= LONGEST_READ:
            return super()._get_field_parts(orig_offs, raw_type)
        end = orig_offs + 12
        if item_type == gguf.GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", data, end)[0]
        else:
            end += count * np.dtype(self.gguf_scalar_to_np[item_type]).itemsize
        return end - orig_offs, [], [], []


def read_files(paths: dict[str, str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The metadata and the tensors of one model, whose files are given as {the name that messages use: path}."""
    metadata: dict[str, Any] = {}
    tensors: dict[str, Tensor] = {}
    for label, path in _with_all_parts(paths).items():
        own, found = _read(label, path)
        if twice := found.keys() & tensors.keys():
            raise CaseError(f'"{min(twice)}" comes twice: in {tensors[min(twice)].stored.origin.file} and in {label}.')
        metadata, tensors = own | metadata, tensors | found
    if metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise CaseError(
            f"{label} is one part of a model with {metadata['split.tensors.count']} tensors. Give every part."
        )
    return metadata, tensors


def _with_all_parts(paths: dict[str, str]) -> dict[str, str]:
    """As for llama.cpp, one part of a split model stands for all."""
    found: dict[str, str] = {}
    models = set()
    for label, path in paths.items():
        if not (split := _SPLIT.fullmatch(path)):
            found[label] = path
            models.add(path)
            continue
        models.add(split[1] + split[3])
        for number in range(1, int(split[4]) + 1):
            part = f"{split[1]}{number:05}{split[3]}"
            name = os.path.join(os.path.dirname(label), os.path.basename(part))
            if not os.path.isfile(part):
                raise CaseError(f"{name} is missing, and {label} is only one part. Copy every part of the model.")
            found[name] = part
    if len(models) > 1:
        first, second, *_ = paths
        raise CaseError(f"The case has several models, such as {first} and {second}. Name one file under `include`.")
    return found


def _read(label: str, path: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        _check_counts(path)
        reader = _Reader(path)
        metadata = {name: field.contents() if field.types else None for name, field in reader.fields.items()}
    except (ValueError, KeyError, IndexError, OverflowError, struct.error, TypeError) as error:
        raise CaseError(f"{label} is not a complete GGUF file: {error}. Download or convert it again.") from None
    return metadata, {tensor.name: _tensor(label, path, tensor) for tensor in reader.tensors}


def _check_counts(path: str) -> None:
    with open(path, "rb") as file:
        magic, version, tensors, keys = struct.unpack("<4sIQQ", file.read(24))
    if magic != b"GGUF" or version > 0xFFFF:
        raise ValueError("it does not start as a little-endian GGUF does")
    if tensors > MAX_MEMBERS or keys > MOST_KEYS:
        raise ValueError(
            f"it claims {tensors:,} tensors and {keys:,} keys; the limits are {MAX_MEMBERS:,} and {MOST_KEYS:,}"
        )


def _tensor(label: str, path: str, tensor: Any) -> Tensor:
    origin, kind = Origin(label, tensor.name), tensor.tensor_type
    shape, (block, block_bytes) = tuple(reversed(tensor.shape.tolist())), gguf.GGML_QUANT_SIZES[kind]
    type_name = _FLOAT_TYPES.get(kind.name, "float32")
    check_header(origin, shape, type_name, 4)
    if kind.name not in _FLOAT_TYPES and not _can_dequantise(kind):
        raise CaseError(f"{origin} has the type {kind.name}, which the gguf package cannot dequantise. Upgrade it.")
    offset, size = int(tensor.data_offset), math.prod(shape) // block * block_bytes

    def read() -> Array:
        data = np.fromfile(path, np.uint8, size, offset=offset)  # a mapped file that is written again is a crash
        if data.size < size:
            raise CaseError(f"{origin} is cut short. Was the file written again meanwhile?")
        if kind.name in _FLOAT_TYPES:
            return data.view(numpy_type(type_name)).reshape(shape)
        return np.asarray(gguf.dequantize(data.reshape(*shape[:-1], -1), kind))

    return Tensor(Stored(origin, shape, type_name, read), kind.name, block, 8 * block_bytes / block)


@functools.cache
def _can_dequantise(kind: gguf.GGMLQuantizationType) -> bool:
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True
