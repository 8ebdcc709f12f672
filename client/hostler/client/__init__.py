"""Hostler's Python client. The names in `__all__` are the whole public Python interface."""

from hostler.client.api import Client
from hostler.client.errors import ApiError, HostlerError, UnreachableError
from hostler.proto.job import JobState
from hostler.proto.request import JobOptions
from hostler.proto.views import Attempt, BookedGpu, Job, JobEvent, JobProgress, Member, Node, NodeGpu

__all__ = [
    "ApiError",
    "Attempt",
    "BookedGpu",
    "Client",
    "HostlerError",
    "Job",
    "JobEvent",
    "JobOptions",
    "JobProgress",
    "JobState",
    "Member",
    "Node",
    "NodeGpu",
    "UnreachableError",
]
