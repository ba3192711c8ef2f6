"""Decides which cases a pytest run asks for, and adds them to what pytest collects.

The cases are not found by pytest's own walk: that passes over folders such as `build`, and is slow on many files.
"""

import os
from collections.abc import Generator
from pathlib import Path

import pytest

from ..errors import CaseError
from ..formats.files import is_array_file
from ..paths import is_within
from ..report.groups import Member, format_groups
from ..report.summary import format_notes
from ..settings.stated import parse_assignments, state, with_references
from .late_exports import LateExportsPlugin
from .nodes import CaseItem, Checker, Request, Suite

_CASE_FILES = ("parity.toml", "config.json", "generation_config.json", "tokens.txt", "traces.txt")


def _holds_only_cases(folder: str) -> bool:
    """Whether there is nothing below a folder that pytest or another plugin might collect."""
    return all(
        name in _CASE_FILES or name.startswith(".") or is_array_file(name)
        for _, _, names in os.walk(folder)
        for name in names
    )


class CasesPlugin:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._roots = [self._absolute(path) for path in config.option.parity or config.getini("parity_dirs")]
        self._wanted: dict[str, list[str]] = {}  # the folders below each root
        self._requests: list[Request] = []
        try:
            overrides = state(parse_assignments(config.option.parity_set), "--parity-set")
            references = config.option.parity_references or next(iter(config.getini("parity_references")), None)
            self._checker = Checker(with_references(overrides, references and self._absolute(references)), config)
            if config.option.parity_html:
                from .reporting import ReportPlugin

                self._checker.painter = ReportPlugin.register(
                    config, self._absolute(config.option.parity_html), references
                )
        except CaseError as error:
            raise pytest.UsageError(str(error)) from None

    def _absolute(self, path: str | Path) -> str:
        return os.path.abspath(self._config.invocation_params.dir / path)

    def _request(self, root: str, folder: str) -> None:
        self._wanted.setdefault(root, []).append(folder)

    def _claim(self, argument: str) -> bool:
        """Note the cases that a command-line argument names. True if it names nothing else."""
        path, _, name = argument.partition("::")
        path = self._absolute(path)
        if name:
            if not os.path.isdir(path):
                return False
            folder = os.path.normpath(os.path.join(path, name))
            self._request(next((root for root in self._roots if is_within(folder, root)), path), folder)
            return True
        is_array = os.path.isfile(path) and is_array_file(os.path.basename(path))
        if not is_array and not os.path.isdir(path):
            return False
        for root in self._roots:
            if is_within(path, root):
                only_cases = is_array or _holds_only_cases(path)
                if only_cases or path == root or any(map(is_array_file, _names_below(path))):
                    self._request(root, os.path.dirname(path) if is_array else path)
                return only_cases
            if is_within(root, path):
                self._request(root, root)
        return False

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        config = self._config
        paths_given = config.args_source == pytest.Config.ArgsSource.ARGS
        if paths_given:
            config.args = [argument for argument in config.args if not self._claim(argument)]
        if config.option.parity or not paths_given:  # as with testpaths, paths on the command line replace parity_dirs
            for root in self._roots:
                self._wanted.setdefault(root, [root])
        ignored = [self._absolute(path) for path in config.getoption("ignore") or ()]
        self._requests = [Request(root, folders, ignored) for root, folders in self._wanted.items()]
        if not hasattr(config, "workerinput"):
            config.pluginmanager.register(LateExportsPlugin(self._requests, self._checker), "parity-late-exports")

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        path = str(collection_path)
        inside = any(is_within(path, root) for root in self._roots)
        return True if inside and os.path.isdir(path) and _holds_only_cases(path) else None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Directory):
            self._checker.conftests.directories.setdefault(str(collector.path), collector)
        if isinstance(collector, pytest.Session) and report.passed:
            report.result += [Suite.under(collector, request, self._checker) for request in self._requests]
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, CaseItem):  # xdist sends a report's attributes along
            vars(report).update(parity_path=item.folder.path, parity_entry=item.entry, parity_member=item.member)
            item.entry = None
        return report

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        passes = [
            (report.nodeid, [note for key, note in report.user_properties if key == "parity_note"])
            for report in terminalreporter.stats.get("passed", ())
        ]
        for line in format_notes(passes):
            terminalreporter.write_line(f"parity {line}")
        members = [getattr(report, "parity_member", None) for report in terminalreporter.stats.get("failed", ())]
        for line in format_groups(Member(*member) for member in members if member):
            terminalreporter.write_line(line)


def _names_below(folder: str) -> Generator[str]:
    for _, _, names in os.walk(folder):
        yield from names
