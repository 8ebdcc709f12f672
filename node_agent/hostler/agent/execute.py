"""How a shim starts its job's first process."""

import contextlib
import os
import shutil
import signal
from pathlib import Path
from typing import NoReturn

import msgspec

from hostler.agent import exits
from hostler.agent.directory import Brief
from hostler.proto.job import Exit

_SHELL = shutil.which("bash") or "/bin/sh"
_OOM_SCORE = Path("/proc/self/oom_score_adj")
_IGNORED = (signal.SIGPIPE, signal.SIGXFSZ)  # by Python


def execute(brief: Brief, env: dict[str, str], output: int) -> int | Exit:
    """Its process id, or why it did not start. Signals that the shim handles go back to their defaults."""
    with contextlib.suppress(OSError):
        if not (brief.cgroup or brief.account):
            return _spawn(brief, env, output)
    try:
        reading, writing = os.pipe()
        if (pid := os.fork()) == 0:
            _become(brief, env, output, writing)
    except OSError as error:
        return exits.node_fault(error)
    os.close(writing)
    with open(reading, "rb", buffering=0) as pipe:
        if not (said := pipe.read()):
            return pid
    os.waitpid(pid, 0)
    return msgspec.json.decode(said, type=Exit)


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
    argv, account = _argv(brief), brief.account
    try:
        signal.set_wakeup_fd(-1)
        for number in _IGNORED:
            signal.signal(number, signal.SIG_DFL)
        os.setsid()
        os.dup2(output, 1)
        os.dup2(output, 2)
        if brief.cgroup:
            brief.cgroup.enter()
        _offer_to_the_oom_killer(brief)
        if account:
            account.enter()
    except OSError as error:
        return exits.node_fault(error)
    if account and not all(os.access(each, os.W_OK) for each in brief.directories):
        return exits.not_started(
            f"{account.name} cannot reach {brief.checkpoint_dir}; keep agent.dir and agent.checkpoint_root "
            "where every user may pass, such as under /var/lib"
        )
    try:
        os.chdir(brief.workdir)
        os.execvpe(argv[0], argv, env)
    except OSError as error:
        return exits.not_executed(brief, argv[0], error)
