"""Shields a computation from the torch settings of the program that calls it, and leaves them as they were."""

import contextlib
import ctypes
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ..errors import CaseError

_lock = threading.RLock()  # the modules are shared, and so are the switches
_SWITCHES: list[tuple[Callable[[], Any], Callable[[Any], Any], Any]] = [
    # oneDNN obeys a host's lower matmul precision, which would widen the noise. Its public switch raises an error once
    # a host has called `disable_global_flags`, as the helpers of torch's own tests do.
    (lambda: torch.backends.mkldnn.enabled, torch._C._set_mkldnn_enabled, False),
    (lambda: torch.is_autocast_enabled("cpu"), lambda on: torch.set_autocast_enabled("cpu", on), False),
    (torch.backends.cuda.flash_sdp_enabled, torch.backends.cuda.enable_flash_sdp, True),
    (torch.backends.cuda.math_sdp_enabled, torch.backends.cuda.enable_math_sdp, True),
    (torch.is_anomaly_enabled, lambda on: torch.set_anomaly_enabled(on, torch.is_anomaly_check_nan_enabled()), False),
]
_ONE_THREAD = (torch.get_num_threads, torch.set_num_threads, 1)


@contextlib.contextmanager
def shielded(*, gradients: bool = False, one_thread: bool = False) -> Iterator[None]:
    with _lock, np.errstate(all="ignore"), torch.inference_mode(not gradients):
        changed = []
        try:
            for get, set_, wanted in [*_SWITCHES, _ONE_THREAD] if one_thread else _SWITCHES:
                if (before := get()) != wanted:
                    changed.append((set_, before))
                    set_(wanted)
            yield
        finally:
            for set_, before in changed:
                set_(before)


@contextlib.contextmanager
def named_failures() -> Iterator[None]:
    """Turn what the machine can refuse into errors of the case, so that the other cases still run."""
    try:
        with np.errstate(all="ignore"):
            yield
    except OSError as error:
        raise CaseError(f"{error.filename or 'A file'} cannot be read: {error.strerror or error}.") from None
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "allocate" not in str(error):  # how torch runs out of memory
            raise
        raise CaseError("There is not enough memory for this case. Export a shorter or narrower one.") from None


def release_free_memory() -> None:
    """glibc keeps freed memory for later, but takes a large array from the system anew, so the two would add up."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
