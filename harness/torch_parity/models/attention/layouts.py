"""The orders of axes in which kernels keep their queries, keys, values and outputs."""

from typing import NamedTuple

from ...errors import CaseError
from ...formats.precision import Array
from ...formats.stored import Shape, Stored
from ...settings.keys import HEAD_LAYOUTS

CANONICAL = "bhld"
# Three axes could be "hld", "lhd" or "ble", and are never guessed.
_DEFAULTS = {4: CANONICAL, 2: "ld"}


class Layout(NamedTuple):
    letters: str  # b batch, h heads, l length, d a head's features, e the features of all heads

    @classmethod
    def of(cls, q: Stored, stated: str) -> Layout:
        if letters := stated or _DEFAULTS.get(len(q.shape)):
            return cls(letters)
        fitting = " or ".join(f'"{letters}"' for letters in HEAD_LAYOUTS if len(letters) == len(q.shape))
        if not fitting:
            raise CaseError(f"{q.origin} has the shape {list(q.shape)}, but queries have 2, 3 or 4 axes.")
        raise CaseError(
            f"The case has no weights, so it is bare attention, but the axes of {q.origin}, {list(q.shape)}, are not "
            f"stated. Set head_layout to {fitting}: b is the batch, h the heads, l the length, d one head's features "
            "and e those of all heads. If the case should have weights, export them."
        )

    @property
    def batched(self) -> bool:
        return "b" in self.letters

    @property
    def merged(self) -> bool:
        return "e" in self.letters

    @property
    def of_pages(self) -> Layout:
        """A paged cache has the page first, where the batch would be."""
        return Layout("b" + self.letters.replace("b", ""))

    def check_rank(self, stored: Stored) -> None:
        if len(stored.shape) != len(self.letters):
            raise CaseError(
                f"{stored.origin} has the shape {list(stored.shape)}, but head_layout gives it the "
                f'{len(self.letters)} axes "{self.letters}".'
            )

    def shape(self, canonical: Shape) -> Shape:
        batch, heads, length, features = canonical
        lengths = {"b": batch, "h": heads, "l": length, "d": features, "e": heads * features}
        return tuple(lengths[letter] for letter in self.letters)

    def view(self, array: Array, heads: int) -> Array:
        """As [B, H, L, D]. `heads` is needed only to split merged ones."""
        letters = self.letters.replace("e", "hd")
        if self.merged:
            array = array.reshape(*array.shape[:-1], heads, -1)
        absent = [letter for letter in CANONICAL if letter not in letters]
        order = [[*absent, *letters].index(letter) for letter in CANONICAL]
        return array[(None,) * len(absent)].transpose(order)
