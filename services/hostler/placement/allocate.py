"""One scheduling pass: go down the queue, and start what fits."""

import heapq
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from hostler.ledger.capacity import never_fits
from hostler.ledger.state import Job, Queue, State
from hostler.placement.fit import Fit, Miss, Peak, Room, fit
from hostler.placement.reasons import no_room
from hostler.proto.events import Started
from hostler.proto.job import Member
from hostler.proto.messages import Offers, Ranking, Report, Waits

# No more than the ranker sends of one queue, so that a pass never runs off the end of a ranking.
MOST_STARTS = 128
_MOST_REASONS = 100


class Plan(NamedTuple):
    starts: list[Started]
    waits: Waits


class _Wait(NamedTuple):
    """`in_line` is false for a job that only an absent node or a faulty GPU could hold."""

    reason: str
    in_line: bool


def allocate(
    state: State,
    reports: Mapping[str, Report],
    ranking: Ranking | None,
    offers: Offers | None,
    reserve_mib: int,
) -> Plan:
    """`reports` are those of the nodes that were heard from just now."""
    if not state.waiting:
        return Plan([], Waits({}))
    rooms, unavailable = _survey(state, reports, offers, reserve_mib)
    starts: list[Started] = []
    reasons: dict[int, str] = {}
    full: set[Queue] = set()
    peak = Peak.of(rooms.values())
    strict = ranking is not None and ranking.strict
    for job in _in_order(state, ranking, full):
        hopeless = any(peak.rules_out(role.shape) for role in job.spec.roles)
        placed = None if hopeless else _place(job, rooms)
        if placed:
            for member in placed:
                rooms[member.node].books.add(job.id, member)
            starts.append(Started(job.id, len(job.attempts) + 1, placed))
            if len(starts) == MOST_STARTS:
                break
            peak = Peak.of(rooms.values())
            continue
        full.add(job.queue)
        if strict or len(reasons) < _MOST_REASONS:
            wait = _explain(state, job, rooms, unavailable, reserve_mib)
            blocks = strict and wait.in_line
            if blocks or len(reasons) < _MOST_REASONS:
                reasons[job.id] = wait.reason
            if ranking and blocks:
                behind = f"waiting behind job {job.id} ({ranking.policy}), which is {wait.reason}"
                return Plan(starts, Waits(reasons, behind, job.id))
    too_many = f"waiting for room, behind at least {_MOST_REASONS} jobs that are waiting too"
    return Plan(starts, Waits(reasons, too_many if len(full) > _MOST_REASONS else None))


def _survey(
    state: State, reports: Mapping[str, Report], offers: Offers | None, reserve_mib: int
) -> tuple[dict[str, Room], dict[str, str]]:
    rooms, unavailable = {}, {}
    for name, node in sorted(state.nodes.items()):
        report = reports.get(name)
        if report is None or node.silent_since is not None:
            unavailable[name] = "its agent is not reporting"
        elif report.problem:
            unavailable[name] = report.problem
        else:
            healthy = [
                gpu for gpu in node.info.gpus if not ((use := report.gpus.get(gpu.uuid)) and use.fault)
            ]
            offered = None if offers is None else offers.capacity_mib.get(name, {})
            rooms[name] = Room(node.info, node.books.copy(), healthy, offered, reserve_mib)
    return rooms, unavailable


def _in_order(state: State, ranking: Ranking | None, full: Container[Queue]) -> Iterator[Job]:
    """Ranked jobs, then the rest as they arrived. A queue is left as soon as the caller finds it full."""
    ranked = ranking.waiting if ranking else {}
    for job_id in ranked:
        job = state.jobs.get(job_id)
        if job and job_id in state.waiting.get(queue := job.queue, ()) and queue not in full:
            yield job

    def unranked(queue: Queue) -> Iterator[Job]:
        for job in state.waiting[queue].values():
            if queue in full:
                return
            if job.id not in ranked:
                yield job

    yield from heapq.merge(*map(unranked, state.waiting), key=lambda job: job.id)


def _place(job: Job, rooms: Mapping[str, Room]) -> tuple[Member, ...] | None:
    members: dict[str, Member] = {}
    for index, role in enumerate(job.spec.roles):
        tried = (fit(role.shape, room) for name, room in rooms.items() if name not in members)
        best = heapq.nsmallest(role.count, (f for f in tried if isinstance(f, Fit)), key=lambda f: f.cost)
        if len(best) < role.count:
            return None
        members |= {chosen.member.node: replace(chosen.member, role=index) for chosen in best}
    return tuple(members.values())


def _explain(
    state: State, job: Job, rooms: Mapping[str, Room], unavailable: Mapping[str, str], reserve_mib: int
) -> _Wait:
    if not state.nodes:
        return _Wait("waiting for a node: 0 have joined the cluster", in_line=False)
    shape = job.spec.roles[0].shape
    able = [name for name, node in state.nodes.items() if not never_fits(shape, [node.info], reserve_mib)]
    if not able and (refusal := never_fits(shape, (n.info for n in state.nodes.values()), reserve_mib)):
        return _Wait(f"waiting for a larger node: {refusal.detail}", in_line=False)
    tried = (fit(shape, rooms[name]) for name in sorted(able) if name in rooms)
    misses = [miss for miss in tried if isinstance(miss, Miss)]
    absent = {name: unavailable[name] for name in able if name in unavailable}
    healthy = (replace(miss.room.info, gpus=tuple(miss.room.gpus)) for miss in misses)
    in_line = any(not never_fits(shape, [info], reserve_mib) for info in healthy)
    return _Wait(no_room(shape, misses, absent), in_line)
