"""What the report draws for a case. It is gathered only when a report asks for it."""

from dataclasses import dataclass

from ..formats.precision import Array
from .text import Status


@dataclass(frozen=True)
class Axis:
    """The rows or the columns of a picture."""

    name: str  # as the text of a failure calls it, such as "position"
    length: int
    first: int = 0  # the index of the first one, which is above 0 for the last steps of a decoding
    step: int = 1  # how many share one cell
    tokens: tuple[tuple[str, ...], ...] = ()  # for each of the picture's samples, or for all of them


@dataclass(frozen=True)
class Picture:
    """Matrices of one size, for some samples and heads."""

    panes: dict[str, Array]  # each [samples, heads, rows, columns]; NaN where nothing is compared
    samples: tuple[int, ...]  # their indices in the case
    sample_name: str  # empty if there is only one
    heads: tuple[str, ...]  # their labels
    rows: Axis
    columns: Axis
    worst: tuple[int, int, int, int] | None = None  # the cell to mark
    title: str = ""
    layer: str = ""
    caption: str = ""


@dataclass(frozen=True)
class LayerScore:
    words: str  # such as "layers 0 to 3"
    output: str
    status: Status
    score: float


@dataclass(frozen=True)
class Evidence:
    by_layer: tuple[LayerScore, ...]
    error: Picture | None  # in the unit of the score
    maps: tuple[Picture, ...]  # of attention
    first_map: int  # the one to show first
    notes: tuple[str, ...]  # what could not be drawn
