"""Where a service's next replica should go, so that no one zone or node takes all of them with it."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from hostler.ledger.entries import Service
from hostler.ledger.state import State
from hostler.placement.fit import Need, fits
from hostler.placement.room import Room
from hostler.proto.job import Member


def nodes_of(state: State, service: Service) -> Counter[str]:
    """How many replicas that are to stay it has on each node that is heard from."""
    replicas = (state.jobs[each] for each in service.live)
    members = (live.members[0] for each in replicas if (live := each.live_attempt) and not each.cancelled_by)
    return Counter(member.booking.node for member in members if not state.is_silent(member))


def tiers(state: State, rooms: Mapping[str, Room], has: Counter[str]) -> list[list[str]]:
    """The nodes, by how many replicas their zone has. Those with no zone count as one."""
    in_zone: Counter[str | None] = Counter()
    for name, replicas in has.items():
        in_zone[state.nodes[name].info.zone] += replicas
    by_count = defaultdict(list)
    for name, room in rooms.items():
        by_count[in_zone[room.info.zone]].append(name)
    return [by_count[each] for each in sorted(by_count)]


def best(need: Need, rooms: Mapping[str, Room], names: list[str], has: Counter[str]) -> Member | None:
    """Within a zone replicas are packed, which leaves whole nodes to lend. Without zones they are spread."""
    on_gpus = bool(need.shape.gpus or need.shape.gpu_memory_mib)

    def crowding(node: str) -> tuple[bool, int]:
        info = rooms[node].info
        return bool(info.gpus) and not on_gpus, 0 if info.zone else has[node]

    found = fits(need, map(rooms.__getitem__, names))
    fit = min(found, key=lambda each: (crowding(each.member.node), each.cost), default=None)
    return fit.member if fit else None
