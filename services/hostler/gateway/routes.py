"""The HTTP API. A handler's docstring is its summary in the OpenAPI document."""

import asyncio
import functools
import re
from itertools import islice
from typing import Any

import msgspec
from aiohttp import web

from hostler.bus.connection import BusError
from hostler.gateway import metrics, openapi
from hostler.gateway.logs import Cursor, JobLog
from hostler.gateway.present import Presenter
from hostler.gateway.routing import Call, Parameter, Route, flag, poll_time, states, whole
from hostler.proto import limits, views
from hostler.proto.messages import Cancel, Submit
from hostler.proto.problems import RefusedError
from hostler.proto.request import CancelRequest, JobRequest

_PAGE_JOBS = 100
_TEXT = {"Content-Type": "text/plain; charset=utf-8"}


def json_response(value: object, status: int = 200, **headers: str) -> web.Response:
    body = msgspec.json.encode(value) + b"\n"
    return web.Response(body=body, status=status, content_type="application/json", headers=headers)


async def submit_job(call: Call) -> web.Response:
    """Submit a job. The answer comes once it is in the ledger."""
    key = call.request.headers.get("Idempotency-Key")
    if key is not None and not re.fullmatch(rf"[ -~]{{1,{limits.IDEMPOTENCY_KEY_CHARS}}}", key):
        detail = f"Idempotency-Key must be 1 to {limits.IDEMPOTENCY_KEY_CHARS} printable ASCII characters"
        raise RefusedError(detail, "Idempotency-Key", 400)
    request = Submit(call.user, call.cluster.state.seq, await call.body(), key)
    job, replayed = await call.cluster.ask_admission(request)
    response = json_response(Presenter(call.cluster).job(job), 201, Location=f"/v1/jobs/{job.id}")
    if replayed:
        response.headers["Idempotent-Replayed"] = "true"
    return response


async def list_jobs(call: Call) -> web.Response:
    """List jobs, newest first."""
    wanted, user, before = call.query.get("state"), call.query.get("user"), call.query.get("cursor")
    limit = call.query.get("limit", _PAGE_JOBS)
    matching = (
        job
        for job in reversed(call.cluster.state.jobs.values())
        if (before is None or job.id < before)
        and (wanted is None or job.state in wanted)
        and (user is None or job.spec.user == user)
    )
    jobs = list(islice(matching, limit + 1))
    presenter = Presenter(call.cluster)
    cursor = str(jobs[limit - 1].id) if len(jobs) > limit else None
    return json_response(views.JobPage([presenter.job(job) for job in jobs[:limit]], cursor))


async def get_job(call: Call) -> web.Response:
    """Get one job."""
    job = call.job
    await call.cluster.follower.until(lambda: job.state.finished, call.query.get("wait", 0))
    # The job may end while the services are asked, and must then be shown as any that has ended.
    cluster = call.cluster
    rank_reason, cpus, advice = await asyncio.gather(
        cluster.explain_rank(job), cluster.explain_cpus(job), cluster.explain_share(job)
    )
    last_lines = await JobLog(cluster, job).last_lines()
    rank_reason = None if job.state.finished else rank_reason
    return json_response(Presenter(cluster, cpus).job(job, last_lines, rank_reason, advice))


async def cancel_job(call: Call) -> web.Response:
    """Cancel a job. A running one is `stopping` until its processes are gone. A finished one is left be."""
    request = Cancel(call.user, call.cluster.state.seq, call.job.id, await call.body())
    job, _ = await call.cluster.ask_admission(request)
    return json_response(Presenter(call.cluster).job(job))


async def get_events(call: Call) -> web.Response:
    """Get a job's story, oldest first."""
    return json_response(Presenter(call.cluster).events(call.job))


async def get_logs(call: Call) -> web.StreamResponse:
    """Stream the output of all of a job's attempts."""
    log = JobLog(call.cluster, call.job, call.query.get("member"))
    call.cluster.bus.require_connection()
    cursor = await log.start(call.query.get("tail"))
    response = web.StreamResponse(headers=_TEXT)
    await response.prepare(call.request)
    try:
        async for data in log.follow(cursor) if call.query.get("follow") else log.so_far(cursor):
            await response.write(data)
    except (BusError, ConnectionError):
        # It is too late for a status. Without its last chunk, the client knows that the stream is not whole.
        if call.request.transport:
            call.request.transport.abort()
    return response


