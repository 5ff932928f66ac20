"""Let many threads share one round trip to the database."""

from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from threading import Lock, Thread
from typing import Generic, TypeVar

Request = TypeVar("Request")
Answer = TypeVar("Answer")

IDLE_SECONDS = 0.5  # after which its thread ends


class Batcher(Generic[Request, Answer]):
    """One trip at a time, with every request that was made during the last. If a trip raises, all its callers do."""

    def __init__(self, trip: Callable[[list[Request]], Sequence[Answer]]) -> None:
        self._trip = trip
        self._waiting: SimpleQueue[tuple[Request, SimpleQueue[Answer | BaseException]]] = SimpleQueue()
        self._lock = Lock()  # so that no request arrives between the thread's last look and its end
        self._driving = False

    def __call__(self, request: Request) -> Answer:
        reply: SimpleQueue[Answer | BaseException] = SimpleQueue()
        with self._lock:
            self._waiting.put((request, reply))
            if not self._driving:
                Thread(target=self._drive, name="outbox-batcher", daemon=True).start()
                self._driving = True
        if isinstance(answer := reply.get(), BaseException):
            raise answer
        return answer

    def _drive(self) -> None:
        while True:
            try:
                aboard = [self._waiting.get(timeout=IDLE_SECONDS)]
            except Empty:
                with self._lock:
                    if self._waiting.empty():
                        self._driving = False
                        return
                continue
            aboard += [self._waiting.get() for _ in range(self._waiting.qsize())]
            for (_, reply), answer in zip(aboard, self._answers([request for request, _ in aboard]), strict=True):
                reply.put(answer)

    def _answers(self, requests: list[Request]) -> Sequence[Answer | BaseException]:
        try:
            return self._trip(requests)
        except BaseException as error:
            return [error] * len(requests)
