"""Runs examples, several at once if asked, and gives their outcomes in order. No outcome depends on how many."""

import contextlib
import functools
import itertools
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

from .attempt import Attempt, Computed, compute, judged, make_example
from .space import Draw, Space
from .subjects import Subject


class Runner:
    def __init__(
        self, subject: Subject, space: Space, scratch: str, pool: ThreadPoolExecutor | None, jobs: int
    ) -> None:
        self.subject, self.space = subject, space
        self._scratch, self._pool, self._jobs = scratch, pool, jobs
        self._abandoned: list[Future[Computed]] = []

    def one(self, draw: Draw) -> Attempt:
        self.settle()
        return judged(self.subject, self._prepared(draw)())

    def _prepared(self, draw: Draw) -> Callable[[], Computed]:
        """The example is made in this thread, since that may run torch, whose settings all threads share."""
        example = make_example(self.space, draw, self_export=self.subject.self_export)
        return functools.partial(compute, self.subject, example, self._scratch, draw)

    def each(self, draws: Iterable[Draw]) -> Generator[Attempt]:
        """Only the subjects run side by side. The checks stay in this thread."""
        if self._pool is None:
            yield from map(self.one, draws)
            return
        self.settle()
        draws, pending = iter(draws), deque[Future[Computed]]()
        try:
            while True:
                for draw in itertools.islice(draws, self._jobs + 1 - len(pending)):
                    pending.append(self._pool.submit(self._prepared(draw)))
                if not pending:
                    return
                yield judged(self.subject, pending.popleft().result())
        finally:
            self._abandoned += [future for future in pending if not future.cancel()]

    def settle(self) -> None:
        """Waits for the examples that were started, and then not needed."""
        wait(self._abandoned)
        self._abandoned.clear()


@contextlib.contextmanager
def running(subject: Subject, space: Space, jobs: int) -> Iterator[Runner]:
    with tempfile.TemporaryDirectory(prefix="parity-", ignore_cleanup_errors=True) as scratch:
        pool = ThreadPoolExecutor(jobs) if jobs > 1 else None
        try:
            subject.open(scratch, jobs)
            yield Runner(subject, space, scratch, pool, jobs)
        finally:
            subject.interrupt()
            if pool:
                pool.shutdown(cancel_futures=True)
            subject.close()
