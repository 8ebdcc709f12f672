"""The parent of one member's processes: `python -m hostler.agent.shim DIRECTORY`.

It needs neither the agent nor the bus. It keeps the output, reads progress, enforces the limits, and
records the exit only when every descendant is dead. SIGINT makes it cancel the job. SIGTERM, as at a
shutdown, stops the job too but lets it be retried. The job's environment comes on standard input, so
that it is never kept on the node's disk.
"""

import contextlib
import ctypes
import json
import math
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from hostler.agent import exits, tree
from hostler.agent.directory import Brief, MemberDir, Status
from hostler.agent.output import CHUNK_BYTES, OutputWriter
from hostler.agent.progress import ProgressReader
from hostler.proto.job import Cause, Exit, Stop

_PR_SET_CHILD_SUBREAPER = 36
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_LOOK_EVERY_S = 0.25
_DRAIN_READS = 8


class Shim:
    def __init__(self, directory: MemberDir, brief: Brief) -> None:
        self._directory = directory
        self._brief = brief
        self._launch = brief.launch
        self._writer = OutputWriter(directory.path, brief.log_limit_mib << 20)
        self._reader = ProgressReader(brief.launch.epochs)
        self._status = Status(os.getpid(), time.time())
        self._cause: Cause | None = None
        self._stop: Stop | None = None
        self._kill_at = math.inf
        self._weigh_at = 0.0
        self._returncode: int | None = None
        self._wake = os.open(directory.wake, os.O_RDWR | os.O_NONBLOCK)
        self._output, self._job_output = os.pipe()
        os.set_blocking(self._output, False)
        self._signalled: Cause | None = None
        for number in _STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)

    def run(self, env: dict[str, str]) -> Exit:
        if self._directory.read(Stop):
            return exits.stopped_before_start()
        command = self._launch.command
        shell = shutil.which("bash") or "/bin/sh"
        argv = [shell, "-c", command] if isinstance(command, str) else list(command)
        try:
            if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
                raise OSError(ctypes.get_errno(), "cannot become a subreaper")
            if self._brief.cgroup:
                self._brief.cgroup.create(self._brief.cores, self._launch.memory_mib)
            # The job inherits this, and a flood of output costs only the job's own cores.
            os.sched_setaffinity(0, self._brief.cores)
            self._directory.write(self._status, durable=True)
        except OSError as error:
            return exits.node_fault(error)
        try:
            job = subprocess.Popen(
                argv,
                env=env,
                cwd=self._brief.workdir,
                stdin=subprocess.DEVNULL,
                stdout=self._job_output,
                stderr=self._job_output,
                start_new_session=True,
                preexec_fn=self._confine,
            )
        except OSError as error:
            if error.filename is None:  # the fork failed
                return exits.node_fault(error)
            return exits.not_executed(self._brief, argv[0], error)
        except subprocess.SubprocessError:
            return exits.node_fault("it cannot enter its cgroup")
        self._pid = job.pid
        self._watch()
        self._kill_all()
        assert self._returncode is not None
        job.returncode = self._returncode
        if self._cause is None and self._brief.cgroup and self._brief.cgroup.oom_kills():
            self._cause = "out_of_memory"
        self._finish_output()
        return exits.ended(self._brief, self._returncode, self._cause)

    def _confine(self) -> None:
        """Runs in the job's process, before exec."""
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        if self._brief.cgroup:
            self._brief.cgroup.enter()
        # If the node runs out of RAM, jobs that named no size go first, and Hostler itself last.
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("500" if self._launch.memory_asked else "1000")

    def _watch(self) -> None:
        """Returns when the command has ended, or when it is time to kill it."""
        limit_at = time.monotonic() + (self._launch.time_limit_s or math.inf)
        look_at = 0.0
        while True:
            pause_s = min(look_at, self._kill_at, limit_at) - time.monotonic()
            readable, _, _ = select.select([self._output, self._wake], [], [], max(0.0, pause_s))
            now = time.monotonic()
            if self._output in readable:
                self._copy_output()
            if self._wake in readable:
                os.read(self._wake, 4096)
            elif now < min(look_at, self._kill_at, limit_at):
                continue
            self._reap()
            # A stopped shell dies at once, but what it started may be saving a checkpoint.
            if self._returncode is not None and not (
                self._stop and tree.any_in_session(tree.descendants(), self._pid)
            ):
                return
            if stop := self._directory.read(Stop):
                self._begin_stop("stopped", stop)
            elif self._signalled:
                self._begin_stop(self._signalled, Stop("SIGTERM", self._launch.stop.grace_s))
            if now >= limit_at:
                limit_at = math.inf
                if self._stop is None:
                    self._begin_stop("time_limit", self._launch.stop)
            if now >= look_at:
                look_at = now + _LOOK_EVERY_S
                self._save_progress()
                if self._out_of_memory(now):
                    self._cause = self._cause or "out_of_memory"
                    return
            if time.monotonic() >= self._kill_at:
                return

    def _begin_stop(self, cause: Cause, stop: Stop) -> None:
        if stop != self._stop:
            if self._stop is None or stop.signal != self._stop.signal:
                tree.send(tree.descendants(), signal.Signals[stop.signal])
            self._cause, self._stop = self._cause or cause, stop
            self._kill_at = min(self._kill_at, time.monotonic() + stop.grace_s)

    def _out_of_memory(self, now: float) -> bool:
        """When the kernel kills one worker the rest often hang, so the whole job is ended."""
        cgroup = self._brief.cgroup
        if cgroup and cgroup.memory:
            return cgroup.oom_kills() > 0
        if now < self._weigh_at:
            return False
        began = time.process_time()
        over = tree.exceeds(tree.descendants(), self._launch.memory_mib)
        self._weigh_at = now + 50 * (time.process_time() - began)  # at most 2% of a core
        return over

    def _kill_all(self) -> None:
        while self._reap():
            if self._brief.cgroup:
                self._brief.cgroup.kill_at_once()
            # One signal reaches the whole group at once, however fast it forks.
            if self._returncode is None:
                with contextlib.suppress(OSError):
                    os.killpg(self._pid, signal.SIGKILL)
            tree.send(tree.descendants(), signal.SIGKILL)
            if select.select([self._wake], [], [], 0.05)[0]:
                os.read(self._wake, 4096)

    def _reap(self) -> bool:
        """Whether any child is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self._pid and self._returncode is None:
                self._returncode = os.waitstatus_to_exitcode(status)

    def _copy_output(self) -> None:
        data = os.read(self._output, CHUNK_BYTES)
        self._writer.write(data)
        self._reader.feed(data, time.monotonic())

    def _finish_output(self) -> None:
        """The reads are counted, as a process that is not ours may have been handed the pipe."""
        with contextlib.suppress(BlockingIOError):
            for _ in range(_DRAIN_READS):
                self._copy_output()
        self._reader.finish(time.monotonic())
        self._save_progress()

    def _save_progress(self) -> None:
        if self._reader.progress != self._status.progress:
            status = Status(self._status.shim_pid, self._status.started_at, self._reader.progress)
            with contextlib.suppress(OSError):
                self._directory.write(status)
                self._status = status

    def _on_signal(self, number: int, _: object) -> None:
        self._signalled = "cancelled" if number == signal.SIGINT else "stopped"


def main() -> None:
    directory = MemberDir(Path(sys.argv[1]))
    brief = directory.read(Brief)
    assert brief is not None
    with sys.stdin as given:
        env = json.load(given)
    os.close(0)
    os.open(os.devnull, os.O_RDONLY)
    exit = Shim(directory, brief).run(env)
    for _ in range(100):
        if brief.cgroup is None or brief.cgroup.remove():
            break
        time.sleep(0.01)
    while directory.path.exists():
        try:
            return directory.write(exit, durable=True)
        except OSError:  # the disk is full, and this is the only record of how the job ended
            time.sleep(1)
    return None


if __name__ == "__main__":
    main()
