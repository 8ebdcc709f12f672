"""Answers the gateway's requests, each once its record is in the ledger."""

import asyncio
import hmac
import json
import time

import structlog

from hostler.admission import policy, quotas
from hostler.admission.environments import Environments
from hostler.admission.timers import Timers
from hostler.admission.writer import Writer
from hostler.bus import store
from hostler.bus.connection import BusError
from hostler.ledger.apply import Accepted, Outcome, earlier_use
from hostler.ledger.follower import Follower
from hostler.proto import subjects
from hostler.proto.config import Config, read_secret
from hostler.proto.documents import read_json
from hostler.proto.events import Request, Submitted
from hostler.proto.messages import Admitted, Cancel, Change, NotAdmitted, Submit
from hostler.proto.problems import Refusal, RefusedError
from hostler.runtime.process import Process

log = structlog.get_logger()

_LOOK_EVERY_S = 0.5


async def serve(process: Process) -> None:
    follower = await Follower.start(process)
    stored = store.environments(process.bus)
    await stored.ensure()
    desk = Desk(process.config, follower, Writer(follower), Environments(follower, stored))
    process.spawn(desk.writer.run())
    process.spawn(desk.environments.run())
    process.spawn(_keep_time(Timers(follower.state), desk.writer))
    await process.bus.answer(subjects.ADMISSION, Submit | Cancel | Change, desk.handle)
    await process.bus.answer_pings("admission")
    process.ready()


async def _keep_time(timers: Timers, writer: Writer) -> None:
    while True:
        due = timers.due(time.time())
        for outcome in await asyncio.gather(*map(writer.write, due), return_exceptions=True):
            if isinstance(outcome, BaseException) and not isinstance(outcome, BusError):
                raise outcome
        await asyncio.sleep(max(0.05, min(_LOOK_EVERY_S, timers.next_at() - time.time())))


class Desk:
    def __init__(
        self, config: Config, follower: Follower, writer: Writer, environments: Environments
    ) -> None:
        self.config = config
        self.follower = follower
        self.writer = writer
        self.environments = environments
        self._digest_key = read_secret(config.bus.password_file, "bus.password_file").encode()

    async def handle(self, request: Submit | Cancel | Change) -> Admitted | NotAdmitted:
        outcome: Outcome
        try:
            await self.follower.reach(request.after_seq, timeout_s=2)
            outcome = await (self._submit(request) if isinstance(request, Submit) else self._change(request))
        except RefusedError as error:
            outcome = error.refusal
        except BusError as error:
            outcome = Refusal(f"the ledger did not confirm the request ({error})", status=503)
        if isinstance(outcome, Accepted):
            log.info(
                getattr(request, "what", type(request).__name__.lower()), job=outcome.job, user=request.user
            )
            return Admitted(outcome.job, self.follower.state.seq, outcome.replayed)
        assert outcome is not None
        return NotAdmitted(outcome)

    async def _submit(self, request: Submit) -> Outcome:
        document = read_json(request.body)
        digest = None
        if request.key is not None:
            # Keyed, since the ledger keeps it for good and the request may hold guessable secrets.
            canonical = json.dumps([request.key, document], sort_keys=True).encode()
            digest = hmac.new(self._digest_key, canonical, "sha256").hexdigest()[:32]
        # A repeat gets its first answer, even if the job would be refused by now.
        if earlier := earlier_use(self.follower.state, request.user, request.key, digest):
            return earlier
        admission = policy.admit(self.follower.state, self.config, request.user, document)
        refs = await asyncio.gather(*map(self.environments.keep, admission.envs))
        outcome = await self.writer.write(
            Submitted(admission.bound_to(refs), request.key, digest, request.user)
        )
        for ref in refs if not isinstance(outcome, Accepted) or outcome.replayed else ():
            self.environments.forget(ref)
        return outcome

    async def _change(self, request: Cancel | Change) -> Outcome:
        state, user = self.follower.state, request.user
        document = read_json(request.body) if request.body.strip() else {}
        event: Request | None
        if isinstance(request, Cancel):
            event = policy.cancel(state, user, request.job, document)
        elif request.what == "scale":
            event = policy.scale(state, user, request.job, document)
        elif request.what == "rerun":
            event = policy.rerun(state, self.config, user, request.job, time.time())
        else:
            event = quotas.set_quota(state, user, document)
        return await self.writer.write(event) if event else Accepted(request.job)
