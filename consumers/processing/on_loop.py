"""Let a worker stay on the event loop for as long as its async jobs need nothing of its thread.

To go from a thread to the loop and back for each event would take a quarter of a small handler's time. But nothing may
block the loop, so only the usual job is done there: a first attempt that succeeds. Any other goes back to the thread.
"""

from collections.abc import Callable
from concurrent.futures import Future

from outbox.consumers.messages.decoding import DecodeError
from outbox.consumers.scheduling.jobs import Job, Outcome


def suits(job: Job) -> bool:
    """Whether nothing has to be stored or fetched before the job's transaction."""
    handler, first = job.handler, job.deliveries[0]
    is_async = handler.is_transactional and handler.is_async
    is_usual = not (job.tracked or first.crashes or any(each.parked for each in job.deliveries))
    return is_async and is_usual and handler.decodes_locally and handler.dedup_by is None


def work(
    job: Job | None,
    attempt: Callable[[Job], Outcome],
    finish: Callable[[Job, Outcome], None],
    next_job: Callable[[], Job | None],
) -> tuple[Job | None, Future[Outcome] | None]:
    """Do jobs until none is ready, or one needs the thread. Returns that one, with its attempt if that was made."""
    while job and suits(job):
        made = Future[Outcome]()
        try:
            outcome = attempt(job)
        except Exception as error:
            made.set_exception(error)
            return job, made
        if isinstance(outcome.error, DecodeError):  # the database must say whether the event was cancelled
            break
        if outcome.error is not None or outcome.listener_errors or outcome.called < len(job.deliveries):
            made.set_result(outcome)
            return job, made
        finish(job, outcome)
        job = next_job()
    return job, None
