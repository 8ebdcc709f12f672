"""A job's output, fetched a page at a time from the nodes that hold it."""

import re
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

from hostler.bus.connection import BusError
from hostler.gateway.cluster import Cluster
from hostler.ledger.state import Job, MemberState
from hostler.proto import subjects
from hostler.proto.messages import LogChunk, ReadLog
from hostler.proto.problems import RefusedError
from hostler.proto.text import quoted

_NODE_ANSWERS_S = 3.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.02, 0.5


class Cursor(NamedTuple):
    """`member` counts through the members of all attempts, and `offset` through all that one printed."""

    member: int = 0
    offset: int = 0

    def __str__(self) -> str:
        return f"{self.member}-{self.offset}"

    @classmethod
    def parse(cls, text: str) -> "Cursor":
        if not (match := re.fullmatch(r"([0-9]{1,9})-([0-9]{1,18})", text)):
            raise RefusedError(f"cursor: {quoted(text)} did not come from this route", "cursor", 400)
        return cls(int(match[1]), int(match[2]))


class Page(NamedTuple):
    """`next` is None once the job has ended and all is read. `end` is where the output stood."""

    data: bytes
    next: Cursor | None
    end: Cursor | None = None


class JobLog:
    def __init__(self, cluster: Cluster, job: Job) -> None:
        self._cluster = cluster
        self._job = job

    async def last_lines(self) -> list[str] | None:
        """From the central copy, which outlasts the node."""
        if not self._job.state.finished:
            return None
        attempt = self._job.attempts[-1:]
        members = (
            sorted(attempt[0].members, key=lambda m: bool(m.exit and m.exit.succeeded)) if attempt else []
        )
        try:
            kept = await self._cluster.last_lines.get(members[0].key) if members else None
        except BusError:
            return None
        return kept.split("\n") if kept else []

    async def start(self, tail: int | None) -> Cursor:
        members = self._members()
        if tail is None or not members:
            return Cursor()
        chunk = await self._ask(members[-1], ReadLog(members[-1].key, tail=tail))
        return Cursor(len(members) - 1, chunk.offset if chunk else 0)

    async def stream(self, cursor: Cursor | None, follow: bool) -> AsyncIterator[bytes]:
        """Without `follow` it stops where the output stood, however fast the job goes on printing."""
        end = None
        while cursor is not None and (end is None or cursor < end):
            page = await self.wait_for_page(cursor, 30) if follow else await self._page(cursor, patient=False)
            if not follow:
                end = cursor if page.next == cursor else end or page.end
            cursor = page.next
            if page.data:
                yield page.data

    async def wait_for_page(self, cursor: Cursor, wait_s: float) -> Page:
        deadline = time.monotonic() + wait_s
        pause_s = _FIRST_PAUSE_S
        while (page := await self._page(cursor, patient=True)).next == cursor:
            if (left_s := deadline - time.monotonic()) <= 0:
                break
            state = self._job.state
            await self._cluster.follower.until(lambda: self._job.state != state, min(pause_s, left_s))  # noqa: B023
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
        return page

    async def _page(self, cursor: Cursor, patient: bool) -> Page:
        members = self._members()
        if cursor.member >= len(members):
            return Page(b"", None if self._job.state.finished else cursor)
        member = members[cursor.member]
        node = self._cluster.state.nodes[member.booking.node]
        ended = member.exit is not None
        chunk = await self._ask(member, ReadLog(member.key, cursor.offset))
        onward = Cursor(cursor.member + 1)
        if chunk is None or not chunk.found:
            if chunk is None and patient and (not ended or node.silent_since is None):
                return Page(b"", cursor)
            if not ended:
                away = (
                    b""
                    if chunk
                    else _note(f"{node.info.name} does not answer, so its output is missing here")
                )
                return Page(away, cursor)
            why = "no longer has this output" if chunk else "does not answer"
            return Page(self._heading(cursor) + await self._kept(member, f"{node.info.name} {why}"), onward)
        end = Cursor(cursor.member, chunk.size) if cursor.member == len(members) - 1 else None
        if not chunk.data:
            return Page(b"", onward if ended else cursor)
        data = chunk.data
        if (dropped := chunk.offset - cursor.offset) > 0:
            data = (
                b"\n"
                + _note(f"{dropped:,} bytes were dropped here, for agent.log_limit or a full disk")
                + data
            )
        return Page(self._heading(cursor) + data, Cursor(cursor.member, chunk.offset + len(chunk.data)), end)

    def _members(self) -> list[MemberState]:
        return [member for attempt in self._job.attempts for member in attempt.members]

    def _heading(self, cursor: Cursor) -> bytes:
        if cursor.offset or not cursor.member:
            return b""
        attempt, member = [(a, m) for a in self._job.attempts for m in a.members][cursor.member]
        return b"\n" + _note(f"attempt {attempt.number} on {member.booking.node}")

    async def _kept(self, member: MemberState, why: str) -> bytes:
        if member.launched_at is None:
            return b""
        kept = await self._cluster.last_lines.get(member.key)
        return _note(f"{why}; these were its last lines") + f"{kept}\n".encode() if kept else _note(why)

    async def _ask(self, member: MemberState, question: ReadLog) -> LogChunk | None:
        node = member.booking.node
        try:
            return await self._cluster.bus.ask_node(
                node, subjects.read_log(node), question, LogChunk, _NODE_ANSWERS_S
            )
        except BusError:
            return None


def _note(text: str) -> bytes:
    return f"[hostler: {text}]\n".encode()
