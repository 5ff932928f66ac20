"""Let many threads share one round trip to the database."""

from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from threading import Lock, Thread
from typing import Generic, TypeVar

Request = TypeVar("Request")
Answer = TypeVar("Answer")

IDLE_SECONDS = 0.5  # after which its thread ends


class Batcher(Generic[Request, Answer]):
    """Sends one batch at a time, of the requests that came during the last. If sending raises, all its callers do."""

    def __init__(self, send: Callable[[list[Request]], Sequence[Answer]]) -> None:
        self._send = send
        self._waiting: SimpleQueue[tuple[Request, SimpleQueue[Answer | BaseException]]] = SimpleQueue()
        self._lock = Lock()  # so that no request arrives between the thread's last look and its end
        self._has_thread = False

    def __call__(self, request: Request) -> Answer:
        reply: SimpleQueue[Answer | BaseException] = SimpleQueue()
        with self._lock:
            self._waiting.put((request, reply))
            if not self._has_thread:
                Thread(target=self._serve, name="outbox-batcher", daemon=True).start()
                self._has_thread = True
        if isinstance(answer := reply.get(), BaseException):
            raise answer
        return answer

    def _serve(self) -> None:
        while True:
            try:
                batch = [self._waiting.get(timeout=IDLE_SECONDS)]
            except Empty:
                with self._lock:
                    if self._waiting.empty():
                        self._has_thread = False
                        return
                continue
            batch += [self._waiting.get() for _ in range(self._waiting.qsize())]
            for (_, reply), answer in zip(batch, self._answers([request for request, _ in batch]), strict=True):
                reply.put(answer)

    def _answers(self, requests: list[Request]) -> Sequence[Answer | BaseException]:
        try:
            return self._send(requests)
        except BaseException as error:
            return [error] * len(requests)
