"""What the ledger says that a node should be running."""

from hostler.ledger.state import Job, MemberState, Node, State
from hostler.proto.cpus import Grant
from hostler.proto.job import Gang, Launch, Stop
from hostler.proto.messages import Order


def order(state: State, node: Node, member: MemberState, grant: Grant | None = None) -> Order:
    """The order without its environment, which is not in the ledger."""
    job = state.jobs[member.job]
    launched = member.launched_at is not None
    launch = None if launched else _launch(state, job, node, member)
    stop = job.attempts[-1].stop
    return Order(
        key=member.key, launched=launched, launch=launch, stop=stop, make_way=member.make_way, grant=grant
    )


def _launch(state: State, job: Job, node: Node, member: MemberState) -> Launch:
    spec, booking = job.spec, member.booking
    role = spec.roles[booking.role]
    return Launch(
        job=job.id,
        attempt=len(job.attempts),
        command=role.command,
        workdir=spec.workdir,
        gpus=booking.gpus,
        gpu_memory_mib=booking.gpu_memory_mib,
        cpus=booking.cpus,
        # A default that the user never chose is no ground for killing their job.
        memory_mib=booking.memory_mib if role.memory_asked else node.info.memory_mib,
        memory_asked=role.memory_asked,
        epochs=spec.epochs,
        progress=spec.progress,
        time_limit_s=spec.time_limit_s,
        stop=Stop(spec.signal, spec.grace_s),
        signal_asked=spec.signal_asked,
        gang=_gang(state, job, member),
        oversubscribes=booking.oversubscribes,
        pinned=booking.pinned,
    )


def _gang(state: State, job: Job, member: MemberState) -> Gang | None:
    members = job.attempts[-1].members
    first = members[0]
    if not first.booking.ports:
        return None
    return Gang(
        rank=member.index,
        size=len(members),
        address=state.nodes[first.booking.node].info.address if len(members) > 1 else "127.0.0.1",
        port=first.booking.ports[0],
        control_port=first.booking.ports[1],
        secret=first.key,
    )
