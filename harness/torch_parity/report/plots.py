"""The report's pictures. Their colour maps stay readable with every common form of colour blindness."""

import base64
import io
import math
import warnings
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize, PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..formats.precision import Array
from ..results.cases import AttentionMaps, Evidence, Result
from ..results.text import printable

MOST_CELLS = 400  # along one axis of a map
MOST_LABELS = 24
COLUMNS = 6
DPI = 96
FAIL_COLOUR, PASS_COLOUR, BROKEN_COLOUR, LEFT_OUT_COLOUR = "#d55e00", "#0072b2", "#00d5ff", "#bbbbbb"


def pictures(result: Result) -> list[dict[str, Any]]:
    if (evidence := result.evidence) is None:
        return []
    # The host's style stays out; a token's glyph may be missing from the font, and the page lists the tokens as text.
    with matplotlib.style.context("default"), warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        found = [_by_layer(result), _error_map(evidence)]
        found += [_attention(maps, evidence.tokens, place == 0) for place, maps in enumerate(evidence.maps)]
    return [picture for picture in found if picture]


def _picture(figure: Figure, title: str, caption: str, shown: bool = True) -> dict[str, Any]:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=DPI)
    width, height = (int(inches * DPI) for inches in figure.get_size_inches())
    encoded = base64.b64encode(png.getvalue()).decode()
    return {"title": title, "caption": caption, "png": encoded, "width": width, "height": height, "open": shown}


def _pooled(matrix: Array) -> Array:
    """At most MOST_CELLS a side. Each cell keeps the entry furthest from zero, so that one wrong element shows."""
    for axis in 0, 1:
        starts = np.arange(0, matrix.shape[axis], math.ceil(matrix.shape[axis] / MOST_CELLS))
        high, low = np.fmax.reduceat(matrix, starts, axis), np.fmin.reduceat(matrix, starts, axis)
        matrix = np.where(high >= -low, high, low)
    return matrix


def _show(axes: Axes, matrix: Array, colours: Any, norm: Normalize) -> Any:
    extent = -0.5, matrix.shape[1] - 0.5, matrix.shape[0] - 0.5, -0.5
    return axes.imshow(_pooled(matrix), colours, norm, aspect="auto", interpolation="nearest", extent=extent)


def _ticks(axis: Any, length: int, tokens: tuple[str, ...], *, upright: bool = False) -> None:
    if len(tokens) >= length and length <= MOST_LABELS:
        labels = [printable(token).strip()[:12] or "␣" for token in tokens[-length:]]
        axis.set_ticks(range(length), labels, parse_math=False, fontsize=7, rotation=90 * upright)
    else:
        axis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        axis.set_tick_params(labelsize=8)


def _by_layer(result: Result) -> dict[str, Any] | None:
    states = [output for output in result.outputs if output.name.startswith("hidden_states.")]
    if len(states) < 2:
        return None
    figure = Figure((min(11, 4 + 0.45 * len(states)), 2.8), layout="constrained")
    axes = figure.subplots()
    places = [int(output.name.partition(".")[2]) for output in states]
    scores = np.clip([output.score for output in states], 0.011, 1e16)
    bars = axes.bar(places, scores, color=[PASS_COLOUR if out.status == "pass" else FAIL_COLOUR for out in states])
    axes.bar_label(bars, ["" if output.status == "pass" else output.status for output in states], fontsize=8)
    axes.axhline(1, color="black", linestyle="--", linewidth=1)
    axes.set_xticks(places, [str(place - 1) if place else "input" for place in places], fontsize=8)
    axes.set(yscale="log", ylim=(0.01, max(3, scores.max() * 4)), xlabel="layer", ylabel="error / rounding noise")
    caption = "Each layer is fed your own input to it, so an error shows only where it arises. Above the line fails."
    caption += " A passing bar may stand near it: the noise is measured only as closely as the verdict needs."
    return _picture(figure, "Error by layer", caption)


