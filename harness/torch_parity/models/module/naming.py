"""A reference's arrays have its own names, so no scheme applies to them."""

from collections.abc import Collection

from ...errors import CaseError
from ...formats.stored import Stored
from ...naming.names import GRADIENT, as_written
from ...settings.stated import Stated, stated_value


def by_name(arrays: list[Stored], stated: Stated, known: Collection[str] = ()) -> dict[str, Stored]:
    """An array in an archive goes by its key, unless it needs the file's name too, as "y" in grad.npz does."""
    named: dict[str, Stored] = {}
    for stored in arrays:
        if 0 in stored.shape:
            raise CaseError(
                f"{stored.origin} is empty: its shape is {list(stored.shape)}, so there is nothing to check."
            )
        spellings = as_written(stored.origin, stated_value(stated, "names", ()))
        long, short = spellings[0], spellings[-1]
        name = long if long in known or long.startswith(GRADIENT) or short.isdecimal() else short
        if name in named:
            raise CaseError(
                f'"{name}" comes twice: as {named[name].origin} and as {stored.origin}. '
                "Delete the one that is left from an earlier export."
            )
        named[name] = stored
    return named
