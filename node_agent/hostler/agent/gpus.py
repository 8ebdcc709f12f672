"""Watches the node's GPUs from threads of their own, because a call to a sick card can block for ever."""

import asyncio
import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil
from msgspec.structs import replace

from hostler.agent import tree
from hostler.agent.drivers import Driver, Emulated, Nvml, Sample
from hostler.agent.suspend import ability
from hostler.proto.config import AgentConfig
from hostler.proto.messages import HEARTBEAT_S, GpuUse
from hostler.proto.node import Gpu

_START_WITHIN_S = 120
_ANSWER_WITHIN_S = 5

T = TypeVar("T")


class _Seen(NamedTuple):
    use: GpuUse
    at: float
    busy_s: float = 0.0

    def busy_by(self, now: float) -> float:
        return self.busy_s + (self.use.percent or 0) / 100 * (now - self.at)


class GpuWatch:
    def __init__(self, shim_pids: Callable[[], Collection[int]]) -> None:
        self.gpus: list[Gpu] = []
        self.notes: list[str] = []
        self.driver_version: str | None = None
        self._shim_pids = shim_pids
        self._no_suspend: dict[str, str] = {}
        self._latest: dict[str, _Seen] = {}

    async def start(self, config: AgentConfig, home: Path, agent_id: str) -> None:
        drivers: list[Driver] = []
        real_count = 0
        if config.gpus != "none":
            try:
                nvml = await asyncio.wait_for(_in_daemon_thread(lambda: Nvml(config.gpus)), _START_WITHIN_S)
            except TimeoutError:
                self.notes.append(f"NVML did not start within {_START_WITHIN_S}s, so no real GPU is used")
            else:
                drivers.append(nvml)
                self.notes, self.driver_version, real_count = nvml.notes, nvml.version, nvml.count
                self._no_suspend = await _in_daemon_thread(lambda: ability.find(config, home, nvml))
        drivers.append(Emulated(config, home / "emulated", agent_id, real_count))
        for driver in drivers:
            for gpu in driver.gpus:
                self.gpus.append(gpu)
                self._latest[gpu.uuid] = _Seen(GpuUse(), time.monotonic())
                threading.Thread(target=self._watch, args=(driver, gpu), daemon=True).start()

    def uses(self) -> dict[str, GpuUse]:
        stuck = GpuUse(fault=f"the driver has not answered for over {_ANSWER_WITHIN_S}s")
        oldest = time.monotonic() - HEARTBEAT_S - _ANSWER_WITHIN_S
        return {
            uuid: replace(use if at > oldest else stuck, no_suspend=self._no_suspend.get(uuid))
            for uuid, (use, at, _) in self._latest.items()
        }

    def busy_s(self, uuid: str) -> float | None:
        """How long the card has computed so far, if its driver tells."""
        seen = self._latest.get(uuid)
        return seen.busy_by(time.monotonic()) if seen and seen.use.percent is not None else None

    def _watch(self, driver: Driver, gpu: Gpu) -> None:
        pids_are_ours = gpu.emulated or tree.in_first_namespace()
        while True:
            sample = driver.sample(gpu)
            ours_mib = self._ours_mib(sample) if pids_are_ours else None
            use = GpuUse(
                used_mib=sample.used_mib, ours_mib=ours_mib, percent=sample.percent, fault=sample.fault
            )
            now = time.monotonic()
            self._latest[gpu.uuid] = _Seen(use, now, self._latest[gpu.uuid].busy_by(now))
            time.sleep(HEARTBEAT_S)

    def _ours_mib(self, sample: Sample) -> int | None:
        if sample.holders is None:
            return None
        shims = self._shim_pids()
        ours_mib = 0
        for pid, mib in sample.holders.items():
            with contextlib.suppress(psutil.Error):
                ours_mib += mib * any(parent.pid in shims for parent in psutil.Process(pid).parents())
        return ours_mib


async def _in_daemon_thread(call: Callable[[], T]) -> T:
    """An executor's thread would be waited for at exit."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