def _error_map(evidence: Evidence) -> dict[str, Any] | None:
    if (error := evidence.error) is None:
        return None
    figure = Figure((9, min(4.5, 1.6 + 0.17 * len(error))), layout="constrained")
    axes = figure.subplots()
    top = max(10.0, float(np.max(error, where=np.isfinite(error), initial=0)))
    colours = colormaps["magma_r"].with_extremes(under="white", over=BROKEN_COLOUR, bad=LEFT_OUT_COLOUR)
    image = _show(axes, np.clip(error, 1e-3, top * 2), colours, LogNorm(1, top))
    figure.colorbar(image, label="|error| / noise", extend="both" if np.isinf(error).any() else "min")
    rows, columns = evidence.error_axes
    axes.set(ylabel=rows, xlabel=columns)
    _ticks(axes.yaxis, len(error), evidence.tokens if rows in ("position", "query") else ())
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    caption = "In standard deviations of rounding noise: white is below 1, and the limit (1x) for one element is 6."
    if np.isinf(error).any():
        caption += " Cyan is NaN or infinite."
    if np.isnan(error).any():
        caption += " Grey rows are left out."
    return _picture(figure, evidence.error_title, caption)


def _attention(maps: AttentionMaps, tokens: tuple[str, ...], shown: bool) -> dict[str, Any]:
    weights = colormaps["viridis"].with_extremes(bad=LEFT_OUT_COLOUR), PowerNorm(0.5, 0, 1)
    panels: dict[str, tuple[Array, Any, Normalize]] = {"torch": (maps.reference, *weights)}
    if maps.exported is not None:
        difference = maps.exported - maps.reference
        reach = float(np.max(np.abs(difference), where=np.isfinite(difference), initial=0)) or 1.0
        reach = max(reach, 0.1) if maps.passed else reach  # so that rounding does not look like a fault
        panels["yours"] = maps.exported, *weights
        panels["yours - torch"] = (
            difference,
            colormaps["PuOr_r"].with_extremes(bad=LEFT_OUT_COLOUR),
            Normalize(-reach, reach),
        )
    heads, queries, keys = maps.reference.shape
    columns = min(heads, COLUMNS)
    bands = math.ceil(heads / columns)
    rows = bands * len(panels)

    # Margins in inches, set by hand: an automatic layout takes seconds for this many axes.
    cell = 1.65 if columns > 4 else 2.1
    left, right, bottom, top = (1.25, 1.1, 1.0, 0.3) if tokens else (0.9, 1.1, 0.55, 0.3)
    width, height = left + columns * cell + right, bottom + rows * cell + top
    figure = Figure((width, height))
    margins = {"left": left / width, "right": 1 - right / width, "bottom": bottom / height, "top": 1 - top / height}
    grid = figure.add_gridspec(rows, columns, wspace=0.06, hspace=0.2, **margins)
    for row in range(rows):
        band, (name, (values, colours, norm)) = row // len(panels), list(panels.items())[row % len(panels)]
        for column, head in enumerate(range(band * columns, min(heads, (band + 1) * columns))):
            axes = figure.add_subplot(grid[row, column], xticks=[], yticks=[])
            image = _show(axes, values[head], colours, norm)
            axes.set_title(f"{name}, {'mean of heads' if maps.averaged else f'head {head}'}", fontsize=9, pad=3, y=1)
            if column == 0:
                axes.set_ylabel("query")
                _ticks(axes.yaxis, queries, tokens)
            if row == rows - 1:
                axes.set_xlabel("key")
                _ticks(axes.xaxis, keys, tokens if len(tokens) == keys else (), upright=True)
        box = grid[row, -1].get_position(figure)
        bar = figure.add_axes((box.x1 + 0.12 / width, box.y0, 0.12 / width, box.height))
        figure.colorbar(image, bar, format="%.2g").set_label(
            "difference" if " - " in name else "probability", fontsize=8
        )
        bar.tick_params(labelsize=7)
    caption = "Each row is a query, and shows how much it attends to each key. Grey is left out or not finite."
    if maps.passed:
        caption += " Yours match torch's within rounding noise."
    if maps.exported is None:
        caption += " These are torch's." + (
            f" Export {maps.export_as} to see yours beside them." if maps.export_as else ""
        )
    return _picture(figure, maps.title, caption, shown)
