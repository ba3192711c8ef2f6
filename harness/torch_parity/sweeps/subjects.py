"""Runs the user's implementation on one example: a command, a command that stays running, or a Python function."""

import abc
import contextlib
import os
import queue
import re
import shlex
import subprocess
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from ..errors import CaseError, Unsupported
from ..formats.precision import Array
from ..formats.stored import from_memory
from .example import Example
from .processes import Launcher, Process, exit_words
from .space import Draw

Function = Callable[[dict[str, Array], dict[str, Any]], Any]

UNSUPPORTED_EXIT = 77
DONE, UNSUPPORTED = b"parity: done", b"parity: unsupported"
LONGEST_LINE = 2**16  # of a subject's own output, that is held at once
LEAVING_SECONDS = 1  # that a persistent subject gets to end by itself, and write its coverage or its profile


@dataclass(frozen=True)
class RunOutcome:
    problem: str = ""  # why the run itself is a failure
    stderr: str = ""  # its end
    is_unsupported: bool = False
    timed_out: bool = False
    earlier: tuple[Draw, ...] = ()  # what the same process had computed before


class Subject(abc.ABC):
    keeps_running = False

    def __init__(self, *, self_export: bool) -> None:
        self.self_export = self_export

    def open(self, scratch: str, jobs: int) -> None:  # noqa: B027
        """Before the first example."""

    def interrupt(self) -> None:  # noqa: B027
        """Ends whatever still runs."""

    def close(self) -> None:  # noqa: B027
        """After the last example."""

    def start_afresh(self) -> None:  # noqa: B027
        """The next examples, if they come one by one, go to one new process."""

    @abc.abstractmethod
    def __call__(self, folder: str, example: Example, draw: Draw) -> RunOutcome: ...

    def replay(self, folders: list[str], settings: Mapping[str, Any]) -> list[str]:
        """The commands that compute these folders again."""
        return []


class Command(Subject):
    def __init__(self, words: Sequence[str], timeout: float, *, self_export: bool) -> None:
        super().__init__(self_export=self_export)
        self._words, self._timeout = list(words), timeout

    def open(self, scratch: str, jobs: int) -> None:
        self._launcher = Launcher(scratch)

    def interrupt(self) -> None:
        self._launcher.end_all()

    def close(self) -> None:
        self._launcher.close()

    def _line(self, folder: str, settings: Mapping[str, Any]) -> list[str]:
        """No shell sees it, and braces that name no key stay as they are."""
        values = {key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in settings.items()}
        values["dir"] = folder
        line = [re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), word) for word in self._words]
        return line if any("{dir}" in word for word in self._words) else [*line, folder]

    def replay(self, folders: list[str], settings: Mapping[str, Any]) -> list[str]:
        return [shlex.join(self._line(folders[-1], settings))]

    def _timed_out(self, process: Process, earlier: tuple[Draw, ...] = (), hint: str = "") -> RunOutcome:
        problem = f"The command timed out: it did not finish in {self._timeout:g} s.{hint}"
        return RunOutcome(problem, process.last_output, timed_out=True, earlier=earlier)

    def __call__(self, folder: str, example: Example, draw: Draw) -> RunOutcome:
        process, timed_out = self._launcher.start(self._line(folder, example.settings), talks=False), threading.Event()

        def time_out() -> None:
            timed_out.set()
            process.kill()

        timer = threading.Timer(self._timeout, time_out)  # wait(timeout) polls, which doubles the time of a quick run
        try:
            timer.start()
            process.popen.wait()
        finally:
            timer.cancel()
            status = process.end()
        if timed_out.is_set():
            return self._timed_out(process)
        if status == UNSUPPORTED_EXIT:
            return RunOutcome(is_unsupported=True)
        return RunOutcome(exit_words(status) if status else "", process.last_output)


