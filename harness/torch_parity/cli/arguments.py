"""What the options that several commands share come to."""

import os
import sys
from argparse import Namespace

from ..settings.stated import Stated, parse_assignments, state, with_references


def stated(arguments: Namespace) -> Stated:
    return with_references(state(parse_assignments(arguments.set), "--set"), arguments.references)


def style(arguments: Namespace) -> dict[str, bool]:
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return {"verbose": arguments.verbose, "colour": colour}
