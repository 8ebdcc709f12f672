"""A shim's suspensions. Each runs in a thread, so that the shim goes on reading output and obeying stops."""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil

from hostler.agent import tree
from hostler.agent.directory import Brief
from hostler.agent.suspend.calls import Calls, EmulatedCalls
from hostler.agent.suspend.cuda import CudaCalls
from hostler.agent.suspend.mover import Mover, NotNowError, RuinedError
from hostler.proto.job import Answer, MakeWay
from hostler.proto.units import format_size

_TRY_AGAIN_S = 1.0


class Suspender:
    """`ruined` says why the job has to be ended. `on_change` is called from the thread."""

    def __init__(self, brief: Brief, locks: Path, on_change: Callable[[], None]) -> None:
        self.answer: Answer | None = None
        self.ruined: str | None = None
        self._brief = brief
        self._locks = locks
        self._on_change = on_change
        self._calls = _calls_for(brief)
        self._mover = Mover(self._calls, self.processes, brief.cgroup, not brief.launch.gpu_memory_mib)
        self._thread: threading.Thread | None = None
        self._number = 0
        self._go_on = threading.Event()
        self._stopping = False
        self._cores: Sequence[int] | None = None
        # The seconds spent away so far, and since when it is away now.
        self._away: tuple[float, float | None] = (0.0, None)

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def away_s(self, now: float) -> float:
        earlier_s, since = self._away
        return earlier_s if since is None else earlier_s + max(0.0, now - since)

    def processes(self) -> list[psutil.Process]:
        return [process for process in tree.descendants() if process.pid != self._calls.helper_pid]

    def obey(self, order: MakeWay, cores: Sequence[int]) -> None:
        if order.number > self._number and not self.busy and not self._stopping:
            self._number, self._cores = order.number, None
            self._go_on.clear()
            self._thread = threading.Thread(target=self._cycle, args=(order,), daemon=True)
            self._thread.start()
        elif order.number == self._number and order.resume:
            self._cores = cores
            self._go_on.set()

    def stop(self) -> None:
        """The job is thawed to take its signal. It gets its GPUs back only if they are still its own."""
        self._stopping = True
        self._go_on.set()

    def _cycle(self, order: MakeWay) -> None:
        try:
            self._lend_ram(order.image_mib)
            self._out_and_back(order)
            self._lend_ram(0)
        except RuinedError as error:
            self.ruined = str(error)
        except Exception as error:  # nobody knows in what state the job is, so it must not hang there
            self.ruined = f"Hostler failed: {error!r}"
        finally:
            self._calls.close()
            self._on_change()

    def _out_and_back(self, order: MakeWay) -> None:
        number, began_at, began = order.number, time.time(), time.monotonic()
        earlier_s = self._away[0]
        self._away = (earlier_s, began)
        try:
            self._mover.out(order.image_mib, self._check_ram)
        except Exception as error:  # whatever went wrong, the job can be put back as it was
            self._away = (earlier_s, None)
            lasting = not isinstance(error, NotNowError) or error.lasting
            refusal = Answer(number=number, state="refused", at=began_at, reason=str(error), lasting=lasting)
            self._back(lambda _: self._say(refusal))
            self._say(refusal)
            return
        if not self._stopping:
            self._say(Answer(number=number, state="suspended", at=began_at, took_s=time.monotonic() - began))
            self._go_on.wait()
            if self._cores is None:
                self._mover.thaw()
                return
            with contextlib.suppress(OSError):
                tree.pin(
                    os.getpid(), lambda: [p.pid for p in self.processes()], self._cores, self._brief.cgroup
                )
        took_s = self._back(
            lambda why: self._say(Answer(number=number, state="blocked", at=began_at, reason=why))
        )
        self._away = (self.away_s(time.monotonic()), None)
        self._say(Answer(number=number, state="resumed", at=time.time(), took_s=took_s))

    def _back(self, on_hindrance: Callable[[str], None]) -> float:
        """Tries until it works, and returns how long the last try took."""
        while True:
            began = time.monotonic()
            try:
                with self._alone_on_the_cards():
                    self._mover.back()
                return time.monotonic() - began
            except NotNowError as error:
                on_hindrance(str(error))
            if self._stopping:
                self._mover.thaw()
            time.sleep(_TRY_AGAIN_S)

    def _say(self, answer: Answer) -> None:
        self.answer = answer
        self._on_change()

    @contextlib.contextmanager
    def _alone_on_the_cards(self) -> Iterator[None]:
        """Or two tenants could each find the same memory free."""
        with contextlib.ExitStack() as stack:
            for uuid in sorted(self._brief.launch.gpus):
                with contextlib.suppress(OSError):
                    fcntl.flock(stack.enter_context((self._locks / f"{uuid}.lock").open("a")), fcntl.LOCK_EX)
            yield

    def _lend_ram(self, image_mib: int) -> None:
        """The driver keeps the image in the job's own processes, where it counts against their limit."""
        if self._brief.cgroup:
            with contextlib.suppress(OSError):
                self._brief.cgroup.resize(self._brief.launch.memory_mib + image_mib)

    def _check_ram(self, size_mib: int) -> None:
        """A job that named no `memory` uses more than is booked, and the next one may do the same."""
        launch = self._brief.launch
        if launch.gpus and not self._calls.real:
            return
        needed_mib = size_mib + (0 if launch.memory_asked else tree.own_mib(self.processes()))
        if (free_mib := psutil.virtual_memory().available >> 20) < needed_mib:
            has, needs = format_size(free_mib), format_size(needed_mib)
            raise NotNowError(f"the node has {has} of RAM unused, and it would be safe with {needs}")


def _calls_for(brief: Brief) -> Calls:
    uuids = brief.launch.gpus
    if uuids and brief.emulator_dir is None:
        return CudaCalls(uuids, brief.driver_timeout_s)
    return EmulatedCalls([Path(brief.emulator_dir or "", uuid) for uuid in uuids], brief.driver_timeout_s)
