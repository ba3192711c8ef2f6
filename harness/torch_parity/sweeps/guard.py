"""A process of its own that ends a sweep's subjects, and deletes its folder, however the sweep itself has ended.

It reads "+GROUP" and "-GROUP" lines. Its input closes when the sweep's process dies, even of SIGKILL.
"""

import contextlib
import os
import shutil
import signal
import sys


def main(scratch: str) -> None:
    groups: set[int] = set()
    for line in sys.stdin:
        (groups.add if line.startswith("+") else groups.discard)(int(line[1:]))
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
