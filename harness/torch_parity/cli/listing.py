"""`parity list`. It needs no torch, so it is quick."""

import sys
from argparse import Namespace

from ..folders.find import find_cases
from ..results.text import printable
from .arguments import stated


def listing(arguments: Namespace) -> int:
    """A folder that is only an error is listed too, so that whoever checks each line sees that."""
    folders = find_cases(arguments.paths, stated(arguments))
    print(*(printable(folder.path) for folder in folders), sep="\n")
    if all(folder.error for folder in folders):
        print(f"parity: {printable(folders[0].error)}", file=sys.stderr)
        return 2
    return 0
