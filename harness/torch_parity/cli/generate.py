"""`parity generate`."""

import itertools
import os
from argparse import Namespace
from collections.abc import Iterator

from ..errors import CaseError
from ..folders.find import find_cases
from ..results.audits import format_audit
from ..results.text import counted, printable
from ..settings.stated import Stated, state, with_references
from ..sweeps.attempt import make_example
from ..sweeps.drawing import draws
from ..sweeps.sweep import DRAWS_PER_EXAMPLE
from ..tools import generate as tool
from ..tools.audit import audit_folders
from .arguments import stated
from .sweep import space_of

MOST_EXAMPLES = 100_000


def generate(arguments: Namespace) -> int:
    references = with_references({}, arguments.references)
    if arguments.paths:
        if arguments.vary or arguments.input or arguments.gradients:
            raise CaseError("Existing cases are taken as they are. Give either their folders, or a sweep's options.")
        generated = tool.generate(tool.from_folders(find_cases(arguments.paths, stated(arguments))), arguments.out)
    else:
        if not 1 <= arguments.examples <= MOST_EXAMPLES or arguments.seed < 0:
            raise CaseError(f"Give from 1 to {MOST_EXAMPLES:,} examples, and a seed of 0 or more.")
        generated = tool.generate(_drawn(arguments, references), arguments.out, arguments.examples)
    folders = find_cases([os.path.join(arguments.out, name) for name in generated.names], references)
    print(format_audit(audit_folders(folders, arguments.without)))
    if left_out := generated.too_noisy:
        print(
            printable(
                f"Left out {counted(len(left_out), 'case')} too noisy to tell right from wrong, such as {left_out[0]}."
            )
        )
    print(printable(f"Wrote {counted(len(generated.names), 'case')} to {arguments.out}."))
    return 0


def _drawn(arguments: Namespace, references: Stated) -> Iterator[tool.Source]:
    space = space_of(arguments)
    for number, draw in enumerate(
        itertools.islice(draws(space, arguments.seed), arguments.examples * DRAWS_PER_EXAMPLE)
    ):
        example = make_example(space, draw, self_export=False)
        settings = (
            example.stated | {"reference": space.name} if callable(example.stated.get("reference")) else example.stated
        )
        yield tool.from_arrays(
            f"{space.name}-{number:03}", example.arrays, {**state(settings, "the options"), **references}
        )
