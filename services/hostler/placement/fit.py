"""How well one member fits one node, or what it lacks there."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from hostler.ledger.state import Books
from hostler.placement.topology import closest, spread
from hostler.proto import limits
from hostler.proto.job import Member, Shape
from hostler.proto.node import Gpu, NodeInfo


@dataclass(slots=True)
class Room:
    """A node during one pass. `gpus` are the healthy ones, and `offers` is None without a broker."""

    info: NodeInfo
    books: Books
    gpus: list[Gpu]
    offers: Mapping[int, int] | None
    reserve_mib: int

    @property
    def free_gpus(self) -> list[Gpu]:
        return [gpu for gpu in self.gpus if self.books.is_free(gpu.uuid)]

    def spare_mib(self, gpu: Gpu) -> int:
        """What one more tenant could have. Without the broker, a tenant gets only a card of its own."""
        if gpu.uuid in self.books.owners:
            return 0
        if self.offers is not None:
            return max(0, self.offers.get(gpu.index, 0) - self.books.lent_mib(gpu.uuid))
        return gpu.lendable_mib(self.reserve_mib) if self.books.is_free(gpu.uuid) else 0


class Peak(NamedTuple):
    """The most of each thing that any node has free. It spares a full cluster a search for every queue."""

    gpus: int
    gpu_memory_mib: int
    cpus: int
    memory_mib: int

    @classmethod
    def of(cls, rooms: Collection[Room]) -> "Peak":
        return cls(
            max((len(room.free_gpus) for room in rooms), default=0),
            max((room.spare_mib(gpu) for room in rooms for gpu in room.gpus), default=0),
            max((room.info.cpus - room.books.cpus for room in rooms), default=0),
            max((room.info.memory_mib - room.books.memory_mib for room in rooms), default=0),
        )

    def rules_out(self, shape: Shape) -> bool:
        needs = (shape.gpus, shape.gpu_memory_mib, shape.least_cpus, shape.memory_mib)
        return any(need > most for need, most in zip(needs, self, strict=True))


class Lack(IntEnum):
    GPUS = 1
    GPU_MEMORY = 2
    CPUS = 3
    MEMORY = 4
    PLACE = 5


class Miss(NamedTuple):
    room: Room
    lack: Lack
    free: int


class Fit(NamedTuple):
    """Of several fits, the one with the lowest `cost` is taken."""

    cost: tuple[int, ...]
    member: Member


def fit(shape: Shape, room: Room) -> Fit | Miss:
    info, books = room.info, room.books
    free = room.free_gpus
    opens_node = not books.members
    gpus: list[Gpu] = []
    cost: tuple[int, ...]
    if shape.gpus:
        by_model = defaultdict(list)
        for gpu in free:
            if gpu.is_a(shape.gpu_model):
                by_model[gpu.label].append(gpu)
        enough = [alike for alike in by_model.values() if len(alike) >= shape.gpus]
        if not enough:
            return Miss(room, Lack.GPUS, max(map(len, by_model.values()), default=0))
        alike = min(enough, key=lambda alike: (alike[0].emulated, len(alike)))
        gpus = closest(alike, shape.gpus)
        cost = (gpus[0].emulated, len(free) == len(info.gpus), spread(gpus), len(free))
    elif shape.gpu_memory_mib:
        cards = [gpu for gpu in room.gpus if gpu.is_a(shape.gpu_model)]
        roomy = [gpu for gpu in cards if room.spare_mib(gpu) >= shape.gpu_memory_mib]
        if not roomy:
            return Miss(room, Lack.GPU_MEMORY, max(map(room.spare_mib, cards), default=0))
        card = min(roomy, key=lambda gpu: (gpu.emulated, gpu in free, room.spare_mib(gpu)))
        gpus = [card]
        cost = (card.emulated, card in free, len(free) == len(info.gpus), room.spare_mib(card), len(free))
    else:
        # Cores beside a free GPU are worth more than cores elsewhere.
        cost = (bool(free), bool(info.gpus))

    free_cpus, free_mib = info.cpus - books.cpus, info.memory_mib - books.memory_mib
    if free_cpus < shape.least_cpus:
        return Miss(room, Lack.CPUS, max(0, free_cpus))
    if free_mib < shape.memory_mib:
        return Miss(room, Lack.MEMORY, max(0, free_mib))
    if books.members >= limits.JOBS_PER_NODE:
        return Miss(room, Lack.PLACE, 0)
    member = Member(
        node=info.name,
        gpus=tuple(gpu.uuid for gpu in gpus),
        gpu_memory_mib=shape.gpu_memory_mib,
        cpus=shape.cpus or _even_share(room, shape.gpus or shape.gpu_memory_mib / gpus[0].memory_mib),
        memory_mib=shape.memory_mib,
    )
    return Fit((*cost, opens_node, free_cpus, free_mib), member)


def _even_share(room: Room, gpus: float) -> int:
    """The cores of a `cpus: auto` job: its GPUs' part of the node's, and of those still free.

    An eighth of the cores is not shared out, so that a CPU job can start while every GPU is busy.
    """
    info = room.info
    shared_out = info.cpus - (info.cpus + 7) // 8
    of_the_free = (info.cpus - room.books.cpus) * gpus / max(1, len(room.free_gpus))
    return max(1, int(min(shared_out * gpus / len(info.gpus), of_the_free)))
