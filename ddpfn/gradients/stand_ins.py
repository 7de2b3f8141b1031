"""What a rank runs when it has no rows left, and the other ranks need it to run something.

They need that for a collective in the loss, and under a wrapper. The rank then stands in: it runs
a borrowed slice, which adds nothing to the result.
"""

from typing import Any, NamedTuple

from ddpfn.core.context import Run
from ddpfn.core.rows import to_device
from ddpfn.gradients.cut import Cut
from ddpfn.gradients.notes import Note


class Turn(NamedTuple):
    batch: Any
    rows: int
    #: The rank whose rows these are.
    owner: int
    stands_in: bool


class StandIns:
    def __init__(self, cut: Cut, run: Run) -> None:
        self._slices, self._run = cut.slices, run
        self._spare = Turn(*cut.slices[0], run.group.rank, True) if cut.slices else None
        #: None until the ranks have agreed to keep in step.
        self.slices_on_every_rank: int | None = None

    def turn(self, index: int) -> Turn | None:
        """What this rank runs as its slice number `index`, if anything."""
        if index < len(self._slices):
            return Turn(*self._slices[index], self._run.group.rank, False)
        return self._spare if index < (self.slices_on_every_rank or 0) else None

    def is_last(self, index: int) -> bool:
        return index + 1 >= max(len(self._slices), self.slices_on_every_rank or 0)

    def keep_in_step(self, total: Note) -> None:
        """Agree on the number of slices, and lend one to the ranks that have none. A collective."""
        group, self.slices_on_every_rank = self._run.group, total.most_slices
        if total.lender is not None and not total.fewest_slices:
            mine = self._spare if group.rank == total.lender else None
            lent = group.gather_objects("lending a slice", mine, amid_sums=True)[total.lender]
            self._spare = self._spare or to_device(lent, self._run.device)
