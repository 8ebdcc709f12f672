"""Where facts about GPUs come from: NVML, or the emulator. Any call here may block."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from hostler.agent.emulator import Card
from hostler.proto.config import AgentConfig
from hostler.proto.node import Gpu
from hostler.proto.problems import UserError

_NVLINK_ISLAND = 4


class Sample(NamedTuple):
    """`holders` is MiB by process id, or None if the driver does not tell."""

    used_mib: int | None = None
    percent: int | None = None
    holders: dict[int, int] | None = None
    fault: str | None = None


class Driver(Protocol):
    gpus: list[Gpu]

    def sample(self, gpu: Gpu) -> Sample: ...


class Nvml:
    """`wanted` is "all", or NVML indexes and UUIDs with commas between them."""

    def __init__(self, wanted: str) -> None:
        import pynvml

        self._nvml = pynvml
        self._handles: dict[str, Any] = {}
        self.gpus: list[Gpu] = []
        self.notes: list[str] = []
        self.version: str | None = None
        self.count = 0
        try:
            pynvml.nvmlInit()
            self.version = pynvml.nvmlSystemGetDriverVersion()
            self.count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
                self.notes.append(f"NVML did not start, so no real GPU is used: {error}")
        names = None if wanted == "all" else {name.strip() for name in wanted.split(",")}
        unseen = set(names or ())
        handles = {}
        for index in range(self.count):
            unseen.discard(str(index))
            with self._noting(index):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                uuid = pynvml.nvmlDeviceGetUUID(handle)
                unseen.discard(uuid)
                if names is None or names & {str(index), uuid}:
                    if self._optional(pynvml.nvmlDeviceGetMigMode, handle, otherwise=[0])[0]:
                        self.notes.append(f"GPU {index} is not used: it is in MIG mode")
                    else:
                        handles[index] = self._handles[uuid] = handle
        if unseen and not self.notes:
            raise UserError(f"agent.gpus: this machine has no GPU {', '.join(map(repr, sorted(unseen)))}")
        for index in handles:
            with self._noting(index):
                self.gpus.append(self._describe(index, handles))

    def sample(self, gpu: Gpu) -> Sample:
        nvml, handle = self._nvml, self._handles[gpu.uuid]
        try:
            memory = self._memory(handle)
            rates = self._optional(nvml.nvmlDeviceGetUtilizationRates, handle)
            processes = self._optional(nvml.nvmlDeviceGetComputeRunningProcesses, handle)
        except nvml.NVMLError as error:
            return Sample(fault=f"NVML: {error}")
        known = processes is not None and all(process.usedGpuMemory is not None for process in processes)
        holders = {process.pid: process.usedGpuMemory >> 20 for process in processes} if known else None
        return Sample(memory and memory[1], rates and rates.gpu, holders)

    def _describe(self, index: int, handles: dict[int, Any]) -> Gpu:
        nvml, handle = self._nvml, handles[index]
        memory = self._memory(handle)
        masks = self._optional(nvml.nvmlDeviceGetMemoryAffinity, handle, 1, nvml.NVML_AFFINITY_SCOPE_NODE)
        nvlinks = []
        for other, peer in handles.items():
            # This also covers cards that meet through an NVSwitch.
            with contextlib.suppress(nvml.NVMLError):
                link = nvml.NVML_P2P_CAPS_INDEX_NVLINK
                if (
                    other != index
                    and nvml.nvmlDeviceGetP2PStatus(handle, peer, link) == nvml.NVML_P2P_STATUS_OK
                ):
                    nvlinks.append(other)
        return Gpu(
            uuid=nvml.nvmlDeviceGetUUID(handle),
            index=index,
            model=nvml.nvmlDeviceGetName(handle),
            memory_mib=memory[0] if memory else 0,
            numa=masks[0].bit_length() - 1 if masks and masks[0].bit_count() == 1 else None,
            nvlinks=tuple(nvlinks),
        )

    def _memory(self, handle: Any) -> tuple[int, int] | None:
        """Usable and used MiB. A unified-memory device has neither, and an old driver only the first form."""
        nvml = self._nvml
        if info := self._optional(nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2):
            usable = info.total - info.reserved
        elif info := self._optional(nvml.nvmlDeviceGetMemoryInfo, handle):
            usable = info.total
        else:
            return None
        return usable >> 20, max(0, usable - info.free) >> 20

    def _optional(self, call: Any, *arguments: Any, otherwise: Any = None) -> Any:
        nvml = self._nvml
        try:
            return call(*arguments)
        except nvml.NVMLError as error:
            absent = (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_FUNCTION_NOT_FOUND)
            if error.value in (*absent, nvml.NVML_ERROR_NO_PERMISSION, nvml.NVML_ERROR_INSUFFICIENT_SIZE):
                return otherwise
            raise

    @contextlib.contextmanager
    def _noting(self, index: int) -> Iterator[None]:
        try:
            yield
        except self._nvml.NVMLError as error:
            self.notes.append(f"GPU {index} is not used: {error}")


class Emulated:
    """Cards are numbered after the real ones, and joined by NVLink in fours."""

    def __init__(self, config: AgentConfig, directory: Path, agent_id: str, first_index: int) -> None:
        self.gpus: list[Gpu] = []
        self._cards: dict[str, Card] = {}
        self._last: dict[str, tuple[int, int]] = {}
        numbers = range(config.emulate_gpus)
        for number in numbers:
            island = [n for n in numbers if n != number and n // _NVLINK_ISLAND == number // _NVLINK_ISLAND]
            gpu = Gpu(
                uuid=f"GPU-emulated-{agent_id[:8]}-{number}",
                index=first_index + number,
                model=config.gpu_model,
                memory_mib=int(config.gpu_memory),
                emulated=True,
                nvlinks=tuple(first_index + n for n in island),
            )
            self.gpus.append(gpu)
            self._cards[gpu.uuid] = Card.create(directory / gpu.uuid, gpu.memory_mib)

    def sample(self, gpu: Gpu) -> Sample:
        card = self._cards[gpu.uuid]
        try:
            now_ns, busy_ns, holders = time.monotonic_ns(), card.busy_ns(), card.holders()
        except OSError as error:
            return Sample(fault=str(error))
        then_ns, was_busy_ns = self._last.get(gpu.uuid, (0, busy_ns))
        self._last[gpu.uuid] = (now_ns, busy_ns)
        percent = round(100 * (busy_ns - was_busy_ns) / (now_ns - then_ns))
        return Sample(sum(holders.values()), max(0, min(100, percent)), holders)
