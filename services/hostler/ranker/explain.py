"""Why a job has its rank, as a sentence with numbers."""

from statistics import median

from hostler.ledger.state import Job, State
from hostler.proto.config import RankerConfig
from hostler.proto.job import Progress
from hostler.proto.messages import Ranking
from hostler.proto.text import count
from hostler.proto.units import format_duration
from hostler.ranker import fairness, history, policy
from hostler.ranker.policy import JobView


def explain(
    state: State, config: RankerConfig, ranking: Ranking, job: Job, progress: Progress | None, now: float
) -> str:
    view = policy.view(state, job, progress, config.min_run, now)
    parts = [f"{config.policy}: {_formula(config.policy, view)}"]
    if config.policy in ("elas", "elas-plus"):
        parts.append(_grounds(view, history.like(state, job)[1]))
    if view.run_s and progress is None and job.spec.progress:
        parts.append("its progress pattern has found no count and total in its output")
    if job.id in ranking.over_share:
        parts.append(f"{job.spec.user} is over a fair share with it, so others' jobs within theirs go first")
    if job.id in ranking.overdue:
        parts.append("it is overdue, so it goes first whatever its rank")
    elif job.id in ranking.waiting:
        parts.append(f"it is number {list(ranking.waiting).index(job.id) + 1:,} in line")
        if config.fairness and not ranking.strict:
            due_in_s = fairness.due(state, job, config.max_wait, now)[0] - now
            parts += [f"it is overdue in {format_duration(due_in_s)}"] if due_in_s > 0 else []
    return "; ".join(parts)


def _formula(name: str, job: JobView) -> str:
    had = f"{job.service:,.0f} GPU-seconds had"
    if name == "fifo":
        return "the order of arrival"
    if name == "tiresias":
        side = "over" if job.service >= policy.TIRESIAS_SPLIT_GPU_S else "under"
        split = f"{side} {policy.TIRESIAS_SPLIT_GPU_S:,}"
        return f"{had}, which is {split}, and it {'runs' if job.running else 'waits'}"
    if name == "elas":
        formula, bonus = f"{had} x {policy.whole_run_s(job):,.0f}s for the whole run", policy.ELAS_RUNNING
    else:
        formula, bonus = f"{policy.still_needed(job):,.0f} GPU-seconds still needed", policy.ELAS_PLUS_RUNNING
        if (aging := policy.aging(job)) >= 1.005:
            formula += f", over {aging:.2f} for {format_duration(job.waited_s)} of waiting"
    return f"{formula}, over {bonus:g} as it runs" if job.running else formula


def _grounds(job: JobView, user: str | None) -> str:
    if job.forecast and job.forecast.overrun_s >= job.forecast.left_s > 0:
        overrun = format_duration(job.forecast.overrun_s)
        return f"it has outlived its own forecast by {overrun}, and is taken to need as long again"
    if job.forecast:
        return f"its progress says {format_duration(job.forecast.left_s)} more"
    unknown = "it shows no progress rate" if job.run_s else "it has not run yet"
    if not job.needed and not job.run_s:
        return f"{unknown}, so it is given a try before those that have"
    if not job.needed:
        return f"{unknown}, so it is taken to need as much as it has had"
    whose = f"{count(len(job.needed), 'finished job')} of this size" + (f" by {user}" if user else "")
    return f"{unknown}, and {whose} needed a median of {median(job.needed):,.0f} GPU-seconds"
