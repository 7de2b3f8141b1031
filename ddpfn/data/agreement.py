"""Under a launcher each rank builds its own data. Check that they built the same."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ddpfn.comm.group import Group, name_ranks
from ddpfn.core import context
from ddpfn.util import tree

_ROWS = 8
#: For each row, a fingerprint of each of its fields from each of two loads.
Marks = list[dict[str, set[int | None]]]


class Sample(NamedTuple):
    """Asks a loader for the `Marks` of a few rows, in place of a batch."""

    indices: Sequence[Any]

    @classmethod
    def of(cls, order: Sequence[Any]) -> "Sample":
        return cls(order[:: max(1, len(order) // _ROWS)][:_ROWS])

    def marks(self, load: Callable[[Sequence[Any]], list[Any]]) -> Marks:
        found: Marks = [{} for _ in self.indices]
        with contextlib.suppress(Exception):  # A bad row is reported by the step that needs it.
            for _ in range(2):
                for fields, row in zip(found, load(self.indices), strict=True):
                    for path, leaf in tree.leaves(row, "row"):
                        fields.setdefault(path, set()).add(tree.fingerprint(leaf))
            return found
        return []


def check_settings(world: Group, mine: Mapping[str, Any]) -> None:
    ranks = world.gather_objects("comparing the ranks' data", mine)
    for name, first in ranks[0].items():
        if odd := [rank for rank, theirs in enumerate(ranks) if theirs[name] != first]:
            raise ValueError(
                f"with_sharded_sampler: the {name} is {first} on rank 0 and {ranks[odd[0]][name]} "
                f"on rank {odd[0]}, so rows would be lost or repeated. Give every rank the whole "
                "dataset and the same arguments."
            )


def check_rows(run: context.Run, mine: Marks) -> None:
    """It only warns, since rows may hold a machine's own paths or its own rounding."""
    ranks: list[Marks] = run.world.gather_objects("comparing the ranks' rows", mine)
    random = {p for rows in ranks for row in rows for p, marks in row.items() if len(marks) > 1}
    for path in sorted({path for row in ranks[0] for path in row} - random):
        differing = [
            sum(a.get(path) != b.get(path) for a, b in zip(ranks[0], rows, strict=False))
            for rows in ranks
        ]
        # One row may differ by a rare random change that both of its loads drew.
        if odd := [rank for rank, count in enumerate(differing) if count > 1]:
            return run.warn_once(
                f"with_sharded_sampler: the dataset has other rows on {name_ranks(odd)} than on "
                f"rank 0 ({path} differs), so rows will be lost or repeated. Seed a random split, "
                "and sort a list of files. If the data is sharded already, use with_batches."
            )
