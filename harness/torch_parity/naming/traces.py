"""Arrays named trace.ANYTHING are dumps along the way. They are set aside before any other name is read."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from ..formats.stored import Stored
from .names import Renames, as_written

TRACE = "trace."
ORDER_FILE = "traces.txt"  # their names, one to a line, as they were computed


class Traces(NamedTuple):
    arrays: Mapping[str, Stored] = MappingProxyType({})  # by their names without "trace."
    is_ordered: bool = False  # as they were computed


def is_trace_file(name: str) -> bool:
    return name.lower().startswith(TRACE)


def split_traces(arrays: list[Stored], renames: Renames, order: Sequence[str] = ()) -> tuple[list[Stored], Traces]:
    others, traces = [], {}
    for stored in arrays:
        is_possible = renames or "trace" in stored.origin.file.lower() + stored.origin.key.lower()
        names = [name for name in as_written(stored.origin, renames) if is_trace_file(name)] if is_possible else []
        if not names:
            others.append(stored)
            continue
        name = names[-1][len(TRACE) :]
        traces[name if name not in traces else f"{name} in {stored.origin.file}"] = stored
    if order and traces.keys() <= set(order):
        return others, Traces({name: traces[name] for name in order if name in traces}, True)
    # An .npz keeps the order in which it was written, and so does a dict.
    files = {stored.origin.file for stored in traces.values()}
    return others, Traces(traces, len(files) == 1 and files.pop().lower().rpartition(".")[2] in ("npz", ""))
