"""One scheduling pass: go down the queue, start what fits, and make room for what should."""

import heapq
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from hostler.ledger.state import Hold, Job, Queue, State
from hostler.placement import holds, reasons
from hostler.placement.cpus.allocator import Allocator
from hostler.placement.fit import Need, place
from hostler.placement.floor import Floor, is_pinned
from hostler.placement.preempt import Preemptor
from hostler.placement.room import Peak
from hostler.placement.victims import Claim
from hostler.proto import limits
from hostler.proto.config import Config
from hostler.proto.events import Booking, Held, Released, Resumed, Started
from hostler.proto.job import JobState, Member
from hostler.proto.messages import Offers, Ranking, Report, Waits

# No more than the ranker sends of one queue, so that a pass never runs off the end of a ranking.
MOST_STARTS = 128
# This part of the cluster, or one job, can be given to overdue jobs at a time.
OVERDUE_SHARE = 0.25
_WAITING = (JobState.PENDING, JobState.SUSPENDED)
_MOST_REASONS = 100
_MOST_OWN_REASONS = 500
_NO_RANKING = Ranking(seq=0, policy="", strict=False, waiting={}, running={})


class Plan(NamedTuple):
    decisions: list[Booking]
    waits: Waits


def allocate(
    state: State,
    reports: Mapping[str, Report],
    ranking: Ranking | None,
    offers: Offers | None,
    config: Config,
    now: float,
    most_starts: int = MOST_STARTS,
    explain: bool = True,
    cpus: Allocator | None = None,
) -> Plan:
    """`reports` are those of the nodes that were just heard from. Without `explain`, no wait has a reason."""
    if not state.waiting and not state.suspended:
        return Plan([], Waits({}))
    floor = Floor(state, reports, offers, cpus, config, now)
    return _Pass(floor, ranking or _NO_RANKING, config, now, most_starts, explain).run()


