"""Progress bars: on a terminal only, and only once the work has taken a second."""

import sys
from collections.abc import Iterable


def track[T](items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    if not (sys.stderr and sys.stderr.isatty()):
        return items
    from tqdm import tqdm

    return tqdm(items, desc=label, total=total, delay=1, leave=False, unit="")


def say(text: str) -> None:
    """Print without tearing a bar."""
    if "tqdm" in sys.modules:
        sys.modules["tqdm"].tqdm.write(text)
    else:
        print(text)
