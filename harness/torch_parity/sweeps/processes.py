"""Starts a subject's processes so that none outlives the sweep, and none can fill the disk or the memory."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import threading
from typing import IO

from ..errors import CaseError

KEPT_BYTES, KEPT_LINES = 4000, 15  # of the end of its error output
DRAINING_SECONDS = 1  # a grandchild that has left the group may hold a pipe open for ever


class Launcher:
    def __init__(self, scratch: str) -> None:
        guard = [sys.executable, "-I", "-S", os.path.join(os.path.dirname(__file__), "guard.py"), scratch]
        self._guard = subprocess.Popen(guard, bufsize=0, stdin=subprocess.PIPE, start_new_session=True)
        self._running: set[Process] = set()
        self._lock, self._is_closed = threading.Lock(), False

    def start(self, line: list[str], *, talks: bool) -> Process:
        """One that `talks` has pipes for its standard input and output."""
        pipe = subprocess.PIPE if talks else subprocess.DEVNULL
        with self._lock:
            if self._is_closed:
                raise CaseError("The sweep has ended.")
            try:
                started = subprocess.Popen(
                    line, stdin=pipe, stdout=pipe, stderr=subprocess.PIPE, start_new_session=True
                )
            except OSError as error:
                is_here = os.sep not in line[0] and os.path.isfile(line[0])
                hint = f" Write ./{line[0]} for a program in this folder." if is_here else ""
                raise CaseError(f"{shlex.quote(line[0])} cannot be started: {error.strerror}.{hint}") from None
            self._tell(f"+{started.pid}")
            self._running.add(process := Process(started, self))
        return process

    def forget(self, process: Process) -> None:
        with self._lock:
            if process in self._running:
                self._running.remove(process)
                self._tell(f"-{process.popen.pid}")

    def _tell(self, line: str) -> None:
        assert self._guard.stdin is not None
        with contextlib.suppress(OSError, ValueError):
            self._guard.stdin.write(f"{line}\n".encode())

    def end_all(self) -> None:
        with self._lock:
            self._is_closed, running = True, list(self._running)
        for process in running:
            process.end()

    def close(self) -> None:
        self.end_all()
        self._guard.communicate()


class Process:
    def __init__(self, popen: subprocess.Popen[bytes], launcher: Launcher) -> None:
        self.popen, self._launcher = popen, launcher
        self._tail = b""
        self._reader = threading.Thread(target=self._keep_the_end, args=[popen.stderr], daemon=True)
        self._reader.start()

    def _keep_the_end(self, stream: IO[bytes]) -> None:
        with stream:
            while chunk := os.read(stream.fileno(), 2**16):
                self._tail = (self._tail + chunk)[-KEPT_BYTES:]

    @property
    def last_output(self) -> str:
        return "\n".join(self._tail.decode(errors="replace").splitlines()[-KEPT_LINES:])

    def kill(self) -> None:
        """With its whole process group."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.popen.pid, signal.SIGKILL)

    def end(self) -> int:
        """Gives its exit status, which is its own if it had ended by itself."""
        self.kill()
        status = self.popen.wait()
        self._launcher.forget(self)
        self._reader.join(DRAINING_SECONDS)
        if self.popen.stdin:
            with contextlib.suppress(OSError):
                self.popen.stdin.close()
        return status


def exit_words(status: int) -> str:
    if status >= 0:
        return f"The command exited with status {status}."
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return f"The command crashed with {name} ({signal.strsignal(-status)})."
