"""Keeps each job's variables out of the ledger, and erases them when the job ends."""

import contextlib
import secrets
import time

from hostler.bus.connection import BusError
from hostler.bus.store import Store
from hostler.ledger.apply import Outcome
from hostler.ledger.follower import Follower
from hostler.proto.events import CancelRequested, Exited, Record
from hostler.runtime.pacing import Bell

# An environment is stored before its job. One this old with no job belongs to a request that failed.
_ORPHAN_AFTER_S = 600


class Environments:
    def __init__(self, follower: Follower, store: Store[dict[str, str]]) -> None:
        self._follower = follower
        self._store = store
        self._unwanted: set[str] = set()
        self._bell = Bell()
        follower.listeners.append(self._on_record)

    async def keep(self, env: dict[str, str]) -> str:
        ref = f"{int(time.time())}-{secrets.token_hex(8)}"
        await self._store.put(ref, env)
        return ref

    def forget(self, ref: str) -> None:
        self._unwanted.add(ref)
        self._bell.ring()

    async def run(self) -> None:
        sweep_at = 0.0
        while True:
            with contextlib.suppress(BusError):
                if time.monotonic() >= sweep_at:
                    await self._sweep()
                    sweep_at = time.monotonic() + _ORPHAN_AFTER_S
                for ref in list(self._unwanted):
                    await self._store.erase(ref)
                    self._unwanted.remove(ref)
            await self._bell.wait(5)

    async def _sweep(self) -> None:
        stored = await self._store.keys()
        await self._follower.catch_up()
        jobs = {job.spec.env_ref: job for job in self._follower.state.jobs.values()}
        for ref in stored:
            old = time.time() - int(ref.partition("-")[0]) > _ORPHAN_AFTER_S
            if jobs[ref].state.finished if ref in jobs else old:
                self._unwanted.add(ref)

    def _on_record(self, record: Record, _: list[Outcome]) -> None:
        for event in record.events:
            if isinstance(event, Exited | CancelRequested):
                job = self._follower.state.jobs.get(event.job)
                if job and job.state.finished and job.spec.env_ref:
                    self.forget(job.spec.env_ref)
