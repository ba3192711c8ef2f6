"""Spreads the cases of `parity check` over several processes. No result depends on their number."""

import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Generator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import repeat

import torch

from ..checking import check_folder
from ..folders.find import Folder
from ..options import Options
from ..results.cases import Result

CASES_PER_JOB = 100  # with fewer, starting a process costs more than it saves
MOST_JOBS = 8  # by default: each holds its own copy of torch
CASES_PER_MESSAGE = 16  # at most; one message for each small case would take as long as its check


def default_jobs(cases: int) -> int:
    """Only Linux can start a job without importing torch again."""
    if sys.platform != "linux":
        return 1
    return max(1, min(os.process_cpu_count() or 1, cases // CASES_PER_JOB, MOST_JOBS))


def check_in_jobs(folders: Sequence[Folder], options: Options, jobs: int, *, fork: bool) -> Generator[Result | None]:
    """One item for each folder: its result, or None if the caller must check it itself, as when a job has died.

    A fork is safe only while torch has computed nothing in this process.
    """
    if jobs > 1:
        context = multiprocessing.get_context("fork" if fork and sys.platform == "linux" else "spawn")
        pool = ProcessPoolExecutor(jobs, context, initializer=_start_job)
        received = 0
        try:
            together = max(1, min(CASES_PER_MESSAGE, len(folders) // (4 * jobs)))
            with warnings.catch_warnings(action="ignore"):  # about NumPy's threads, which are safe to fork
                results = pool.map(_check, folders, repeat(options), chunksize=together)
            for result in results:
                received += 1
                yield result
        except BrokenProcessPool, OSError:
            pass
        finally:
            # A pool that is still closing as Python exits may print a traceback, so only an interrupt does not wait.
            pool.shutdown(wait=received == len(folders), cancel_futures=True)
    yield from repeat(None)


def _start_job() -> None:
    torch.set_num_threads(1)
    sys.stderr = None  # no progress bars
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _check(folder: Folder, options: Options) -> Result | None:
    result = check_folder(folder, options)
    return None if result.status == "error" else result  # such as a large case, which gets every core to itself
