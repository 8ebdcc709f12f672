"""How a shim starts its job's first process."""

import contextlib
import os
import shutil
import signal
from pathlib import Path
from typing import NamedTuple, NoReturn

import msgspec

from hostler.agent import exits
from hostler.agent.directory import Brief
from hostler.agent.tenants import caps
from hostler.proto.job import Exit

_SHELL = shutil.which("bash") or "/bin/sh"
_OOM_SCORE = Path("/proc/self/oom_score_adj")
_IGNORED = (signal.SIGPIPE, signal.SIGXFSZ)  # by Python
HANDLED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)  # by the shim


class Child(NamedTuple):
    """The shim does not wait for it to begin, as what it looks at on the way is the user's, and may hang."""

    pid: int
    failures: int | None = None

    def failure(self) -> Exit | None:
        """Once it has ended: why the command never began, if it did not."""
        with contextlib.suppress(BlockingIOError):
            if self.failures is not None and (said := os.read(self.failures, 1 << 16)):
                return msgspec.json.decode(said, type=Exit)
        return None


def execute(brief: Brief, env: dict[str, str], output: int) -> Child:
    """Raises OSError. Signals that the shim handles go back to their defaults."""
    with contextlib.suppress(OSError):
        if not (brief.cgroup or brief.account or brief.card_mib):
            return Child(_spawn(brief, env, output))
    reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED)
    try:
        if (pid := os.fork()) == 0:
            _become(brief, env, output, writing)
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED)
    os.close(writing)
    return Child(pid, reading)


def _spawn(brief: Brief, env: dict[str, str], output: int) -> int:
    """Quicker than a fork, for a job that has nothing to enter. If it fails, the fork finds out why."""
    argv, ours = _argv(brief), _OOM_SCORE.read_bytes()
    streams = [(os.POSIX_SPAWN_DUP2, output, 1), (os.POSIX_SPAWN_DUP2, output, 2)]
    try:
        os.chdir(brief.workdir)
        program = shutil.which(argv[0], path=env["PATH"]) or ""
        _offer_to_the_oom_killer(brief)
        return os.posix_spawn(program, argv, env, file_actions=streams, setsid=True, setsigdef=_IGNORED)
    finally:
        with contextlib.suppress(OSError):
            os.chdir("/")
            _OOM_SCORE.write_bytes(ours)


def _argv(brief: Brief) -> list[str]:
    command = brief.launch.command
    return [_SHELL, "-c", command] if isinstance(command, str) else list(command)


def _offer_to_the_oom_killer(brief: Brief) -> None:
    """If the node runs out of RAM, jobs that named no size go first, and Hostler itself last."""
    with contextlib.suppress(OSError):
        _OOM_SCORE.write_bytes(b"500" if brief.launch.memory_asked else b"1000")


def _become(brief: Brief, env: dict[str, str], output: int, failures: int) -> NoReturn:
    try:
        os.write(failures, msgspec.json.encode(_try(brief, env, output)))
    finally:
        os._exit(1)


def _try(brief: Brief, env: dict[str, str], output: int) -> Exit:
    """It enters its directory as its own account, so that it gets nowhere that this could not."""
    argv, account, launch = _argv(brief), brief.account, brief.launch
    try:
        signal.set_wakeup_fd(-1)
        for number in (*_IGNORED, *HANDLED):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED)
        os.setsid()
        os.dup2(output, 1)
        os.dup2(output, 2)
        if brief.cgroup:
            brief.cgroup.enter()
        _offer_to_the_oom_killer(brief)
        if account:
            os.fchown(output, account.uid, account.gid)  # or it could not open /dev/stderr
            account.enter()
    except OSError as error:
        return exits.node_fault(error)
    if account and not all(os.access(each, os.W_OK) for each in brief.directories):
        return exits.not_started(
            f"{account.name} cannot reach {brief.checkpoint_dir}; keep agent.dir and agent.checkpoint_root "
            "where every user may pass, such as under /var/lib"
        )
    if brief.card_mib:
        env |= caps.variables(launch.command, brief.workdir, env, launch.gpu_memory_mib, brief.card_mib)
    try:
        os.chdir(brief.workdir)
        os.execvpe(argv[0], argv, env)
    except OSError as error:
        return exits.not_executed(brief, argv[0], error)
