"""The ranking policies. A lower rank runs first, and ties go to the older job.

A policy sees a JobView and nothing else, so it cannot learn a declared run time or a time limit.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from hostler.ledger.forecast import Forecast, forecast
from hostler.ledger.state import Job, State
from hostler.proto.job import Progress
from hostler.ranker import history

TIRESIAS_SPLIT_GPU_S = 3600
ELAS_RUNNING = 2.0
ELAS_PLUS_RUNNING = 1.5
DAY_S = 86400


class JobView(NamedTuple):
    """`service` is in GPU-seconds, and so is what finished jobs like this one `needed`."""

    id: int
    running: bool
    gpus: float
    run_s: float
    waited_s: float
    service: float
    forecast: Forecast | None
    needed: Collection[float]
    trial_s: float


def view(state: State, job: Job, progress: Progress | None, min_run_s: float, now: float) -> JobView:
    run_s, ahead = job.run_s(now), forecast(job, progress, now)
    running = job.id in state.placed and job.id not in state.suspended
    waited_s = max(0.0, now - job.ready_at - run_s)
    needed = () if ahead else history.like(state, job)[0]
    return JobView(
        job.id, running, job.weight, run_s, waited_s, job.service_gpu_s(now), ahead, needed, min_run_s
    )


def fifo(job: JobView) -> float:
    return job.id


def tiresias(job: JobView) -> float:
    """Two queues, split by attained service. Within each, running jobs come first."""
    return 2 * (job.service >= TIRESIAS_SPLIT_GPU_S) + (not job.running)


def elas(job: JobView) -> float:
    """Attained service over epoch progress rate, halved for a running job."""
    rank = job.service * whole_run_s(job)
    return rank / ELAS_RUNNING if job.running else rank


def elas_plus(job: JobView) -> float:
    """The GPU-seconds still needed, less the longer it has waited, and less while it runs."""
    rank = still_needed(job) / aging(job)
    return rank / ELAS_PLUS_RUNNING if job.running else rank


def aging(job: JobView) -> float:
    return 1 + job.waited_s / DAY_S


def still_needed(job: JobView) -> float:
    if job.forecast:
        return job.gpus * job.forecast.left_s
    if not job.service:
        return history.of_a_new_job(job.needed, job.gpus * job.trial_s)
    return history.still_needed(job.needed, job.service)


def whole_run_s(job: JobView) -> float:
    """One over the progress rate. No job takes less than it has already run, whatever it claims."""
    if job.forecast:
        return max(1 / job.forecast.per_s, job.run_s + job.forecast.overrun_s)
    return job.run_s + still_needed(job) / job.gpus


class Policy(NamedTuple):
    rank: Callable[[JobView], float]
    strict: bool = False
    ordinal: bool = False


POLICIES = {
    "fifo": Policy(fifo, strict=True, ordinal=True),
    "tiresias": Policy(tiresias, ordinal=True),
    "elas": Policy(elas),
    "elas-plus": Policy(elas_plus),
}
