"""A node whose disk fills up, on a small tmpfs of the test's own."""

import os
import subprocess

import pytest

from tests.support.cluster import alive, gate, until


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if (
        os.geteuid() != 0
        or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=48m", "tmpfs", disk]).returncode
    ):
        pytest.skip("needs root, to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_running_jobs_go_on_and_new_ones_wait(small_disk, start, tmp_path):
    cluster = start("--cpus", "4", "--set", f"agent.dir={small_disk}/agent")
    steps = f"{gate(tmp_path / 'full')}; seq 100000; touch {tmp_path}/printed; {gate(tmp_path / 'freed')}"
    survivor = cluster.submit(f"echo before; {steps}; echo after")
    doomed = cluster.submit("echo $$; exec sleep 600")
    cluster.printed(survivor, "before")
    pid = int(cluster.printed(doomed, "\n"))
    cluster.running(doomed)

    subprocess.run(
        ["dd", "if=/dev/zero", f"of={small_disk}/filler", "bs=1M", "count=64"], capture_output=True
    )
    cluster.node_when("a", lambda node: node.state == "unavailable")
    waiting = cluster.submit(["true"])
    assert "has under 32MiB free" in cluster.waiting(waiting).reason
    (tmp_path / "full").touch()
    until((tmp_path / "printed").exists)
    cluster.client.cancel(doomed)
    until(lambda: not alive(pid), "the cancel to take effect")

    (small_disk / "filler").unlink()
    (tmp_path / "freed").touch()
    assert [cluster.wait(job).state for job in (survivor, doomed, waiting)] == [
        "succeeded",
        "cancelled",
        "succeeded",
    ]
    output = cluster.output(survivor)
    assert output.startswith("before\n1\n")
    assert "bytes were dropped here" in output
    assert output.endswith("after\n")
