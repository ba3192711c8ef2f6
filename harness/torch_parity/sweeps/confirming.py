"""Runs a failure again, on a new process, to see whether its example alone brings it about."""

from typing import NamedTuple

from .attempt import Attempt
from .runner import Runner
from .space import Draw

REPEATS = 2  # a failure that comes and goes, as a race does, rarely shows three times in a row


class Confirmation(NamedTuple):
    repeats: bool = True  # each time, and with nothing before it
    earlier: tuple[Draw, ...] = ()  # the examples after which it does repeat
    failed_runs: int = 0  # of those that were made to confirm it
    runs: int = 0


def confirm(runner: Runner, failure: Attempt) -> Confirmation:
    if failure.ran.timed_out and not failure.ran.earlier:  # each repeat would take the whole time-out
        return Confirmation()
    failed = [fails_after(runner, (), failure)]
    if not runner.subject.keeps_running:
        failed += [runner.one(failure.draw).failed for _ in range(REPEATS - 1)]
    if all(failed):
        return Confirmation()
    before = failure.ran.earlier
    if before and fails_after(runner, before[-1:], failure):
        return Confirmation(False, before[-1:])
    if len(before) > 1 and fails_after(runner, before, failure):
        return Confirmation(False, before)
    return Confirmation(False, (), sum(failed), len(failed))


def fails_after(runner: Runner, earlier: tuple[Draw, ...], failure: Attempt) -> bool:
    runner.settle()
    runner.subject.start_afresh()
    for draw in earlier:
        runner.one(draw)
    return runner.one(failure.draw).failed
