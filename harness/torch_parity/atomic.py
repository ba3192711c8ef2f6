"""Writes files so that a failure, such as a full disk, leaves neither half a file nor a damaged earlier one."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from typing import BinaryIO

from .errors import CaseError


def draft_path(path: str) -> str:
    """Beside `path`, and hidden, so that no check takes it for a part of a case."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name[:64]}.{secrets.token_hex(4)}")


@contextlib.contextmanager
def writing(path: str) -> Iterator[BinaryIO]:
    """What is written takes the place of `path` once it is complete."""
    target = os.path.realpath(path)
    draft = draft_path(target)
    try:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with open(draft, "xb") as file:
            yield file
        os.replace(draft, target)
    except OSError as error:
        raise CaseError(f"{path} cannot be written: {error.strerror or error}.") from None
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)
