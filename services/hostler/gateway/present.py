"""Builds the API's answers from the gateway's picture of the cluster."""

import time
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cached_property

from hostler.gateway import tenants
from hostler.gateway.cluster import Cluster
from hostler.ledger import ways
from hostler.ledger.state import Attempt, Job, MemberState, Node, Queue
from hostler.proto import views
from hostler.proto.job import JobState
from hostler.proto.messages import GpuUse
from hostler.proto.units import format_duration


class Presenter:
    """Good for one answer: it reads the clock once. `cpus` is what the allocator says, by member key."""

    def __init__(self, cluster: Cluster, cpus: Mapping[str, views.MemberCpu] | None = None) -> None:
        self._cpus = cpus or {}
        self._cluster = cluster
        self._state = cluster.state
        self._now = time.time()

    def job(
        self,
        job: Job,
        last_lines: list[str] | None = None,
        rank_reason: str | None = None,
        advice: str | None = None,
    ) -> views.Job:
        spec, role = job.spec, job.spec.roles[0]
        outcome = job.attempts[-1].outcome if job.attempts and job.state.finished else None
        unrecorded_s = self._unrecorded_s(job)
        return views.Job(
            id=job.id,
            name=spec.name,
            user=spec.user,
            team=spec.team,
            state=job.state,
            reason=self._reason(job),
            exit_code=outcome.code if outcome else None,
            progress=self._progress(job),
            rank=self._rank(job),
            attained_gpu_s=round(job.attained_gpu_s(self._now) + job.weight * unrecorded_s, 3),
            run_s=round(job.run_s(self._now) + unrecorded_s, 3),
            preemptions=job.preemptions,
            preemptible=self._preemptible(job),
            command=role.command if isinstance(role.command, str) else list(role.command),
            workdir=spec.workdir,
            nodes=len(job.queue.members),
            gpus=role.shape.gpus,
            gpu_model=role.shape.gpu_model,
            gpu_memory_mib=role.shape.gpu_memory_mib or None,
            cpus=role.shape.cpus or "auto",
            memory_mib=role.shape.memory_mib if role.memory_asked else None,
            time_limit_s=spec.time_limit_s,
            retries=spec.retries,
            preempt=spec.preempt,
            submitted_at=_time(job.submitted_at),
            started_at=_time(job.attempts[0].started_at) if job.attempts else None,
            finished_at=None if job.finished_at is None else _time(job.finished_at),
            attempts=[self._attempt(job, attempt) for attempt in job.attempts],
            last_lines=last_lines,
            rank_reason=rank_reason,
            gpu_memory_advice=advice,
        )

    def events(self, job: Job) -> views.JobEvents:
        return views.JobEvents([views.JobEvent(_time(at), kind, message) for at, kind, message in job.story])

    def node(self, node: Node) -> views.Node:
        info, books = node.info, node.books
        report = self._cluster.reports.get(info.name)
        state, reason = self._cluster.condition(node)
        gpus = []
        for gpu in info.gpus:
            use = report.gpus.get(gpu.uuid, GpuUse()) if report else GpuUse()
            owner, sharing = books.owners.get(gpu.uuid), books.tenants.get(gpu.uuid, ())
            seated = [self._tenant(m) for m in node.members.values() if m.job in sharing] if sharing else []
            plan = self._cluster.plans.of(gpu.uuid) if sharing else None
            gpus.append(
                views.NodeGpu(
                    index=gpu.index,
                    uuid=gpu.uuid,
                    model=gpu.label,
                    emulated=gpu.emulated,
                    numa=gpu.numa,
                    nvlinks=list(gpu.nvlinks),
                    memory_mib=gpu.memory_mib,
                    memory_booked_mib=books.booked_mib(gpu),
                    memory_used_mib=use.used_mib,
                    utilisation_percent=use.percent,
                    shared=bool(sharing),
                    jobs=[owner] if owner else sorted(sharing),
                    suspended=sorted(
                        m.job for m in node.members.values() if m.is_suspended and gpu in m.gpus
                    ),
                    fault=use.fault,
                    no_suspend=use.no_suspend,
                    no_oversubscribe=use.no_swap if report else None,
                    tenants=[each for each in seated if each],
                    turn_s=round(plan.turn_s, 1) if plan and plan.most_wait_s else None,
                    most_wait_s=round(plan.most_wait_s) if plan and plan.most_wait_s else None,
                )
            )
        return views.Node(
            name=info.name,
            state=state,
            reason=reason,
            cpus=info.cpus,
            cpus_booked=books.cpus,
            cpu_percent=report.cpu_percent if report else None,
            memory_mib=info.memory_mib,
            memory_booked_mib=books.memory_mib,
            memory_used_mib=report.memory_used_mib if report else None,
            gpus=gpus,
            jobs=sorted(member.job for member in node.members.values()),
            containment=info.containment,
            driver=info.driver,
            address=info.address,
            storage=info.storage,
            notes=list(report.notes) if report else [],
        )

    def _reason(self, job: Job) -> str:
        if job.state.finished:
            return job.story[-1].message
        attempt = job.live_attempt
        if attempt is None:
            retry = f" (retry {job.retries_used} of {job.spec.retries})" if job.retries_used else ""
            if job.attempts and (last := job.attempts[-1]).outcome and last.outcome.cause == "preempted":
                return f"made way for job {last.in_favour_of}; {self._wait_reason(job)}"
            return self._wait_reason(job) + retry
        nodes = [self._state.nodes[member.booking.node] for member in attempt.members if not member.exit]
        where = ", ".join(node.info.name for node in nodes)
        for node in nodes:
            if node.silent_since is not None:
                hint = "; a forced cancel gives it up" if job.cancelled_by else ""
                return f"last seen on {node.info.name}, but {self._cluster.condition(node)[1]}{hint}"
        if job.state == JobState.SUSPENDED:
            return f"made way for job {attempt.in_favour_of}; {self._wait_reason(job)}"
        if job.state == JobState.STOPPING:
            return _stopping(job, attempt, where)
        if (order := attempt.members[0].make_way) and order.resume:
            report = self._cluster.reports.get(where)
            seen = report.members.get(attempt.members[0].key) if report else None
            blocked = seen and seen.answer and seen.answer.state == "blocked" and f": {seen.answer.reason}"
            return f"resuming on {where}{blocked or ''}"
        launched = all(member.launched_at is not None for member in attempt.members)
        tenant = self._tenant(attempt.members[0])
        waits = f"; {tenant.reason}" if tenant and tenant.place != "running" else ""
        return f"{'running' if launched else 'starting'} on {where}{waits}"

    def _unrecorded_s(self, job: Job) -> float:
        """The ledger has the run time of a tenant that takes turns only coarsely."""
        member = attempt.members[0] if (attempt := job.live_attempt) else None
        report = (
            self._cluster.reports.get(member.booking.node) if member and member.ran_s is not None else None
        )
        seen = report.members.get(member.key) if member and report else None
        return max(0.0, seen.run_s - (member.ran_s or 0.0)) if member and seen and seen.run_s else 0.0

    def _tenant(self, member: MemberState) -> views.Tenant | None:
        return tenants.tenant(member, self._cluster.reports.get(member.booking.node), self._cluster.plans)

    def _preemptible(self, job: Job) -> str | None:
        ranking = self._cluster.ranking.current
        if job.state != JobState.RUNNING:
            return None
        if ranking is None or ranking.strict:
            return f"no: {ranking.policy} preempts no job" if ranking else "no: the ranker is not running"
        way = ways.way_of(job, self._cluster.reports.get, self._cluster.min_run_s, self._now)
        return ways.describe(way, self._now)

    def _wait_reason(self, job: Job) -> str:
        waits = self._cluster.waits.current
        if waits is None:
            return "waiting for placement, which is not running"
        if reason := waits.own.get(job.id) or waits.reasons.get(job.id):
            return reason
        if job.state == JobState.SUSPENDED:
            return "waiting for its room"
        others = f"just queued, among {self._state.pending:,} waiting"
        return self._queue_reasons.get(job.queue) or waits.others or others

    @cached_property
    def _queue_reasons(self) -> dict[Queue, str]:
        waits, jobs = self._cluster.waits.current, self._state.jobs
        if waits is None:
            return {}
        return {
            jobs[first].queue: f"{reason}; job {first} is first in line"
            for first, reason in waits.reasons.items()
            if first in jobs and first != waits.blocker
        }

    def _progress(self, job: Job) -> views.JobProgress | None:
        earlier = (attempt.progress for attempt in reversed(job.attempts[:-1]) if attempt.progress)
        progress = self._cluster.reports.progress(job) or next(earlier, None)
        if progress is None:
            return None
        fraction = 1.0 if job.state == JobState.SUCCEEDED else progress.fraction
        return views.JobProgress(fraction, progress.epoch, progress.epochs, progress.unit)

    def _rank(self, job: Job) -> float | None:
        ranking = self._cluster.ranking.current
        if ranking is None or job.state.finished:
            return None
        return ranking.running.get(job.id, ranking.waiting.get(job.id))

    def _attempt(self, job: Job, attempt: Attempt) -> views.Attempt:
        outcome = attempt.outcome if attempt.finished_at is not None else None
        return views.Attempt(
            number=attempt.number,
            members=[self._member(job, member) for member in attempt.members],
            started_at=_time(attempt.started_at),
            finished_at=None if attempt.finished_at is None else _time(attempt.finished_at),
            exit_code=outcome.code if outcome else None,
            reason=outcome.reason if outcome else None,
        )

    def _member(self, job: Job, member: MemberState) -> views.Member:
        booking = member.booking
        report = None if member.exit else self._cluster.reports.get(booking.node)
        seen = report.members.get(member.key) if report else None
        return views.Member(
            role=job.spec.roles[booking.role].name,
            node=booking.node,
            gpus=[
                views.BookedGpu(uuid=gpu.uuid, index=gpu.index, model=gpu.label, emulated=gpu.emulated)
                for gpu in member.gpus
            ],
            gpu_memory_mib=booking.gpu_memory_mib or None,
            cpus=booking.cpus,
            cores=list(seen.cores if seen and seen.cores else member.cores),
            memory_mib=booking.memory_mib,
            cpu=self._cpus.get(member.key),
            tenant=self._tenant(member),
        )


def _stopping(job: Job, attempt: Attempt, where: str) -> str:
    stop, order = attempt.stop, attempt.members[0].make_way
    if stop:
        told = f"sent {stop.signal}" if stop.signal else "told by should_stop()"
        what = f"{told} on {where}, with {format_duration(stop.grace_s)} to exit"
    else:
        what = (
            f"{'being suspended' if order and order.how == 'suspend' else 'told by should_stop()'} on {where}"
        )
    makes_way = job.cancelled_by is None and (stop is None or stop.requeue)
    return f"making way for job {attempt.in_favour_of}: {what}" if makes_way else what


def _time(at: float) -> datetime:
    return datetime.fromtimestamp(at, UTC)
