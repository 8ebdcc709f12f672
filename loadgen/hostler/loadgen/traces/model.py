"""A history of jobs and a cluster, whatever file or generator they came from."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple


class TraceJob(NamedTuple):
    """`gpus`, `cpus` and `memory_mib` are sums over the job's nodes. None is "the trace does not say".

    A job that had only part of one card has no `gpus`, but a `gpu_share` of it or a `gpu_memory_mib`.
    `submit_s` counts from the trace's first job. `waited_s` is its recorded completion time less `run_s`.
    """

    submit_s: float
    run_s: float
    gpus: int = 0
    gpu_share: float = 0.0
    gpu_memory_mib: int = 0
    cpus: int | None = None
    memory_mib: int | None = None
    nodes: int | None = None
    id: str | None = None
    user: str | None = None
    waited_s: float | None = None

    @property
    def on_gpus(self) -> bool:
        return bool(self.gpus or self.gpu_share or self.gpu_memory_mib)


class Trace(NamedTuple):
    """`jobs` are in order of submission. `left_out` counts the others, by cause, such as "never started".

    `began` is when the first job was submitted, if the trace has dates.
    """

    name: str
    format: str
    jobs: Sequence[TraceJob]
    left_out: Mapping[str, int]
    began: datetime | None = None

    def compressed(self, factor: float) -> "Trace":
        """Its dates and recorded waits no longer hold."""
        if factor == 1:
            return self
        jobs = [
            j._replace(submit_s=j.submit_s / factor, run_s=j.run_s / factor, waited_s=None) for j in self.jobs
        ]
        return self._replace(jobs=jobs, began=None)


def describe_left_out(causes: Mapping[str, int]) -> str:
    return ", ".join(f"{number:,} {cause}" for cause, number in causes.items())


class Machine(NamedTuple):
    """One node of a cluster. None is "not given"."""

    gpus: int
    cpus: int | None = None
    memory_mib: int | None = None
    gpu_model: str | None = None
    gpu_memory_mib: int | None = None
