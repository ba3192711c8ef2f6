"""One small file for each case's result, which a CTest test reads in place of checking the case itself."""

import hashlib
import os

from .. import atomic
from ..results.cases import Result, format_result


def write_result_files(folder: str, results: list[Result]) -> None:
    """Each is named by the SHA-1 of its case's path, and starts with a line "ok" or "fail"."""
    for result in results:
        name = hashlib.sha1(os.fsencode(result.path), usedforsecurity=False).hexdigest()
        with atomic.writing(os.path.join(folder, name)) as file:
            file.write(f"{'ok' if result.is_as_expected else 'fail'}\n{format_result(result)}\n".encode())
