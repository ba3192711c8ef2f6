"""Headerless dumps, as `fwrite` leaves them. `[raw]` in parity.toml gives each its shape and type."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..errors import CaseError
from .precision import Array, numpy_type
from .stored import INTEGER_TYPES, Origin, Shape, Stored, check_header

TYPES = ("float64", "float32", "float16", "bfloat16", "bool", *sorted(INTEGER_TYPES))
_SUFFIXES = (".bin", ".raw", ".dat", ".dump", ".f64", ".f32", ".f16", ".bf16", ".fp32", ".fp16")
_PICKLES = ("pytorch_model", "training_args")  # transformers' own .bin files
MOST_LISTED = 40


class Layout(NamedTuple):
    shape: Shape
    type: str


def parse_table(table: Any, prefix: str = "") -> tuple[tuple[str, Layout], ...]:
    """(file name, layout) pairs. A file name without quotes arrives as nested tables."""
    if not isinstance(table, Mapping):
        raise ValueError('a table of "file" = [shape] lines')
    pairs: list[tuple[str, Layout]] = []
    for key, value in table.items():
        if isinstance(value, Mapping) and not value.keys() & {"shape", "type", "dtype"}:
            pairs += parse_table(value, f"{prefix}{key}.")
        else:
            pairs.append((f"{prefix}{key}", _layout(f"{prefix}{key}", value)))
    return tuple(pairs)


def _layout(name: str, value: Any) -> Layout:
    entry = {"type": "float32", **value} if isinstance(value, Mapping) else {"type": "float32", "shape": value}
    shape = entry.get("shape")
    if len(entry) > 2 or not isinstance(shape, list | tuple) or not all(type(n) is int and n >= 0 for n in shape):
        raise CaseError(
            f'"{name}" under [raw] must be a shape, such as [2, 7], or {{ shape = [2, 7], type = "int32" }}, not '
            f"{value!r}. Settings go above [raw]."
        )
    if entry["type"] not in TYPES:
        raise CaseError(f'"{name}" under [raw] has the type {entry["type"]!r}. Use one of {", ".join(TYPES)}.')
    return Layout(tuple(shape), entry["type"])


def looks_like_dump(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not name.startswith(_PICKLES)


def read_raw(path: str, label: str, layout: Layout, size: int) -> Stored:
    origin, dtype = Origin(label, ""), numpy_type(layout.type)
    check_header(origin, layout.shape, layout.type, dtype.itemsize)
    count = math.prod(layout.shape)
    if size != count * dtype.itemsize:
        raise CaseError(
            f"{label} holds {size:,} bytes, but [raw] says {layout.type} {list(layout.shape)}, which takes "
            f"{count * dtype.itemsize:,}. Correct the shape or the type, and open the file in binary mode."
        )

    def read() -> Array:
        bits = np.fromfile(path, f"<u{dtype.itemsize}")
        if bits.size != count:
            raise CaseError(f"{label} changed while it was read. Export it again.")
        values = bits != 0 if layout.type == "bool" else bits.astype(bits.dtype.name, copy=False).view(dtype)
        return values.reshape(layout.shape)

    return Stored(origin, layout.shape, layout.type, read)


def advice(paths: list[str]) -> str:
    """Names dumps that `[raw]` does not list, and shows the lines to add."""
    lines = []
    for path in paths[:MOST_LISTED]:
        name, count = json.dumps(os.path.basename(path), ensure_ascii=False), os.path.getsize(path) // 4
        lines.append(f'{name} = {{ shape = [{count}], type = "int32" }}' if "_ids" in name else f"{name} = [{count}]")
    if len(paths) > MOST_LISTED:
        lines.append(f"# and {len(paths) - MOST_LISTED} more")
    return "\n".join(
        [
            "Raw dumps are read only if parity.toml gives their shapes. Add these lines at its end, and put each real "
            "shape in place of the count of float32 values. "
            'For another type, write { shape = [...], type = "float16" }.',
            "[raw]",
            *lines,
        ]
    )
