"""Who has held what, and for how long, from the ledger."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

from hostler.ledger.state import EVERY_USER, Job, MemberState, Span, State
from hostler.proto import views

_MOST_IDLE = 100


@dataclass
class _Sum:
    jobs: set[int] = field(default_factory=set)
    gpu_s: float = 0.0
    idle_s: float = 0.0
    core_s: float = 0.0


def usage(state: State, since: float | None, now: float) -> views.Usage:
    window = Span(since or 0.0, now)
    users: dict[str | None, _Sum] = defaultdict(_Sum)
    teams: dict[str | None, _Sum] = defaultdict(_Sum)
    idle: dict[tuple[int, str], dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for job in (job for job in state.jobs.values() if (job.finished_at or now) >= window.since):
        for member in (member for attempt in job.attempts for member in attempt.members):
            if held_s := _held_s(member, window):
                each = _share(member, now) / max(1, len(member.gpus))
                idle_s = {gpu: each * _within(spans, window, member) for gpu, spans in member.idle.items()}
                for total in (users[job.spec.user], teams[job.spec.team]):
                    total.jobs.add(job.id)
                    total.gpu_s += each * len(member.gpus) * held_s
                    total.idle_s += sum(idle_s.values())
                    total.core_s += member.booking.cpus * held_s
                for gpu, seconds in idle_s.items():
                    idle[job.id, member.booking.node][gpu] += seconds
    worst = sorted(idle.items(), key=lambda item: -sum(item[1].values()))[:_MOST_IDLE]
    return views.Usage(
        since=None if since is None else datetime.fromtimestamp(since, UTC),
        until=datetime.fromtimestamp(now, UTC),
        users=_rows(users),
        teams=_rows(teams),
        idle=[_idle(state.jobs[job], node, gpus) for (job, node), gpus in worst if any(gpus.values())],
    )


def quotas(state: State) -> views.QuotaList:
    teams, users = defaultdict[str | None, float](float), defaultdict[str, float](float)
    for job in state.placed.values():
        if job.size.gpus and not job.attempts[-1].members[0].is_suspended:
            teams[job.spec.team] += job.weight
            users[job.spec.user] += job.weight
    most = max((gpus for user, gpus in users.items() if user not in state.caps), default=0.0)
    of_teams = (
        views.Quota(team=t, gpus=n, gpus_in_use=round(teams[t], 3))
        for t, n in sorted(state.guarantees.items())
    )
    of_users = (
        views.Quota(user=user, gpus=gpus, gpus_in_use=round(most if user == EVERY_USER else users[user], 3))
        for user, gpus in sorted(state.caps.items())
    )
    return views.QuotaList([*of_teams, *of_users])


def _held_s(member: MemberState, window: Span) -> float:
    if member.launched_at is None:
        return 0.0
    until = member.frozen_at or (member.exit.at if member.exit else window.until)
    return _within([Span(member.launched_at, until)], window, member) - _within(member.away, window, member)


def _share(member: MemberState, now: float) -> float:
    """A tenant that took turns counts only for the part of its time in which it had the card."""
    held_s = _held_s(member, Span(0.0, now))
    return member.gpu_share * (min(1.0, member.ran_s / held_s) if member.ran_s is not None else 1.0)


def _within(spans: Iterable[Span], window: Span, member: MemberState) -> float:
    until = min(window.until, member.exit.at) if member.exit else window.until
    return sum(max(0.0, min(span.until, until) - max(span.since, window.since)) for span in spans)


def _rows(totals: Mapping[str | None, _Sum]) -> list[views.Use]:
    return [
        views.Use(
            name=name,
            jobs=len(total.jobs),
            gpu_hours=_hours(total.gpu_s),
            idle_gpu_hours=_hours(total.idle_s),
            core_hours=_hours(total.core_s),
        )
        for name, total in sorted(totals.items(), key=lambda item: (-item[1].gpu_s, -item[1].core_s))
    ]


def _idle(job: Job, node: str, idle_s: Mapping[int, float]) -> views.IdleGpus:
    return views.IdleGpus(
        job=job.id,
        name=job.spec.name,
        user=job.spec.user,
        state=job.state,
        node=node,
        gpus=sorted(gpu for gpu, seconds in idle_s.items() if seconds),
        idle_gpu_hours=_hours(sum(idle_s.values())),
    )


def _hours(seconds: float) -> float:
    return round(seconds / 3600, 6)
