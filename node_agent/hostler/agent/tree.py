"""Finding, weighing and signalling the processes of one member."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

import psutil

from hostler.agent.cgroups import Cgroup
from hostler.agent.directory import MARK_VARIABLE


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
    return resident > limit_mib << 20 and sum(map(_own_bytes, processes)) > limit_mib << 20


def _own_bytes(process: psutil.Process) -> int:
    try:
        text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    except OSError:
        return 0
    kib = re.findall(r"^Pss_(?:Anon|Shmem): +(\d+)", text, re.MULTILINE) or re.findall(r"\nPss: +(\d+)", text)
    return sum(map(int, kib)) << 10
