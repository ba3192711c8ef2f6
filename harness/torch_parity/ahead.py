"""Checks the small cases of a long run ahead of their turn, on the other cores.

Helpers only save time. Whatever they do not deliver, for whatever reason, is checked in this process.
"""

import contextlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .cases.folders import Folder
from .checking import Options, check_folder, import_torch
from .results import Result

if TYPE_CHECKING:
    from multiprocessing.connection import Connection
    from multiprocessing.process import BaseProcess

CASES_PER_HELPER = 100  # at least
MOST_HELPERS = 8


class Ahead:
    """`folders` are those that will be asked for, in order. Pass none unless nothing else runs in this process."""

    def __init__(self, folders: Sequence[Folder], options: Options) -> None:
        self._places = {folder.path: place for place, folder in enumerate(folders)}
        self._received = 0
        self._pipes: list[Connection] = []
        self._helpers: list[BaseProcess] = []
        # Once torch has computed anything, its threads make a fork unsafe.
        if sys.platform == "linux" and "torch" not in sys.modules:
            count = min(len(os.sched_getaffinity(0)), len(folders) // CASES_PER_HELPER, MOST_HELPERS)
            if count > 1:
                self._start([folders[first::count] for first in range(count)], options)

    def _start(self, shares: list[Sequence[Folder]], options: Options) -> None:
        import multiprocessing

        import_torch(freeze=True)
        context = multiprocessing.get_context("fork")
        try:
            for share in shares:
                ours, theirs = context.Pipe(duplex=False)
                self._pipes.append(ours)
                helper = context.Process(target=self._help, args=(share, options, theirs), daemon=True)
                with theirs, warnings.catch_warnings(action="ignore"):  # about NumPy's threads, which are fork-safe
                    helper.start()
                self._helpers.append(helper)
        except OSError:
            self.close()

    def _help(self, share: Sequence[Folder], options: Options, pipe: "Connection") -> None:
        sys.stderr = None  # no progress bars
        for end in self._pipes:  # so that sending fails once the parent is gone
            end.close()
        with contextlib.suppress(BaseException):
            for folder in share:
                pipe.send(check_folder(folder, options._replace(only_small=True)))

    def check(self, folder: Folder, options: Options) -> Result:
        result: Result | None = None
        while self._pipes and self._received <= self._places.get(folder.path, -1):
            try:
                result = self._pipes[self._received % len(self._pipes)].recv()
            except (EOFError, OSError):
                result = None
            self._received += 1
        if result is None or result.status in ("error", *options.pictured):
            return check_folder(folder, options)
        return result

    def close(self) -> None:
        for helper in self._helpers:
            helper.kill()
            helper.join()
        for pipe in self._pipes:
            pipe.close()
        self._helpers, self._pipes = [], []
