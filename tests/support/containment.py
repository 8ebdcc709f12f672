"""What must hold under every kind of containment. A test module supplies the `contained` cluster.

It has one emulated GPU, and a short minimum run.
"""

import json
import os
import signal
import sys

import psutil
import pytest

from tests.support.cluster import alive, gate, python, until
from tests.support.programs import Counter, Visitor

# It leaves the session, loses its parent, sheds its environment and ignores every polite signal.
DETACH = "(setsid env -i sh -c 'trap \"\" TERM HUP INT; echo $$ > {pid}; exec sleep 600' >/dev/null 2>&1 &)"


def _detaching_job(cluster, tmp_path, then, detach=DETACH):
    """A job with a detached child, and one behind it that reports whether that child outlived it."""
    pid_file = tmp_path / "pid"
    first = cluster.submit(f"{detach.format(pid=pid_file)}; {then}", gpus=1, preempt="never")
    pid = int(until(lambda: pid_file.exists() and pid_file.read_text(), "the child to detach"))
    probe = f"if grep -qs '^State:.[^Z]' /proc/{pid}/status; then echo alive; else echo dead; fi"
    second = cluster.submit(probe, gpus=1)
    cluster.waiting(second)
    assert alive(pid)
    return first, second


def _kill_shim(cluster, job_id):
    (status,) = (cluster.dir / "agent/members").glob(f"{job_id}.*/status.json")
    os.kill(json.loads(status.read_text())["shim_pid"], signal.SIGKILL)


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
        _kill_shim(contained, first)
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

    @pytest.mark.parametrize("ending", ["resume", "cancel", "shim"])
    def test_a_detached_child_is_suspended_with_it(self, contained, tmp_path, ending):
        counter, script = Counter(tmp_path / "child"), tmp_path / "child.py"
        script.write_text(counter.code)
        long = contained.submit(
            f"(setsid {sys.executable} {script} &); {gate(tmp_path / 'go')}", gpus=1, memory="200MiB"
        )
        child = psutil.Process(counter.pid)
        visitor = Visitor(contained, tmp_path / "short")
        contained.running(visitor.id)
        switches = child.num_ctx_switches()
        contained.job_when(visitor.id, lambda job: job.run_s > 0.5)
        assert child.num_ctx_switches() == switches
        if ending == "cancel":
            contained.client.cancel(long)
        elif ending == "shim":
            _kill_shim(contained, long)
        visitor.leave()
        if ending == "resume":
            counter.goes_on(), (tmp_path / "go").touch()
        expected = {"resume": "succeeded", "cancel": "cancelled", "shim": "failed"}[ending]
        assert (contained.wait(long).state, alive(child.pid), counter.lost_nothing()) == (
            expected,
            False,
            True,
        )
