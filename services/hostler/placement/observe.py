"""What in an agent's report is news to the ledger."""

from hostler.ledger.state import Attempt, MemberState, State
from hostler.proto.events import Answered, Decision, Exited, Launched, NodeJoined, Progressed
from hostler.proto.job import Progress
from hostler.proto.messages import Report

# Live progress travels in reports. The ledger has it only this coarsely, and at each exit.
_PROGRESS_STEP = 0.05
_PROGRESS_EVERY_S = 60.0
_RUN_STEP_S = 5.0


def observe(state: State, report: Report, now: float) -> list[Decision]:
    node = state.nodes.get(report.node.name)
    if node is None or node.info != report.node or node.silent_since is not None:
        return [NodeJoined(report.node)]
    news: list[Decision] = []
    for key, member in node.members.items():
        if (seen := report.members.get(key)) is None:
            continue
        attempt = state.jobs[member.job].attempts[-1]
        if member.launched_at is None and seen.started_at is not None:
            news.append(Launched(member.job, attempt.number, member.index, seen.started_at, seen.cores))
        answer = seen.answer if seen.answer and member.awaits(seen.answer) and not attempt.stop else None
        if (
            seen.run_s is not None
            and len(attempt.members) == 1
            and (seen.exit or _has_run_on(member, seen.run_s))
        ):
            news.append(Progressed(member.job, attempt.number, seen.progress, seen.run_s))
        elif seen.progress and (seen.exit or answer or _worth_recording(attempt, seen.progress, now)):
            news.append(Progressed(member.job, attempt.number, seen.progress))
        elif attempt.progress and not seen.progress and len(attempt.members) == 1 and not seen.exit:
            news.append(Progressed(member.job, attempt.number, None))  # it was only one epoch's bar
        if answer:
            news.append(Answered(member.job, attempt.number, answer, seen.cores))
        if seen.exit:
            news.append(Exited(member.job, attempt.number, member.index, seen.exit))
    return news


def _has_run_on(member: MemberState, run_s: float) -> bool:
    return member.ran_s is None or run_s - member.ran_s >= max(_RUN_STEP_S, _PROGRESS_STEP * member.ran_s)


def _worth_recording(attempt: Attempt, progress: Progress, now: float) -> bool:
    moved = attempt.progress is None or abs(progress.fraction - attempt.progress.fraction) >= _PROGRESS_STEP
    return moved and now - attempt.progress_at >= _PROGRESS_EVERY_S
