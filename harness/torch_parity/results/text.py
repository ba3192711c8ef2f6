"""What the texts of all results share: statuses, blocks of lines, and numbers."""

import re
from collections.abc import Iterable
from typing import Literal

Status = Literal["pass", "inconclusive", "fail", "error"]
EXIT_CODES: dict[Status, int] = {"pass": 0, "fail": 1, "inconclusive": 2, "error": 2}


def worst(statuses: Iterable[Status]) -> Status:
    order: list[Status] = ["pass", "inconclusive", "fail", "error"]
    return max(statuses, key=order.index, default="pass")


_COLOURS: dict[Status, int] = {"pass": 32, "fail": 31, "inconclusive": 33, "error": 35}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Names from files and output from programs must not steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _label(status: Status, colour: bool) -> str:
    return f"\x1b[1;{_COLOURS[status]}m{status.upper()}\x1b[0m" if colour else status.upper()


def block(status: Status, colour: bool, title: str, lines: Iterable[str]) -> str:
    body = "".join(f"\n  {line}".rstrip(" ") for text in lines for line in text.split("\n"))
    return f"{_label(status, colour)} {printable(title + body)}"


def times(score: float) -> str:
    """Two digits are all that an estimate of noise supports, and more near 1, where the verdict turns."""
    if 0.95 < score < 1.05:
        return f"{score:.3f}x"
    return f"{float(f'{score:.2g}'):,.0f}x" if 10 <= score < 1e9 else f"{score:.2g}x"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(items: list[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"
