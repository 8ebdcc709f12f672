"""Puts the running jobs and the head of each queue in order."""

import heapq
from collections.abc import Callable, Iterable, Iterator

from hostler.ledger.state import Job, State
from hostler.proto.config import RankerConfig
from hostler.proto.job import Progress
from hostler.proto.messages import Ranking
from hostler.ranker import fairness
from hostler.ranker.policy import POLICIES, view

# Together these keep a ranking within one message.
QUEUE_HEAD = 256
MOST_RANKED = 12_000


def rank(
    state: State, config: RankerConfig, progress_of: Callable[[Job], Progress | None], now: float
) -> Ranking:
    policy = POLICIES[config.policy]

    def ranked(job: Job) -> tuple[float, int]:
        return float(policy.rank(view(state, job, progress_of(job), config.min_run, now))), job.id

    heads = [
        heapq.nsmallest(QUEUE_HEAD, map(ranked, _contenders(q.values()))) for q in state.waiting.values()
    ]
    waiting = sorted([*map(ranked, state.suspended.values()), *(entry for head in heads for entry in head)])
    running = sorted(ranked(job) for job in state.placed.values() if job.id not in state.suspended)
    over: set[int] = set()
    overdue: dict[int, float] = {}
    if config.fairness and not policy.strict:
        runs, waits = ([state.jobs[job] for _, job in entries] for entries in (running, waiting))
        over = fairness.over_share(state, runs, waits)
        overdue = fairness.overdue(state, config.max_wait, now)
        waiting.sort(key=lambda entry: entry[1] in over)
    # The head of one queue may end before that of another begins. A strict order must have no such hole.
    waiting, running = waiting[: QUEUE_HEAD if policy.strict else MOST_RANKED], running[-MOST_RANKED:]
    return Ranking(
        seq=state.seq,
        policy=config.policy,
        strict=policy.strict,
        waiting={job: value for value, job in waiting},
        running={job: value for value, job in running},
        over_share=frozenset(job for _, job in (*waiting, *running) if job in over),
        overdue=overdue,
    )


def _contenders(queue: Iterable[Job]) -> Iterator[Job]:
    """Jobs of one queue that have never run differ only in age, so the oldest of them come first."""
    new = 0
    for job in queue:
        new += not job.attempts
        if job.attempts or new <= QUEUE_HEAD:
            yield job
