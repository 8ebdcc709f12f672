"""The moves that a job may make between states, and the lists that each keeps right. Part of `apply`."""

from collections import deque

from hostler.ledger.state import HISTORY, Job, Line, State, Turn
from hostler.proto.job import JobState

_AFTER_AN_ATTEMPT = {JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED, JobState.PENDING}
MOVES: dict[JobState, set[JobState]] = {
    JobState.PENDING: {JobState.RUNNING, JobState.CANCELLED},
    JobState.RUNNING: {JobState.STOPPING, *_AFTER_AN_ATTEMPT},
    JobState.STOPPING: {JobState.RUNNING, JobState.SUSPENDED, *_AFTER_AN_ATTEMPT},
    JobState.SUSPENDED: {JobState.RUNNING, JobState.STOPPING, *_AFTER_AN_ATTEMPT},
}


def move(state: State, job: Job, to: JobState) -> None:
    assert to in MOVES[job.state], f"job {job.id} cannot go from {job.state} to {to}"
    if job.state == JobState.PENDING:
        del state.waiting[job.queue][job.id]
        if not state.waiting[job.queue]:
            del state.waiting[job.queue]
    else:
        del state.placed[job.id]
        state.served[job.queue.account] = state.now
    state.suspended.pop(job.id, None)
    state.returned.pop(job.id, None)
    state.holds.pop(job.id, None)
    job.state = to
    if to == JobState.PENDING:
        state.waiting.setdefault(job.queue, {})[job.id] = state.returned[job.id] = job
    elif not to.finished:
        state.placed[job.id] = job
    if to == JobState.SUSPENDED:
        state.suspended[job.id] = job
    if to in (JobState.PENDING, JobState.SUSPENDED):
        job.waiting_since, state.requeued_seq = state.now, state.seq


def run(state: State, job: Job, turn_s: float | None) -> None:
    """A waiting job has its room."""
    move(state, job, JobState.RUNNING)
    job.attempts[-1].since, job.attempts[-1].turn_s = state.now, turn_s
    if turn_s is not None:
        state.turns[job.queue] = Turn(state.now, turn_s, job.weight, bool(job.size.gpus))


def finish(state: State, job: Job, to: JobState, reason: str, at: float) -> None:
    move(state, job, to)
    job.finished_at = at
    state.accounts[job.queue.account] -= 1
    if not state.accounts[job.queue.account]:
        del state.accounts[job.queue.account]
    job.story.append(Line(at, to.value, reason))
    if service := job.service(at):
        for user in (job.spec.user, None):
            state.needed.setdefault((job.size, user), deque(maxlen=HISTORY)).append(service)


def between(earliest: float, at: float, latest: float) -> float:
    """A node's clock may be wrong, but nothing happens before it was ordered or after it was reported."""
    return max(earliest, min(at, latest))
