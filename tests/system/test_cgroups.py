"""Containment by this machine's own cgroups."""

import json
import os
from pathlib import Path

import pytest

from hostler.agent import cgroups
from hostler.agent.directory import MemberDir
from hostler.proto.job import MakeWay
from tests.support.cluster import FOREVER, HOSTLER, Cluster, python, until
from tests.support.containment import Containment
from tests.support.programs import QUICK, cpu_when


@pytest.fixture(scope="module", params=["cgroup1", "cgroup2"])
def contained(request, tmp_path_factory):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    if cgroups.find(request.param).name != request.param:
        pytest.skip(f"this machine has no writable {request.param}")
    flags = ["--emulate-gpus", "1", "--set", f"agent.containment={request.param}", *QUICK]
    cluster = Cluster(tmp_path_factory.mktemp("up"), *flags)
    try:
        yield cluster.start()
    finally:
        cluster.close()


def cgroup_of(cluster, job):
    (brief,) = (cluster.dir / "agent/members").glob(f"{job.id}.*/brief.json")
    return json.loads(brief.read_text())["cgroup"]


class TestCgroups(Containment):
    def test_the_job_is_in_a_group_that_goes_with_it(self, contained):
        job = contained.run(["cat", "/proc/self/cgroup"])
        group = cgroup_of(contained, job)
        assert f"/hostler-{job.id}.1.0-" in contained.output(job.id)
        assert not any(
            Path(group[name]).exists() for name in ("main", "memory", "cpuset", "cpu") if group[name]
        )

    def test_the_kernel_holds_it_to_its_cores_and_its_ram(self, contained):
        widen = "import os; os.sched_setaffinity(0, range(os.cpu_count())); print(*os.sched_getaffinity(0))"
        job = contained.run(python(widen), cpus=1)
        if not all(cgroup_of(contained, job).values()):
            pytest.skip("this hierarchy lacks the memory or the cpuset controller")
        assert job.last_lines == [str(job.attempts[0].members[0].cores[0])]
        job = contained.run(python("x = b'x' * (80 << 20); print('got it')"), memory="64MiB")
        assert (job.reason.split(":")[0], job.last_lines) == ("out of memory", [])

    def test_a_starved_job_is_seen_to_be_and_gets_the_weight_of_what_is_spare(self, contained):
        busy = f"for _ in $(seq {2 * os.cpu_count() + 2}); do (while :; do :; done) & done; wait"
        job = contained.running(contained.submit(busy, gpu_memory="1GiB", preempt="never"))
        if not (group := cgroup_of(contained, job))["cpu"]:
            contained.drain()
            pytest.skip("this hierarchy lacks the cpu controller")
        name, one = ("cpu.weight", 100) if group["version"] == 2 else ("cpu.shares", 1024)
        cpu = cpu_when(contained, job.id, lambda cpu: cpu.cores > cpu.even_share)
        assert cpu.waiting > cpu.used > 0
        until(lambda: int(Path(group["cpu"], name).read_text()) >= one * cpu.cores)
        contained.drain()

    def test_its_limit_has_room_for_its_gpu_memory_only_while_it_is_suspended(self, contained):
        """Placement books none for an emulated card, so the order is given here, as the agent would."""
        job = contained.running(contained.submit(FOREVER, memory="200MiB", preempt="never"))
        if not (group := cgroup_of(contained, job))["memory"]:
            contained.drain()
            pytest.skip("this hierarchy lacks the memory controller")
        limit = Path(group["memory"], "memory.max" if group["version"] == 2 else "memory.limit_in_bytes")
        directory = MemberDir(*(contained.dir / "agent/members").glob(f"{job.id}.*"))
        for resume, limit_mib in ((False, 300), (True, 200)):
            directory.write(MakeWay(number=1, how="suspend", image_mib=100, resume=resume))
            until(lambda mib=limit_mib: int(limit.read_text()) >> 20 == mib)
        contained.drain()


def test_a_part_of_a_core_is_a_quota_under_even(start):
    if os.geteuid() != 0 or not ((parent := cgroups.find("auto").parent) and parent.cpu):
        pytest.skip("needs root and cgroups' cpu controller")
    gpus = 4 * len(os.sched_getaffinity(0))
    cluster = start("--emulate-gpus", str(min(64, gpus)), "--set", "placement.cpu_policy=even")
    job = cluster.submit("while :; do :; done", gpus=1)
    first = cpu_when(cluster, job, lambda cpu: cpu.used is not None)
    if first.even_share >= 1:
        pytest.skip("this machine has a core for each GPU that can be emulated")
    cpu = cpu_when(cluster, job, lambda cpu: cpu.waiting)
    assert 0 < cpu.used < 1.2 * cpu.even_share
    assert cpu.waiting > cpu.used


def test_jobs_stay_inside_a_v2_group_that_was_delegated_to_the_cluster(start, tmp_path):
    """As under `systemd-run --scope -p Delegate=yes hostler up`."""
    top = cgroups.find("cgroup2").parent if os.geteuid() == 0 else None
    if top is None:
        pytest.skip("needs root and a writable cgroup2")
    scope = top.child(f"test-{os.getpid()}.scope")
    Path(scope.main).mkdir()
    wrapper = tmp_path / "hostler"
    wrapper.write_text(f'#!/bin/sh\necho $$ > {scope.main}/cgroup.procs\nexec {HOSTLER} "$@"\n')
    wrapper.chmod(0o755)
    cluster = start("--set", "agent.containment=cgroup2", hostler=str(wrapper))
    job = cluster.run(["true"])
    group = cgroup_of(cluster, job)
    cluster.stop()
    assert (job.state, Path(group["main"]).parent) == ("succeeded", Path(scope.main))
    assert (group["memory"] is None) == (top.memory is None)
    until(scope.remove, "the scope to be empty")
