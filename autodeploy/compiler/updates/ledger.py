"""Knows which parts of one rank's weights no request may run on."""

from collections.abc import Callable, Hashable, Iterable

from torch import Tensor

from autodeploy.transforms.weights.recipe import Write


class Ledger:
    """A part is unsound once it is discarded or written, until an update that writes it has ended well.

    It goes by rows, so a trainer may give the projections of a fused matrix in separate updates.
    """

    def __init__(self) -> None:
        self._unsound: dict[Hashable, tuple[Tensor, Callable[[Tensor], list[str]]]] = {}

    def spoil(self, place: Hashable, parts: Tensor, names_of: Callable[[Tensor], list[str]]) -> None:
        self._unsound[place] = parts | self._unsound[place][0] if place in self._unsound else parts, names_of

    def confirm(self, writes: Iterable[Write]) -> None:
        for write in writes:
            parts, names_of = self._unsound.pop(write.place)
            if (left := parts & write.kept).any():
                self._unsound[write.place] = left, names_of

    def names(self) -> set[str]:
        return {name for parts, names_of in self._unsound.values() for name in names_of(parts)}
