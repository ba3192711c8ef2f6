"""Runs the user's implementation on one example: a command, or a Python function."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import CaseError, Unsupported
from ..formats.precision import Array
from ..formats.stored import from_memory
from .example import Example

Function = Callable[[dict[str, Array], dict[str, Any]], Any]
UNSUPPORTED_EXIT = 77
STDERR_BYTES, STDERR_LINES = 4000, 15


@dataclass(frozen=True)
class RunOutcome:
    problem: str = ""  # why the run itself is a failure
    stderr: str = ""  # its end


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    timeout: float
    self_export: bool

    def command_line(self, folder: str, settings: Mapping[str, Any]) -> list[str]:
        """No shell sees it, and braces that name no key stay as they are."""
        values = {key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in settings.items()}
        values["dir"] = folder
        line = [re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), word) for word in self.words]
        return line if any("{dir}" in word for word in self.words) else [*line, folder]

    def __call__(self, folder: str, example: Example) -> RunOutcome:
        line = self.command_line(folder, example.settings)
        with tempfile.TemporaryFile() as stderr:  # a pipe would stay open as long as any grandchild lives
            try:
                process = subprocess.Popen(
                    line, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=stderr, start_new_session=True
                )
            except OSError as error:
                is_here = os.sep not in line[0] and os.path.isfile(line[0])
                hint = f" Write ./{line[0]} for a program in this folder." if is_here else ""
                raise CaseError(f"{shlex.quote(line[0])} cannot be started: {error.strerror}.{hint}") from None
            timed_out = self._wait(process)
            stderr.seek(max(0, stderr.seek(0, os.SEEK_END) - STDERR_BYTES))
            tail = "\n".join(stderr.read(STDERR_BYTES).decode(errors="replace").splitlines()[-STDERR_LINES:])
        status = process.returncode
        if timed_out:
            return RunOutcome(f"The command timed out: it did not finish in {self.timeout:g} s.", tail)
        if status == UNSUPPORTED_EXIT:
            raise Unsupported
        if status < 0:
            name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
            return RunOutcome(f"The command crashed with {name} ({signal.strsignal(-status)}).", tail)
        return RunOutcome(f"The command exited with status {status}." if status else "", tail)

    def _wait(self, process: "subprocess.Popen[bytes]") -> bool:
        """Whether it timed out. However it ends, its whole process group ends with it."""
        timed_out = threading.Event()

        def end_group() -> None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

        def time_out() -> None:
            timed_out.set()
            end_group()

        timer = threading.Timer(self.timeout, time_out)  # wait(timeout) polls, which doubles the time of a quick run
        try:
            timer.start()
            process.wait()
        finally:
            timer.cancel()
            end_group()
            process.wait()
        return timed_out.is_set()


@dataclass(frozen=True)
class Call:
    function: Function
    self_export: bool

    def __call__(self, folder: str, example: Example) -> RunOutcome:
        try:
            returned = self.function(dict(example.arrays), dict(example.settings))
        except Unsupported:
            raise
        except Exception as error:
            frames = traceback.format_tb(error.__traceback__)[1:][-4:]
            return RunOutcome(f"The function raised {type(error).__name__}: {error}", "".join(frames).rstrip())
        try:
            for stored in from_memory(returned if isinstance(returned, Mapping) else {"y": returned}):
                if (name := stored.origin.key.replace("/", ".")) not in example.arrays:
                    np.save(os.path.join(folder, f"{name}.npy"), stored.read())
        except CaseError as error:
            return RunOutcome(f"The function's result cannot be judged: {error}")
        return RunOutcome()


Subject = Command | Call


def make_subject(subject: Any, timeout: float, self_export: bool) -> Subject:
    if callable(subject):
        return Call(subject, self_export)
    if not hasattr(os, "killpg"):
        raise CaseError(
            "A sweep of a command needs a POSIX system, to end the command with its children. On Windows, use WSL, or "
            "sweep a Python function that runs your program."
        )
    if not 0 < timeout <= threading.TIMEOUT_MAX:
        raise CaseError(f"The timeout must be a positive number of seconds, not {timeout}.")
    words = [subject] if isinstance(subject, str | os.PathLike) else list(subject)
    if not words:
        raise CaseError("The command is empty.")
    return Command([str(word) for word in words], timeout, self_export)
