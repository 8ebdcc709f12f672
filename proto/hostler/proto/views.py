"""What the HTTP API answers, and the Python client returns. Public: fields are only ever added."""

from datetime import datetime

from msgspec import Struct

from hostler.proto.job import JobState

NEXT_CURSOR_HEADER = "Hostler-Next-Cursor"


class Problem(Struct, frozen=True, kw_only=True):
    """An error, as in RFC 9457. `field` is the part of the request that is at fault."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    field: str | None = None


class JobProgress(Struct, frozen=True):
    """`epoch` is the newest that the job printed, and `fraction` counts those before it as done."""

    fraction: float
    epoch: int
    epochs: int


class BookedGpu(Struct, frozen=True, kw_only=True):
    uuid: str
    index: int
    model: str
    emulated: bool


class Member(Struct, frozen=True, kw_only=True):
    """What an attempt holds on one node."""

    role: str
    node: str
    gpus: list[BookedGpu]
    gpu_memory_mib: int | None
    cpus: int
    cores: list[int]
    memory_mib: int


class Attempt(Struct, frozen=True, kw_only=True):
    number: int
    members: list[Member]
    started_at: datetime
    finished_at: datetime | None
    exit_code: int | None
    reason: str | None


class Job(Struct, frozen=True, kw_only=True):
    """`cpus` is "auto" or a number. `last_lines` is set when one finished job is asked for."""

    id: int
    name: str
    user: str
    team: str | None
    state: JobState
    reason: str
    exit_code: int | None
    progress: JobProgress | None
    rank: float | None
    attained_gpu_s: float
    command: str | list[str]
    workdir: str | None
    gpus: int
    gpu_model: str | None
    gpu_memory_mib: int | None
    cpus: int | str
    memory_mib: int | None
    time_limit_s: float | None
    retries: int
    submitted_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    attempts: list[Attempt]
    last_lines: list[str] | None = None


class JobPage(Struct, frozen=True):
    """Newest first. Pass `next` as the cursor to get the page after this one."""

    jobs: list[Job]
    next: str | None


class JobEvent(Struct, frozen=True):
    at: datetime
    kind: str
    message: str


class JobEvents(Struct, frozen=True):
    events: list[JobEvent]


class NodeGpu(Struct, frozen=True, kw_only=True):
    """What is booked comes from the ledger. What is used is measured, and null when it is not known."""

    index: int
    uuid: str
    model: str
    emulated: bool
    numa: int | None
    nvlinks: list[int]
    memory_mib: int
    memory_booked_mib: int
    memory_used_mib: int | None
    utilisation_percent: int | None
    shared: bool
    jobs: list[int]
    fault: str | None


class Node(Struct, frozen=True, kw_only=True):
    """`state` is "ready", "unavailable" or "silent", and `reason` says why it is not ready."""

    name: str
    state: str
    reason: str | None
    cpus: int
    cpus_booked: int
    cpu_percent: float | None
    memory_mib: int
    memory_booked_mib: int
    memory_used_mib: int | None
    gpus: list[NodeGpu]
    jobs: list[int]
    containment: str
    driver: str | None
    notes: list[str]


class NodeList(Struct, frozen=True):
    nodes: list[Node]


class Health(Struct, frozen=True):
    status: str
