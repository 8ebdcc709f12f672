"""Why a job is waiting, as a sentence with numbers."""

from collections.abc import Mapping, Sequence

from hostler.placement.fit import Lack, Miss
from hostler.proto import limits
from hostler.proto.job import Shape
from hostler.proto.text import count
from hostler.proto.units import format_size


def no_room(shape: Shape, misses: Sequence[Miss], unavailable: Mapping[str, str]) -> str:
    """For each thing that is lacking, the node that came nearest. Both list only nodes big enough."""
    parts = []
    for lack in Lack:
        if lacking := [miss for miss in misses if miss.lack == lack]:
            nearest = max(lacking, key=lambda miss: miss.free)
            others = f", the most of {count(len(lacking), 'node')}" if len(lacking) > 1 else ""
            parts.append(_describe(shape, nearest) + others)
    sentence = "; or for ".join(parts) or "a node"
    if unavailable:
        name, why = min(unavailable.items())
        more = f" (and {len(unavailable) - 1} more)" if len(unavailable) > 1 else ""
        sentence += f"{';' if parts else ':'} {name} is unavailable{more}: {why}"
    return f"waiting for {sentence}"


def _describe(shape: Shape, miss: Miss) -> str:
    room, info = miss.room, miss.room.info
    gpu = "GPU" if shape.gpu_model is None else f"{shape.gpu_model} GPU"
    match miss.lack:
        case Lack.GPUS:
            total = sum(card.is_a(shape.gpu_model) for card in info.gpus)
            faulty = len(info.gpus) - len(room.gpus)
            note = f" and {faulty} faulty" if faulty else ""
            return f"{count(shape.gpus, gpu)}: {info.name} has {miss.free} of {total} free{note}"
        case Lack.GPU_MEMORY:
            note = " (the broker is not running, so no card is shared)" if room.offers is None else ""
            wanted = f"{format_size(shape.gpu_memory_mib)} of one {gpu}"
            return f"{wanted}: {info.name} has {format_size(miss.free)} free on its best card{note}"
        case Lack.CPUS:
            return f"{count(shape.least_cpus, 'core')}: {info.name} has {miss.free} of {info.cpus} free"
        case Lack.MEMORY:
            free = f"{format_size(miss.free)} of {format_size(info.memory_mib)} free"
            return f"{format_size(shape.memory_mib)} of RAM: {info.name} has {free}"
        case Lack.PLACE:
            return f"a job to end: {info.name} runs its limit of {limits.JOBS_PER_NODE:,}"
