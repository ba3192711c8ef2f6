"""How much work a check does besides its verdict."""

from typing import NamedTuple


class Options(NamedTuple):
    diagnose: bool = True
    pictured: tuple[str, ...] = ()  # the statuses for which to gather the arrays that a report draws
    verbose: bool = False  # match the traces of a case that passes, too
    only_small: bool = False  # refuse a case that needs several threads, or much memory
