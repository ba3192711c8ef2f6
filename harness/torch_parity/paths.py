"""How paths relate to each other."""

import os


def is_within(path: str, root: str) -> bool:
    return path == root or path.startswith(root.rstrip(os.sep) + os.sep)


def relative(path: str, start: str = os.curdir) -> str:
    """`path` as seen from `start`, or whole if it lies on another Windows drive."""
    try:
        return os.path.relpath(path, start)
    except ValueError:
        return os.path.abspath(path)
