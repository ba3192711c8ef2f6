"""Reads which keys belong to which queries: key lengths, packed sequences, and the pages of a cache."""

from typing import NamedTuple

import numpy as np

from ...errors import CaseError
from ...formats.precision import Array
from ...formats.stored import Stored, read_integers
from ...numerics.masks import Sequences
from ..contents import Contents


class KeyPlaces(NamedTuple):
    """Where the keys lie, once a paged cache has been gathered into [B, H, S, D]."""

    keys: int  # S
    query_counts: Array  # of each sequence
    key_counts: Array
    sequences: Sequences | None  # None if each sample is one sequence, with all of its keys
    table: Array | None  # [B, pages]: the pages to gather
    used: Array  # [B or pages, S or page size]: the slots of k and v that hold a key


def take_key_places(contents: Contents, q_shape: tuple[int, ...], k_shape: tuple[int, ...]) -> KeyPlaces:
    """The shapes are canonical. Packed sequences are one sample, whose mask keeps them apart."""
    data, (batch, _, queries, _), (stores, _, slots, _) = contents.data, q_shape, k_shape
    is_packed = "cu_seqlens_q" in data
    query_counts = np.diff(_boundaries(data.pop("cu_seqlens_q"), queries)) if is_packed else np.full(batch, queries)
    count = len(query_counts)

    table = None
    if "block_table" in data:
        table = _vector_for_each(stored_table := data.pop("block_table"), count, axes=2)
        if "key_lengths" not in data:
            raise CaseError(f"{stored_table.origin} needs key_lengths, to say how many slots of its pages hold keys.")
        room = np.full(count, table.shape[1] * slots)
    elif is_packed:
        room = query_counts  # in self-attention, one list of boundaries serves both
        if "cu_seqlens_k" in data or queries != slots:
            room = np.diff(_boundaries(stored := contents.take("cu_seqlens_k"), slots))
            if len(room) != count:
                raise CaseError(f"{stored.origin} has {len(room)} sequences, but cu_seqlens_q has {count}.")
    else:
        room = np.full(count, slots)
    key_counts = _key_lengths(data.pop("key_lengths"), room) if "key_lengths" in data else room

    if is_packed:
        of_query = np.repeat(np.arange(count), query_counts)[None]
        index = np.arange(queries) - _starts(query_counts)[of_query]
        sequences = Sequences(_starts(room)[of_query], key_counts[of_query], index, query_counts[of_query])
    else:
        sequences = Sequences.whole(queries, slots)._replace(key_count=key_counts[:, None])
    # For each slot of all sequences, one after the other.
    holds_key = np.arange(room.sum()) - np.repeat(_starts(room), room) < np.repeat(key_counts, room)
    if table is None:
        is_plain = not is_packed and holds_key.all()
        used = holds_key.reshape(batch, slots)
        return KeyPlaces(slots, query_counts, key_counts, None if is_plain else sequences, None, used)

    pages = holds_key.reshape(-1, slots)
    table = np.where(pages.any(1), table.ravel(), 0)  # entries past a sequence's end may hold anything
    if table.min() < 0 or table.max() >= stores:
        raise CaseError(
            f"{stored_table.origin} names pages from {table.min()} to {table.max()}, but k has only 0 to {stores - 1}."
        )
    used = np.zeros((stores, slots), bool)
    np.logical_or.at(used, table, pages)
    return KeyPlaces(holds_key.size // batch, query_counts, key_counts, sequences, table.reshape(batch, -1), used)


def _starts(counts: Array) -> Array:
    starts: Array = np.cumsum(counts) - counts
    return starts


def _boundaries(stored: Stored, total: int) -> Array:
    found = read_integers(stored)
    if found.ndim != 1 or found[0] != 0 or found[-1] != total or (np.diff(found) < 0).any():
        raise CaseError(
            f"{stored.origin} must rise from 0 to the number of tokens, {total}, with one entry more than there are "
            "sequences."
        )
    return found


def _vector_for_each(stored: Stored, sequences: int, axes: int) -> Array:
    if len(stored.shape) != axes or stored.shape[0] != sequences:
        wanted = f"[{sequences}]" if axes == 1 else f"[{sequences}, pages]"
        raise CaseError(
            f"{stored.origin} has the shape {list(stored.shape)}, but must be {wanted}: one row a sequence."
        )
    return read_integers(stored)


def _key_lengths(stored: Stored, room: Array) -> Array:
    lengths = _vector_for_each(stored, len(room), axes=1)
    impossible = np.flatnonzero((lengths < 0) | (lengths > room))
    if len(impossible):
        sequence = impossible[0]
        raise CaseError(
            f"{stored.origin} gives sequence {sequence} the length {lengths[sequence]}, but it has room for "
            f"{room[sequence]} keys."
        )
    return lengths
