"""Streams text while it is generated."""

import atexit
import contextlib
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Self

from kbit.results import Generation

#: A job takes a callback for each piece of text, and a poll function that raises to stop it.
Job = Callable[[Callable[[str], None], Callable[[], None]], Generation]


class _StoppedError(Exception):
    pass


class _Producer(threading.Thread):
    """Runs a job without waiting for the reader, who may thus use the model between two pieces."""

    def __init__(self, job: Job) -> None:
        super().__init__(name="kbit stream", daemon=True)
        self.job: Job | None = job
        self.items: SimpleQueue[str | Generation | BaseException | None] = SimpleQueue()
        self.stopping = False

    def stop(self) -> None:
        self.stopping = True
        # This wakes a reader on another thread.
        self.items.put(None)

    def poll(self) -> None:
        if self.stopping:
            raise _StoppedError

    def put(self, piece: str) -> None:
        self.poll()
        self.items.put(piece)

    def run(self) -> None:
        job, self.job = self.job, None
        assert job is not None
        try:
            with contextlib.suppress(_StoppedError):
                self.items.put(job(self.put, self.poll))
        except BaseException as failure:
            self.items.put(failure)


@atexit.register
def _stop_all() -> None:
    producers = [thread for thread in threading.enumerate() if isinstance(thread, _Producer)]
    for producer in producers:
        producer.stop()
    for producer in producers:
        producer.join()


class Stream:
    """Yields the pieces of an answer. Closing or dropping it stops the generation."""

    def __init__(self, job: Job, *, at_once: bool = False) -> None:
        #: The whole answer, once the last piece has been read.
        self.result: Generation | None = None
        self._producer = _Producer(job)
        if at_once:
            self._producer.run()
        else:
            self._producer.start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if self._producer.stopping:
            raise StopIteration
        try:
            item = self._producer.items.get()
        except KeyboardInterrupt:
            self.close()
            raise
        if isinstance(item, str):
            return item
        self.close()
        if isinstance(item, BaseException):
            raise item
        self.result = item
        raise StopIteration

    def close(self) -> None:
        """Stops the generation."""
        self._producer.stop()

    __del__ = close
