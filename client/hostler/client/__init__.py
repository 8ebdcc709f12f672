"""Hostler's Python client. The names in `__all__` are the whole public Python interface."""

from hostler.client.api import Client
from hostler.client.errors import ApiError, HostlerError, UnreachableError
from hostler.proto.job import JobState
from hostler.proto.request import JobOptions
from hostler.proto.views import (
    Attempt,
    BookedGpu,
    CurvePoint,
    Identity,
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
    Token,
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
    "Identity",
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
    "Token",
    "UnreachableError",
    "Usage",
    "Use",
]
