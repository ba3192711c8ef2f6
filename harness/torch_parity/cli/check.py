"""`parity check`."""

import sys
from argparse import Namespace
from contextlib import closing
from dataclasses import replace

from ..checking import check_folder
from ..errors import CaseError
from ..folders.find import find_cases
from ..options import Options
from ..progress import say, track
from ..report.as_json import cases_json
from ..report.summary import format_notes, format_summary
from ..results.cases import Result, format_result
from ..results.text import EXIT_CODES, printable
from .arguments import stated, style
from .jobs import check_in_jobs, default_jobs


def check(arguments: Namespace) -> int:
    folders = find_cases(arguments.paths, stated(arguments))
    options, painter = Options(arguments.diagnose, verbose=arguments.verbose), None
    if arguments.jobs is not None and arguments.jobs < 1:
        raise CaseError(f"--jobs must be 1 or more, not {arguments.jobs}.")
    if arguments.html:
        from ..report import html  # an extra

        html.check_destination(arguments.html)
        painter = html.Painter(arguments.maps)

    results: list[Result] = []
    entries = []
    jobs = arguments.jobs or (default_jobs(len(folders)) if arguments.owns_process else 1)
    in_jobs = options._replace(only_small=not arguments.jobs)  # unasked, several large cases might not fit in memory
    with closing(check_in_jobs(folders, in_jobs, min(jobs, len(folders)), fork=arguments.owns_process)) as early:
        for folder, result in zip(track(folders, "checking"), early, strict=False):
            asked = painter.asking(options) if painter else options
            if result is None or result.status in asked.pictured:
                result = check_folder(folder, asked)
            if painter:
                entries.append(painter.entry(result))
            results.append(replace(result, evidence=None) if result.evidence else result)
            if not arguments.json and (arguments.verbose or not result):
                say(format_result(result, **style(arguments)) + "\n")

    if arguments.json:
        print(cases_json(results))
    else:
        notes = [] if arguments.verbose else format_notes((one.path, one.notes) for one in results if one)
        print(*notes, format_summary(one.status for one in results), sep="\n")
    if painter:
        html.write_page(arguments.html, entries)
        print(f"report: {printable(arguments.html)}", file=sys.stderr)
    return max(EXIT_CODES[result.status] for result in results)
