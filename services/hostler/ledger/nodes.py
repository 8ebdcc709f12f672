"""How a node joins and falls silent, and what an admin may do about one. Most of it is part of `apply`."""

from hostler.ledger import remedies
from hostler.ledger.state import Node, State
from hostler.proto import events as e
from hostler.proto.job import Exit
from hostler.proto.messages import Report
from hostler.proto.node import NodeInfo
from hostler.proto.problems import Refusal
from hostler.proto.text import listed, quoted


def join(state: State, info: NodeInfo) -> None:
    if state.may_join(info):
        node = state.nodes.setdefault(info.name, Node(info))
        node.info, node.silent_since, node.dead_by, node.changed_seq = info, None, None, state.seq
        remedies.recount(state, node)


def fall_silent(state: State, name: str) -> None:
    if (node := state.nodes.get(name)) and node.silent_since is None:
        node.silent_since = state.now
        remedies.recount(state, node)


def problem_of(state: State, report: Report) -> str | None:
    """Why a node that reports can take no job."""
    too_old = "its agent is too old to run jobs as their users; upgrade it"
    return report.problem or (too_old if state.last_token and not report.accounts else None)


def why_not(state: State, name: str, action: e.NodeAction) -> Refusal | None:
    if (node := state.nodes.get(name)) is None:
        if name in state.removed and action in ("resume", "remove"):
            return None
        return Refusal(f"there is no node {quoted(name)}", "name", 404)
    if action == "dead" and node.silent_since is None:
        return Refusal(f"{name} is not silent, so it is not dead; drain it instead", "name", 409)
    if action != "remove":
        return None
    # Also a gang whose member there has ended, as the others' orders still name the node.
    here = [
        j.id for j in state.placed.values() if any(m.booking.node == name for m in j.attempts[-1].members)
    ]
    if here:
        how = "drain it and wait" if node.silent_since is None or node.dead_by else "declare it dead first"
        return Refusal(f"{name} still has {listed('job', here)}; {how}", "name", 409)
    if node.silent_since is None and not node.drained:
        return Refusal(f"{name} is taking jobs; drain it first", "name", 409)
    return None


def set_node(state: State, event: e.NodeSet) -> Refusal | None:
    if refusal := why_not(state, event.node, event.action):
        return refusal
    if (node := state.nodes.get(event.node)) is None:
        if event.action == "resume":
            del state.removed[event.node]
        return None
    why = f"drained by {event.by}" + f": {event.why}" * bool(event.why)
    if event.action == "dead":
        node.dead_by = event.by
        _lose_its_jobs(state, node, event.by)
    elif event.action == "remove":
        _lose_its_jobs(state, node, event.by)
        del state.nodes[event.node]
        state.removed[event.node] = event.by
    elif event.gpu and event.action == "drain":
        node.fenced[event.gpu] = why
    elif event.gpu:
        node.fenced.pop(event.gpu, None)
    else:
        node.drained = why if event.action == "drain" else None
        remedies.stir_services(state, node)
    return None


def _lose_its_jobs(state: State, node: Node, by: str) -> None:
    """Its jobs are lost, and so are the checkpoints that no other node has."""
    name = node.info.name
    kept = {other.info.storage for other in state.nodes.values() if other is not node and not other.dead_by}
    afresh = node.info.storage not in kept
    lost = Exit("lost", None, f"lost: {by} declared {name} dead", state.now)
    for job in [state.jobs[each] for each in dict.fromkeys(member.job for member in node.members.values())]:
        here = [member for member in job.attempts[-1].members if member.key in node.members]
        requeued = "requeue" in (job.spec.preempt, job.spec.on_node_loss) or job.queue.storages
        event = e.Evacuated(job.id, len(job.attempts), "", afresh, name)
        remedies.lose(state, job, here, lost, event if requeued else None)
    for job in state.placed.values() if afresh else ():
        # A gang whose member there has made way, while the others are still saving.
        attempt = job.attempts[-1]
        if any(m.booking.node == name and m.exit and m.exit.cause == "preempted" for m in attempt.mains):
            attempt.evacuated = e.Evacuated(job.id, attempt.number, "", True, name)
    for job in [job for job in state.returned.values() if afresh and node.info.storage in job.queue.storages]:
        remedies.start_afresh(state, job, e.Evacuated(job.id, len(job.attempts), "", True, name))