class _Pass:
    def __init__(
        self, floor: Floor, ranking: Ranking, config: Config, now: float, most_starts: int, explain: bool
    ) -> None:
        self._most_starts = most_starts
        self._most_reasons = _MOST_REASONS * explain
        self._most_own_reasons = _MOST_OWN_REASONS * explain
        self._floor = floor
        self._state = floor.state
        self._ranking = ranking
        self._first_port = config.placement.first_port
        self._now = now
        self._preemptor = Preemptor(
            floor, _NO_RANKING if ranking.strict else ranking, config.ranker.min_run, now
        )
        self._decisions: list[Booking] = []
        self._served: set[int] = set()
        self._booked = 0
        self._reasons: dict[int, str] = {}
        self._own: dict[int, str] = {}
        for job, hold in self._state.holds.items():
            if all(map(floor.could_hold, hold.members)):
                floor.hold(job, hold)
            else:
                self._decisions.append(Released(job))
        self._open_until = holds.open_until(floor, self._preemptor, now)
        self._peak: Peak | None = None

    def run(self) -> Plan:
        state, ranking = self._state, self._ranking
        for job_id in list(self._floor.holds):
            job = state.jobs[job_id]
            overdue = job_id in ranking.overdue and (state.holds[job_id].overdue or self._has_a_turn_for(job))
            self._serve_alone(job, overdue)
        for job_id in ranking.overdue:
            if self._waits(job_id) and self._has_a_turn_for(job := state.jobs[job_id]):
                self._serve_alone(job, overdue=True)
        for job_id, job in state.suspended.items():
            if (ranking.strict or job_id not in ranking.waiting) and self._waits(job_id):
                self._serve_alone(job, overdue=False)
        full: set[Queue] = set()
        tried: set[object] = set()
        for job in self._in_order(full):
            if self._booked >= self._most_starts:
                break
            if job.id in state.suspended:
                self._serve_alone(job, overdue=False)
                continue
            # Jobs of one queue fare alike, except in whether they may borrow room that is held, or be parked.
            pinned = is_pinned(job)
            kind = (
                job.queue,
                pinned,
                (job.spec.preempt, job.spec.time_limit_s) if self._open_until else None,
            )
            if kind in tried or self._serve(job, overdue=False):
                continue
            tried.add(kind)
            if job.queue in full:
                continue
            blocks = ranking.strict and self._floor.could_ever_hold(self._floor.needs_of(job))
            if len(self._reasons) < self._most_reasons + (blocks and bool(self._most_reasons)):
                self._reasons[job.id] = reasons.explain(self._floor, self._preemptor, job)
            if blocks:
                behind = (
                    f"waiting behind job {job.id} ({ranking.policy}), which is {self._reasons.get(job.id)}"
                )
                return Plan(self._decisions, Waits(self._reasons, behind, job.id, self._own))
            if not pinned:
                full.add(job.queue)
        too_many = f"waiting for room, behind at least {_MOST_REASONS} jobs that are waiting too"
        others = too_many if len(full) > _MOST_REASONS else None
        return Plan(self._decisions, Waits(self._reasons, others, None, self._own))

    def _serve_alone(self, job: Job, overdue: bool) -> None:
        """For a job whose lot says nothing of the others in its queue."""
        if self._serve(job, overdue):
            return
        if job.id not in self._state.suspended:
            self._served.discard(job.id)
        elif len(self._own) < self._most_own_reasons:
            self._own[job.id] = reasons.explain(self._floor, self._preemptor, job)

    def _serve(self, job: Job, overdue: bool) -> bool:
        """Whether the job has room now, or has room held for it."""
        self._served.add(job.id)
        if self._is_hopeless(job, overdue):
            return False
        needs = self._floor.needs_of(job)
        if members := self._free_room(job, needs) or self._borrowed_room(job, needs):
            self._start(job, members, overdue)
            return True
        if hold := self._make_room(job, needs, overdue):
            if len(self._own) < self._most_own_reasons:
                self._own[job.id] = reasons.held(self._floor, hold)
        elif job.id in self._floor.holds:
            self._floor.release(job.id)
            self._decisions.append(Released(job.id))
            self._peak = None
        return hold is not None

    def _is_hopeless(self, job: Job, overdue: bool) -> bool:
        """A quick answer for most of the jobs that wait on a full cluster."""
        floor = self._floor
        if overdue or job.id in floor.holds:
            return False
        if job.id in self._state.suspended:
            return self._preemptor.is_shut_out(job)
        if self._open_until or floor.leaving or self._preemptor.might_outrank(job):
            return False
        self._peak = self._peak or Peak(floor.rooms.values())
        return job.queue.members[0].gpus > self._peak.gpus

    def _free_room(self, job: Job, needs: Sequence[Need]) -> tuple[Member, ...] | None:
        if job.id not in self._floor.holds:
            self._peak = self._peak or Peak(self._floor.rooms.values())
            if any(self._peak.rules_out(need.shape) for need in needs):
                return None
        return place(needs, self._floor.rooms_without([job.id]))

    def _borrowed_room(self, job: Job, needs: Sequence[Need]) -> tuple[Member, ...] | None:
        """Backfill: room that is held, for a job that will not keep the holder waiting."""
        if not self._open_until or job.id in self._floor.holds or job.id in self._ranking.overdue:
            return None
        surely, if_suspended = holds.lenders(self._state, job, self._open_until, self._now)
        if surely and (members := place(needs, self._floor.rooms_without(surely))):
            return members
        members = place(needs, self._floor.rooms_without(if_suspended)) if if_suspended != surely else None
        return (
            members if members and holds.could_be_suspended(self._floor, job, members, if_suspended) else None
        )

    def _make_room(self, job: Job, needs: Sequence[Need], overdue: bool) -> Hold | None:
        floor, preemptor = self._floor, self._preemptor
        hold = floor.holds.get(job.id)
        if hold and holds.under_way(floor, hold, self._now):
            return hold
        if self._ranking.strict or self._ranking is _NO_RANKING:
            return None
        if found := preemptor.now(job, needs, overdue):
            hold = self._hold(job, found, overdue)
            self._decisions += preemptor.orders(job, found, overdue)
            return hold
        if overdue:
            if hold and hold.overdue and holds.can_come_true(floor, needs, hold):
                return hold
            found = preemptor.eventually(job, needs)
        elif job.size.gpus > 1:
            placed = self._state.placed
            ahead = (
                [placed[each] for each in hold.behind if each in placed] if hold and not hold.overdue else []
            )
            if ahead and all(preemptor.yields_soon(job, each) for each in ahead):
                return hold
            found = preemptor.soon(job, needs)
        return self._hold(job, found, overdue) if found else None

    def _hold(self, job: Job, found: Claim, overdue: bool) -> Hold:
        hold = Hold(found.members, found.behind, overdue)
        if hold != self._floor.holds.get(job.id):
            self._floor.hold(job.id, hold)
            self._decisions.append(Held(job.id, *hold))
            self._open_until.pop(job.id, None)
            self._peak = None
            self._booked += len(hold.members)
        return hold

    def _start(self, job: Job, members: tuple[Member, ...], overdue: bool) -> None:
        turn_s = self._ranking.overdue[job.id] if overdue else None
        if job.id in self._state.suspended:
            tenancy = members[0] if members[0].gpu_memory_mib else None
            self._decisions.append(Resumed(job.id, len(job.attempts), turn_s, tenancy))
        else:
            members = (replace(members[0], ports=self._ports(job, members[0].node)), *members[1:])
            self._decisions.append(Started(job.id, len(job.attempts) + 1, members, turn_s))
        self._floor.book(job.id, members)
        if turn_s is not None:
            self._floor.turns.append(job)
        self._peak = None
        self._booked += len(members)

    def _ports(self, job: Job, node: str) -> tuple[int, int]:
        """They follow from the id, so that agents on one machine differ too, and a new attempt has others."""
        taken, pairs = self._floor.rooms[node].books.ports, limits.PORTS // 2
        ports = (
            self._first_port + 2 * ((job.id + 499 * len(job.attempts) + n) % pairs) for n in range(pairs)
        )
        return next((port, port + 1) for port in ports if taken.isdisjoint((port, port + 1)))

    def _has_a_turn_for(self, job: Job) -> bool:
        floor, on_gpus = self._floor, bool(job.size.gpus)
        holders = (self._state.jobs[holder] for holder, hold in floor.holds.items() if hold.overdue)
        given = sum(other.weight for other in (*holders, *floor.turns) if bool(other.size.gpus) == on_gpus)
        return not given or given + job.weight <= OVERDUE_SHARE * self._state.capacity(on_gpus)

    def _waits(self, job_id: int) -> bool:
        job = self._state.jobs.get(job_id)
        return job is not None and job.state in _WAITING and job_id not in self._served

    def _in_order(self, full: Container[Queue]) -> Iterator[Job]:
        """Ranked jobs, then the rest as they arrived. Of those, a queue is left once it is found full."""
        state, ranked = self._state, self._ranking.waiting
        yield from (state.jobs[job_id] for job_id in ranked if self._waits(job_id))

        def unranked(queue: Queue) -> Iterator[Job]:
            for job in state.waiting[queue].values():
                if queue in full:
                    return
                if job.id not in ranked and job.id not in self._served:
                    yield job

        if queues := [unranked(queue) for queue in state.waiting if queue not in full]:
            yield from heapq.merge(*queues, key=lambda job: job.id)
