"""`.safetensors` files, whole or in shards."""

import functools
import json
import re
from collections.abc import Collection

from safetensors import SafetensorError, safe_open

from ..errors import CaseError
from .precision import Array, numpy_type
from .stored import Origin, Stored, Wanted, check_header, check_members

_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool"}
_TYPES |= {f"{code}{bits}": f"{name}{bits}" for code, name in [("I", "int"), ("U", "uint")] for bits in (8, 16, 32, 64)}
_SHARD = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)")


def read_safetensors(path: str, label: str, head: bytes, wanted: Wanted) -> list[Stored]:
    try:
        handle = safe_open(path, framework="np", backend="pread")  # a mapped file that is exported again is a crash
    except SafetensorError as error:
        raise CaseError(
            f"{label} is not a complete .safetensors file ({error}). Export or download it again."
        ) from None
    with open(path, "rb") as file:  # the library keeps the last of two equal keys without a word
        pairs = json.loads(file.read(8 + int.from_bytes(head[:8], "little"))[8:], object_pairs_hook=list)
    keys = [key for key, _ in pairs if key != "__metadata__"]
    check_members(label, keys)

    def read(key: str) -> Array:
        try:
            values: Array = handle.get_tensor(key)
        except SafetensorError as error:
            raise CaseError(f"{Origin(label, key)} cannot be read ({error}). Export it again.") from None
        return values

    arrays = []
    for key in keys:
        if not wanted(Origin(label, key)):
            continue
        info = handle.get_slice(key)
        code, shape = info.get_dtype(), tuple(info.get_shape())
        stored = Stored(Origin(label, key), shape, _TYPES.get(code, code), functools.partial(read, key))
        check_header(stored.origin, shape, stored.type, int(re.sub(r"\D", "", code) or 8) // 8)
        numpy_type(stored.type)  # the library looks bfloat16 up by name
        arrays.append(stored)
    return arrays


def check_shards(label: str, labels: Collection[str]) -> None:
    """Refuse a shard whose fellows are not all among `labels`."""
    if shard := _SHARD.fullmatch(label):
        for number in range(1, int(shard[4]) + 1):
            if (fellow := f"{shard[1]}{number:05}{shard[3]}") not in labels:
                raise CaseError(f"{fellow} is missing, and {label} is only one shard. Copy every shard of the model.")
