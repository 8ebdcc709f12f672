"""The order of the steps, each way. The driver's traps decide it:

- It cannot reach a frozen process. So the job is frozen last, and thawed first.
- A restore that runs out of GPU memory ruins the process for good. So none begins without the room.
- NVML stops listing a process that is checkpointed. So each is noted before anything is done to it.
"""

import contextlib
import time
from collections.abc import Callable, Collection
from pathlib import Path

import psutil

from hostler.agent import tree
from hostler.agent.cgroups import Cgroup
from hostler.agent.suspend.calls import NOT_READY, Calls, CardMemory, DriverError, Move, ProcessState
from hostler.proto.units import format_size

# A job may start another CUDA process while its first are being moved.
_ROUNDS = 3
_FREED_WITHIN_S = 2.0
_RESTORE_MARGIN_MIB = 256
# What a card may show as used with no process on it.
_IDLE_MIB = 128


class NotNowError(Exception):
    """The job is unharmed. If `lasting`, another try would end the same way."""

    def __init__(self, reason: str, lasting: bool = False) -> None:
        super().__init__(reason)
        self.lasting = lasting


class RuinedError(Exception):
    """The job can never use its GPU again."""


class Mover:
    def __init__(
        self, calls: Calls, processes: Callable[[], list[psutil.Process]], cgroup: Cgroup | None = None
    ) -> None:
        self._calls = calls
        self._processes = processes
        self._cgroup = cgroup
        self._frozen = False
        self._moved: list[psutil.Process] = []
        self._size_mib = 0
        self._needs_mib: list[int] = []

    def out(self, most_mib: int, check_ram: Callable[[int], None] = lambda _: None) -> None:
        """After a NotNowError, `back` undoes whatever was done."""
        self._size_mib, self._needs_mib = 0, []
        try:
            for _ in range(_ROUNDS):
                if (left_mib := self._round(most_mib, check_ram)) is None:
                    return
                self.thaw()
        except DriverError as error:
            raise NotNowError(str(error), lasting=error.code != NOT_READY) from None
        raise NotNowError(f"{format_size(left_mib or 0)} of GPU memory stayed in use", lasting=True)

    def back(self) -> None:
        """It can be repeated after a NotNowError, and takes up each process in the state that it is in."""
        try:
            if self._needs_mib and any(map(tree.is_alive, self._moved)):
                for card, need_mib in zip(self._calls.memory(), self._needs_mib, strict=True):
                    if card.free_mib < need_mib:
                        has, needs = format_size(card.free_mib), format_size(need_mib)
                        raise NotNowError(f"GPU {card.number} has {has} free, and it needs {needs}")
            self._needs_mib = []
            self.thaw()
            for process in self._moved:
                self._restore(process)
            for process in self._moved:
                if self._state(process) == ProcessState.LOCKED:
                    self._move("Unlock", process)
        except DriverError as error:
            raise NotNowError(str(error)) from None
        self._moved = []

    def thaw(self) -> None:
        if self._frozen:
            tree.thaw(self._processes(), self._cgroup)
            self._frozen = False

    def _round(self, most_mib: int, check_ram: Callable[[int], None]) -> int | None:
        """None if the job is out, and otherwise the GPU memory that it still has."""
        users = [p for p in self._processes() if p not in self._moved and self._state(p) is not None]
        if any(map(_runs_nccl, users)):
            raise NotNowError("it uses NCCL, which does not survive being suspended", lasting=True)
        for process in users:
            self._moved.append(process)
            self._move("Lock", process)
        pids = {process.pid for process in self._processes()}
        before = self._calls.memory()
        # In a container NVML may give the host's process ids, and then all that is used counts as the job's.
        by_pid = not self._calls.real or tree.in_first_namespace()
        by_pid = by_pid or any(pids & (card.holders or {}).keys() for card in before)
        sizes = [_held_mib(card, pids if by_pid else None) or 0 for card in before]
        self._size_mib += sum(sizes)
        if self._size_mib > most_mib:
            size, booked = format_size(self._size_mib), format_size(most_mib)
            raise NotNowError(f"its GPU memory grew to {size}, and {booked} of RAM was booked for it")
        check_ram(sum(sizes))
        earlier = self._needs_mib or [0] * len(sizes)
        try:
            for process in users:
                self._move("Checkpoint", process)
        except DriverError:
            self._needs_mib = self._needs_mib or [card.free_mib for card in before]
            raise
        self._frozen = True
        tree.freeze(self._processes, self._cgroup)
        pids = {process.pid for process in self._processes()}
        self._needs_mib = [was + size for was, size in zip(earlier, sizes, strict=True)]
        deadline = time.monotonic() + _FREED_WITHIN_S
        while True:
            after = self._calls.memory()
            left = [mib for card in after if (mib := _held_mib(card, pids if by_pid else None)) is not None]
            if not left or time.monotonic() > deadline:
                break
            time.sleep(0.05)
        # It has had all that it needs with no more than is free now.
        margin_mib = _RESTORE_MARGIN_MIB if self._calls.real else 0
        self._needs_mib = [
            min(need + margin_mib, card.free_mib) for need, card in zip(self._needs_mib, after, strict=True)
        ]
        return sum(left) if left else None

    def _restore(self, process: psutil.Process) -> None:
        state = self._state(process)
        if state == ProcessState.FAILED:
            raise RuinedError("the driver has marked it as failed")
        if state == ProcessState.IN_TRANSIT or (state is None and tree.is_alive(process)):
            raise NotNowError(f"the driver is still busy with process {process.pid}")
        if state == ProcessState.CHECKPOINTED:
            try:
                self._move("Restore", process)
            except DriverError as error:
                raise error if error.code is None else RuinedError(str(error)) from None

    def _state(self, process: psutil.Process) -> ProcessState | None:
        return self._calls.state(process.pid) if tree.is_alive(process) else None

    def _move(self, move: Move, process: psutil.Process) -> None:
        try:
            self._calls.move(move, process.pid, self._size_mib if move in ("Checkpoint", "Restore") else 0)
        except DriverError:
            if tree.is_alive(process):
                raise


def _held_mib(card: CardMemory, pids: Collection[int] | None) -> int | None:
    """None if the job is not on the card."""
    if pids is None or card.holders is None:
        return card.used_mib if card.used_mib > _IDLE_MIB else None
    held = [mib for pid, mib in card.holders.items() if pid in pids]
    return sum(held) if held else None


def _runs_nccl(process: psutil.Process) -> bool:
    """Every PyTorch process has the library loaded. Only one that uses it has its threads."""
    for name in Path(f"/proc/{process.pid}/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if name.read_bytes().startswith((b"pt_nccl_", b"NCCL")):
                return True
    return False
