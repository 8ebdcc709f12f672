"""Turns what a pass has found into decisions, and keeps the pass's picture in step with them."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from hostler.ledger.state import Hold, Job
from hostler.placement.floor import Floor
from hostler.placement.room import Peak
from hostler.placement.teams import Teams
from hostler.placement.victims import Claim
from hostler.proto import limits
from hostler.proto.events import Booking, Held, Released, Resumed, Started
from hostler.proto.job import Member


class Booker:
    """`booked` counts the members that were started or had room held. `open_until` is as in `holds`."""

    def __init__(self, floor: Floor, teams: Teams, first_port: int) -> None:
        self.decisions: list[Booking] = []
        self.booked = 0
        self.open_until: dict[int, float] = {}
        self._floor = floor
        self._state = floor.state
        self._teams = teams
        self._first_port = first_port
        self._peak: Peak | None = None
        for job, hold in self._state.holds.items():
            resumes = job in self._state.suspended
            if all(floor.could_hold(member, resumes) for member in hold.members):
                floor.hold(job, hold)
                teams.add(self._state.jobs[job], hold.members)
            else:
                self.decisions.append(Released(job))

    @property
    def peak(self) -> Peak:
        self._peak = self._peak or Peak(self._floor.rooms.values())
        return self._peak

    def start(self, job: Job, members: tuple[Member, ...], turn_s: float | None = None) -> None:
        if job.id in self._state.suspended:
            tenancy = members[0] if members[0].gpu_memory_mib else None
            self.decisions.append(Resumed(job.id, len(job.attempts), turn_s, tenancy))
        else:
            members = tuple(self._with_ports(job, members))
            self.decisions.append(Started(job.id, len(job.attempts) + 1, members, turn_s))
        self._floor.book(job.id, members)
        if turn_s is not None:
            self._floor.turns.append(job)
        self._note(job, members)

    def hold(self, job: Job, found: Claim, overdue: bool = False, orders: Iterable[Booking] = ()) -> Hold:
        hold = Hold(found.members, found.behind, overdue)
        if hold != self._floor.holds.get(job.id):
            self._floor.hold(job.id, hold)
            self.decisions.append(Held(job.id, *hold))
            self._note(job, hold.members)
        self.decisions += orders
        return hold

    def release(self, job: Job) -> None:
        if job.id in self._floor.holds:
            self._floor.release(job.id)
            self._teams.remove(job)
            self.decisions.append(Released(job.id))
            self.open_until.pop(job.id, None)
            self._peak = None

    def _note(self, job: Job, members: Sequence[Member]) -> None:
        self._teams.add(job, members)
        self.open_until.pop(job.id, None)
        self._peak = None
        self.booked += len(members)

    def _with_ports(self, job: Job, members: Sequence[Member]) -> Iterator[Member]:
        """They follow from the id, so that agents on one machine differ too, and a new attempt has others."""
        offset, given = 2 * (job.id + 499 * len(job.attempts)), list[int]()
        has_own = job.spec.named_roles or job.is_replica
        for place, member in enumerate(members):
            first = len(given)
            if not place:
                for _ in range(2):
                    given.append(self._port(offset, given, [member.node]))
            if has_own:
                address = self._floor.rooms[member.node].info.address
                alike = [name for name, room in self._floor.rooms.items() if room.info.address == address]
                given.append(self._port(limits.PORTS - 1 - offset, given, alike, [member.node]))
            yield replace(member, ports=tuple(given[first:])) if len(given) > first else member

    def _port(self, offset: int, given: Sequence[int], *ever_fewer: Sequence[str]) -> int:
        """One that none of the first nodes has booked or, failing that, none of the next."""
        for nodes in ever_fewer:
            taken = [self._floor.rooms[name].books.ports for name in nodes]
            for step in range(limits.PORTS):
                port = self._first_port + (offset + step) % limits.PORTS
                if port not in given and not any(port in ports for ports in taken):
                    return port
        return self._first_port  # `apply` drops the start, and the job waits
