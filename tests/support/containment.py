"""What must hold under every kind of containment. A test module supplies the `contained` cluster."""

import json
import os
import signal
import sys

import pytest

from tests.support.cluster import alive, gate, python, until

# It leaves the session, loses its parent, sheds its environment and ignores every polite signal.
DETACH = "(setsid env -i sh -c 'trap \"\" TERM HUP INT; echo $$ > {pid}; exec sleep 600' >/dev/null 2>&1 &)"


def _detaching_job(cluster, tmp_path, then, detach=DETACH):
    """A job with a detached child, and one behind it that reports whether that child outlived it."""
    pid_file = tmp_path / "pid"
    first = cluster.submit(f"{detach.format(pid=pid_file)}; {then}", gpus=1)
    pid = int(until(lambda: pid_file.exists() and pid_file.read_text(), "the child to detach"))
    probe = f"if grep -qs '^State:.[^Z]' /proc/{pid}/status; then echo alive; else echo dead; fi"
    second = cluster.submit(probe, gpus=1)
    cluster.waiting(second)
    assert alive(pid)
    return first, second


class Containment:
    @pytest.mark.parametrize("ending", ["exit", "cancel"])
    def test_a_detached_child_is_dead_before_the_gpu_goes_to_another_job(self, contained, tmp_path, ending):
        first, second = _detaching_job(contained, tmp_path, gate(tmp_path / "go"))
        if ending == "exit":
            (tmp_path / "go").touch()
        else:
            contained.client.cancel(first)
        assert contained.wait(first).state == {"exit": "succeeded", "cancel": "cancelled"}[ending]
        assert contained.wait(second).last_lines == ["dead"]

    def test_and_so_it_is_when_the_shim_was_killed(self, contained, tmp_path):
        # Without a cgroup, only its environment still ties an orphan to the job.
        marked = contained.client.nodes()[0].containment == "subreaper"
        detach = DETACH.replace("env -i ", "") if marked else DETACH
        first, second = _detaching_job(contained, tmp_path, "sleep 600", detach)
        (status,) = (contained.dir / "agent/members").glob(f"{first}.*/status.json")
        os.kill(json.loads(status.read_text())["shim_pid"], signal.SIGKILL)
        job = contained.wait(first)
        assert (job.state, job.reason) == ("failed", "lost: its node restarted, or its shim was killed")
        assert contained.wait(second).last_lines == ["dead"]

    def test_the_memory_of_all_its_processes_counts(self, contained):
        worker = f"{sys.executable} -c \"import time; x = b'x' * (60 << 20); time.sleep(600)\""
        job = contained.run(f"for _ in 1 2 3 4; do {worker} & done; sleep 600", memory="150MiB")
        assert (job.state, job.exit_code) == ("failed", 137)
        assert job.reason == "out of memory: it needed more than the 150MiB that it asked for"

    def test_memory_that_forked_workers_share_counts_once(self, contained):
        code = "import os, time; x = b'x' * (80 << 20); os.fork(); os.fork(); time.sleep(1.5)"
        assert contained.run(python(code), memory="150MiB").state == "succeeded"

    def test_its_children_are_pinned_too(self, contained):
        job = contained.run("(setsid -w grep Cpus_allowed_list /proc/self/status)", cpus=1)
        (core,) = job.attempts[0].members[0].cores
        assert job.last_lines == [f"Cpus_allowed_list:\t{core}"]
