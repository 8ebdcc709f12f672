"""The JetStream stream that holds the ledger. It uses nothing newer than NATS 2.9."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import structlog
from nats.aio.msg import Msg
from nats.js import api
from nats.js.errors import APIError, NotFoundError

from hostler.bus.connection import Bus, BusError, as_bus_errors, checked_size
from hostler.proto import subjects
from hostler.proto.codec import encode
from hostler.proto.events import Record

log = structlog.get_logger()

TIMEOUT_S = 3.0
_NAME = "HOSTLER_LEDGER"
_WRONG_LAST_SEQUENCE = 10071


class FencedError(Exception):
    """The subject has a record that the writer has not read. It may be the writer's own."""


async def ensure_stream(bus: Bus, name: str, **settings: Any) -> None:
    """Creates a stream unless it exists, waiting for the server if need be."""
    js = bus.client.jetstream(timeout=TIMEOUT_S)
    while True:
        try:
            bus.require_connection()
            with as_bus_errors(f"opening {name}"):
                try:
                    await js.stream_info(name)
                except NotFoundError:
                    await js.add_stream(name=name, storage=api.StorageType.FILE, **settings)
            return
        except BusError as error:
            log.warning("waiting for JetStream", error=str(error))
            await asyncio.sleep(0.5)


class LedgerStream:
    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self._js = bus.client.jetstream(timeout=TIMEOUT_S)

    async def ensure(self) -> None:
        await ensure_stream(self.bus, _NAME, subjects=[subjects.LEDGER], discard=api.DiscardPolicy.NEW)

    async def append(self, subject: str, record: Record, *, after: int | None = None) -> int:
        """The record's sequence. With `after`, only if that is the newest record on the subject.

        After a BusError the record may have been stored. Sending it again within two minutes is safe.
        """
        headers = {api.Header.MSG_ID.value: record.id}
        if after is not None:
            headers[api.Header.EXPECTED_LAST_SUBJECT_SEQUENCE.value] = str(after)
        self.bus.require_connection()
        with as_bus_errors("writing to the ledger"):
            try:
                ack = await self._js.publish(subject, checked_size(encode(record)), headers=headers)
            except APIError as error:
                if error.err_code == _WRONG_LAST_SEQUENCE:
                    raise FencedError from None
                raise
        return ack.seq

    async def last_seq(self) -> int:
        """0 if the stream is gone."""
        self.bus.require_connection()
        with as_bus_errors("reading the ledger's length"):
            try:
                return (await self._js.stream_info(_NAME)).state.last_seq
            except NotFoundError:
                return 0

    @contextlib.asynccontextmanager
    async def reading(self, first_seq: int, handle: Callable[[int, str, bytes], None]) -> AsyncIterator[None]:
        """Calls `handle(seq, subject, data)`. Delivery can skip or stall, and the caller must notice."""

        async def receive(raw: Msg) -> None:
            handle(raw.metadata.sequence.stream, raw.subject, raw.data)

        self.bus.require_connection()
        with as_bus_errors("following the ledger"):
            subscription = await self._js.subscribe(
                subjects.LEDGER,
                stream=_NAME,
                cb=receive,
                ordered_consumer=True,
                config=api.ConsumerConfig(
                    deliver_policy=api.DeliverPolicy.BY_START_SEQUENCE, opt_start_seq=first_seq
                ),
            )
        try:
            yield
        finally:
            with contextlib.suppress(BusError), as_bus_errors("leaving the ledger"):
                await subscription.unsubscribe()
