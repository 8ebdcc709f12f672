"""The part of a pass that comes before all ranks: replicas, and the jobs that a team's guarantee covers."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from hostler.ledger.state import Hold, Job
from hostler.placement import holds, reasons, spread
from hostler.placement.booker import Booker
from hostler.placement.fit import Need
from hostler.placement.floor import Floor
from hostler.placement.gangs import place
from hostler.placement.preempt import Preemptor
from hostler.placement.reclaim import Reclaimer
from hostler.placement.teams import Teams
from hostler.placement.victims import Claim
from hostler.proto.job import Member
from hostler.proto.units import format_duration

# Room that is free now, or that will be once some jobs have left.
Found = tuple[Member, ...] | Claim | None


class Guaranteed:
    """These take room that is held for other jobs too, if they can have no other."""

    def __init__(self, floor: Floor, preemptor: Preemptor, teams: Teams, booker: Booker, now: float) -> None:
        self._floor = floor
        self._state = floor.state
        self._preemptor = preemptor
        self._reclaimer = Reclaimer(floor, preemptor, teams, now)
        self._teams = teams
        self._booker = booker
        self._now = now
        self._served: set[int] = set()

    def serve_replicas(self, most_starts: int, explain: bool) -> dict[int, str]:
        """Services take turns. Returns why the replicas that have not started wait."""
        state, floor, why = self._state, self._floor, {}
        queues: dict[int, list[Job]] = {}
        for job in sorted(state.unplaced.values(), key=lambda job: (job.id in floor.holds, -job.id)):
            if job.ready_at > self._now:
                why[job.id] = f"waiting {format_duration(job.ready_at - job.waiting_since)} to be restarted"
            else:
                queues.setdefault(job.parent or 0, []).append(job)
        has = {service: spread.nodes_of(state, state.services[service]) for service in queues}
        while queues and self._booker.booked < most_starts:
            for service, queue in sorted(queues.items()):
                if members := self._serve_replica(queue[-1], has[service]):
                    has[service][members[0].node] += 1
                    job = queue.pop()
                    if explain and (hold := floor.holds.get(job.id)):
                        why[job.id] = reasons.held(floor, hold)
                else:
                    reason = self._why(queue[-1]) if explain else ""
                    while queue:
                        why[queue[-1].id] = reason
                        self._booker.release(queue.pop())
                if not queue:
                    del queues[service]
        return why

    def serve_entitled(self, job: Job) -> bool:
        """Whether it has room now, or has room held for it."""
        floor, needs = self._floor, self._floor.needs_of(job)

        def find() -> Found:
            return place(needs, floor.rooms_without([job.id])) or self._reclaimer.for_guarantee(job, needs)

        return bool(self._serve(job, needs, find))

    def _serve_replica(self, job: Job, has: Counter[str]) -> Sequence[Member]:
        floor, needs = self._floor, self._floor.needs_of(job)

        def find() -> Found:
            rooms = floor.rooms_without([job.id])
            for tier in spread.tiers(self._state, rooms, has):
                if member := spread.best(self._state, needs[0], map(rooms.__getitem__, tier), has):
                    return (member,)
                if found := self._reclaimer.for_replica(job, needs, tier, patient=False):
                    return found
            return self._reclaimer.for_replica(job, needs, list(rooms), patient=True)

        return () if self._teams.bar(job) else self._serve(job, needs, find)

    def _serve(self, job: Job, needs: Sequence[Need], find: Callable[[], Found]) -> Sequence[Member]:
        floor = self._floor
        self._served.add(job.id)
        if (hold := floor.holds.get(job.id)) and holds.under_way(floor, hold, self._now):
            rooms = floor.rooms_without([job.id])
            if not (members := place(needs, {member.node: rooms[member.node] for member in hold.members})):
                return hold.members
            self._booker.start(job, members)
            return members
        found = find()
        lesser = {each: hold for each, hold in floor.holds.items() if not self._is_guaranteed(each, job)}
        if not found and lesser:
            with self._set_aside(lesser):
                found = find()
            taken = {member.node for member in _members(found)}
            for holder in (each for each, hold in lesser.items() if taken & {m.node for m in hold.members}):
                self._booker.release(self._state.jobs[holder])
        if isinstance(found, Claim):
            self._booker.hold(job, found, orders=self._reclaimer.orders(job, found))
        elif found:
            self._booker.start(job, found)
        return _members(found)

    def _is_guaranteed(self, holder: int, job: Job) -> bool:
        """As much as `job` is."""
        if holder in self._served or holder in self._state.replicas:
            return True
        return not job.is_replica and self._teams.is_entitled(self._state.jobs[holder])

    @contextlib.contextmanager
    def _set_aside(self, lesser: dict[int, Hold]) -> Iterator[None]:
        for holder in lesser:
            self._floor.release(holder)
        yield
        for holder, hold in lesser.items():
            self._floor.hold(holder, hold)

    def _why(self, job: Job) -> str:
        return self._teams.bar(job) or reasons.explain(self._floor, self._preemptor, job)


def _members(found: Found) -> Sequence[Member]:
    return found.members if isinstance(found, Claim) else found or ()
