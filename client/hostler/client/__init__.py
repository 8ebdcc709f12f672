"""Hostler's Python client. The names in `__all__` are the whole public Python interface."""

from hostler.client.api import Client
from hostler.client.errors import ApiError, HostlerError, UnreachableError
from hostler.proto.job import JobState
from hostler.proto.request import JobOptions
from hostler.proto.views import (
    Attempt,
    BookedGpu,
    CurvePoint,
    IdleGpus,
    Job,
    JobEvent,
    JobProgress,
    Member,
    MemberCpu,
    Node,
    NodeGpu,
    Quota,
    Replica,
    Tenant,
    Usage,
    Use,
)

__all__ = [
    "ApiError",
    "Attempt",
    "BookedGpu",
    "Client",
    "CurvePoint",
    "HostlerError",
    "IdleGpus",
    "Job",
    "JobEvent",
    "JobOptions",
    "JobProgress",
    "JobState",
    "Member",
    "MemberCpu",
    "Node",
    "NodeGpu",
    "Quota",
    "Replica",
    "Tenant",
    "UnreachableError",
    "Usage",
    "Use",
]
