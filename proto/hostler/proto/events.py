"""The ledger's records. This is the stored format: see docs/architecture.md before changing it."""

from msgspec import Struct

from hostler.proto.job import Exit, JobSpec, Member, Progress, Stop
from hostler.proto.node import NodeInfo

FORMAT = 1


class _Event(Struct, frozen=True, tag=True):
    pass


class Submitted(_Event, frozen=True):
    """`digest` identifies the request that `key`, an idempotency key, was first used for."""

    spec: JobSpec
    key: str | None = None
    digest: str | None = None


class CancelRequested(_Event, frozen=True):
    job: int
    by: str
    stop: Stop


class Takeover(_Event, frozen=True):
    """A placement process leads from here on. Decisions of older epochs are ignored."""

    epoch: int


class NodeJoined(_Event, frozen=True):
    """A node is new, has changed, or is back from silence."""

    node: NodeInfo


class NodeFellSilent(_Event, frozen=True):
    node: str


class Started(_Event, frozen=True):
    job: int
    attempt: int
    members: tuple[Member, ...]


class Launched(_Event, frozen=True):
    """The agent has started the member, so it must never be told to again."""

    job: int
    attempt: int
    member: int
    at: float
    cores: tuple[int, ...]


class Progressed(_Event, frozen=True):
    job: int
    attempt: int
    progress: Progress


class Exited(_Event, frozen=True):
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
