"""The ledger's records. This is the stored format: see docs/architecture.md before changing it."""

from msgspec import Struct

from hostler.proto.job import Answer, Exit, JobSpec, MakeWay, Member, Progress, Stop
from hostler.proto.node import NodeInfo

FORMAT = 1


class Submitted(Struct, frozen=True, tag="submitted"):
    """`digest` identifies the request that `key`, an idempotency key, was first used for.

    `by` is the caller, whose key it is. Without it, that is the job's user.
    """

    spec: JobSpec
    key: str | None = None
    digest: str | None = None
    by: str | None = None


class CancelRequested(Struct, frozen=True, tag="cancel_requested"):
    """With `force`, members on silent nodes are given up as lost."""

    job: int
    by: str
    stop: Stop
    force: bool = False


class Takeover(Struct, frozen=True, tag="takeover"):
    """A placement process leads from here on. Decisions of older epochs are ignored."""

    epoch: int


class NodeJoined(Struct, frozen=True, tag="node_joined"):
    """A node is new, has changed, or is back from silence."""

    node: NodeInfo


class NodeFellSilent(Struct, frozen=True, tag="node_fell_silent"):
    node: str


class Started(Struct, frozen=True, tag="started"):
    """For `turn_s`, a job that was overdue is not preempted."""

    job: int
    attempt: int
    members: tuple[Member, ...]
    turn_s: float | None = None


class Held(Struct, frozen=True, tag="held"):
    """Room is kept for a waiting job, to be its own once the jobs `behind` which it waits have left."""

    job: int
    members: tuple[Member, ...]
    behind: tuple[int, ...]
    overdue: bool = False


class Released(Struct, frozen=True, tag="released"):
    """The room that was held for the job no longer is."""

    job: int


class Preempted(Struct, frozen=True, tag="preempted"):
    """A running job is told to leave the room that is held for another, by one of the two orders."""

    job: int
    attempt: int
    in_favour_of: int
    why: str
    make_way: MakeWay | None = None
    stop: Stop | None = None


class Answered(Struct, frozen=True, tag="answered"):
    job: int
    attempt: int
    answer: Answer
    cores: tuple[int, ...] = ()


class Resumed(Struct, frozen=True, tag="resumed"):
    """A suspended job has its GPUs and its cores booked again.

    Of a `tenancy`, only its cores and whether it oversubscribes count, as its card may have filled meanwhile.
    """

    job: int
    attempt: int
    turn_s: float | None = None
    tenancy: Member | None = None


class Launched(Struct, frozen=True, tag="launched"):
    """The agent has started the member, so it must never be told to again."""

    job: int
    attempt: int
    member: int
    at: float
    cores: tuple[int, ...]


class Progressed(Struct, frozen=True, tag="progressed"):
    """`run_s` is how long a tenant has run, if it has been parked for some of the time."""

    job: int
    attempt: int
    progress: Progress | None
    run_s: float | None = None


class Exited(Struct, frozen=True, tag="exited"):
    """The agent has confirmed that nothing of the member is alive."""

    job: int
    attempt: int
    member: int
    exit: Exit


Request = Submitted | CancelRequested
Fact = NodeJoined | NodeFellSilent | Launched | Progressed | Answered | Exited
Booking = Started | Resumed | Held | Released | Preempted
Decision = Takeover | Fact | Booking
Event = Request | Decision


class Record(Struct, frozen=True, kw_only=True):
    """One message of the stream. `id` is random, and `epoch` is set by placement."""

    format: int = FORMAT
    id: str
    at: float
    epoch: int = 0
    events: tuple[Event, ...]
