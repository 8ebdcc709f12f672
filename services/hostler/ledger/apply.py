"""How each event changes the state.

There is no policy here, but every invariant is checked again: an event that lost a race changes nothing.
Stored ledgers are replayed through this code, so what it accepts and refuses is part of the format.
"""

from typing import NamedTuple, assert_never

from hostler.ledger import attempts, preemption
from hostler.ledger.moves import finish
from hostler.ledger.state import Account, Job, Line, Node, Queue, Size, State
from hostler.proto import events as e
from hostler.proto.job import Exit, JobState
from hostler.proto.problems import Refusal
from hostler.proto.units import format_duration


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
    caller = event.by or event.spec.user
    if earlier := earlier_use(state, caller, event.key, event.digest):
        return earlier
    state.last_job += 1
    spec = event.spec
    shapes = tuple(role.shape for role in spec.roles for _ in range(role.count))
    queue = Queue(Account(spec.user, spec.team), shapes)
    size = Size.of(shapes)
    job = state.jobs[state.last_job] = Job(
        state.last_job, spec, state.now, state.now, queue, size, size.weight
    )
    state.waiting.setdefault(job.queue, {})[job.id] = job
    state.accounts[queue.account] += 1
    if event.key is not None:
        state.keys[caller, event.key] = (job.id, event.digest)
    whose = "" if caller == spec.user else f" for {spec.user}"
    job.story.append(Line(state.now, "submitted", f"submitted by {caller}{whose}"))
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
        attempts.stop(state, job, event.stop)
        if first:
            how = f"{event.stop.signal}, then SIGKILL after {format_duration(event.stop.grace_s)}"
            job.story.append(Line(state.now, "stopping", f"{event.by} asked to cancel: {how}"))
        for member in attempt.members if event.force else ():
            name = member.booking.node
            if member.exit is None and state.nodes[name].silent_since is not None:
                attempts.end(state, member, Exit("lost", None, f"lost: {name} is silent", state.now))
    else:
        before = "between attempts" if job.attempts else "before it started"
        finish(state, job, JobState.CANCELLED, f"cancelled by {event.by} {before}", state.now)
    return Accepted(job.id)


def _decide(state: State, record_id: str, event: e.Fact | e.Booking) -> None:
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
            attempts.start(state, record_id, event)
        case e.Launched():
            attempts.launched(state, event)
        case e.Progressed():
            if attempt := state.live_attempt(event.job, event.attempt):
                attempt.progress, attempt.progress_at = event.progress, state.now
                if event.run_s is not None:
                    attempt.members[0].ran_s = max(0.0, min(event.run_s, state.now - attempt.started_at))
        case e.Exited():
            attempts.exited(state, event)
        case e.Held():
            preemption.hold(state, event)
        case e.Released():
            state.holds.pop(event.job, None)
        case e.Preempted():
            preemption.preempt(state, event)
        case e.Answered():
            preemption.answered(state, event)
        case e.Resumed():
            preemption.resume(state, event)
        case _:
            assert_never(event)
