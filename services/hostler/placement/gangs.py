"""Finds room for all the members of a job at once."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from hostler.placement.fit import Need, fits
from hostler.placement.room import Room
from hostler.proto.job import Member
from hostler.proto.node import NodeInfo

# A gang keeps to nodes that are alike in the first of these that it can.
_ALIKE: tuple[Callable[[NodeInfo], object], ...] = (
    lambda node: (node.storage, node.zone),
    lambda node: node.storage,
    lambda node: node.zone,
    lambda _: None,
)


def place(needs: Sequence[Need], rooms: Mapping[str, Room]) -> tuple[Member, ...] | None:
    """A node of its own for every member but the helpers, or none."""
    if own := needs[0].place:
        rooms = {own.node: rooms[own.node]} if own.node in rooms else {}
    mains = [need for need in needs if not need.helper]
    for members in _mains(mains, rooms):
        if len(mains) == len(needs):
            return members
        if whole := _with_helpers(members, needs[len(mains) :], rooms):
            return whole
    return None


def _mains(needs: Sequence[Need], rooms: Mapping[str, Room]) -> Iterator[tuple[Member, ...]]:
    """The best way first."""
    ranked = {
        n: [each.member for each in sorted(fits(n, rooms.values()), key=lambda f: f.cost)] for n in set(needs)
    }
    seen = set()
    for alike in _ALIKE if len(needs) > 1 else _ALIKE[-1:]:
        for kind in dict.fromkeys(alike(rooms[member.node].info) for member in ranked[needs[0]]):
            members: dict[str, Member] = {}
            for need in needs:
                free = (member for member in ranked[need] if member.node not in members)
                if not (member := next((m for m in free if alike(rooms[m.node].info) == kind), None)):
                    break
                members[member.node] = member
            else:
                if tuple(members) not in seen:
                    seen.add(tuple(members))
                    yield tuple(members.values())


def _with_helpers(
    mains: Sequence[Member], needs: Sequence[Need], rooms: Mapping[str, Room]
) -> tuple[Member, ...] | None:
    """Beside the others if they can be, and otherwise in their zones."""
    members, left = list(mains), dict(rooms)
    for main in mains:
        left[main.node] = left[main.node].with_members(0, [main])
    nodes = {main.node for main in mains}
    zones = {rooms[name].info.zone for name in nodes}
    for need in needs:
        found = min(
            fits(need, left.values()),
            key=lambda f: (f.member.node not in nodes, rooms[f.member.node].info.zone not in zones, f.cost),
            default=None,
        )
        if found is None:
            return None
        members.append(found.member)
        left[found.member.node] = left[found.member.node].with_members(0, [found.member])
    return tuple(members)