class _Server:
    """One process of a persistent command."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.served: list[Draw] = []
        self.answers: queue.Queue[bytes | None] = queue.Queue(maxsize=2)  # None once its output has closed
        threading.Thread(target=self._listen, args=[process.popen.stdout], daemon=True).start()

    def _listen(self, stream: IO[bytes]) -> None:
        with stream:
            while line := stream.readline(LONGEST_LINE):
                for answer in (DONE, UNSUPPORTED):
                    if line.rstrip().endswith(answer):  # its own output may lack its last line break
                        self._put(answer)
        self._put(None)

    def _put(self, answer: bytes | None) -> None:
        with contextlib.suppress(queue.Full):
            self.answers.put_nowait(answer)

    def ask(self, folder: str, timeout: float) -> bytes | None:
        assert self.process.popen.stdin is not None
        with contextlib.suppress(OSError, ValueError):  # it has ended, which the answer shows
            self.process.popen.stdin.write(os.fsencode(folder) + b"\n")
            self.process.popen.stdin.flush()
        return self.answers.get(timeout=timeout)

    def leave(self) -> int:
        assert self.process.popen.stdin is not None
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self.process.popen.stdin.close()
            self.process.popen.wait(LEAVING_SECONDS)
        return self.process.end()


class PersistentCommand(Command):
    keeps_running = True

    def open(self, scratch: str, jobs: int) -> None:
        super().open(scratch, jobs)
        self._idle = [self._started() for _ in range(jobs)]  # the last one is taken first
        self._spare: _Server | None = None

    def _started(self) -> _Server:
        return _Server(self._launcher.start(self._words, talks=True))

    def start_afresh(self) -> None:
        """A failure needs a new process more than once, so the next one starts meanwhile."""
        self._idle.append(self._spare or self._started())
        self._spare = self._started()
        if len(self._idle) > 1:  # the one whose place it takes
            self._idle.pop(-2).process.end()

    def interrupt(self) -> None:
        while self._idle:
            self._idle.pop().leave()
        super().interrupt()

    def replay(self, folders: list[str], settings: Mapping[str, Any]) -> list[str]:
        return [f"printf '%s\\n' {shlex.join(folders)} | {shlex.join(self._words)}"]

    def __call__(self, folder: str, example: Example, draw: Draw) -> RunOutcome:
        try:
            server = self._idle.pop()
        except IndexError:
            server = self._started()
        earlier = tuple(server.served)
        server.served.append(draw)
        try:
            answer = server.ask(folder, self._timeout)
        except queue.Empty:
            server.process.end()
            return self._timed_out(
                server.process, earlier, "" if earlier else ' Does it print and flush "parity: done"?'
            )
        if answer is None:
            problem = f'{exit_words(server.leave())} It had not answered "parity: done".'
            return RunOutcome(problem, server.process.last_output, earlier=earlier)
        self._idle.append(server)
        return RunOutcome(stderr=server.process.last_output, is_unsupported=answer == UNSUPPORTED, earlier=earlier)


class Call(Subject):
    def __init__(self, function: Function, *, self_export: bool) -> None:
        super().__init__(self_export=self_export)
        self._function = function

    def __call__(self, folder: str, example: Example, draw: Draw) -> RunOutcome:
        copies = {name: array.copy() for name, array in example.arrays.items()}  # it may work in place
        try:
            returned = self._function(copies, dict(example.settings))
        except Unsupported:
            return RunOutcome(is_unsupported=True)
        except (Exception, SystemExit) as error:
            frames = traceback.format_tb(error.__traceback__)[1:][-4:]
            return RunOutcome(f"The function raised {type(error).__name__}: {error}", "".join(frames).rstrip())
        try:
            for stored in from_memory(returned if isinstance(returned, Mapping) else {"y": returned}):
                if (name := stored.origin.key.replace("/", ".")) not in example.arrays:
                    np.save(os.path.join(folder, f"{name}.npy"), stored.read())
        except CaseError as error:
            return RunOutcome(f"The function's result cannot be judged: {error}")
        return RunOutcome()


def make_subject(subject: Any, timeout: float, self_export: bool, *, persistent: bool = False) -> Subject:
    if callable(subject):
        return Call(subject, self_export=self_export)
    if not hasattr(os, "killpg"):
        raise CaseError(
            "A sweep of a command needs a POSIX system, to end the command with its children. On Windows, use WSL, or "
            "sweep a Python function that runs your program."
        )
    if not 0 < timeout <= threading.TIMEOUT_MAX:
        raise CaseError(f"The timeout must be a positive number of seconds, not {timeout}.")
    words = [str(word) for word in ([subject] if isinstance(subject, str | os.PathLike) else subject)]
    if not words:
        raise CaseError("The command is empty.")
    if persistent and any("{dir}" in word for word in words):
        raise CaseError("A persistent command reads each folder from its standard input, so it cannot take {dir}.")
    return (PersistentCommand if persistent else Command)(words, timeout, self_export=self_export)
