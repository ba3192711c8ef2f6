"""The `parity` command: how it starts and ends. The modules beside this one do the work."""

import argparse
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from .. import include_dir
from ..errors import CaseError
from ..results.text import printable
from .parser import make_parser

INTERRUPTED, BROKEN_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE


def _import_torch() -> None:
    """It makes many objects and no garbage, so the collector is kept off them.

    This comes before our own imports, since Hypothesis warns if its objects are frozen.
    """
    gc.disable()
    importlib.import_module("torch")
    gc.freeze()
    gc.enable()


def _load(command: str, owns_process: bool) -> Callable[[argparse.Namespace], int]:
    if command == "list":
        command = "listing"
    elif owns_process:
        _import_torch()
    module = importlib.import_module(f".{'tools' if command in ('audit', 'init', 'reference') else command}", __name__)
    function: Callable[[argparse.Namespace], int] = getattr(module, command)
    return function


def main(argv: Sequence[str], *, owns_process: bool = False) -> int:
    parser = make_parser()
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}. A setting is given as --set KEY=VALUE.")
    arguments.argv, arguments.owns_process = argv, owns_process
    if arguments.include_dir:
        print(include_dir())
        return 0
    if arguments.cmake_dir:
        print(os.path.join(os.path.dirname(include_dir()), "cmake"))
        return 0
    if arguments.version:
        from importlib.metadata import version

        print(version("torch-parity"))
        return 0
    if not arguments.name:
        parser.error("give a command, such as `parity check PATH`")
    try:
        return _load(arguments.name, owns_process)(arguments)
    except CaseError as error:
        print(f"parity: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("parity: interrupted", file=sys.stderr)
        return INTERRUPTED


def run() -> NoReturn:
    """`main` as a whole process."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled CI job cleans up as Ctrl-C does
    try:
        status = main(sys.argv[1:], owns_process=True)
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would fail to flush it once more
        if isinstance(error, BrokenPipeError):  # as in `parity ... | head`
            status = BROKEN_PIPE
        else:
            print(f"parity: {error.filename or 'Output'} cannot be written: {error.strerror}.", file=sys.stderr)
            status = 2
    sys.exit(status)
