"""The ledger's records. This is the stored format: see docs/architecture.md before changing it."""

from msgspec import Struct

from hostler.proto.job import Exit, JobSpec, Member, Progress, Stop
from hostler.proto.node import NodeInfo

FORMAT = 1


class Submitted(Struct, frozen=True, tag="submitted"):
    """`digest` identifies the request that `key`, an idempotency key, was first used for."""

    spec: JobSpec
    key: str | None = None
    digest: str | None = None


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
    job: int
    attempt: int
    members: tuple[Member, ...]


class Launched(Struct, frozen=True, tag="launched"):
    """The agent has started the member, so it must never be told to again."""

    job: int
    attempt: int
    member: int
    at: float
    cores: tuple[int, ...]


class Progressed(Struct, frozen=True, tag="progressed"):
    job: int
    attempt: int
    progress: Progress


class Exited(Struct, frozen=True, tag="exited"):
    """The agent has confirmed that nothing of the member is alive."""

    job: int
    attempt: int
    member: int
    exit: Exit


Request = Submitted | CancelRequested
Decision = Takeover | NodeJoined | NodeFellSilent | Started | Launched | Progressed | Exited
Event = Request | Decision


class Record(Struct, frozen=True, kw_only=True):
    """One message of the stream. `id` is random, and `epoch` is set by placement."""

    format: int = FORMAT
    id: str
    at: float
    epoch: int = 0
    events: tuple[Event, ...]
