"""What test_docker.py runs on deploy/compose.ha.yaml. It prints how long each loss held things up."""

import re
import subprocess
import time
from collections import Counter

import pytest

from hostler.client import Client
from tests.support.cluster import FOREVER, until
from tests.support.stack import Stack

pytestmark = pytest.mark.timeout(1200, func_only=False)


@pytest.fixture(scope="module")
def stack():
    with Stack("compose.ha.yaml").running() as stack:
        stack.client = Client(f"{stack.url},{stack.second_url}", stack.token, retry_s=60)
        yield stack


def replaceable(stack):
    return sorted(each["Name"] for each in stack.containers() if not each["Service"].startswith("agent"))


def run_one(stack):
    job = stack.client.wait(stack.client.submit(["true"], gpus=1).id, timeout_s=60)
    assert (job.state, len(job.attempts)) == ("succeeded", 1)


def twin_leads(stack, name):
    """Jobs start without a ranker or a broker, so only its log shows that the other one has taken over."""
    if not re.search(r"ranker|broker|placement", name):
        return True
    log = stack.docker("logs", name[:-1] + "21"[name.endswith("2")], stderr=subprocess.STDOUT)
    return re.findall(r"event=(leading|.starting again|.read the ledger)", log)[-1] == "leading"


def has_joined(stack, name, since):
    """A NATS server is not waited for, so the next loss may come while it is still catching up."""
    if "nats" not in name:
        return stack.docker("exec", name, "sh", "-c", f"find /dev/shm -name '*health' -newermt @{since}")
    return True


def test_there_are_three_servers_and_two_of_each_service(stack):
    found = Counter(each["Service"].split("-")[0] for each in stack.containers())
    services = ("gateway", "admission", "ranker", "placement", "broker", "agent")
    assert found == dict.fromkeys(services, 2) | {"nats": 3}


def test_no_server_can_lose_the_race_that_leaves_it_unable_to_vote(stack):
    servers = [name for name in replaceable(stack) if "nats" in name]
    assert stack.docker("inspect", "--format={{.Config.Env}}", *servers).count("GOMAXPROCS=1") == 3


@pytest.mark.parametrize(("lose", "mend"), [("kill", "start"), ("pause", "unpause")])
def test_scheduling_goes_on_without_any_one_container(stack, lose, mend):
    survivor = stack.client.submit(FOREVER, gpus=4, preempt="never").id
    until(lambda: stack.client.job(survivor).reason.startswith("running on"))
    took_s = {}
    for name in replaceable(stack):
        stack.docker(lose, name)
        lost_at = time.monotonic()
        try:
            run_one(stack)
            until(lambda name=name: twin_leads(stack, name), f"the twin of {name} to lead")
            took_s[name.split("-", 3)[3]] = round(time.monotonic() - lost_at, 1)
        finally:
            mended_at = time.time()
            stack.docker(mend, name)
        until(lambda name=name, since=mended_at: has_joined(stack, name, since), f"{name} to be back")
        run_one(stack)
    print(lose, took_s)
    assert len(took_s) == 13

    # Whoever woke up has booked nothing twice, and has stopped nothing.
    job = stack.client.job(survivor)
    assert (job.reason.startswith("running on"), len(job.attempts)) == (True, 1)
    stack.client.wait(stack.client.cancel(survivor).id, timeout_s=60)
    ids = sorted(each.id for each in stack.client.jobs())
    assert ids == list(range(1, survivor + 2 * len(took_s) + 1))
