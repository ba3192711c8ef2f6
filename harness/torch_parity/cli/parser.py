"""The command's arguments."""

from argparse import ArgumentParser


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="parity",
        description="Prove that attention and Transformer code matches PyTorch.",
        epilog="Exit status: 0 all passed, 1 something failed, 2 something could not be judged.",
        suggest_on_error=True,
    )
    parser.add_argument("--include-dir", action="store_true", help="print the folder that holds parity.h")
    parser.add_argument("--cmake-dir", action="store_true", help="print the folder that holds the CMake package")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="name", metavar="COMMAND")

    def command(name: str, purpose: str, *, reports: bool = True) -> ArgumentParser:
        sub = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        sub.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="state a setting; repeatable")
        sub.add_argument("--references", metavar="FILE", help="the Python file that defines what `reference` names")
        if reports:
            sub.add_argument("--json", action="store_true", help="print JSON, and nothing else, on standard output")
            sub.add_argument("-v", "--verbose", action="store_true", help="show passes, scores and settings too")
        return sub

    _check(command("check", "judge every case at or below some folders"))
    _sweep(command("sweep", "run a program on many shapes, and shrink a failure to its smallest case"))
    _audit(command("audit", "list the known faults that some cases would miss"))
    _generate(command("generate", "write cases with their expected outputs, for tests without Python", reports=False))
    command("init", "propose a parity.toml for a case", reports=False).add_argument("path", metavar="PATH")
    command("list", "print the cases at or below some folders", reports=False).add_argument(
        "paths", nargs="+", metavar="PATH"
    )
    reference = command("reference", "print torch's outputs for a case, with every digit", reports=False)
    reference.add_argument("path", metavar="PATH")
    reference.add_argument(
        "--out", metavar="PATH", help="save them instead: in a new .npz, y in a .npy, or in a folder"
    )
    return parser


def _no_diagnose(sub: ArgumentParser) -> None:
    sub.add_argument("--no-diagnose", dest="diagnose", action="store_false", help="do not search for the cause")


def _check(check: ArgumentParser) -> None:
    check.add_argument("paths", nargs="+", metavar="PATH")
    _no_diagnose(check)
    check.add_argument("-j", "--jobs", type=int, metavar="N", help="check N cases at once; default: by their number")
    check.add_argument("--html", metavar="FILE", help="also write a self-contained report")
    check.add_argument("--maps", action="store_true", help="put the attention maps of passing cases in the report too")
    check.add_argument("--junit", metavar="FILE", help="also write JUnit XML")
    check.add_argument("--results", metavar="DIR", help="also write one file for each case, as the CMake package needs")
    check.add_argument(
        "--baseline", metavar="FILE", help="list the cases that are less accurate than in this earlier --json"
    )
    check.add_argument("--baseline-factor", type=float, default=2, metavar="N", help="by more than this; default: 2")
    check.add_argument("--fail-on-baseline", action="store_true", help="and fail them")


def _drawing(sub: ArgumentParser) -> None:
    sub.add_argument("--kind", default="mha", help="mha (default), attention, encoder_layer, decoder_layer, gpt2, ...")
    sub.add_argument("--examples", type=int, default=100, metavar="N", help="default: 100")
    sub.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="KEY[=A,B,C|=A..B]",
        help="narrow a dimension, or let a feature vary; repeatable",
    )
    sub.add_argument(
        "--input", action="append", default=[], metavar="NAME=A,B", help="an array of a reference, with its dimensions"
    )
    sub.add_argument("--gradients", action="store_true", help="check the backward pass too")


def _sweep(sweep: ArgumentParser) -> None:
    sweep.usage = "parity sweep [options] -- COMMAND..."
    sweep.add_argument("command", nargs="+", metavar="COMMAND", help="is given a case folder, and writes y.npy there")
    _drawing(sweep)
    _no_diagnose(sweep)
    sweep.add_argument("--seed", type=int, metavar="N", help="repeat an earlier sweep")
    sweep.add_argument("--timeout", type=float, default=60, metavar="SECONDS", help="for one example; default: 60")
    sweep.add_argument("--save", default="parity-failures", metavar="DIR", help="default: parity-failures")
    sweep.add_argument(
        "--persistent", action="store_true", help="start the command once; it reads folders from its input"
    )
    sweep.add_argument("-j", "--jobs", type=int, default=1, metavar="N", help="run N examples at once")
    sweep.add_argument("--self-export", action="store_true", help="the command makes its own weights and inputs")


def _without(sub: ArgumentParser) -> None:
    sub.add_argument(
        "--without", action="append", default=[], metavar="NAME", help='"masks", or a cause, that your code cannot have'
    )


def _audit(audit: ArgumentParser) -> None:
    audit.add_argument("paths", nargs="+", metavar="PATH")
    audit.add_argument(
        "--fail-under", type=float, default=0, metavar="PERCENT", help="exit 1 if fewer causes are caught"
    )
    _without(audit)


def _generate(generate: ArgumentParser) -> None:
    generate.add_argument("paths", nargs="*", metavar="PATH", help="existing cases; without any, they are drawn")
    generate.add_argument("--out", required=True, metavar="DIR", help="a new folder")
    _drawing(generate)
    generate.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    _without(generate)
