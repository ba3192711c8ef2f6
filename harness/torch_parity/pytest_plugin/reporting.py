"""Carries each case's part of the HTML report from the process that ran it to the one that writes the page."""

from typing import Any

import pytest

from ..errors import CaseError
from ..report.html import Page, Painter, check_destination, repeating_options


class ReportPlugin:
    def __init__(self, path: str) -> None:
        self._path = path
        self._page = Page()
        self._finished = 0  # tests of any sort
        self._problem = ""

    @classmethod
    def register(cls, config: pytest.Config, path: str, references: str | None) -> Painter:
        check_destination(path)
        if not hasattr(config, "workerinput"):
            config.pluginmanager.register(cls(path), "parity-html")
        return Painter(config.option.parity_maps, repeating_options(config.option.parity_set, references))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._finished += report.when == "teardown"
        if entry := getattr(report, "parity_entry", None):
            self._page.add(entry)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.config.option.collectonly:
            return
        warning, total = "", session.testscollected
        if self._finished < total or session.exitstatus == pytest.ExitCode.INTERRUPTED:
            warning = f"This run stopped early, after {self._finished:,} of {total:,} tests. The rest were not checked."
        try:
            self._page.write(self._path, warning)
        except CaseError as error:
            self._problem = str(error)
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._problem:
            terminalreporter.write_line(f"parity: {self._problem}", red=True)
        elif self._page.entries:
            terminalreporter.write_sep("-", f"parity report: {self._path}")
