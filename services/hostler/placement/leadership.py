"""Makes sure that only one placement process books anything."""

import asyncio
import secrets
import time
from collections.abc import Sequence

import structlog

from hostler.bus.connection import BusError, NobodyThereError
from hostler.bus.stream import FencedError
from hostler.ledger.follower import Follower
from hostler.proto import subjects
from hostler.proto.events import Decision, Record, Takeover
from hostler.proto.problems import UserError

log = structlog.get_logger()

_MISSED_PINGS = 3
_READ_BACK_S = 5.0


class Leadership:
    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._epoch = 0

    async def take(self) -> None:
        """Stands by for as long as another placement answers, then leads."""
        while True:
            await self._until_nobody_leads()
            await self._follower.catch_up()
            epoch = self._follower.state.epoch + 1
            try:
                await self._append(epoch, [Takeover(epoch)])
            except (BusError, FencedError):
                await asyncio.sleep(0.25)
            else:
                self._epoch = epoch
                await self._follower.stream.bus.answer_pings("placement")
                log.info("leading", epoch=epoch)
                return

    def check(self) -> None:
        if self._follower.state.epoch != self._epoch:
            raise UserError("another placement has taken over; once restarted, this one stands by")

    async def commit(self, decisions: Sequence[Decision]) -> None:
        """Returns when they are read back. After a BusError, decide anew from what the ledger then holds."""
        self.check()
        try:
            await self._append(self._epoch, decisions)
        except FencedError:
            # Either a rival wrote, or a write of ours that had timed out was stored after all.
            await self._follower.catch_up()
            raise BusError("the ledger holds decisions that were not read yet") from None

    async def _append(self, epoch: int, decisions: Sequence[Decision]) -> None:
        follower = self._follower
        record = Record(id=secrets.token_hex(8), at=time.time(), epoch=epoch, events=tuple(decisions))
        seq = await follower.stream.append(subjects.LEDGER_DECISIONS, record, after=follower.decisions_seq)
        await follower.reach(seq, _READ_BACK_S)

    async def _until_nobody_leads(self) -> None:
        bus = self._follower.stream.bus
        missed = 0
        while missed < _MISSED_PINGS:
            try:
                await bus.ping("placement")
            except NobodyThereError:
                # After NATS restarts, the leader may simply be slower to reconnect than we were.
                if not bus.reconnected or time.monotonic() - bus.connected_at > _MISSED_PINGS:
                    return
            except BusError:
                missed = missed + 1 if bus.connected else 0
            else:
                missed = 0
            await asyncio.sleep(1)
