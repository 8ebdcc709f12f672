"""All that is lastingly true of the cluster. Only `apply` changes it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from hostler.proto.job import Exit, JobSpec, JobState, Member, Progress, Shape, Stop
from hostler.proto.node import Gpu, NodeInfo


class Queue(NamedTuple):
    """Waiting jobs of one team that need the same: if the first does not fit, none does."""

    team: str | None
    members: tuple[Shape, ...]


@dataclass(slots=True)
class Books:
    """What is booked on one node. Placement tries its plans on a copy."""

    members: int = 0
    cpus: int = 0
    memory_mib: int = 0
    owners: dict[str, int] = field(default_factory=dict)  # GPU: job
    tenants: dict[str, dict[int, int]] = field(default_factory=dict)  # GPU: job: MiB

    def copy(self) -> "Books":
        tenants = {uuid: dict(jobs) for uuid, jobs in self.tenants.items()}
        return Books(self.members, self.cpus, self.memory_mib, dict(self.owners), tenants)

    def is_free(self, uuid: str) -> bool:
        return uuid not in self.owners and uuid not in self.tenants

    def lent_mib(self, uuid: str) -> int:
        return sum(self.tenants.get(uuid, {}).values())

    def fits(self, node: NodeInfo, member: Member) -> bool:
        memory_mib = {gpu.uuid: gpu.memory_mib for gpu in node.gpus}
        if len(memory_mib.keys() & member.gpus) != len(member.gpus):
            return False
        if member.gpu_memory_mib:
            gpus_fit = all(
                uuid not in self.owners and self.lent_mib(uuid) + member.gpu_memory_mib <= memory_mib[uuid]
                for uuid in member.gpus
            )
        else:
            gpus_fit = all(self.is_free(uuid) for uuid in member.gpus)
        return (
            gpus_fit
            and self.cpus + member.cpus <= node.cpus
            and self.memory_mib + member.memory_mib <= node.memory_mib
        )

    def add(self, job: int, member: Member) -> None:
        self.members += 1
        self.cpus += member.cpus
        self.memory_mib += member.memory_mib
        for uuid in member.gpus:
            if member.gpu_memory_mib:
                self.tenants.setdefault(uuid, {})[job] = member.gpu_memory_mib
            else:
                self.owners[uuid] = job

    def remove(self, job: int, member: Member) -> None:
        self.members -= 1
        self.cpus -= member.cpus
        self.memory_mib -= member.memory_mib
        for uuid in member.gpus:
            if member.gpu_memory_mib:
                del self.tenants[uuid][job]
                if not self.tenants[uuid]:
                    del self.tenants[uuid]
            else:
                del self.owners[uuid]


@dataclass(slots=True)
class MemberState:
    """`key` names the member to its agent. It is unique even if a restored ledger repeats a job id."""

    key: str
    job: int
    index: int
    booking: Member
    gpus: tuple[Gpu, ...]
    launched_at: float | None = None
    cores: tuple[int, ...] = ()
    exit: Exit | None = None

    @property
    def gpu_share(self) -> float:
        share_mib = self.booking.gpu_memory_mib
        return share_mib / self.gpus[0].memory_mib if share_mib else len(self.gpus)

    def run_s(self, now: float) -> float:
        if self.launched_at is None:
            return 0.0
        return max(0.0, (self.exit.at if self.exit else now) - self.launched_at)


@dataclass(slots=True)
class Attempt:
    """`outcome` is the first failure among the members or, if there was none, the last exit."""

    number: int
    started_at: float
    members: list[MemberState]
    stop: Stop | None = None
    progress: Progress | None = None
    progress_at: float = 0.0
    outcome: Exit | None = None
    finished_at: float | None = None


class Line(NamedTuple):
    at: float
    kind: str
    message: str


@dataclass(slots=True)
class Job:
    id: int
    spec: JobSpec
    submitted_at: float
    state: JobState = JobState.PENDING
    attempts: list[Attempt] = field(default_factory=list)
    retries_used: int = 0
    cancelled_by: str | None = None
    finished_at: float | None = None
    story: list[Line] = field(default_factory=list)

    @property
    def queue(self) -> Queue:
        return Queue(self.spec.team, tuple(role.shape for role in self.spec.roles for _ in range(role.count)))

    @property
    def live_attempt(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts and self.attempts[-1].finished_at is None else None

    def attained_gpu_s(self, now: float) -> float:
        """Over all attempts. A tenant counts for its share of the card's memory."""
        return sum(m.gpu_share * m.run_s(now) for attempt in self.attempts for m in attempt.members)

    def run_s(self, now: float) -> float:
        return sum(max(m.run_s(now) for m in attempt.members) for attempt in self.attempts)


@dataclass(slots=True)
class Node:
    """`members` are those whose exit is not confirmed. `changed_seq` is when its orders last changed."""

    info: NodeInfo
    silent_since: float | None = None
    books: Books = field(default_factory=Books)
    members: dict[str, MemberState] = field(default_factory=dict)
    changed_seq: int = 0


@dataclass(slots=True)
class State:
    ledger: str = ""
    seq: int = 0
    now: float = 0.0
    epoch: int = 0
    last_job: int = 0
    jobs: dict[int, Job] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)
    keys: dict[tuple[str, str], tuple[int, str | None]] = field(
        default_factory=dict
    )  # user, key: job, digest
    waiting: dict[Queue, dict[int, Job]] = field(default_factory=dict)
    placed: dict[int, Job] = field(default_factory=dict)
    requeued_seq: int = 0

    @property
    def pending(self) -> int:
        return sum(len(jobs) for jobs in self.waiting.values())

    def may_join(self, info: NodeInfo) -> bool:
        """Another agent can take a node's name only when that node is silent, and may be running nothing."""
        node = self.nodes.get(info.name)
        if node is None or node.info.agent_id == info.agent_id:
            return True
        return node.silent_since is not None and not node.members
