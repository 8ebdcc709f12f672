"""Takes room back for replicas, and for jobs within a guarantee, whatever the ranks and the policy."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from hostler.ledger.state import Job, MemberState
from hostler.ledger.ways import Way
from hostler.placement.fit import Need
from hostler.placement.floor import Floor
from hostler.placement.needs import longest_stop_s
from hostler.placement.preempt import Preemptor, may_refuse
from hostler.placement.teams import Teams
from hostler.placement.victims import Candidate, Claim, Suspects, claim, within_reach
from hostler.proto.events import Preempted
from hostler.proto.job import JobState

# How far a job is spared for having each of these. One of them outweighs all that follow it.
_SLOW, _PROTECTED, _IDLES_GPUS = 4.0, 2.0, 1.0


class Reclaimer:
    """Good for one pass. No minimum run holds it back, but a job still makes way only as it can."""

    def __init__(self, floor: Floor, preemptor: Preemptor, teams: Teams, now: float) -> None:
        self._floor = floor
        self._preemptor = preemptor
        self._teams = teams
        self._now = now

    def for_replica(
        self, job: Job, needs: Sequence[Need], nodes: Sequence[str], patient: bool
    ) -> Claim | None:
        """Unless it is `patient`, only from jobs that leave within placement.give_back."""

        def spared(victim: Job, way: Way) -> float:
            slow = way.image_mib is None and longest_stop_s(victim.spec) > self._floor.give_back_s
            idles = bool(victim.size.gpus) and not job.size.gpus
            protected = self._teams.protects(victim, job)
            return (
                math.inf
                if slow and not patient
                else _SLOW * slow + _PROTECTED * protected + _IDLES_GPUS * idles
            )

        return self._claim(job, needs, nodes, spared)

    def for_guarantee(self, job: Job, needs: Sequence[Need]) -> Claim | None:
        def spared(victim: Job, _: Way) -> float:
            ours = victim.size.gpus and victim.spec.team == job.spec.team
            return math.inf if ours or self._teams.protects(victim, job) else 0.0

        return self._claim(job, needs, list(self._floor.rooms), spared)

    def orders(self, job: Job, found: Claim) -> Iterator[Preempted]:
        why = "a replica" if job.is_replica else f"within the guarantee of team {job.spec.team}"
        return self._preemptor.orders(job, found, why=f"which is {why}")

    def _claim(
        self, job: Job, needs: Sequence[Need], nodes: Sequence[str], spared: Callable[[Job, Way], float]
    ) -> Claim | None:
        floor = self._floor
        allowed = [name for name in nodes if any(need.allows(floor.rooms[name].info) for need in needs)]
        members: dict[str, list[MemberState]] = defaultdict(list)
        candidates: dict[int, Candidate] = {}
        for name in allowed:
            for member in floor.state.nodes[name].members.values():
                victim = floor.state.jobs[member.job]
                if (way := self._way(victim)) and (how_far := spared(victim, way)) < math.inf:
                    price = self._preemptor.price(victim.id, way.cost_s)[1]
                    candidates[victim.id] = Candidate(victim.id, way.image_mib, how_far, price)
                    members[name].append(member)
        reach = within_reach(floor, needs, members, allowed)
        suspects = Suspects(members, lambda each: candidates[each][2:], candidates.get)
        return claim(floor, job.id, needs, reach, suspects) if reach else None

    def _way(self, victim: Job) -> Way | None:
        if victim.state != JobState.RUNNING or victim.id in self._floor.leaving:
            return None
        way, mains = self._preemptor.way(victim), victim.attempts[-1].mains
        if isinstance(way, str) or any(member.launched_at is None or member.make_way for member in mains):
            return None
        return None if may_refuse(victim) and self._now < way.retry_at else way
