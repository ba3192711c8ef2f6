"""A folder of cases and a single case, as pytest's nodes. A case's id is FOLDER::CASE."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ..folders.find import Folder, find_again, find_cases
from ..options import Options
from ..paths import is_within, relative
from ..report.groups import member
from ..results.cases import Result, format_result, properties
from ..settings.stated import Stated
from .conftests import Conftests

if TYPE_CHECKING:
    from ..report.html import Painter


class Checker:
    """What the cases of one run share."""

    def __init__(self, overrides: Stated, config: pytest.Config) -> None:
        self.overrides = overrides
        self.painter: Painter | None = None
        self.conftests = Conftests()
        self.seen: set[str] = set()
        self._options = Options(diagnose=not config.option.parity_no_diagnose)

    def check(self, folder: Folder) -> Result:
        """The folder is listed and read now, after whatever has exported it."""
        from ..checking import check_folder  # and with it torch, which collecting does not need

        options = self.painter.asking(self._options) if self.painter else self._options
        return check_folder(find_again(folder, self.overrides), options)


class Request:
    """The folders that a run asks for below one root."""

    def __init__(self, root: str, folders: list[str], ignored: list[str]) -> None:
        self.root, self._folders = root, folders
        # As with pytest's own arguments, --ignore does not undo a request for that very folder.
        self._ignored = [path for path in ignored if not any(is_within(folder, path) for folder in folders)]

    def cases(self, overrides: Stated) -> list[Folder]:
        found = find_cases(self._folders, overrides)
        return [folder for folder in found if not any(is_within(folder.path, path) for path in self._ignored)]


class Suite(pytest.Collector):
    def __init__(self, *, request: Request, checker: Checker, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._request, self._checker = request, checker

    @classmethod
    def under(cls, parent: pytest.Collector, request: Request, checker: Checker) -> Suite:
        """Its path is its parent's, which decides the conftest files whose hooks see its cases."""
        name = Path(relative(request.root, str(parent.config.rootpath))).as_posix()
        return cls.from_parent(parent, name=name, nodeid=name, path=parent.path, request=request, checker=checker)

    def collect(self) -> Iterator[CaseItem]:
        checker, root, start = self._checker, self._request.root, str(self.config.invocation_params.dir)
        suites: dict[pytest.Collector, Suite] = {}
        for folder in self._request.cases(checker.overrides):
            if folder.path in checker.seen:
                continue
            checker.seen.add(folder.path)
            directory = checker.conftests.nearest(self.session, folder.path)
            if directory not in suites:
                suites[directory] = Suite.under(directory, self._request, checker)
            name = folder.path[len(root) :].strip(os.sep).replace(os.sep, "/") or "."
            titled = folder._replace(title=folder.path.removeprefix(start + os.sep))
            yield CaseItem.from_parent(suites[directory], name=name, folder=titled, checker=checker)


class _NotPassed(AssertionError):
    pass


def _check_case() -> None:
    """pytest looks up a test's fixtures from its function. A case asks for none, and gets the autouse ones."""


class CaseItem(pytest.Function):
    def __init__(self, *, folder: Folder, checker: Checker, **arguments: Any) -> None:
        super().__init__(callobj=_check_case, **arguments)
        self.folder, self._checker = folder, checker
        self.add_marker(pytest.mark.parity)
        self.extra_keyword_matches.add(folder.title)
        self.entry: dict[str, Any] | None = None  # for the HTML report
        self.member: list[Any] | None = None  # for the summary of the failures

    def runtest(self) -> None:
        result = self._checker.check(self.folder)
        self.user_properties += properties(result)
        if self._checker.painter:
            self.entry = self._checker.painter.entry(result)
        if result.known_failure:
            pytest.xfail(result.known_failure)
        if not result:
            self.member = list(member(result))
            raise _NotPassed(result)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException]) -> Any:  # type: ignore[override]
        if isinstance(excinfo.value, _NotPassed):
            return format_result(excinfo.value.args[0], verbose=self.config.get_verbosity() > 0)
        return super().repr_failure(excinfo)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.folder.title
