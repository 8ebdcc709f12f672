"""What is booked on one node."""

from dataclasses import dataclass, field

from hostler.proto.job import Member
from hostler.proto.node import Gpu, NodeInfo


@dataclass(slots=True)
class Books:
    """Placement tries its plans on a copy. `gpuless_cpus` are those of the `cpus` that go with no GPU."""

    members: int = 0
    cpus: int = 0
    memory_mib: int = 0
    owners: dict[str, int] = field(default_factory=dict)  # GPU: job
    tenants: dict[str, dict[int, int]] = field(default_factory=dict)  # GPU: job: MiB
    ports: set[int] = field(default_factory=set)
    gpuless_cpus: int = 0

    def copy(self) -> "Books":
        tenants = {uuid: dict(jobs) for uuid, jobs in self.tenants.items()}
        owners, ports = dict(self.owners), set(self.ports)
        return Books(self.members, self.cpus, self.memory_mib, owners, tenants, ports, self.gpuless_cpus)

    def is_free(self, uuid: str) -> bool:
        return uuid not in self.owners and uuid not in self.tenants

    def lent_mib(self, uuid: str) -> int:
        return sum(self.tenants.get(uuid, {}).values())

    def booked_mib(self, gpu: Gpu) -> int:
        return gpu.memory_mib if gpu.uuid in self.owners else self.lent_mib(gpu.uuid)

    def fits(self, node: NodeInfo, member: Member) -> bool:
        memory_mib = {gpu.uuid: gpu.memory_mib for gpu in node.gpus}
        if len(memory_mib.keys() & member.gpus) != len(member.gpus):
            return False
        if member.gpu_memory_mib:
            gpus_fit = all(
                uuid not in self.owners and self.lent_mib(uuid) + member.gpu_memory_mib <= memory_mib[uuid]
                for uuid in member.gpus
            )
        else:
            gpus_fit = all(self.is_free(uuid) for uuid in member.gpus)
        return (
            gpus_fit
            and self.cpus + member.cpus <= node.cpus
            and (not member.memory_mib or self.memory_mib + member.memory_mib <= node.memory_mib)
            and self.ports.isdisjoint(member.ports)
        )

    def add(self, job: int, member: Member) -> None:
        self.members += 1
        self.cpus += member.cpus
        self.gpuless_cpus += 0 if member.gpus else member.cpus
        self.memory_mib += member.memory_mib
        self.ports.update(member.ports)
        for uuid in member.gpus:
            if member.gpu_memory_mib:
                self.tenants.setdefault(uuid, {})[job] = member.gpu_memory_mib
            else:
                self.owners[uuid] = job

    def remove(self, job: int, member: Member) -> None:
        self.members -= 1
        self.cpus -= member.cpus
        self.gpuless_cpus -= 0 if member.gpus else member.cpus
        self.memory_mib -= member.memory_mib
        self.ports.difference_update(member.ports)
        for uuid in member.gpus:
            if member.gpu_memory_mib:
                del self.tenants[uuid][job]
                if not self.tenants[uuid]:
                    del self.tenants[uuid]
            else:
                del self.owners[uuid]
