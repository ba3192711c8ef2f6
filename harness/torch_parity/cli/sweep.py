"""`parity sweep`."""

import shlex
from argparse import Namespace

from ..report.as_json import sweep_json
from ..results.sweeps import format_sweep
from ..results.text import EXIT_CODES
from ..settings.stated import parse_assignments
from ..sweeps.api import space_for
from ..sweeps.reference_space import parse_input
from ..sweeps.space import Space, parse_vary
from ..sweeps.subjects import make_subject
from ..sweeps.sweep import run_sweep
from .arguments import style


def space_of(arguments: Namespace) -> Space:
    fixed = {"kind": arguments.kind, "gradients": arguments.gradients, **parse_assignments(arguments.set)}
    if arguments.references:
        fixed["references"] = arguments.references
    vary, inputs = dict(map(parse_vary, arguments.vary)), dict(map(parse_input, arguments.input))
    return space_for(fixed, vary, inputs or None, "the command line")


def sweep(arguments: Namespace) -> int:
    def rerun(seed: int) -> str:
        added = ["--seed", str(seed)] if arguments.seed is None else []
        return shlex.join(["parity", "sweep", *added, *arguments.argv[1:]])

    result = run_sweep(
        make_subject(arguments.command, arguments.timeout, arguments.self_export, persistent=arguments.persistent),
        space_of(arguments),
        examples=arguments.examples,
        seed=arguments.seed,
        save=arguments.save,
        diagnose=arguments.diagnose,
        rerun=rerun,
        jobs=arguments.jobs,
    )
    print(sweep_json(result) if arguments.json else format_sweep(result, **style(arguments)))
    return EXIT_CODES[result.status]
