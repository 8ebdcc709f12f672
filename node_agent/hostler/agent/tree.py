"""Finding, weighing, signalling and freezing the processes of one member."""

import contextlib
import os
import re
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import psutil

from hostler.agent.cgroups import Cgroup
from hostler.agent.directory import MARK_VARIABLE

_FIRST_PID_NAMESPACE = 0xEFFFFFFC  # PROC_PID_INIT_INO
_STOPS_WITHIN_S = 2.0


def descendants() -> list[psutil.Process]:
    """For a subreaper these are all of them, since an orphan becomes its child."""
    return psutil.Process().children(recursive=True)


def strays(key: str, cgroup: Cgroup | None) -> list[psutil.Process]:
    """What is left of a member whose shim is gone."""
    found = []
    pids = cgroup.pids() if cgroup else psutil.pids()
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if cgroup:
                found.append(process)
            elif process.environ().get(MARK_VARIABLE) == key:
                found += [process, *process.children(recursive=True)]
    return found


def send(processes: Iterable[psutil.Process], number: int) -> None:
    """psutil checks the start time first, so a process id that was reused is left alone."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def is_loader_worker(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.name() == "pt_data_worker"
    return False


def in_first_namespace() -> bool:
    """Whether our process ids are the host's, which are the ones that NVML may give."""
    return os.stat("/proc/self/ns/pid").st_ino == _FIRST_PID_NAMESPACE


def freeze(find: Callable[[], list[psutil.Process]], cgroup: Cgroup | None) -> None:
    """Without a cgroup's freezer, parents are stopped first, so that none sees a child of its stop."""
    if cgroup and cgroup.freeze(True):
        return
    deadline = time.monotonic() + _STOPS_WITHIN_S
    while running := [process for process in find() if not _is_still(process)]:
        send(running, signal.SIGSTOP)
        if time.monotonic() > deadline:  # one that is stuck in the kernel stops as it comes out
            return
        time.sleep(0.002)


def thaw(processes: Sequence[psutil.Process], cgroup: Cgroup | None) -> None:
    if not (cgroup and cgroup.freeze(False)):
        send(reversed(processes), signal.SIGCONT)


def pin(processes: Iterable[psutil.Process], cores: Sequence[int], cgroup: Cgroup | None) -> None:
    """Moves a frozen job and its shim to other cores. On the same ones, it keeps its own pinning."""
    if os.sched_getaffinity(os.getpid()) == set(cores):
        return
    if cgroup:
        with contextlib.suppress(OSError):
            cgroup.pin(cores)
    for process in (psutil.Process(), *processes):
        with contextlib.suppress(psutil.Error):
            for thread in process.threads():
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(thread.id, cores)


def _is_still(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)
    return True


def any_in_session(processes: Iterable[psutil.Process], session: int) -> bool:
    for process in processes:
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def exceeds(processes: list[psutil.Process], limit_mib: int) -> bool:
    """Counts what a cgroup could not reclaim: no mapped files, and shared pages only once."""
    resident = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            resident += process.memory_info().rss
    return resident > limit_mib << 20 and own_mib(processes) > limit_mib


def own_mib(processes: Iterable[psutil.Process]) -> int:
    return sum(map(_own_bytes, processes)) >> 20


def _own_bytes(process: psutil.Process) -> int:
    try:
        text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    except OSError:
        return 0
    kib = re.findall(r"^Pss_(?:Anon|Shmem): +(\d+)", text, re.MULTILINE) or re.findall(r"\nPss: +(\d+)", text)
    return sum(map(int, kib)) << 10
