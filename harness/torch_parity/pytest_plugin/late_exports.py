"""Fails a run in which cases were exported too late to be judged: after collection, or after their own test."""

import os
import time
from collections.abc import Generator

import pytest

from ..paths import relative
from ..results.text import printable
from .nodes import Checker, Request

MOST_LISTED = 10


class LateExportsPlugin:
    """Only for the process that reports: an xdist worker may finish before another one has exported."""

    def __init__(self, requests: list[Request], checker: Checker) -> None:
        self._requests, self._checker = requests, checker
        self._collected: set[str] = set()
        self._passed: dict[str, float] = {}  # the time at which each folder that passed was read
        self._problems: list[str] = []

    def pytest_collection_finish(self) -> None:
        self._collected = self._checker.seen

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self) -> None:
        if not self._collected:
            self._collected = {one.path for request in self._requests for one in request.cases(self._checker.overrides)}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.passed and (path := getattr(report, "parity_path", None)):
            self._passed[path] = report.start

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        outcome = yield
        for request in self._requests:
            for folder in request.cases(self._checker.overrides):
                if folder.path not in self._collected and not folder.error:
                    self._problems.append(f"{relative(folder.path)} appeared after collection, and was not checked.")
                elif self._has_changed(folder.path, folder.files) and not self._checker.check(folder):
                    self._problems.append(
                        f"{relative(folder.path)} was exported again after it passed, and no longer does."
                    )
        session.testsfailed += bool(self._problems)
        return outcome

    def _has_changed(self, path: str, files: tuple[str, ...]) -> bool:
        if path not in self._passed:
            return False
        # A file's time comes from a coarser clock, which may lag by some milliseconds.
        since, now = self._passed[path] - 0.02, time.time()
        return any(since < os.lstat(os.path.join(path, name)).st_mtime <= now for name in files)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._problems:
            terminalreporter.write_sep("=", "parity: cases were exported too late", red=True)
            more = [f"... and {len(self._problems) - MOST_LISTED} more."] if self._problems[MOST_LISTED:] else []
            for line in [
                *self._problems[:MOST_LISTED],
                *more,
                "The run fails. Export before pytest starts, or run it again.",
            ]:
                terminalreporter.write_line(printable(line))
