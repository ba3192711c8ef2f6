"""The `parity` command: its arguments, and how it ends. The modules beside this one do the work."""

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

INTERRUPTED, BROKEN_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="parity",
        description="Prove that attention and Transformer code matches PyTorch.",
        epilog="Exit status: 0 all passed, 1 something failed, 2 something could not be judged.",
    )
    parser.add_argument("--include-dir", action="store_true", help="print the folder that holds parity.h")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="name", metavar="COMMAND")

    def command(name: str, purpose: str, *, reports: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        sub.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="state a setting; repeatable")
        sub.add_argument("--references", metavar="FILE", help="the Python file that defines what `reference` names")
        if reports:
            sub.add_argument("--json", action="store_true", help="print JSON, and nothing else, on standard output")
            sub.add_argument("-v", "--verbose", action="store_true", help="show passes, scores and settings too")
        return sub

    check = command("check", "judge every case at or below some folders")
    check.add_argument("paths", nargs="+", metavar="PATH")
    check.add_argument("--html", metavar="FILE", help="also write a self-contained report")
    check.add_argument("-j", "--jobs", type=int, metavar="N", help="check N cases at once; default: by their number")
    check.add_argument("--maps", action="store_true", help="put the attention maps of passing cases in the report too")

    sweep = command("sweep", "run a program on many shapes, and shrink a failure to its smallest case")
    sweep.usage = "parity sweep [options] -- COMMAND..."
    sweep.add_argument("command", nargs="+", metavar="COMMAND", help="is given a case folder, and writes y.npy there")
    sweep.add_argument(
        "--kind", default="mha", help="mha (default), attention, encoder_layer, decoder_layer, gpt2, ..."
    )
    sweep.add_argument("--examples", type=int, default=100, metavar="N", help="default: 100")
    sweep.add_argument("--seed", type=int, metavar="N", help="repeat an earlier sweep")
    sweep.add_argument("--timeout", type=float, default=60, metavar="SECONDS", help="for one example; default: 60")
    sweep.add_argument("--save", default="parity-failures", metavar="DIR", help="default: parity-failures")
    sweep.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="KEY[=A,B,C|=A..B]",
        help="narrow a dimension, or let a feature vary; repeatable",
    )
    sweep.add_argument(
        "--input", action="append", default=[], metavar="NAME=A,B", help="an array of a reference, with its dimensions"
    )
    sweep.add_argument("--gradients", action="store_true", help="check the backward pass too")
    sweep.add_argument("--self-export", action="store_true", help="the command makes its own weights and inputs")
    for sub in check, sweep:
        sub.add_argument("--no-diagnose", dest="diagnose", action="store_false", help="do not search for the cause")

    audit = command("audit", "list the known faults that some cases would miss")
    audit.add_argument("paths", nargs="+", metavar="PATH")
    audit.add_argument(
        "--fail-under", type=float, default=0, metavar="PERCENT", help="exit 1 if fewer causes are caught"
    )

    init = command("init", "propose a parity.toml for a case", reports=False)
    init.add_argument("path", metavar="PATH")

    reference = command("reference", "print torch's outputs for a case, with every digit", reports=False)
    reference.add_argument("path", metavar="PATH")
    reference.add_argument(
        "--out", metavar="PATH", help="save them instead: in a new .npz, y in a .npy, or in a folder"
    )
    return parser


def _load(command: str, owns_process: bool) -> Callable[[argparse.Namespace], int]:
    """Imports torch, which makes many objects and no garbage. In our own process, the collector is kept off them."""
    if owns_process:
        gc.disable()
    module = importlib.import_module(f".{command if command in ('check', 'sweep') else 'tools'}", __name__)
    if owns_process:
        gc.freeze()
        gc.enable()
    function: Callable[[argparse.Namespace], int] = getattr(module, command)
    return function


def main(argv: Sequence[str], *, owns_process: bool = False) -> int:
    parser = _parser()
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}. A setting is given as --set KEY=VALUE.")
    arguments.argv, arguments.owns_process = argv, owns_process
    if arguments.include_dir:
        print(include_dir())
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
    gc.freeze()  # or Python spends a quarter of a second collecting torch on its way out
    sys.exit(status)
