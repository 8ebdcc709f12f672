"""A job as admission stores it, and what is said about its attempts.

These types are part of the stored format: add fields only with defaults, and rename none.
"""

from enum import StrEnum
from typing import Literal

from msgspec import Struct

from hostler.proto.request import Preempt


class JobState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    SUSPENDED = "suspended"
    STOPPING = "stopping"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def finished(self) -> bool:
        return self in (JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED)


class Shape(Struct, frozen=True, kw_only=True):
    """What one member needs of one node. `cpus` is None for "auto"."""

    gpus: int = 0
    gpu_model: str | None = None
    gpu_memory_mib: int = 0
    cpus: int | None
    memory_mib: int

    @property
    def least_cpus(self) -> int:
        return self.cpus or 1


class Role(Struct, frozen=True, kw_only=True):
    """`count` members that run one command, each on a node of its own."""

    name: str = "main"
    count: int = 1
    shape: Shape
    command: str | tuple[str, ...]
    memory_asked: bool = False


class JobSpec(Struct, frozen=True, kw_only=True):
    name: str
    user: str
    team: str | None = None
    kind: Literal["batch", "service"] = "batch"
    group: int | None = None
    roles: tuple[Role, ...]
    workdir: str | None = None
    env_ref: str | None = None
    epochs: int | None = None
    preempt: Preempt = "auto"
    signal: str = "SIGTERM"
    grace_s: float
    time_limit_s: float | None = None
    retries: int = 0


class Member(Struct, frozen=True, kw_only=True):
    """One role's booking on one node. With `gpu_memory_mib` it is a tenant of its one GPU."""

    role: int = 0
    node: str
    gpus: tuple[str, ...] = ()
    gpu_memory_mib: int = 0
    cpus: int
    memory_mib: int
    ports: tuple[int, ...] = ()


class Progress(Struct, frozen=True):
    """`per_s` is the share of the whole job that gets done in a second, once two epochs were seen."""

    fraction: float
    epoch: int
    epochs: int
    per_s: float | None = None


class Stop(Struct, frozen=True):
    signal: str
    grace_s: float


class Launch(Struct, frozen=True, kw_only=True):
    """All that an agent needs to start one member, but for the user's environment."""

    job: int
    attempt: int
    command: str | tuple[str, ...]
    workdir: str | None = None
    gpus: tuple[str, ...] = ()
    gpu_memory_mib: int = 0
    cpus: int
    memory_mib: int
    memory_asked: bool
    epochs: int | None = None
    time_limit_s: float | None = None
    stop: Stop


Cause = Literal[
    "exited",
    "signalled",
    "out_of_memory",
    "time_limit",
    "stopped",  # as ordered, or by the node's shutdown
    "cancelled",  # by a person on the node
    "not_started",  # through the job's own fault
    "node_fault",  # not started, through the node's
    "lost",
]


class Exit(Struct, frozen=True):
    """How a member ended. `code` follows the shell: 128 plus the number of a fatal signal."""

    cause: Cause
    code: int | None
    reason: str
    at: float

    @property
    def succeeded(self) -> bool:
        return self.cause == "exited" and self.code == 0
