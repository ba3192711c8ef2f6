"""What each `parity` command does. Each returns its exit status."""

import gc
import shlex
import sys
from argparse import Namespace
from contextlib import closing
from dataclasses import replace
from typing import Any

from ..api import compute_reference, only_case
from ..checking import Options, check_folder
from ..errors import CaseError
from ..folders.find import find_cases
from ..progress import say, track
from ..report import as_json, text
from ..results.cases import EXIT_CODES, Result
from ..settings.keys import Stated, parse_assignments, state
from .jobs import check_in_jobs, default_jobs


def _stated(arguments: Namespace) -> Stated:
    return state(parse_assignments(arguments.set), "--set")


def _style(arguments: Namespace) -> dict[str, Any]:
    return {"verbose": arguments.verbose, "colour": text.wants_colour(sys.stdout)}


def _import_torch(arguments: Namespace) -> None:
    """It creates many objects and no garbage, so in a process of our own the garbage collector is kept off them."""
    if arguments.owns_process:
        gc.disable()
        import torch  # noqa: F401

        gc.freeze()
        gc.enable()


def check(arguments: Namespace) -> int:
    folders = find_cases(arguments.paths, _stated(arguments))
    options, painter = Options(arguments.diagnose), None
    if arguments.html:
        from ..report import html

        html.check_destination(arguments.html)
        painter = html.Painter(arguments.maps)
    results: list[Result] = []
    entries = []
    if arguments.jobs is not None and arguments.jobs < 1:
        raise CaseError(f"--jobs must be 1 or more, not {arguments.jobs}.")
    jobs = min(len(folders), arguments.jobs or default_jobs(len(folders) if arguments.owns_process else 0))
    if not all(folder.error for folder in folders):
        _import_torch(arguments)
    in_jobs = options._replace(only_small=not arguments.jobs)  # unasked, several large cases might not fit in memory
    with closing(check_in_jobs(folders, in_jobs, jobs, fork=arguments.owns_process)) as early:
        for folder, result in zip(track(folders, "checking"), early, strict=False):
            asked = painter.asking(options) if painter else options
            if result is None or result.status in asked.pictured:
                result = check_folder(folder, asked)
            if painter:
                entries.append(painter.entry(result))
            results.append(replace(result, evidence=None) if result.evidence else result)
            if not arguments.json and (arguments.verbose or not result):
                say(text.format_result(result, **_style(arguments)) + "\n")
    if arguments.json:
        print(as_json.cases_json(results))
    else:
        notes = [] if arguments.verbose else text.format_notes((one.path, one.notes) for one in results if one)
        print(*notes, text.format_summary(one.status for one in results), sep="\n")
    if painter:
        html.write_page(arguments.html, entries)
        print(f"report: {text.printable(arguments.html)}", file=sys.stderr)
    return max(EXIT_CODES[result.status] for result in results)


def sweep(arguments: Namespace) -> int:
    from ..sweeps.space import make_space, parse_vary
    from ..sweeps.subjects import make_subject
    from ..sweeps.sweep import run_sweep

    _import_torch(arguments)

    def rerun(seed: int) -> str:
        added = ["--seed", str(seed)] if arguments.seed is None else []
        return shlex.join(["parity", "sweep", *added, *arguments.argv[1:]])

    fixed = {"kind": arguments.kind, "gradients": arguments.gradients, **parse_assignments(arguments.set)}
    result = run_sweep(
        make_subject(arguments.command, arguments.timeout, arguments.self_export),
        make_space(fixed, dict(map(parse_vary, arguments.vary)), "the command line"),
        examples=arguments.examples,
        seed=arguments.seed,
        save=arguments.save,
        diagnose=arguments.diagnose,
        rerun=rerun,
    )
    print(as_json.sweep_json(result) if arguments.json else text.format_sweep(result, **_style(arguments)))
    return EXIT_CODES[result.status]


def audit(arguments: Namespace) -> int:
    folders = find_cases(arguments.paths, _stated(arguments))
    _import_torch(arguments)
    from ..tools.audit import audit_folders

    result = audit_folders(folders)
    print(as_json.audit_json(result) if arguments.json else text.format_audit(result, **_style(arguments)))
    return 2 if result.skipped else int(result.percent < arguments.fail_under)


def init(arguments: Namespace) -> int:
    folder = only_case(arguments.path, _stated(arguments))
    _import_torch(arguments)
    from ..tools.init import write_proposal

    print(text.printable(write_proposal(folder)))
    return 0


def reference(arguments: Namespace) -> int:
    from ..report import arrays

    outputs = compute_reference(arguments.path, _stated(arguments))
    print(arrays.save(outputs, arguments.out, arguments.path) if arguments.out else arrays.format_arrays(outputs))
    return 0
