"""What a job's own progress says of the time that it still needs, and how far that can be believed."""

from collections.abc import Callable
from typing import NamedTuple

from hostler.ledger.state import Job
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
        report = None if member.exit else report_of(member.booking.node)
        if report and (seen := report.members.get(member.key)) and seen.progress:
            return seen.progress
    return attempt.progress


def forecast(job: Job, newest: Progress | None, now: float) -> Forecast | None:
    """None until a rate is known. An attempt that has shown none yet goes by the one before."""
    per_s, left, overrun_s, since_s, epoch_s = None, 1.0, 0.0, 0.0, 0.0
    for attempt in job.attempts:
        if progress := newest if attempt is job.attempts[-1] else attempt.progress:
            run_s = attempt.run_s(now)
            per_s, left, since_s = progress.per_s or per_s, 1 - progress.fraction, run_s - progress.at_s
            epoch_s = 1 / (progress.epochs * per_s) if per_s else 0.0
            if progress.due_s is not None:
                overrun_s += max(0.0, run_s - progress.due_s)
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
