"""`parity check`."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

from ..checking import check_folder
from ..errors import CaseError
from ..folders.find import Folder, find_cases
from ..options import Options
from ..progress import say, track
from ..report import baseline, junit
from ..report.as_json import cases_json
from ..report.github import report_to_github
from ..report.groups import format_groups, member
from ..report.result_files import write_result_files
from ..report.summary import format_notes, format_summary
from ..results.cases import Result, format_result
from ..results.text import EXIT_CODES, printable
from .arguments import stated, style
from .jobs import check_in_jobs, default_jobs

if TYPE_CHECKING:
    from ..report.html import Painter


def check(arguments: Namespace) -> int:
    folders, painter, page = find_cases(arguments.paths, stated(arguments)), None, None
    earlier = _prepare(arguments, folders)
    if arguments.html:
        from ..report import html  # and with it Jinja, which other runs do not need

        html.check_destination(arguments.html)
        painter = html.Painter(arguments.maps, html.repeating_options(arguments.set, arguments.references))
        page = html.Page()
    results, grown = [], []
    for result in _results(arguments, folders, painter):
        grown += (own := baseline.grown(earlier, result, arguments.baseline_factor))
        if own and arguments.fail_on_baseline:
            result = replace(
                result, status="fail", error=f"It is within the noise, but {own[0]} since {arguments.baseline}."
            )
        if painter and page:
            page.add(painter.entry(result))
        results.append(replace(result, evidence=None) if result.evidence else result)
        if not arguments.json and (arguments.verbose or not result.is_as_expected):
            say(format_result(result, **style(arguments)) + "\n")
    _report(arguments, results, grown)
    if page:
        page.write(arguments.html)
        print(f"report: {printable(arguments.html)}", file=sys.stderr)
    return max(0 if result.is_as_expected else EXIT_CODES[result.status] for result in results)


def _prepare(arguments: Namespace, folders: list[Folder]) -> baseline.Errors:
    """Refuses bad options before any work is done, and gives the baseline."""
    if arguments.jobs is not None and arguments.jobs < 1:
        raise CaseError(f"--jobs must be 1 or more, not {arguments.jobs}.")
    if not 1 <= arguments.baseline_factor < float("inf") or (arguments.fail_on_baseline and not arguments.baseline):
        raise CaseError("--fail-on-baseline needs --baseline FILE, and --baseline-factor must be 1 or more.")
    if arguments.junit:
        junit.check_destination(arguments.junit)
    if not arguments.baseline:
        return {}
    earlier = baseline.read_baseline(arguments.baseline)
    baseline.check_overlap(earlier, [folder.path for folder in folders], arguments.baseline)
    return earlier


def _results(arguments: Namespace, folders: list[Folder], painter: Painter | None) -> Iterator[Result]:
    options = Options(arguments.diagnose, verbose=arguments.verbose)
    jobs = arguments.jobs or (default_jobs(len(folders)) if arguments.owns_process else 1)
    in_jobs = options._replace(only_small=not arguments.jobs)  # unasked, several large cases might not fit in memory
    if painter:  # only this process knows how many passes have been drawn
        in_jobs = in_jobs._replace(pictured=("fail",))
    with closing(check_in_jobs(folders, in_jobs, min(jobs, len(folders)), fork=arguments.owns_process)) as early:
        for folder, result in zip(track(folders, "checking"), early, strict=False):
            asked = painter.asking(options) if painter else options
            yield check_folder(folder, asked) if result is None or (result and "pass" in asked.pictured) else result


def _report(arguments: Namespace, results: list[Result], grown: list[baseline.Growth]) -> None:
    if arguments.results:
        write_result_files(arguments.results, results)
    if arguments.json:
        print(cases_json(results, grown if arguments.baseline else None))
    else:
        notes = [] if arguments.verbose else format_notes((one.path, one.notes) for one in results if one)
        less_accurate = [printable(f"less accurate: in {growth.path}, {growth}") for growth in grown]
        print(*notes, *less_accurate, *format_groups(map(member, results)), format_summary(results), sep="\n")
    if arguments.junit:
        junit.write_junit(arguments.junit, results)
    report_to_github(results)
