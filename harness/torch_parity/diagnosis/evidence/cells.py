"""Cuts an array down to the cells that a page can hold."""

import math
from dataclasses import replace

import numpy as np

from ...formats.precision import Array
from ...results.pictures import Axis
from .tokens import Tokens

MOST_CELLS = 512  # along one axis: about one for each pixel
FEWEST_CELLS = 32


def fitted(rows: Axis, columns: Axis, heads: int, room: int) -> tuple[Axis, Axis, int]:
    """The axes with their steps, and how many samples then fit into `room` values: at least one."""
    most = MOST_CELLS
    while True:
        steps = [math.ceil(axis.length / most) for axis in (rows, columns)]
        size = heads * math.ceil(rows.length / steps[0]) * math.ceil(columns.length / steps[1])
        if size <= room or most <= FEWEST_CELLS:
            return replace(rows, step=steps[0]), replace(columns, step=steps[1]), max(1, room // size)
        most //= 2


def some_samples(batch: int, count: int, needed: int) -> tuple[int, ...]:
    others = [sample for sample in range(batch) if sample != needed]
    return tuple(sorted([needed, *others[: count - 1]]))


def pooled(values: Array, rows: Axis, columns: Axis) -> Array:
    """Each cell keeps its entry that is furthest from zero, so that one wrong element shows."""
    for place, axis in (-2, rows), (-1, columns):
        if axis.step > 1:
            starts = np.arange(0, axis.length, axis.step)
            high, low = np.fmax.reduceat(values, starts, place), np.fmin.reduceat(values, starts, place)
            values = np.where(high >= -low, high, low)
    largest = np.finfo(np.float32).max
    return np.where(np.isfinite(values), values.clip(-largest, largest), values).astype(np.float32)


def worst_cell(sizes: Array) -> tuple[int, int, int, int]:
    sample, head, row, column = np.unravel_index(np.where(np.isnan(sizes), -1, sizes).argmax(), sizes.shape)
    return int(sample), int(head), int(row), int(column)


def labelled(axis: Axis, tokens: Tokens, samples: tuple[int, ...]) -> Axis:
    if not tokens or axis.step > 1 or len(tokens[0]) != axis.first + axis.length:
        return axis
    lines = tokens if len(tokens) == 1 else [tokens[sample] for sample in samples if sample < len(tokens)]
    return replace(axis, tokens=tuple(line[axis.first :] for line in lines))
