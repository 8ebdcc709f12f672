"""The ranking policies. A lower rank runs first, and ties go to the older job.

A policy sees a JobView and nothing else, so it cannot learn a declared run time or a time limit.
"""

import heapq
from collections.abc import Callable
from typing import NamedTuple

from hostler.ledger.state import Job, State
from hostler.proto.job import Progress
from hostler.proto.messages import Ranking

# Together these keep a ranking within one message.
QUEUE_HEAD = 256
MOST_RANKED = 12_000


class JobView(NamedTuple):
    id: int
    running: bool
    run_s: float
    attained_gpu_s: float
    progress_per_s: float | None


def fifo(job: JobView) -> float:
    return job.id


def elas(job: JobView) -> float:
    """Attained service over epoch progress rate, halved for a running job.

    A job whose rate is unknown is taken to be half done. So it ranks by its attained service and its
    age, on the same scale as the others, and printing no epochs is no way to the front.
    """
    if not job.attained_gpu_s:
        return 0.0
    rank = job.attained_gpu_s / (job.progress_per_s or 0.5 / job.run_s)
    return rank / 2 if job.running else rank


class Policy(NamedTuple):
    rank: Callable[[JobView], float]
    strict: bool


POLICIES = {"fifo": Policy(fifo, strict=True), "elas": Policy(elas, strict=False)}


def rank(state: State, name: str, progress_of: Callable[[Job], Progress | None], now: float) -> Ranking:
    policy = POLICIES[name]

    def ranked(job: Job) -> tuple[float, int]:
        progress = progress_of(job)
        per_s = progress.per_s if progress else None
        running = job.live_attempt is not None
        view = JobView(job.id, running, job.run_s(now), job.attained_gpu_s(now), per_s)
        return float(policy.rank(view)), job.id

    heads = [heapq.nsmallest(QUEUE_HEAD, map(ranked, jobs.values())) for jobs in state.waiting.values()]
    # The head of one queue may end before that of another begins. A strict order must have no such hole.
    most = QUEUE_HEAD if policy.strict else MOST_RANKED
    waiting = heapq.nsmallest(most, (entry for head in heads for entry in head))
    running = heapq.nlargest(MOST_RANKED, map(ranked, state.placed.values()))
    return Ranking(
        seq=state.seq,
        policy=name,
        strict=policy.strict,
        waiting={job: value for value, job in waiting},
        running={job: value for value, job in reversed(running)},
    )
