"""Carries each case's part of the HTML report from the process that ran it to the one that writes the page."""

from typing import Any

import pytest

from ..errors import CaseError
from ..report.html import Painter, check_destination, write_page


class ReportPlugin:
    def __init__(self, path: str) -> None:
        self._path = path
        self._entries: list[dict[str, Any]] = []
        self._problem = ""

    @classmethod
    def register(cls, config: pytest.Config, path: str) -> Painter:
        check_destination(path)
        config.pluginmanager.register(cls(path), "parity-html")
        return Painter(config.option.parity_maps)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if entry := getattr(report, "parity_entry", None):
            self._entries.append(entry)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not hasattr(session.config, "workerinput") and not session.config.option.collectonly:
            try:
                write_page(self._path, self._entries)
            except CaseError as error:
                self._problem = str(error)
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._problem:
            terminalreporter.write_line(f"parity: {self._problem}", red=True)
        elif self._entries:
            terminalreporter.write_sep("-", f"parity report: {self._path}")
