"""Keeps a State in step with the ledger stream."""

import asyncio
import contextlib
from collections.abc import Callable

import structlog

from hostler.bus.connection import BusError
from hostler.bus.stream import LedgerStream
from hostler.ledger.apply import Outcome, apply
from hostler.ledger.state import State
from hostler.proto import subjects
from hostler.proto.codec import DecodeError, decode_record
from hostler.proto.events import Record
from hostler.proto.problems import UserError
from hostler.runtime.pacing import Bell
from hostler.runtime.process import Process

log = structlog.get_logger()

_CHECK_EVERY_S = 1.0
_GAPS_UNTIL_MISSING = 5

Listener = Callable[[Record, list[Outcome]], None]


class Follower:
    def __init__(self, stream: LedgerStream) -> None:
        self.stream = stream
        self.state = State()
        self.decisions_seq = 0
        self.listeners: list[Listener] = []
        self._changed = asyncio.Event()
        self._trouble = Bell()
        self._gap = False
        self._fatal: Exception | None = None

    @classmethod
    async def start(cls, process: Process) -> "Follower":
        """Returns once it has read all that the ledger held."""
        follower = cls(LedgerStream(process.bus))
        await follower.stream.ensure()
        process.spawn(follower._follow())
        await follower.catch_up()
        log.info("read the ledger", records=follower.state.seq, jobs=len(follower.state.jobs))
        return follower

    async def catch_up(self) -> None:
        while True:
            try:
                await self.reach(await self.stream.last_seq(), timeout_s=5)
            except BusError:
                await asyncio.sleep(0.25)
            else:
                return

    async def reach(self, seq: int, timeout_s: float) -> None:
        if not await self.until(lambda: self.state.seq >= seq, timeout_s):
            raise BusError(f"the ledger was read up to record {self.state.seq} of {seq}")

    async def until(self, holds: Callable[[], bool], timeout_s: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not holds():
                    await self._changed.wait()
        return holds()

    async def _follow(self) -> None:
        missing = gaps = 0
        while True:
            self._gap = False
            try:
                async with self.stream.reading(self.state.seq + 1, self._receive):
                    await self._until_delivery_fails()
            except BusError:
                pass
            gaps = self._gap + (gaps if missing == self.state.seq + 1 else 0)
            missing = self.state.seq + 1
            if gaps == _GAPS_UNTIL_MISSING:
                raise UserError(f"ledger record {missing} is missing; restore the ledger from a backup")
            await asyncio.sleep(0.1)

    async def _until_delivery_fails(self) -> None:
        """nats-py's ordered consumer can skip messages, and is slow to notice a restarted server."""
        connected_at = self.stream.bus.connected_at
        last_seq = 0
        while True:
            seq = self.state.seq
            await self._trouble.wait(_CHECK_EVERY_S)
            if self._fatal:
                raise self._fatal
            if self._gap or self.state.seq == seq < last_seq:
                log.warning("ledger delivery skipped or stalled", seq=self.state.seq)
                return
            seq = self.state.seq
            last_seq = await self.stream.last_seq()
            if last_seq < seq:
                raise UserError(
                    f"the ledger shrank from {seq} records to {last_seq}; restart to read it anew"
                )
            if self.stream.bus.connected_at != connected_at:
                return

    def _receive(self, seq: int, subject: str, data: bytes) -> None:
        if self._fatal or seq <= self.state.seq:
            return
        if seq > self.state.seq + 1:
            self._gap = True
            self._trouble.ring()
            return
        try:
            record = decode_record(data)
            outcomes = apply(self.state, seq, record)
            if subject == subjects.LEDGER_DECISIONS:
                self.decisions_seq = seq
            for listener in self.listeners:
                listener(record, outcomes)
        except Exception as error:
            # Going on past a record would leave this service with a state of its own.
            unreadable = isinstance(error, DecodeError)
            self._fatal = UserError(f"cannot read ledger record {seq}: {error}") if unreadable else error
            self._trouble.ring()
        self._changed.set()
        self._changed = asyncio.Event()
