"""`parity audit`, `parity init` and `parity reference`."""

from argparse import Namespace

from ..folders.find import find_cases, only_case
from ..models.build import load_case
from ..report import arrays
from ..report.as_json import audit_json
from ..results.audits import format_audit
from ..results.text import printable
from ..tools.audit import audit_folders
from ..tools.init import write_proposal
from ..tools.reference import exact_outputs
from .arguments import stated, style


def audit(arguments: Namespace) -> int:
    result = audit_folders(find_cases(arguments.paths, stated(arguments)), arguments.without)
    print(audit_json(result) if arguments.json else format_audit(result, **style(arguments)))
    return 2 if result.skipped else int(result.percent < arguments.fail_under)


def init(arguments: Namespace) -> int:
    print(printable(write_proposal(only_case(arguments.path, stated(arguments)))))
    return 0


def reference(arguments: Namespace) -> int:
    outputs = exact_outputs(lambda: load_case(only_case(arguments.path, stated(arguments)), every_output=True))
    print(arrays.save(outputs, arguments.out, arguments.path) if arguments.out else arrays.format_arrays(outputs))
    return 0
