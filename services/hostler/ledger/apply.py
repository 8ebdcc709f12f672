"""How each event changes the state.

There is no policy here, but every invariant is checked again: an event that lost a race changes nothing.
Stored ledgers are replayed through this code, so what it accepts and refuses is part of the format.
"""

from typing import NamedTuple, assert_never

from msgspec.structs import replace

from hostler.ledger.state import Attempt, Job, Line, MemberState, Node, State
from hostler.proto import events as e
from hostler.proto.job import Exit, JobState, Stop
from hostler.proto.problems import Refusal
from hostler.proto.text import count
from hostler.proto.units import format_duration, format_size

_AFTER_AN_ATTEMPT = {JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED, JobState.PENDING}
MOVES: dict[JobState, set[JobState]] = {
    JobState.PENDING: {JobState.RUNNING, JobState.CANCELLED},
    JobState.RUNNING: {JobState.STOPPING, *_AFTER_AN_ATTEMPT},
    JobState.STOPPING: _AFTER_AN_ATTEMPT,
}

# How often a job goes back to the queue, without using up a retry, when a node cannot start it.
FREE_REQUEUES = 5


class Accepted(NamedTuple):
    job: int
    replayed: bool = False


Outcome = Accepted | Refusal | None


def apply(state: State, seq: int, record: e.Record) -> list[Outcome]:
    """One outcome for each event: what a request came to, and None for a decision."""
    state.seq = seq
    state.now = record.at  # not the greatest so far, or one writer's wrong clock would stop time for good
    outcomes: list[Outcome] = []
    for event in record.events:
        outcome = None
        if isinstance(event, e.Submitted):
            outcome = _submit(state, event)
        elif isinstance(event, e.CancelRequested):
            outcome = _cancel(state, event)
        elif isinstance(event, e.Takeover):
            state.ledger = state.ledger or record.id
            state.epoch = max(state.epoch, event.epoch)
        elif record.epoch == state.epoch:
            _decide(state, record.id, event)
        outcomes.append(outcome)
    return outcomes


def earlier_use(state: State, user: str, key: str | None, digest: str | None) -> Outcome:
    """What an idempotency key has already settled, if anything."""
    if key is None or (user, key) not in state.keys:
        return None
    job, first_digest = state.keys[user, key]
    if digest != first_digest:
        detail = f"this Idempotency-Key made job {job} from another request; use a new key for a new job"
        return Refusal(detail, "Idempotency-Key", 409)
    return Accepted(job, replayed=True)


def no_such_job(job: object) -> Refusal:
    return Refusal(f"there is no job {job}", "id", 404)


def _submit(state: State, event: e.Submitted) -> Outcome:
    if earlier := earlier_use(state, event.spec.user, event.key, event.digest):
        return earlier
    state.last_job += 1
    job = state.jobs[state.last_job] = Job(state.last_job, event.spec, state.now)
    state.waiting.setdefault(job.queue, {})[job.id] = job
    if event.key is not None:
        state.keys[event.spec.user, event.key] = (job.id, event.digest)
    job.story.append(Line(state.now, "submitted", f"submitted by {event.spec.user}"))
    return Accepted(job.id)


def _cancel(state: State, event: e.CancelRequested) -> Outcome:
    job = state.jobs.get(event.job)
    if job is None:
        return no_such_job(event.job)
    if job.state.finished:
        return Accepted(job.id)
    first = job.cancelled_by is None
    job.cancelled_by = job.cancelled_by or event.by
    if attempt := job.live_attempt:
        _stop(state, job, attempt, event.stop)
        if first:
            how = f"{event.stop.signal}, then SIGKILL after {format_duration(event.stop.grace_s)}"
            job.story.append(Line(state.now, "stopping", f"{event.by} asked to cancel: {how}"))
        for member in attempt.members if event.force else ():
            name = member.booking.node
            if member.exit is None and state.nodes[name].silent_since is not None:
                _exit(state, member, Exit("lost", None, f"lost: {name} is silent", state.now))
    else:
        before = "between attempts" if job.attempts else "before it started"
        _finish(state, job, JobState.CANCELLED, f"cancelled by {event.by} {before}", state.now)
    return Accepted(job.id)


def _decide(
    state: State,
    record_id: str,
    event: e.NodeJoined | e.NodeFellSilent | e.Started | e.Launched | e.Progressed | e.Exited,
) -> None:
    match event:
        case e.NodeJoined(node=info) if state.may_join(info):
            node = state.nodes.setdefault(info.name, Node(info))
            node.info, node.silent_since, node.changed_seq = info, None, state.seq
        case e.NodeJoined():
            pass
        case e.NodeFellSilent(node=name):
            if name in state.nodes and state.nodes[name].silent_since is None:
                state.nodes[name].silent_since = state.now
        case e.Started():
            _start(state, record_id, event)
        case e.Launched():
            if (member := _live_member(state, event)) and member.launched_at is None:
                booked_at = state.jobs[event.job].attempts[-1].started_at
                member.launched_at = _between(booked_at, event.at, state.now)
                member.cores = event.cores
        case e.Progressed():
            if attempt := _live_attempt(state, event.job, event.attempt):
                attempt.progress, attempt.progress_at = event.progress, state.now
        case e.Exited():
            if member := _live_member(state, event):
                _exit(state, member, event.exit)
        case _:
            assert_never(event)


