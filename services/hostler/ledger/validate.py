"""The invariants of the state, recomputed the slow way. Tests call this after every step."""

from hostler.ledger.state import Books, State
from hostler.proto.job import JobState


def validate(state: State) -> None:
    books = {name: Books() for name in state.nodes}
    keys: dict[str, set[str]] = {name: set() for name in state.nodes}
    waiting = {job_id: queue for queue, jobs in state.waiting.items() for job_id in jobs}
    assert all(state.waiting.values()), "an empty queue is kept"
    for job in state.jobs.values():
        live = job.live_attempt
        placed = job.state in (JobState.RUNNING, JobState.STOPPING)
        assert waiting.get(job.id) == (job.queue if job.state == JobState.PENDING else None), job
        assert placed == (job.id in state.placed) == (live is not None), job
        assert job.state.finished == (job.finished_at is not None), job
        assert (job.state == JobState.STOPPING) == (live is not None and live.stop is not None), job
        assert job.cancelled_by is None or job.state not in (JobState.PENDING, JobState.RUNNING), job
        assert job.retries_used <= job.spec.retries, job
        for attempt in job.attempts:
            for member in attempt.members:
                if member.exit is None:
                    assert attempt is live, f"job {job.id} has two attempts alive"
                    here = books[member.booking.node]
                    for uuid in member.booking.gpus:
                        free = (
                            uuid not in here.owners if member.booking.gpu_memory_mib else here.is_free(uuid)
                        )
                        assert free, f"{uuid} is booked twice"
                    here.add(job.id, member.booking)
                    keys[member.booking.node].add(member.key)
    for name, node in state.nodes.items():
        assert node.books == books[name], f"the books of {name} are not the sum of its members"
        assert set(node.members) == keys[name], name
