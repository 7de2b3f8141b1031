"""What each term is divided by: first an estimate, for backward, and then the true count."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ddpfn.gradients.notes import Note
from ddpfn.loss.rules import LOSS, Key, Rule
from ddpfn.loss.tally import Tallies


def keys_of_the_loss(tallies: Tallies) -> set[Key]:
    """Those of the denominators that the loss's terms are divided by."""
    keys = {
        key[:1] if Rule.ROWS in tally.rules else key
        for key, tally in tallies.items()
        if key[0] == LOSS and len(key) > 1
    }
    return keys or tallies.keys() & {(LOSS,)}


class Denominators(NamedTuple):
    by_key: dict[Key, float]
    #: The ranks' total, from which they were made.
    total: Note

    @classmethod
    def true(cls, total: Note, copies: int) -> "Denominators":
        """After every slice has been counted. The ranks together ran each row `copies` times."""
        return cls({key: tally.denominator(copies) for key, tally in total.tallies.items()}, total)

    @classmethod
    def estimated(cls, total: Note) -> "Denominators":
        """Those of the whole batch, if its other rows are like the ones counted so far."""
        rows, seen = (1, 1) if total.rows_run in (0, total.rows) else (total.rows, total.rows_run)
        counts = {
            key: 1 if Rule.SUM in tally.rules else tally.count * rows / seen
            for key, tally in total.tallies.items()
        }
        return cls(counts, total)

    def of(self, key: Key) -> float:
        """Never zero, since a term that has counted nothing so far may do so in a later slice."""
        return self.by_key.get(key) or self.total.rows or 1

    def factor(self, scale: float, key: Key | None) -> float:
        """What to multiply the weight of a root by."""
        return scale if key is None else scale / self.of(key)

    @property
    def count_anything(self) -> bool:
        return all(self.by_key.values()) or any(
            self.by_key[key] for key in keys_of_the_loss(self.total.tallies)
        )

    @property
    def only_key(self) -> Key | None:
        """That of the loss's denominator, if it has just one."""
        return next(iter(keys)) if len(keys := keys_of_the_loss(self.total.tallies)) == 1 else None

    def rounded(self, rows: int) -> "Denominators":
        """With a loss's only denominator as `rows` times a power of two.

        Dividing by a power of two is exact. So gradients that were divided by any such number, and
        are corrected after their sum, have the same bits, whatever it was guessed from.
        """
        if (key := self.only_key) is None or Rule.SUM in self.total.tallies[key].rules:
            return self
        return self.scaled(key, math.ldexp(rows, math.frexp(0.75 * self.of(key) / rows)[1]))

    def scaled(self, key: Key, value: float) -> "Denominators":
        """In the same proportions, but with `value` for `key`, unless that counts nothing."""
        if not (old := self.by_key.get(key)):
            return self
        by_key = {other: count * value / old for other, count in self.by_key.items()}
        return Denominators(by_key | {key: value}, self.total)

    def for_terms(self, keys: Iterable[Key]) -> dict[Key, float]:
        return {key: self.of(key) for key in keys}

    def correction(self, estimates: Mapping[Key, float]) -> float | None:
        """The one factor that turns these estimates into the true ones, if there is one."""
        wanted = keys_of_the_loss(self.total.tallies) & estimates.keys()
        ratios = [estimates[key] / n for key, n in self.by_key.items() if n and key in wanted]
        first, *others = ratios or [1.0]
        return first if all(math.isclose(one, first, rel_tol=1e-12) for one in others) else None
