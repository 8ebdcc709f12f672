"""Keeps each job's variables out of the ledger, and erases them when nothing can need them again."""

import contextlib
import secrets
import time

from hostler.bus.connection import BusError
from hostler.bus.store import Store
from hostler.ledger.follower import Follower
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
        known = {ref for entry in self._follower.state.entries.values() for ref in entry.spec.env_refs}
        for ref in stored:
            old = time.time() - int(ref.partition("-")[0]) > _ORPHAN_AFTER_S
            if not self._is_needed(ref) if ref in known else old:
                self._unwanted.add(ref)

    def _is_needed(self, ref: str) -> bool:
        """One that is kept for a rerun outlasts the time for that a little, in case one is on its way."""
        state = self._follower.state
        return ref in state.env_users or time.time() < state.env_kept.get(ref, 0.0) + _ORPHAN_AFTER_S

    def _on_record(self, *_: object) -> None:
        for ref in self._follower.state.env_freed:
            if not self._is_needed(ref):
                self.forget(ref)
