"""A folder of cases and a single case, as pytest's nodes. A case's id is FOLDER::CASE."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ..ahead import Ahead
from ..cases.folders import Folder, find_cases, is_within
from ..cases.settings import Stated
from ..checking import Options
from ..report.text import format_result
from ..results import Result

if TYPE_CHECKING:
    from ..report.html import Painter


class Checker:
    """What the cases of one run share."""

    def __init__(self, overrides: Stated, config: pytest.Config) -> None:
        self.overrides = overrides
        self.painter: Painter | None = None
        self.seen: set[str] = set()
        self._config = config
        self._options = Options(diagnose=not config.option.parity_no_diagnose)
        self._upcoming: list[Folder] = []

    def expect(self, items: list[pytest.Item]) -> None:
        folders = [item.folder for item in items if isinstance(item, CaseItem)]
        self._options = self._options._replace(owns_process=len(folders) == len(items))
        # Another test may still export cases, and a worker of xdist does not know which are its own.
        if self._options.owns_process and not hasattr(self._config, "workerinput"):
            self._upcoming = folders

    @functools.cached_property
    def _ahead(self) -> Ahead:
        ahead = Ahead(self._upcoming, self._options)
        self._config.add_cleanup(ahead.close)
        return ahead

    def check(self, folder: Folder) -> Result:
        return self._ahead.check(folder, self.painter.asking(self._options) if self.painter else self._options)


class Suite(pytest.Collector):
    def __init__(self, *, folders: list[str], ignored: list[str], checker: Checker, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._folders, self._ignored, self._checker = folders, ignored, checker

    @classmethod
    def at(
        cls, session: pytest.Session, root: str, folders: list[str], ignored: list[str], checker: Checker
    ) -> "Suite":
        name = Path(os.path.relpath(root, session.config.rootpath)).as_posix()
        return cls.from_parent(
            session, name=name, nodeid=name, path=Path(root), folders=folders, ignored=ignored, checker=checker
        )

    def collect(self) -> Iterator["CaseItem"]:
        root, start = str(self.path), str(self.config.invocation_params.dir)
        for folder in find_cases(self._folders, self._checker.overrides):
            if folder.path in self._checker.seen or any(is_within(folder.path, path) for path in self._ignored):
                continue
            self._checker.seen.add(folder.path)
            name = folder.path[len(root) :].strip(os.sep).replace(os.sep, "/") or "."
            titled = folder._replace(title=folder.path.removeprefix(start + os.sep))
            yield CaseItem.from_parent(self, name=name, folder=titled, checker=self._checker)


class _NotPassed(AssertionError):
    pass


class CaseItem(pytest.Item):
    def __init__(self, *, folder: Folder, checker: Checker, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.folder, self._checker = folder, checker
        self.add_marker(pytest.mark.parity)
        self.extra_keyword_matches.add(folder.title)
        self.entry: dict[str, Any] | None = None  # for the HTML report

    def runtest(self) -> None:
        result = self._checker.check(self.folder)
        self.user_properties.append(("parity_status", result.status))
        if result.score is not None:
            self.user_properties.append(("parity_score", round(result.score, 3) if result.score < math.inf else "inf"))
        for output in result.outputs:
            self.user_properties.append(
                (f"parity_relative_rms_error.{output.name}", f"{output.relative_rms_error:.3g}")
            )
        self.user_properties += [("parity_note", note) for note in result.notes]
        if self._checker.painter:
            self.entry = self._checker.painter.entry(result)
        if not result:
            raise _NotPassed(result)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, _NotPassed):
            return format_result(excinfo.value.args[0], verbose=self.config.get_verbosity() > 0)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.folder.title
