"""A stand-in GPU with memory and compute, shared between processes through a directory.

    UUID/memory    the card's size in MiB; locked while an allocation is decided
    UUID/busy      nanoseconds computed so far; locked by whoever is computing
    UUID/PID.mib   what a process holds; locked by it, so that it is freed however the process ends

The tests' fake NVML library reads the same files.
"""

import contextlib
import fcntl
import os
import time
from pathlib import Path

from hostler.proto.files import is_locked, write_atomically

DIR_VARIABLE = "HOSTLER_EMULATED_GPUS"
_SLICE_S = 0.05


class OutOfGpuMemoryError(MemoryError):
    pass


class Card:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._held: int | None = None

    @classmethod
    def create(cls, path: Path, memory_mib: int) -> "Card":
        path.mkdir(parents=True, exist_ok=True)
        write_atomically(path / "memory", b"%d\n" % memory_mib)
        (path / "busy").touch()
        return cls(path)

    @classmethod
    def visible(cls) -> list["Card"]:
        """The emulated cards that this job was given."""
        directory = os.environ.get(DIR_VARIABLE)
        uuids = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        return [cls(Path(directory, uuid)) for uuid in uuids if directory and uuid]

    @property
    def memory_mib(self) -> int:
        return int((self.path / "memory").read_text())

    def holders(self) -> dict[int, int]:
        """MiB by process id."""
        held = {}
        for path in self.path.glob("*.mib"):
            with contextlib.suppress(OSError, ValueError):
                if is_locked(path):
                    held[int(path.stem)] = int(path.read_text())
        return held

    def busy_ns(self) -> int:
        with contextlib.suppress(ValueError):
            return int((self.path / "busy").read_text())
        return 0

    def allocate(self, mib: int) -> None:
        with (self.path / "memory").open() as memory:
            fcntl.flock(memory, fcntl.LOCK_EX)
            holders = self.holders()
            for path in self.path.glob("*.mib"):
                if int(path.stem) not in holders:
                    path.unlink()
            if mib > (free_mib := self.memory_mib - sum(holders.values())):
                raise OutOfGpuMemoryError(f"the emulated GPU has {free_mib} MiB free, not {mib}")
            if self._held is None:
                self._held = os.open(self.path / f"{os.getpid()}.mib", os.O_RDWR | os.O_CREAT, 0o600)
                fcntl.flock(self._held, fcntl.LOCK_EX)
            os.pwrite(self._held, b"%20d" % (holders.get(os.getpid(), 0) + mib), 0)

    def compute(self, seconds: float) -> None:
        """Has the card to itself for this long in all, a slice at a time, as tenants of a real one do."""
        while seconds > 0:
            with (self.path / "busy").open("r+b", buffering=0) as busy:
                fcntl.flock(busy, fcntl.LOCK_EX)
                began = time.monotonic()
                time.sleep(min(seconds, _SLICE_S))
                spent_s = time.monotonic() - began
                busy.write(b"%20d" % (self.busy_ns() + spent_s * 1e9))
            seconds -= spent_s
            time.sleep(0.0005)  # flock is not fair: without a pause the same process takes it again
