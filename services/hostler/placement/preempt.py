"""Whom a waiting job may preempt, and whom it may only wait for."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from hostler.ledger.forecast import forecast, newest_progress
from hostler.ledger.state import Account, Job, MemberState
from hostler.ledger.ways import Way, way_of
from hostler.placement.fit import Need
from hostler.placement.floor import Floor
from hostler.placement.teams import Teams
from hostler.placement.victims import Candidate, Claim, Suspects, claim, within_reach
from hostler.proto import limits
from hostler.proto.events import Preempted
from hostler.proto.job import JobState, MakeWay, Stop
from hostler.proto.messages import Ranking
from hostler.proto.units import format_duration, format_size

_PRICE_OF_A_SUSPENDED_JOB = 1e6
# A search for victims looks at so many nodes, or at four for each member. The next pass looks at others.
SEARCHED_NODES = 128


def may_refuse(job: Job) -> bool:
    """Its last suspension failed, for a reason that may pass."""
    refusal = job.attempts[-1].refusals.get("suspend")
    return refusal is not None and not refusal.lasting


class _Scene(NamedTuple):
    """The members of the jobs that might leave, by node, and the nodes where that could be enough."""

    members: dict[str, list[MemberState]]
    nodes: list[str]


class Preemptor:
    """Good for one pass."""

    def __init__(self, floor: Floor, ranking: Ranking, teams: Teams, min_run_s: float, now: float) -> None:
        self._floor = floor
        self._teams = teams
        self._ranking = ranking
        self._min_run_s = min_run_s
        self._now = now
        self._ways: dict[int, Way | str] = {}
        self._outranked: dict[int, _Scene] = {}
        self._windows: dict[int, dict[str, None]] = {}
        self._busy: set[Account] = set()
        self._unseen = iter(ranking.running)
        self._worst = max(ranking.running.values(), default=-math.inf)

    def now(self, job: Job, needs: Sequence[Need], overdue: bool) -> Claim | None:
        """Room from jobs that can all make way at once. An overdue job may take it whatever the ranks."""

        ready = partial(self._ready, overdue=overdue)

        def among(may_take: Callable[[Job, Job], bool]) -> Claim | None:
            suspects = [each for each in self._running(job, needs) if may_take(job, each)]
            return self._claim(job, needs, self._scene(job, needs, suspects), ready)

        if overdue:
            return among(self._may_ask)
        if not (self._floor.leaving or self.might_outrank(job)):
            return None
        scene = self._outranked[job.id] = self._scene(job, needs, self._outranked_by(job, needs))
        found = self._claim(job, needs, scene, ready)
        if found is None and self._ranking.over_share and (needs[0].place or needs[0].storage is not None):
            # It cannot go to where another user's surplus jobs are, so as much is taken where it has to be.
            surplus = self._surplus(job)
            found = among(
                lambda _, victim: (
                    self.outranks(job, victim)
                    or (victim.queue.account in surplus and self._may_ask(job, victim))
                )
            )
            for victim in (self._floor.state.jobs[each] for each in (found.behind if found else ())):
                if victim.id not in self._floor.leaving and victim.queue.account in surplus:
                    surplus[victim.queue.account] -= victim.weight
            found = found if min(surplus.values(), default=0) > -1e-9 else None
        return found

    def within_cap(self, job: Job, needs: Sequence[Need], overdue: bool) -> Claim | None:
        """Room for a job whose user is at their cap, once enough of that user's others have made way."""
        jobs, over, doomed = self._floor.state.jobs, self._teams.over_cap(job), []
        for each in (jobs[each] for each in self._floor.leaving if jobs[each].spec.user == job.spec.user):
            over -= self._teams.weight(each)
            doomed.append(Candidate(each.id, self._floor.leaving[each.id], 0.0, 0.0))
        own = [
            each
            for each in self._running_by_user.get(job.spec.user, ())
            if each.id not in self._floor.leaving
        ]
        for victim in own:
            may_take = self._may_ask if overdue else self.outranks
            if over > 1e-9 and may_take(job, victim) and (candidate := self._ready(victim, overdue)):
                over -= self._teams.weight(victim)
                doomed.append(candidate)
        if over > 1e-9:
            return None
        nobody = Suspects({}, lambda _: (0.0, 0.0), lambda _: None)
        return claim(self._floor, job.id, needs, list(self._floor.rooms), nobody, doomed)

    def soon(self, job: Job, needs: Sequence[Need]) -> Claim | None:
        """Room from jobs that have only their minimum run to finish, for a job that can have none `now`.

        Unless it is held, young jobs would keep taking parts of it, and it would never all be free at once.
        """

        def nearly_ready(victim: Job) -> Candidate | None:
            return self._candidate(victim, way) if (way := self.yields_soon(job, victim)) else None

        scene = self._outranked.pop(job.id, None)
        return self._claim(job, needs, scene, nearly_ready) if scene and self.might_outrank(job) else None

    def eventually(self, job: Job, needs: Sequence[Need]) -> Claim | None:
        """The room that looks like being free soonest, whether its jobs make way or have to end."""

        def blocker(other: Job) -> Candidate:
            way = self.way(other)
            if isinstance(way, str) or not self._may_ask(job, other):
                ahead = forecast(other, newest_progress(other, self._floor.reports.get), self._now)
                wait_s = 1 + (ahead.left_s if ahead else other.run_s(self._now))
            else:
                wait_s = 0.0
            return Candidate(other.id, None, wait_s, 0.0)

        others = [other for other in self._running(job, needs) if not self._teams.protects(other, job)]
        return self._claim(job, needs, self._scene(job, needs, others), blocker, priced=False)

    def yields_soon(self, job: Job, victim: Job) -> Way | None:
        way = self.way(victim) if victim.state == JobState.RUNNING and self.outranks(job, victim) else ""
        if (
            isinstance(way, str)
            or may_refuse(victim)
            or way.not_before > self._now + max(1.0, self._min_run_s) + way.cost_s
        ):
            return None
        return way

    def is_shut_out(self, job: Job) -> bool:
        """Whether a GPU that a suspended job needs back is with a job that it has no claim on."""
        floor, booking = self._floor, job.attempts[-1].members[0].booking
        owners, surplus = floor.owners(booking.node), bool(self._ranking.over_share)
        for uuid in booking.gpus:
            if (owner := owners.get(uuid)) and owner not in floor.leaving:
                other = floor.state.jobs[owner]
                if not (self.outranks(job, other) or (surplus and other.queue.account in self._surplus(job))):
                    return True
        return False

    def has_to_end(self, job: Job, other: Job) -> bool:
        """Whether `job` can count on the room of a running job only when that one is over."""
        if other.state != JobState.RUNNING:
            return False
        way = self.way(other)
        in_vain = not isinstance(way, str) and may_refuse(other) and self._now < way.not_before
        return in_vain or isinstance(way, str) or not self._may_ask(job, other)

    def outranks(self, job: Job, victim: Job, *, in_time: bool = False) -> bool:
        """Two new jobs tie at 0. `in_time`, the one that runs falls behind."""
        ranking = self._ranking
        if (
            job.id not in ranking.waiting
            or victim.id not in ranking.running
            or not self._may_ask(job, victim)
        ):
            return False
        if job.queue.account != victim.queue.account:
            over, victim_over = job.id in ranking.over_share, victim.id in ranking.over_share
            if over and not victim_over and self._is_busy(job.queue.account):
                return False
            if victim_over and not over and bool(job.size.gpus) == bool(victim.size.gpus):
                return True
        rank, victim_rank = ranking.waiting[job.id], ranking.running[victim.id]
        return rank < victim_rank or (in_time and rank == victim_rank == 0 and not ranking.ordinal)

    def way(self, job: Job) -> Way | str:
        if job.id not in self._ways:
            way = way_of(job, self._floor.reports.get, self._min_run_s, self._now)
            self._ways[job.id] = way if isinstance(way, str) else self._no_place_for(job, way) or way
        return self._ways[job.id]

    def orders(self, job: Job, found: Claim, overdue: bool = False, why: str = "") -> Iterator[Preempted]:
        """Tells the claim's jobs to make way, unless they are leaving already.

        One that has refused before goes first, so that the others do not leave in vain.
        """
        floor = self._floor
        victims = [floor.state.jobs[each] for each in found.behind if each not in floor.leaving]
        for victim in [*filter(may_refuse, victims)] or victims:
            way = self.way(victim)
            assert not isinstance(way, str)
            floor.leave(victim, way.image_mib)
            yield Preempted(
                victim.id,
                len(victim.attempts),
                job.id,
                why or self._why(job, victim, overdue),
                way.order if isinstance(way.order, MakeWay) else None,
                way.order if isinstance(way.order, Stop) else None,
            )

    def hindrance(self, job: Job, nodes: Sequence[str]) -> str | None:
        """Why the job that it outranks by most, on these nodes, does not make way."""
        state = self._floor.state
        members = (member for name in nodes[:SEARCHED_NODES] for member in state.nodes[name].members.values())
        outranked = [other for other in self._ranked(m.job for m in members) if self.outranks(job, other)]
        for other in sorted(outranked, key=lambda other: -self._ranking.running[other.id]):
            way = self.way(other)
            if why := way if isinstance(way, str) else way.hindrance(self._now):
                return f"job {other.id} ranks behind it but does not make way: {why}"
        return None

    @cached_property
    def _running_by_user(self) -> dict[str, list[Job]]:
        """Those with GPUs, the last in rank first."""
        by_user = defaultdict(list)
        for job in self._ranked(reversed(self._ranking.running)):
            if job.size.gpus:
                by_user[job.spec.user].append(job)
        return by_user

    def _ready(self, victim: Job, overdue: bool) -> Candidate | None:
        if self._now < victim.attempts[-1].since + self._min_run_s:
            return None  # which its way would say too, but more slowly
        way = self.way(victim)
        if isinstance(way, str) or self._now < way.not_before or not (way.pays or overdue):
            return None
        return self._candidate(victim, way)

    def _is_busy(self, account: Account) -> bool:
        """It looks no further through the running jobs than it must."""
        while account not in self._busy and (each := next(self._unseen, None)):
            if (job := self._floor.state.placed.get(each)) and job.state == JobState.RUNNING:
                self._busy.add(job.queue.account)
        return account in self._busy

    def _scene(self, job: Job, needs: Sequence[Need], suspects: Iterable[Job]) -> _Scene:
        members: dict[str, list[MemberState]] = defaultdict(list)
        for victim in suspects:
            for member in victim.attempts[-1].members:
                members[member.booking.node].append(member)
        return _Scene(members, within_reach(self._floor, needs, members, self._window(job, needs)))

    def _claim(
        self,
        job: Job,
        needs: Sequence[Need],
        scene: _Scene,
        judge: Callable[[Job], Candidate | None],
        priced: bool = True,
    ) -> Claim | None:
        if not scene.nodes:
            return None
        jobs, least = self._floor.state.jobs, self.price if priced else lambda _: (0.0, 0.0)
        suspects = Suspects(scene.members, least, lambda victim: judge(jobs[victim]))
        return claim(self._floor, job.id, needs, scene.nodes, suspects)

    def _ranked(self, jobs: Iterable[int]) -> list[Job]:
        """Those of them that run, have a rank, and are not leaving."""
        placed, ranks, leaving = self._floor.state.placed, self._ranking.running, self._floor.leaving
        running = JobState.RUNNING
        return [
            job
            for each in jobs
            if each in ranks and each not in leaving and (job := placed.get(each)) and job.state is running
        ]

    def _window(self, job: Job, needs: Sequence[Need]) -> Collection[str]:
        """The nodes to search. Where room is held for it already, it is always looked for again."""
        rooms, most = self._floor.rooms, max(SEARCHED_NODES, 4 * len(needs))
        if place := needs[0].place:
            return [place.node]
        if len(rooms) <= most:
            return rooms
        if job.id not in self._windows:
            allowed, kinds = list(rooms), set(needs)
            if any(need.storage is not None or need.shape.constraints for need in kinds):
                allowed = [name for name in allowed if any(need.allows(rooms[name].info) for need in kinds)]
            first = hash((self._now,)) % (len(allowed) or 1)
            hold = self._floor.holds.get(job.id)
            held = [member.node for member in hold.members] if hold else []
            self._windows[job.id] = dict.fromkeys(held + (allowed[first:] + allowed[:first])[:most])
        return self._windows[job.id]

    def _running(self, job: Job, needs: Sequence[Need]) -> list[Job]:
        nodes, window = self._floor.state.nodes, self._window(job, needs)
        if window is self._floor.rooms:
            return self._ranked(self._ranking.running)
        return self._ranked({member.job: None for name in window for member in nodes[name].members.values()})

    def _outranked_by(self, job: Job, needs: Sequence[Need]) -> list[Job]:
        ranking = self._ranking
        plain = job.size.gpus and job.id in ranking.waiting and not self._floor.state.guarantees
        if ranking.over_share or not plain or self._window(job, needs) is not self._floor.rooms:
            return [other for other in self._running(job, needs) if self.outranks(job, other)]
        rank = ranking.waiting[job.id]
        return self._ranked([other for other, value in ranking.running.items() if rank < value])

    def _surplus(self, job: Job) -> dict[Account, float]:
        """What other accounts run beyond their share, if the job is within its own."""
        surplus: dict[Account, float] = defaultdict(float)
        ranking, placed = self._ranking, self._floor.state.placed
        if job.id in ranking.waiting and job.id not in ranking.over_share:
            for other in (placed[each] for each in ranking.over_share if each in placed):
                alike = (
                    bool(other.size.gpus) == bool(job.size.gpus) and other.queue.account != job.queue.account
                )
                if alike and other.state == JobState.RUNNING and other.id not in self._floor.leaving:
                    surplus[other.queue.account] += other.weight
        return dict(surplus)

    def might_outrank(self, job: Job) -> bool:
        rank = self._ranking.waiting.get(job.id)
        return rank is not None and (rank < self._worst or bool(self._ranking.over_share))

    def _may_ask(self, job: Job, victim: Job) -> bool:
        """No GPU is left idle for a job that uses none, and a guarantee holds against any rank."""
        if self._teams.active and self._teams.protects(victim, job):
            return False
        return bool(job.size.gpus) or not victim.size.gpus

    def _candidate(self, victim: Job, way: Way) -> Candidate:
        return Candidate(victim.id, way.image_mib, *self.price(victim.id, way.cost_s))

    def price(self, victim: int, cost_s: float = 0.0) -> tuple[float, float]:
        """Whether it is spared, and the service that the switch wastes against the rank that it puts off.

        Before that come the jobs that are suspended under it, for they cannot go elsewhere and would all wait
        longer. Where a rank is only a place in line, the last in line are spared least, however many.
        """
        ranking, state, awaited = self._ranking, self._floor.state, self._floor.awaited
        job, spared, rank = (
            state.jobs[victim],
            victim not in ranking.over_share,
            ranking.running.get(victim, 0.0),
        )
        if ranking.ordinal:
            return spared + 1 / (2 + rank + victim / (1 + state.last_job)), 0.0
        price = job.weight * (1 + cost_s + self._min_run_s) / (1 + rank)
        if awaited:
            gpus = [uuid for member in job.attempts[-1].members for uuid in member.booking.gpus]
            price += _PRICE_OF_A_SUSPENDED_JOB * max(map(awaited.__getitem__, gpus), default=0)
        return spared, price

    def _no_place_for(self, job: Job, way: Way) -> str | None:
        booking = job.attempts[-1].members[0].booking
        if way.image_mib is None or booking.node not in self._floor.rooms:
            return None
        node = self._floor.state.nodes[booking.node]
        if way.image_mib > (free_mib := max(0, node.info.memory_mib - node.books.memory_mib)):
            needed, free = format_size(way.image_mib), format_size(free_mib)
            return f"its GPU memory would take {needed} of RAM, and {booking.node} has {free} free"
        if node.is_stacked(booking.gpus):
            return f"{limits.SUSPENDED_PER_GPU} jobs are suspended on its GPU already"
        return None

    def _why(self, job: Job, victim: Job, overdue: bool) -> str:
        ranking = self._ranking
        if overdue:
            return f"which was overdue after {format_duration(self._now - job.waiting_since)} of waiting"
        rank, victim_rank = ranking.waiting[job.id], ranking.running[victim.id]
        if rank < victim_rank:
            return f"which ranks {rank:,.1f} against its {victim_rank:,.1f}"
        return f"as {victim.spec.user} was over a fair share and {job.spec.user} was not"
