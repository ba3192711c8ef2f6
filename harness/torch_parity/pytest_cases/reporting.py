"""Carries each case's part of the HTML report from the process that ran it to the one that writes the page."""

from collections.abc import Generator
from typing import Any

import pytest

from ..report.html import Painter, check_destination, write_page
from .nodes import CaseItem


class ReportPlugin:
    def __init__(self, path: str) -> None:
        self._path = path
        self._entries: list[dict[str, Any]] = []

    @classmethod
    def register(cls, config: pytest.Config, path: str) -> Painter:
        check_destination(path)
        config.pluginmanager.register(cls(path), "parity-html")
        return Painter(config.option.parity_maps)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, CaseItem) and item.entry:
            vars(report)["parity_entry"], item.entry = item.entry, None  # xdist sends a report's attributes along
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if entry := getattr(report, "parity_entry", None):
            self._entries.append(entry)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not hasattr(session.config, "workerinput") and not session.config.option.collectonly:
            write_page(self._path, self._entries)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._entries:
            terminalreporter.write_sep("-", f"parity report: {self._path}")
