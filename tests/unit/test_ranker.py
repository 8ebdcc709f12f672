import pytest

from hostler.proto import limits
from hostler.proto.codec import encode
from hostler.proto.job import Progress
from hostler.proto.messages import Ranking
from hostler.ranker.policy import MOST_RANKED, QUEUE_HEAD, JobView, elas
from tests.support.world import World, node


def view(attained, per_s, running=False, run_s=100):
    return JobView(id=1, running=running, run_s=run_s, attained_gpu_s=attained, progress_per_s=per_s)


@pytest.mark.parametrize(
    ("job", "rank"),
    [
        (view(0, None, run_s=0), 0),
        (view(400, 0.001), 400_000),
        (view(400, 0.001, running=True), 200_000),
        (view(400, None), 80_000),
    ],
)
def test_elas(job, rank):
    assert elas(job) == pytest.approx(rank)


def requeued(world, **fields):
    """Two jobs that each ran for 100 s on one GPU, and wait for another attempt."""
    jobs = [world.submit(gpus=1, retries=1, **fields), world.submit(gpus=1, retries=1)]
    world.schedule()
    world.now += 100
    for job in jobs:
        world.exit(job, 1)
    return jobs


def test_of_equal_service_the_faster_epochs_go_first_and_a_new_job_before_both():
    world = World(node("a", gpus=2))
    slow, fast = requeued(world)
    world.progress = {slow: Progress(0.1, 2, 10, 0.001), fast: Progress(0.8, 9, 10, 0.008)}
    new = world.submit(gpus=1)
    assert world.ranking().waiting == {new: 0, fast: 12_500, slow: 100_000}
    assert list(world.schedule()) == [new, fast]


def test_a_time_limit_does_not_change_a_rank():
    world = World(node("a", gpus=2))
    limited, open_ended = requeued(world, time_limit="2m")
    assert world.ranking().waiting[limited] == world.ranking().waiting[open_ended]


def test_a_tenant_is_served_its_share_of_the_card():
    world = World(node("a", gpus=1))
    job = world.submit(gpu_memory="4GiB")
    world.schedule()
    assert world.state.jobs[job].attained_gpu_s(world.now + 100) == 25


@pytest.mark.parametrize(("policy", "sent"), [("elas", QUEUE_HEAD + 1), ("fifo", QUEUE_HEAD)])
def test_only_the_head_of_a_long_queue_is_sent(policy, sent):
    world = World(node("a", gpus=2), policy=policy)
    for _ in range(QUEUE_HEAD + 10):
        world.submit(gpus=1)
    last = world.submit(gpus=2)
    waiting = world.ranking().waiting
    assert (len(waiting), last in waiting) == (sent, policy == "elas")


def test_the_largest_ranking_fits_one_message():
    ranks = {10**9 + job: 1 / 3 for job in range(MOST_RANKED)}
    ranking = Ranking(seq=1, policy="elas", strict=False, waiting=ranks, running=ranks)
    assert len(encode(ranking)) < limits.MESSAGE_BYTES