async def get_log_page(call: Call) -> web.Response:
    """Get the next piece of a job's output. Unlike a stream, this survives a lost connection."""
    log = JobLog(call.cluster, call.job, call.query.get("member"))
    cursor = (
        Cursor.parse(call.query["cursor"])
        if "cursor" in call.query
        else await log.start(call.query.get("tail"))
    )
    page = await log.wait_for_page(cursor, call.query.get("wait", 0))
    onward = {} if page.next is None else {views.NEXT_CURSOR_HEADER: str(page.next)}
    return web.Response(body=page.data, headers=_TEXT | onward)


async def list_nodes(call: Call) -> web.Response:
    """List nodes, with what is booked and used on each."""
    presenter = Presenter(call.cluster)
    return json_response(
        views.NodeList([presenter.node(n) for _, n in sorted(call.cluster.state.nodes.items())])
    )


async def healthz(_: Call) -> web.Response:
    """200 while the gateway runs."""
    return json_response(views.Health("ok"))


async def readyz(call: Call) -> web.Response:
    """200 once a job could run; until then 503, with the reason."""
    if why := await call.cluster.not_ready():
        raise RefusedError(why, None, 503)
    return json_response(views.Health("ready"))


async def get_metrics(call: Call) -> web.Response:
    """Metrics for Prometheus."""
    return web.Response(body=metrics.render(call.cluster), headers={"Content-Type": metrics.CONTENT_TYPE})


async def get_openapi(_: Call) -> web.Response:
    """This document."""
    return json_response(_document())


@functools.cache
def _document() -> dict[str, Any]:
    return openapi.document(ROUTES)


_TAIL = whole("Begin this many lines before the end of the newest attempt's output.", 0, limits.TAIL_LINES)
_MEMBER = whole("Only the output of this member of a gang.", 0, limits.GANG_NODES - 1)

ROUTES = [
    Route(
        method="POST",
        path="/v1/jobs",
        handle=submit_job,
        body=JobRequest,
        headers={
            "Idempotency-Key": "Repeating a request with its key returns the first job, and makes no other."
        },
        returns=views.Job,
        status=201,
    ),
    Route(
        method="GET",
        path="/v1/jobs",
        handle=list_jobs,
        query={
            "state": states("One state, or several with commas between them."),
            "user": Parameter("Only this user's jobs."),
            "limit": whole(f"The size of a page. The default is {_PAGE_JOBS}.", 1, limits.PAGE_JOBS),
            "cursor": whole("The `next` of the page before.", 1, 10**18 - 1),
        },
        returns=views.JobPage,
    ),
    Route(
        method="GET",
        path="/v1/jobs/{id}",
        handle=get_job,
        query={"wait": poll_time("Hold the answer back until the job has ended.")},
        returns=views.Job,
    ),
    Route(
        method="POST", path="/v1/jobs/{id}/cancel", handle=cancel_job, body=CancelRequest, returns=views.Job
    ),
    Route(method="GET", path="/v1/jobs/{id}/events", handle=get_events, returns=views.JobEvents),
    Route(
        method="GET",
        path="/v1/jobs/{id}/logs",
        handle=get_logs,
        query={"follow": flag("Go on until the job has ended."), "tail": _TAIL, "member": _MEMBER},
        returns=str,
    ),
    Route(
        method="GET",
        path="/v1/jobs/{id}/logs/page",
        handle=get_log_page,
        query={
            "cursor": Parameter(
                f"The {views.NEXT_CURSOR_HEADER} header of the page before. The last has none."
            ),
            "tail": _TAIL,
            "member": _MEMBER,
            "wait": poll_time("Hold the answer back until there is more."),
        },
        returns=str,
    ),
    Route(method="GET", path="/v1/nodes", handle=list_nodes, returns=views.NodeList),
    Route(method="GET", path="/metrics", handle=get_metrics, returns=str),
    Route(method="GET", path="/healthz", handle=healthz, returns=views.Health, public=True),
    Route(method="GET", path="/readyz", handle=readyz, returns=views.Health, public=True),
    Route(method="GET", path="/openapi.json", handle=get_openapi, returns=dict, public=True),
]
