"""Who must leave for a waiting job to fit: the fewest jobs, and of those the cheapest."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from hostler.placement.fit import Need, fit, miss
from hostler.placement.floor import Floor
from hostler.proto.job import Member


class Candidate(NamedTuple):
    """A job that could leave. `image_mib` is None unless it would be suspended.

    Those `spared` are taken only if no others will do. Otherwise the `price` decides, among as many.
    """

    job: int
    gpus: int
    image_mib: int | None
    spared: float
    price: float


class Claim(NamedTuple):
    """The room that a job would have once the jobs `behind` which it waits have left."""

    members: tuple[Member, ...]
    behind: tuple[int, ...]


Cost = tuple[float, int, float]


def claim(
    floor: Floor, job: int, needs: Sequence[Need], candidates_on: Callable[[str], list[Candidate]]
) -> Claim | None:
    """Jobs that are leaving anyway cost nothing. The members of a gang choose one after another."""
    members: dict[str, Member] = {}
    taken: dict[int, Candidate] = {}
    found: dict[tuple[Need, str], list[Candidate] | None] = {}
    for need in needs:
        options = []
        for name, room in floor.rooms.items():
            if name not in members and need.allows(room.info):
                if (need, name) not in found:
                    found[need, name] = _Search(floor, job, need, name, taken).best(candidates_on(name))
                if (chosen := found[need, name]) is not None:
                    elsewhere = any(floor.rooms[other].info.storage != room.info.storage for other in members)
                    options.append(
                        (elsewhere, _cost(c for c in chosen if _costs(floor, c, taken)), name, chosen)
                    )
        if not options:
            return None
        *_, name, chosen = min(options)
        members[name] = fit(need, floor.after(name, {c.job: c.image_mib for c in chosen}, [job])).member
        for each in chosen:
            taken[each.job] = each
            for member in (
                floor.state.jobs[each.job].attempts[-1].members
            ):  # a gang leaves its other nodes too
                for other in needs:
                    found.pop((other, member.booking.node), None)
    return Claim(tuple(members.values()), tuple(sorted(taken)))


def _costs(floor: Floor, candidate: Candidate, taken: dict[int, Candidate]) -> bool:
    return candidate.job not in floor.leaving and candidate.job not in taken


def _cost(chosen: Iterable[Candidate]) -> Cost:
    chosen = list(chosen)
    return max((c.spared for c in chosen), default=0.0), len(chosen), sum(c.price for c in chosen)


class _Search:
    """For one member, on one node."""

    def __init__(self, floor: Floor, job: int, need: Need, node: str, taken: dict[int, Candidate]) -> None:
        self._floor = floor
        self._job = job
        self._need = need
        self._node = node
        self._taken = taken

    def best(self, candidates: list[Candidate]) -> list[Candidate] | None:
        floor, books = self._floor, self._floor.state.nodes[self._node].books
        gpus = Counter([*books.owners.values(), *(job for jobs in books.tenants.values() for job in jobs)])
        here = (member.job for member in floor.state.nodes[self._node].members.values() if not member.parked)
        free = [
            self._taken.get(job) or Candidate(job, gpus[job], floor.leaving[job], 0.0, 0.0)
            for job in here
            if job in floor.leaving or job in self._taken
        ]
        dear = sorted(
            (c for c in candidates if _costs(floor, c, self._taken)), key=lambda c: (c.spared, c.price)
        )
        busy = len(books.owners) + len(books.tenants) - sum(c.gpus for c in (*free, *dear))
        if len(floor.rooms[self._node].info.gpus) - busy < self._need.shape.gpus:
            return None
        if self._fits(free):
            return self._pruned(free, [])
        if not dear:
            return None
        chosen = min(self._enough(free, dear), key=_cost, default=None)
        return None if chosen is None else self._pruned(free, chosen) + chosen

    def _enough(self, free: list[Candidate], dear: list[Candidate]) -> Iterator[list[Candidate]]:
        """The cheapest job that will do alone; else the cheapest first, and the largest first."""
        if alone := next((c for c in dear if self._fits([*free, c])), None):
            yield [alone]
            dear = list(takewhile(lambda c: c.spared < alone.spared, dear))
        for order in (dear, sorted(dear, key=lambda c: (c.spared, -c.gpus))):
            chosen: list[Candidate] = []
            for each in order:
                if self._has_ram_for([*chosen, each]):
                    chosen.append(each)
                    if len(chosen) > 1 and self._fits([*free, *chosen]):
                        yield self._pruned(chosen, free)
                        break

    def _pruned(self, chosen: list[Candidate], others: list[Candidate]) -> list[Candidate]:
        for each in reversed(chosen.copy()):
            fewer = [c for c in chosen if c is not each]
            if self._fits([*fewer, *others]):
                chosen = fewer
        return chosen

    def _fits(self, leavers: list[Candidate]) -> bool:
        room = self._floor.after(self._node, {c.job: c.image_mib for c in leavers}, [self._job])
        return not miss(self._need, room) and self._has_ram_for(leavers)

    def _has_ram_for(self, leavers: list[Candidate]) -> bool:
        """The RAM for GPU memory is booked first, while all the jobs are still there."""
        images_mib = sum(c.image_mib or 0 for c in leavers if c.job not in self._floor.leaving)
        if not images_mib:
            return True
        room = self._floor.after(self._node, {}, [self._job])
        return room.books.memory_mib + images_mib <= room.info.memory_mib