def _start(state: State, record_id: str, event: e.Started) -> None:
    job = state.jobs.get(event.job)
    if job is None or job.state != JobState.PENDING or event.attempt != len(job.attempts) + 1:
        return
    if not len(job.queue.members) == len(event.members) == len({m.node for m in event.members}):
        return
    for booking in event.members:
        node = state.nodes.get(booking.node)
        if node is None or node.silent_since is not None or not node.books.fits(node.info, booking):
            return
    attempt = Attempt(event.attempt, state.now, [], progress_at=state.now)
    for index, booking in enumerate(event.members):
        node = state.nodes[booking.node]
        key = f"{job.id}.{event.attempt}.{index}-{record_id}"
        gpus = tuple(gpu for gpu in node.info.gpus if gpu.uuid in booking.gpus)
        member = MemberState(key, job.id, index, booking, gpus)
        attempt.members.append(member)
        node.members[key] = member
        node.books.add(job.id, booking)
        node.changed_seq = state.seq
    job.attempts.append(attempt)
    _move(state, job, JobState.RUNNING)
    places = "; ".join(map(_describe, attempt.members))
    job.story.append(Line(state.now, "started", f"attempt {event.attempt} started on {places}"))


def _stop(state: State, job: Job, attempt: Attempt, stop: Stop) -> None:
    """A second stop may send another signal, but can only bring the end nearer."""
    if attempt.stop is not None:
        stop = Stop(stop.signal, min(stop.grace_s, attempt.stop.grace_s))
    if stop != attempt.stop:
        attempt.stop = stop
        for member in attempt.members:
            state.nodes[member.booking.node].changed_seq = state.seq
    if job.state != JobState.STOPPING:
        _move(state, job, JobState.STOPPING)


def _exit(state: State, member: MemberState, exit: Exit) -> None:
    job = state.jobs[member.job]
    attempt = job.attempts[-1]
    exit = member.exit = replace(
        exit, at=_between(member.launched_at or attempt.started_at, exit.at, state.now)
    )
    node = state.nodes[member.booking.node]
    del node.members[member.key]
    node.books.remove(job.id, member.booking)
    node.changed_seq = state.seq
    if attempt.outcome is None or attempt.outcome.succeeded:
        alone = len(attempt.members) == 1 or exit.succeeded
        attempt.outcome = exit if alone else replace(exit, reason=f"on {node.info.name}: {exit.reason}")
    if all(other.exit for other in attempt.members):
        attempt.finished_at = max(other.exit.at for other in attempt.members if other.exit)
        _settle(state, job, attempt.outcome, attempt.finished_at)
    elif not exit.succeeded:
        _stop(state, job, attempt, Stop("SIGTERM", job.spec.grace_s))


def _settle(state: State, job: Job, outcome: Exit, at: float) -> None:
    if outcome.succeeded:
        _finish(state, job, JobState.SUCCEEDED, outcome.reason, at)
    elif job.cancelled_by is not None:
        unconfirmed = f"; {outcome.reason}" if outcome.cause == "lost" else ""
        _finish(state, job, JobState.CANCELLED, f"cancelled by {job.cancelled_by}{unconfirmed}", at)
    elif outcome.cause == "cancelled":
        _finish(state, job, JobState.CANCELLED, outcome.reason, at)
    elif outcome.cause == "node_fault" and len(job.attempts) - job.retries_used <= FREE_REQUEUES:
        _requeue(state, job, f"{outcome.reason}; it is queued again", at)
    elif job.retries_used < job.spec.retries:
        job.retries_used += 1
        _requeue(
            state, job, f"{outcome.reason}; retry {job.retries_used} of {job.spec.retries} is queued", at
        )
    else:
        _finish(state, job, JobState.FAILED, outcome.reason, at)


def _requeue(state: State, job: Job, reason: str, at: float) -> None:
    job.story.append(Line(at, "requeued", f"attempt {len(job.attempts)}: {reason}"))
    _move(state, job, JobState.PENDING)
    state.requeued_seq = state.seq


def _finish(state: State, job: Job, to: JobState, reason: str, at: float) -> None:
    _move(state, job, to)
    job.finished_at = at
    job.story.append(Line(at, to.value, reason))


def _move(state: State, job: Job, to: JobState) -> None:
    assert to in MOVES[job.state], f"job {job.id} cannot go from {job.state} to {to}"
    queue = job.queue
    if job.state == JobState.PENDING:
        del state.waiting[queue][job.id]
        if not state.waiting[queue]:
            del state.waiting[queue]
    else:
        del state.placed[job.id]
    job.state = to
    if to == JobState.PENDING:
        state.waiting.setdefault(queue, {})[job.id] = job
    elif not to.finished:
        state.placed[job.id] = job


def _live_attempt(state: State, job_id: int, number: int) -> Attempt | None:
    job = state.placed.get(job_id)
    return job.attempts[-1] if job and len(job.attempts) == number else None


def _live_member(state: State, event: e.Launched | e.Exited) -> MemberState | None:
    attempt = _live_attempt(state, event.job, event.attempt)
    if attempt is None or not 0 <= event.member < len(attempt.members):
        return None
    member = attempt.members[event.member]
    return None if member.exit else member


def _between(earliest: float, at: float, latest: float) -> float:
    """A node's clock may be wrong, but no member runs before it was booked or after it was reported."""
    return max(earliest, min(at, latest))


def _describe(member: MemberState) -> str:
    booking = member.booking
    parts = [count(booking.cpus, "core"), f"{format_size(booking.memory_mib)} of RAM"]
    if member.gpus:
        share = f"{format_size(booking.gpu_memory_mib)} of " if booking.gpu_memory_mib else ""
        kind = "emulated GPU" if member.gpus[0].emulated else "GPU"
        parts.insert(0, f"{share}{kind} {','.join(str(gpu.index) for gpu in member.gpus)}")
    return f"{booking.node} with {', '.join(parts)}"
