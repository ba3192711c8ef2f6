"""Gives a case the hooks and fixtures of the conftest files above it, as a test file in its folder would have them."""

import os
from collections.abc import Iterable
from pathlib import Path

import pytest

from ..paths import is_within


class _Directory(pytest.Directory):
    """Collecting a directory is what makes pytest load its conftest file. This one holds nothing else."""

    def collect(self) -> Iterable[pytest.Item]:
        return ()


class Conftests:
    def __init__(self) -> None:
        self.directories: dict[str, pytest.Collector] = {}  # those that have been collected, by pytest or by us
        self._nearest: dict[str, pytest.Collector] = {}

    def nearest(self, session: pytest.Session, folder: str) -> pytest.Collector:
        """The node of the nearest folder with a conftest file, or else of pytest's root directory.

        A case outside that directory gets the root's conftest file, and no code of its own runs.
        """
        if folder not in self._nearest:
            root, above = str(session.config.rootpath), os.path.dirname(folder)
            if folder == root or not is_within(folder, root):
                self._nearest[folder] = self._node(session, root)
            elif os.path.isfile(os.path.join(folder, "conftest.py")):
                self._nearest[folder] = self._node(self.nearest(session, above), folder)
            else:
                self._nearest[folder] = self.nearest(session, above)
        return self._nearest[folder]

    def _node(self, parent: pytest.Collector, folder: str) -> pytest.Collector:
        if folder not in self.directories:
            node = _Directory.from_parent(parent, path=Path(folder))
            report = parent.config.hook.pytest_make_collect_report(collector=node)
            if not report.passed:
                raise pytest.Collector.CollectError(str(report.longrepr))
        return self.directories[folder]
