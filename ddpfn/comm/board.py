"""Where each rank can post a text, and learn with one look-up that all have.

It lies in torch's store, which any thread may use, and which a stalled collective does not block.
"""

from typing import Any, NamedTuple


class Board(NamedTuple):
    store: Any
    size: int

    def post(self, topic: str, rank: int, text: str = "") -> None:
        """Each rank posts at most once on a topic."""
        self.store.set(f"{topic}/{rank}", text)
        # Asking for the counter would make a file store grow, so the last rank sets a key.
        if self.store.add(f"{topic}/count", 1) == self.size:
            self.store.set(f"{topic}/full", "")

    def is_full(self, topic: str) -> bool:
        return self.store.check([f"{topic}/full"])

    def absent(self, topic: str) -> list[int]:
        """It takes a look-up for each rank, so it is for naming the late."""
        return [rank for rank in range(self.size) if not self.store.check([f"{topic}/{rank}"])]

    def read(self, topic: str) -> dict[int, str]:
        """By rank, the texts so far."""
        absent = () if self.is_full(topic) else set(self.absent(topic))
        ranks = [rank for rank in range(self.size) if rank not in absent]
        texts = self.store.multi_get([f"{topic}/{rank}" for rank in ranks]) if ranks else []
        return dict(zip(ranks, map(bytes.decode, texts), strict=True))

    def clear(self, topic: str) -> None:
        """Once no rank will look at it again."""
        for key in (*range(self.size), "count", "full"):
            self.store.delete_key(f"{topic}/{key}")
