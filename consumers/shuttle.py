"""Let many threads share one round trip to the database."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from threading import Lock, Thread
from typing import Generic, TypeVar

Request = TypeVar("Request")
Answer = TypeVar("Answer")


class Shuttle(Generic[Request, Answer]):
    """One trip at a time, with every request that was made during the last. If a trip raises, all its callers do."""

    def __init__(self, trip: Callable[[list[Request]], Sequence[Answer]]) -> None:
        self._trip = trip
        self._lock = Lock()
        self._waiting: list[tuple[Request, Future[Answer]]] = []
        self._driving = False

    def __call__(self, request: Request) -> Answer:
        answer: Future[Answer] = Future()
        with self._lock:
            self._waiting.append((request, answer))
            if not self._driving:
                Thread(target=self._drive, name="outbox-shuttle", daemon=True).start()
                self._driving = True
        return answer.result()

    def _drive(self) -> None:
        while aboard := self._board():
            try:
                results = self._trip([request for request, _ in aboard])
            except BaseException as error:
                for _, answer in aboard:
                    answer.set_exception(error)
            else:
                for (_, answer), result in zip(aboard, results, strict=True):
                    answer.set_result(result)

    def _board(self) -> list[tuple[Request, Future[Answer]]]:
        with self._lock:
            aboard, self._waiting = self._waiting, []
            self._driving = bool(aboard)
            return aboard
