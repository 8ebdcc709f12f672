"""What a job's own progress says of the time that it still needs, and how far that can be believed."""

from collections.abc import Callable
from typing import NamedTuple

from hostler.ledger.state import Job, Outlook
from hostler.proto.job import Progress
from hostler.proto.messages import Report

# A start-up that seems longer is more likely an epoch that is announced only when it is over.
_LONGEST_START_S = 600.0


class Forecast(NamedTuple):
    """`overrun_s` is how long the job has outlived its own forecasts. `left_s` is never less."""

    per_s: float
    left_s: float
    overrun_s: float


def newest_progress(job: Job, report_of: Callable[[str], Report | None]) -> Progress | None:
    """Of the job's last attempt: what its agents see now or, failing that, what the ledger recorded."""
    if not job.attempts:
        return None
    attempt = job.attempts[-1]
    for member in attempt.members:
        report = None if member.exit or member.helper else report_of(member.booking.node)
        if report and (seen := report.members.get(member.key)) and seen.progress:
            return seen.progress
    return attempt.progress


def outlook(job: Job, newest: Progress | None, now: float) -> Outlook:
    """An attempt that has shown no rate yet goes by the one before."""
    if newest is None or not job.attempts:
        return job.earlier
    run_s, per_s, overrun_s = (
        job.attempts[-1].run_s(now),
        newest.per_s or job.earlier.per_s,
        job.earlier.overrun_s,
    )
    if newest.due_s is not None and run_s > newest.due_s:
        overrun_s += run_s - newest.due_s
    epoch_s = 1 / (newest.epochs * per_s) if per_s else 0.0
    return Outlook(per_s, 1 - newest.fraction, overrun_s, run_s - newest.at_s, epoch_s)


def forecast(job: Job, newest: Progress | None, now: float) -> Forecast | None:
    """None until a rate is known."""
    per_s, left, overrun_s, since_s, epoch_s = outlook(job, newest, now)
    if per_s is None:
        return None
    # Between two lines of output the job is taken to go on, but not beyond the next line.
    return Forecast(per_s, max(left / per_s - min(max(0.0, since_s), epoch_s), overrun_s), overrun_s)


def restart_s(job: Job, newest: Progress | None) -> float:
    """What a new attempt costs, going by the last: its start-up, and the work that it had to do again."""
    if newest is None:
        return 0.0
    before = job.attempts[-2].progress if len(job.attempts) > 1 else None
    redone_s = (before.fraction - newest.first_fraction) / before.per_s if before and before.per_s else 0.0
    return min(newest.first_s, _LONGEST_START_S) + max(0.0, redone_s)
