"""Put one draft on disk and publish it, on a thread of its own while training goes on."""

import json
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ddpfn.checkpoint import folder
from ddpfn.checkpoint.files import Files
from ddpfn.comm.board import Board
from ddpfn.comm.group import Group
from ddpfn.util.exceptions import summary

#: The checksums of one rank's files, and what has gone wrong with them.
Written = tuple[dict[str, str], str | None]
#: After an error, the seconds that a rank waits for the others' files, once it has written its own.
_PATIENCE = 30.0


class Writing:
    """Each rank writes its files, and rank 0 then gives `publish` all their checksums."""

    def __init__(
        self,
        files: Files,
        texts: dict[str, bytes],
        publish: Callable[[dict[str, str]], object],
        root: Path,
        world: Group,
    ) -> None:
        self._files, self._texts, self._publish = files, texts, publish
        self._root, self._world = root, world
        self._written: Written | None = None
        self._has_published = False
        self._problem: str | None = None
        self._error: BaseException | None = None
        self._thread: threading.Thread | None = None
        self._posts: tuple[Board, str] | None = None
        self._stop = threading.Event()

    def start(self, board: Board, topic: str) -> None:
        """The threads talk through `board`, since the ranks' collectives are the training's."""
        self._posts = board, topic
        self._thread = threading.Thread(target=self._work, args=self._posts, daemon=True)
        self._thread.start()

    @property
    def has_failed(self) -> bool:
        return bool(self._error or self._problem or (self._written and self._written[1]))

    def write(self) -> Written:
        if self._written is None:
            try:
                self._written = self._files.finish(self._texts), None
            except Exception as error:  # All ranks must hear of it, to stay in step.
                self._written = {}, str(error) if isinstance(error, OSError) else summary(error)
        return self._written

    def _work(self, board: Board, topic: str) -> None:
        try:
            board.post(topic, self._world.rank, json.dumps(self.write()))
            while self._world.rank == 0 and not self._has_published and not self._stop.wait(0.02):
                self._publish_if_all_have_written(board, topic)
        except BaseException as error:
            self._error = error

    def _publish_if_all_have_written(self, board: Board, topic: str) -> None:
        if self._world.rank == 0 and board.is_full(topic):
            self._publish_once(list(map(json.loads, board.read(topic).values())))

    def _publish_once(self, by_rank: list[Written]) -> None:
        if self._has_published:
            return
        self._has_published = True
        self._problem = next((problem for _, problem in by_rank if problem), None)
        try:
            if self._problem is None:
                self._publish({name: sha for part, _ in by_rank for name, sha in part.items()})
        except OSError as error:
            self._problem = str(error)
        folder.discard_draft(self._root)
        if self._posts is not None:
            self._posts[0].store.set(f"{self._posts[1]}/published", "")

    def _join(self) -> None:
        self._stop.set()
        if self._thread is not None:
            self._thread.join()

    def finish(self) -> str | None:
        """Wait until it is published, or return why it is not. A collective."""
        self._join()
        by_rank = self._world.gather_objects("saving a checkpoint", self.write())
        if self._world.rank == 0:
            self._publish_once(by_rank)
        # It also keeps a quick rank from writing the next draft into this one.
        problem = self._world.gather_objects("publishing a checkpoint", self._problem)[0]
        if self._posts is not None and self._world.rank == 0:
            self._posts[0].clear(self._posts[1])
        if self._error is not None:
            raise self._error
        return problem

    def outlast(self) -> None:
        """When the ranks can no longer meet. The first to leave would end the others' writing."""
        if self._posts is None:
            return
        self._join()
        (board, topic), deadline = self._posts, time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            if self.has_failed or board.store.check([f"{topic}/published"]):
                return
            self._publish_if_all_have_written(board, topic)
            time.sleep(0.02)
