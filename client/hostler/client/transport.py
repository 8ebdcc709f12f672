"""HTTP with retries. It uses http.client, because importing aiohttp would slow every command."""

import contextlib
import http.client
import json
import os
import time
from collections.abc import Iterator, Mapping
from urllib.parse import urlencode, urlsplit

import msgspec

from hostler.client.errors import ApiError, UnreachableError
from hostler.proto import limits
from hostler.proto.views import Problem

_CONNECT_S = 10
_ANSWER_S = limits.POLL_S + 30
_TRY_AGAIN = (429, 502, 503, 504)


class Transport:
    """Every request that it is given is safe to repeat."""

    def __init__(self, url: str, token: str) -> None:
        try:
            parts = urlsplit(url)
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError as error:
            raise UnreachableError(f"{url!r} is not a URL: {error}") from None
        if parts.scheme not in ("http", "https") or not self._host:
            raise UnreachableError(f"{url!r} is not a URL such as http://127.0.0.1:8470")
        if not (token.isascii() and token.isprintable()):
            raise UnreachableError("the token has characters that no token has")
        self._url, self._token = url, token
        self._prefix, self._secure = parts.path.rstrip("/"), parts.scheme == "https"

    def request(
        self,
        method: str,
        path: str,
        retry_s: float,
        query: Mapping[str, object] | None = None,
        body: object = None,
        headers: Mapping[str, str] | None = None,
    ) -> tuple[bytes, http.client.HTTPMessage]:
        deadline = None
        pause_s = 0.1
        while True:
            try:
                with self.open(method, path, query, body, headers) as response:
                    return response.read(), response.headers
            except (ApiError, UnreachableError) as error:
                deadline = deadline or time.monotonic() + retry_s
                final = isinstance(error, ApiError) and error.status not in _TRY_AGAIN
                if final or time.monotonic() + pause_s > deadline:
                    raise
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, 1.0)

    @contextlib.contextmanager
    def open(
        self,
        method: str,
        path: str,
        query: Mapping[str, object] | None = None,
        body: object = None,
        headers: Mapping[str, str] | None = None,
    ) -> Iterator[http.client.HTTPResponse]:
        given = {name: value for name, value in (query or {}).items() if value is not None}
        target = f"{self._prefix}{path}{'?' if given else ''}{urlencode(given, errors='replace')}"
        sent = {
            "Authorization": f"Bearer {self._token}",
            "Content-Type": "application/json",
            **(headers or {}),
        }
        data = None if body is None else json.dumps(body, default=os.fspath).encode()
        if data and len(data) > limits.BODY_BYTES:
            raise ApiError(413, f"the request is over the limit of {limits.BODY_BYTES // 1024} KiB", "body")
        kind = http.client.HTTPSConnection if self._secure else http.client.HTTPConnection
        try:
            with contextlib.closing(kind(self._host, self._port, timeout=_CONNECT_S)) as connection:
                connection.connect()
                connection.sock.settimeout(_ANSWER_S)
                connection.request(method, target, data, sent)
                response = connection.getresponse()
                if response.status >= 300:
                    raise self._refusal(response)
                yield response
        except (OSError, http.client.HTTPException) as error:
            why = getattr(error, "strerror", None) or str(error) or type(error).__name__
            raise UnreachableError(f"cannot reach {self._url}: {why}") from error

    def _refusal(self, response: http.client.HTTPResponse) -> ApiError:
        try:
            problem = msgspec.json.decode(response.read(limits.BODY_BYTES), type=Problem)
        except msgspec.DecodeError:
            return ApiError(response.status, f"{self._url} answered {response.status} {response.reason}")
        return ApiError(response.status, problem.detail, problem.field)
