"""Snapshots of working directories: taken from users, and handed to the agents whose jobs need them."""

import asyncio
import contextlib

from aiohttp import web
from aiohttp.http import HttpProcessingError

from hostler.bus import blobs
from hostler.bus.connection import BusError
from hostler.bus.store import dated_name
from hostler.gateway.cluster import Cluster
from hostler.gateway.routing import Call, Route, json_response
from hostler.proto import limits, subjects, views
from hostler.proto.errands import Code, WantCode
from hostler.proto.problems import RefusedError
from hostler.proto.units import format_size

_CHUNK_WITHIN_S = 30
# Snapshots leave this much of the ledger's disk to the queue.
_SPARE_MIB = 256
_SENT_AT_ONCE = 32


async def upload_snapshot(call: Call) -> web.Response:
    """Store a gzipped tar file, for a job to name as its `snapshot` within half an hour."""
    size, stored = call.request.content_length, blobs.code(call.cluster.bus)
    if not size:
        raise RefusedError("send a gzipped tar file, with its Content-Length", "body", 400)
    if size > limits.SNAPSHOT_BYTES:
        raise RefusedError(f"a snapshot is at most {format_size(limits.SNAPSHOT_BYTES >> 20)}", "body", 413)
    total_mib = call.cluster.process.config.gateway.snapshots_total
    if await stored.stored_bytes() + size > total_mib << 20:
        detail = f"jobs' snapshots are at their limit of {format_size(total_mib)} (gateway.snapshots_total)"
        raise RefusedError(detail, None, 507)
    try:
        call.cluster.bus.require_room(_SPARE_MIB + (size >> 20))
    except BusError as error:
        raise RefusedError(str(error), None, 507) from None
    name, chunks = dated_name(16), -(-size // blobs.CHUNK_BYTES)
    first = await _next_chunk(call, size)
    if not first.startswith(b"\x1f\x8b"):
        raise RefusedError("a snapshot is a gzipped tar file", "body", 400)
    for number in range(1, chunks):
        data = await _next_chunk(call, size - number * blobs.CHUNK_BYTES)
        await stored.put_chunk(name, number, blobs.Chunk(data, chunks))
    await stored.put_chunk(name, 0, blobs.Chunk(first, chunks))
    return json_response(views.Snapshot(name), 201)


async def _next_chunk(call: Call, left: int) -> bytes:
    try:
        async with asyncio.timeout(_CHUNK_WITHIN_S):
            return await call.request.content.readexactly(min(left, blobs.CHUNK_BYTES))
    except TimeoutError:
        raise RefusedError(f"the body stalled for {_CHUNK_WITHIN_S}s", "body", 408) from None
    except (asyncio.IncompleteReadError, web.RequestPayloadError, HttpProcessingError):
        raise RefusedError("the body does not match its length or its encoding", "body", 400) from None


async def serve_agents(cluster: Cluster) -> None:
    """An agent gets only the snapshots of its own members. It asks again for what does not come."""
    stored, sending = blobs.code(cluster.bus), set[tuple[str, WantCode]]()
    await stored.ensure()

    async def send(node: str, want: WantCode, snapshot: str) -> None:
        with contextlib.suppress(BusError):
            chunk = await stored.chunk(snapshot, want.chunk) or blobs.Chunk(b"", 0)
            await cluster.bus.publish(subjects.code(node), Code(snapshot, want.chunk, chunk.of, chunk.data))
        sending.discard((node, want))

    def hear(want: WantCode, subject: str) -> None:
        node = cluster.state.nodes.get(name := subject.split(".")[2])
        member = node.members.get(want.key) if node else None
        snapshot = cluster.state.jobs[member.job].spec.snapshot if member else None
        if snapshot and want.chunk >= 0 and len(sending) < _SENT_AT_ONCE and (name, want) not in sending:
            sending.add((name, want))
            cluster.process.spawn(send(name, want, snapshot))

    await cluster.bus.listen(subjects.want_code("*"), WantCode, hear, queue="one")


ROUTES = [
    Route(
        method="POST",
        path="/v1/snapshots",
        handle=upload_snapshot,
        body=bytes,
        returns=views.Snapshot,
        status=201,
    )
]
