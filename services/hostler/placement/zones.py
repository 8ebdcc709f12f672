"""Which jobs leave a zone that is lost."""

from collections.abc import Callable

from hostler.ledger.capacity import never_fits, too_few_nodes
from hostler.ledger.state import Job, State
from hostler.proto.config import Config
from hostler.proto.events import Evacuated
from hostler.proto.messages import Report


def lost_zones(state: State, silence_s: float, now: float) -> set[str]:
    """Those whose every node has been silent for so long."""
    zones: dict[str, bool] = {}
    for node in state.nodes.values():
        if zone := node.info.zone:
            silent = node.silent_since is not None and now - node.silent_since >= silence_s
            zones[zone] = zones.get(zone, True) and silent
    return {zone for zone, lost in zones.items() if lost}


def evacuations(
    state: State, config: Config, now: float, last_report: Callable[[str], Report | None] = lambda _: None
) -> list[Evacuated]:
    """Only a job that survives a requeue, and that could run elsewhere. The zone may be merely cut off."""
    if not (lost := lost_zones(state, config.placement.zone_silence, now)):
        return []
    alive = [node.info for node in state.nodes.values() if node.silent_since is None]
    storages = {info.storage for info in alive}
    only_in = {n.info.storage: n.info.zone for n in state.nodes.values() if n.info.zone in lost}

    def could_run(job: Job) -> bool:
        roles, reserve_mib = job.spec.roles, config.broker.reserve
        return bool(alive) and not any(
            never_fits(r.shape, alive, reserve_mib)
            or too_few_nodes(r.shape, 1 if r.helper else r.count, alive, reserve_mib)
            for r in roles
        )

    events = []
    for job in (*state.placed.values(), *state.returned.values()):
        if not _can_be_requeued(job, last_report):
            continue
        if attempt := job.live_attempt:
            zones = [state.nodes[m.booking.node].info.zone for m in attempt.members if state.is_silent(m)]
            afresh = any(member.storage not in storages for member in attempt.mains)
        else:
            zones, afresh = (
                [only_in.get(each or "") for each in job.queue.storages if each not in storages],
                True,
            )
        if (zone := next((zone for zone in zones if zone in lost), None)) and could_run(job):
            events.append(Evacuated(job.id, len(job.attempts), zone, afresh))
    return events


def _can_be_requeued(job: Job, last_report: Callable[[str], Report | None]) -> bool:
    """It says so, has been before, or was last seen to call `should_stop()`."""
    if job.spec.preempt != "auto":
        return job.spec.preempt == "requeue"
    first = job.attempts[-1].members[0]
    seen = report.members.get(first.key) if (report := last_report(first.booking.node)) else None
    return bool(job.queue.storages or (seen and seen.polls))
