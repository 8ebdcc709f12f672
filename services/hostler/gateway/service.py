"""The HTTP server: tokens, the bound on open requests, and every error as problem+json."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable
from http import HTTPStatus

import msgspec
import structlog
from aiohttp import web

from hostler.bus.connection import BusError
from hostler.gateway.cluster import Cluster
from hostler.gateway.routes import ROUTES
from hostler.gateway.routing import Call, Route
from hostler.proto import limits
from hostler.proto.config import GatewayConfig, read_secret
from hostler.proto.problems import Refusal, RefusedError, UserError
from hostler.proto.text import quoted
from hostler.proto.views import Problem
from hostler.runtime.process import Process

log = structlog.get_logger()

ADMIN = "admin"

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


async def serve(process: Process) -> None:
    config = process.config.gateway
    door = Door(config, read_secret(config.token_file, "gateway.token_file"), await Cluster.follow(process))
    app = web.Application(middlewares=[_as_problems], client_max_size=limits.BODY_BYTES + 1)
    app.on_response_prepare.append(_forbid_sniffing)
    app.add_routes([web.route(route.method, route.path, door.guarding(route)) for route in ROUTES])
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.2)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, config.host, config.port, backlog=1024).start()
        except OSError as error:
            raise UserError(f"cannot listen on {config.host}:{config.port}: {error.strerror}") from None
        process.ready()
        await asyncio.Event().wait()
    finally:
        await runner.cleanup()


class Door:
    def __init__(self, config: GatewayConfig, token: str, cluster: Cluster) -> None:
        self._most_open = config.max_requests
        self._token = token.encode()
        self._cluster = cluster
        self._open = {"GET": 0, "POST": 0}

    def guarding(self, route: Route) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            if route.public:
                return await route.handle(Call(request, self._cluster, "", {}))
            call = Call(request, self._cluster, self._user_of(request), route.parse_query(request))
            # Counted apart, so that a crowd following logs cannot keep anyone from cancelling.
            if self._open[route.method] >= self._most_open:
                limit = f"{self._most_open} open {route.method} requests (gateway.max_requests)"
                raise RefusedError(f"the gateway is at its limit of {limit}", None, 429)
            self._open[route.method] += 1
            try:
                return await route.handle(call)
            finally:
                self._open[route.method] -= 1

        return handle

    def _user_of(self, request: web.Request) -> str:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise RefusedError("send the header Authorization: Bearer TOKEN", "Authorization", 401)
        if not hmac.compare_digest(token.strip().encode(errors="replace"), self._token):
            raise RefusedError("this cluster does not know that token", "Authorization", 401)
        return ADMIN


@web.middleware
async def _as_problems(request: web.Request, handler: Handler) -> web.StreamResponse:
    headers = {}
    try:
        return await handler(request)
    except RefusedError as error:
        refusal = error.refusal
    except BusError as error:
        refusal = Refusal(f"the cluster is not answering ({error})", status=503)
    except web.HTTPException as error:
        detail = f"there is no route {request.method} {quoted(request.path)}; /openapi.json lists them"
        refusal = Refusal(detail, status=error.status)
        if "Allow" in error.headers:
            headers["Allow"] = error.headers["Allow"]
    except ConnectionError:
        raise
    except Exception:
        log.exception("request failed", path=request.path)
        refusal = Refusal("the gateway failed; its log has the details", status=500)
    if refusal.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if refusal.status in (429, 503):
        headers["Retry-After"] = "1"
    title = HTTPStatus(refusal.status).phrase
    problem = Problem(title=title, status=refusal.status, detail=refusal.detail, field=refusal.field)
    body = msgspec.json.encode(problem) + b"\n"
    return web.Response(
        body=body, status=refusal.status, content_type="application/problem+json", headers=headers
    )


async def _forbid_sniffing(_: web.Request, response: web.StreamResponse) -> None:
    """A browser must not take a job's output for a page."""
    response.headers["X-Content-Type-Options"] = "nosniff"
