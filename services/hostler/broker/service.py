"""Publishes offers whenever the ledger moves, and every heartbeat."""

import asyncio

from hostler.broker.policy import offer
from hostler.ledger.follower import Follower
from hostler.ledger.reports import Reports
from hostler.proto import subjects
from hostler.proto.messages import HEARTBEAT_S
from hostler.runtime.pacing import Bell
from hostler.runtime.process import Process

_LEAST_PAUSE_S = 0.05


async def serve(process: Process) -> None:
    follower = await Follower.start(process)
    bell = Bell()
    follower.listeners.append(bell.ring)
    reports = await Reports.follow(process.bus, follower.state, bell.ring)
    await process.bus.answer_pings("broker")
    process.ready()
    while True:
        offers = offer(follower.state, reports.fresh(), process.config.broker.reserve)
        await process.bus.publish(subjects.OFFERS, offers)
        await asyncio.sleep(_LEAST_PAUSE_S)
        await bell.wait(HEARTBEAT_S)
