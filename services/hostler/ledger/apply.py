"""How each event changes the state.

There is no policy here, but every invariant is checked again: an event that lost a race changes nothing.
Stored ledgers are replayed through this code, so what it accepts and refuses is part of the format.
"""

from typing import NamedTuple, assert_never

from hostler.ledger import attempts, preemption, remedies
from hostler.ledger.entries import Group, Schedule, Service
from hostler.ledger.groups import batches, schedules, services
from hostler.ledger.groups.cancel import cancel
from hostler.ledger.groups.make import make
from hostler.ledger.groups.settle import settle
from hostler.ledger.state import Node, State
from hostler.proto import events as e
from hostler.proto.problems import Refusal


class Accepted(NamedTuple):
    job: int
    replayed: bool = False


Outcome = Accepted | Refusal | None


def apply(state: State, seq: int, record: e.Record) -> list[Outcome]:
    """One outcome for each event: what a request came to, and None for a decision."""
    state.seq = seq
    state.now = record.at  # not the greatest so far, or one writer's wrong clock would stop time for good
    state.env_freed.clear()
    outcomes: list[Outcome] = []
    for event in record.events:
        outcome = None
        if isinstance(event, e.Submitted):
            outcome = _submit(state, event)
        elif isinstance(event, e.CancelRequested | e.Scaled | e.Fired | e.Rerun):
            outcome = _change(state, event)
        elif isinstance(event, e.QuotaSet):
            outcome = _set_quota(state, event)
        elif isinstance(event, e.Takeover):
            state.ledger = state.ledger or record.id
            state.epoch = max(state.epoch, event.epoch)
        elif record.epoch == state.epoch:
            _decide(state, record.id, event)
        settle(state)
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
    spec = event.spec
    if unknown := [each for each in spec.after if each not in state.entries]:
        return Refusal(f"after: there is no job {unknown[0]}", "after")
    whose = "" if caller == spec.user else f" for {spec.user}"
    entry = make(state, spec, f"submitted by {caller}{whose}", after=spec.after)
    if event.key is not None:
        state.keys[caller, event.key] = (entry.id, event.digest)
    return Accepted(entry.id)


def _change(state: State, event: e.CancelRequested | e.Scaled | e.Fired | e.Rerun) -> Outcome:
    entry = state.entries.get(event.job)
    if entry is None:
        return no_such_job(event.job)
    match event:
        case e.CancelRequested():
            cancel(state, entry, event)
        case e.Scaled():
            if not isinstance(entry, Service) or entry.is_ending:
                return Refusal(f"{entry.title} is not a service that is running", "id", 409)
            services.scale(state, entry, event)
        case e.Fired():
            if isinstance(entry, Schedule):
                schedules.fire(state, entry, event)
        case e.Rerun():
            if refusal := batches.why_no_rerun(state, entry, state.now):
                return refusal
            assert isinstance(entry, Group)
            if entry.rerun_as:
                return Accepted(entry.rerun_as, replayed=True)
            return Accepted(batches.rerun(state, entry, event.by))
    return Accepted(entry.id)


def _set_quota(state: State, event: e.QuotaSet) -> Outcome:
    quotas = state.guarantees if event.of == "team" else state.caps
    if event.gpus is None:
        quotas.pop(event.name, None)
    else:
        quotas[event.name] = event.gpus
    return Accepted(0)


def _decide(state: State, record_id: str, event: e.Fact | e.Booking | e.Remedy) -> None:
    match event:
        case e.NodeJoined(node=info) if state.may_join(info):
            node = state.nodes.setdefault(info.name, Node(info))
            node.info, node.silent_since, node.changed_seq = info, None, state.seq
            remedies.recount(state, node)
        case e.NodeJoined():
            pass
        case e.NodeFellSilent(node=name):
            if name in state.nodes and state.nodes[name].silent_since is None:
                state.nodes[name].silent_since = state.now
                remedies.recount(state, state.nodes[name])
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
        case e.Checked():
            remedies.checked(state, event)
        case e.GivenUp():
            remedies.give_up(state, event)
        case e.Evacuated():
            remedies.evacuate(state, event)
        case e.Idled():
            attempts.idled(state, event)
        case _:
            assert_never(event)
