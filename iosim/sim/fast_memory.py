"""The small memory of the two-level model: what one thread block holds, in elements."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from iosim.errors import LimitError


class CapacityError(LimitError):
    """A schedule needs more fast memory than there is."""


class FastMemory:
    """Keeps the books: what is held now, the most ever held, and every element transferred."""

    def __init__(self, capacity_elements: int | None) -> None:
        self.capacity_elements = capacity_elements  # None is no limit
        self.peak_elements = 0
        self.loaded_elements: Counter[str] = Counter()
        self.stored_elements: Counter[str] = Counter()
        self.sent_elements = 0  # to other fast memories, in a cluster
        self._held: dict[str, int] = {}

    @contextmanager
    def holding(self, elements: dict[str, int]) -> Iterator[None]:
        """Make room for these tiles, by name, and free it afterwards."""
        before, self._held = self._held, self._held | elements
        try:
            needed = sum(self._held.values())
            if self.capacity_elements is not None and needed > self.capacity_elements:
                raise CapacityError(
                    f"Tiles of {', '.join(self._held)} take {needed:,} elements, and fast memory "
                    f"holds {self.capacity_elements:,}. Use a smaller `tile_q` or `tile_k`, or a "
                    "larger `m`."
                )
            self.peak_elements = max(self.peak_elements, needed)
            yield
        finally:
            self._held = before

    def send(self, elements: int) -> None:
        self.sent_elements += elements

    def transfer(self, kind: str, name: str, times: int = 1) -> None:
        """Count a load, store or add of a tile, which must have room here."""
        counts = self.loaded_elements if kind == "load" else self.stored_elements
        counts[name] += self._held[name] * times
