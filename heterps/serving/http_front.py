"""The server's HTTP routes."""

import asyncio
import functools
import logging
import re
import time
from typing import Any, NamedTuple
from urllib.parse import unquote

from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from heterps.errors import ServerError
from heterps.serving import listener, rest
from heterps.serving.protocol import JSON_LENGTH
from heterps.serving.requests import WRITES, Reply, bad
from heterps.serving.service import Service, Ticket
from heterps.serving.shortcuts import Shortcuts

_log = logging.getLogger(__name__)

_FIXED = {
    "/v2": "server",
    "/v2/health/live": "live",
    "/v2/health/ready": "ready",
    "/v2/save": "save",
    "/metrics": "metrics",
}
_POSTED = ("infer", "save", *WRITES)
_OF_MODEL = re.compile(
    rf"/v2/models/(.+?)(?:/versions/([^/]+))?(?:/(infer|ready|{'|'.join(WRITES)}))?"
)
_ROUNDS = 4
_JSON = {"Content-Type": "application/json"}
_HINTS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class _Route(NamedTuple):
    operation: str
    model: str = ""
    version: str = ""


@functools.lru_cache(maxsize=1024)
def _route(target: str) -> _Route:
    path = re.sub("^https?://[^/]*", "", target).partition("?")[0].removesuffix("/")
    if (match := _OF_MODEL.fullmatch(path)) is None:
        return _Route(_FIXED.get(path, "unknown"))
    model, version, operation = match.groups("")
    return _Route(operation or "model", unquote(model), unquote(version))


def _json(fields: dict[str, Any], status: int = 200) -> web.Response:
    return web.Response(
        body=rest.encode(fields), status=status, headers=_JSON | _HINTS.get(status, {})
    )


class HttpFront:
    def __init__(self, service: Service) -> None:
        self._service, self._limits = service, service.limits
        self._shortcuts, self._rounds = Shortcuts(), 0
        self._sending: dict[web.RequestHandler, int] = {}
        self._cut_off_stalled()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        began, route = time.perf_counter(), _route(request.raw_path)
        try:
            if route.operation in ("live", "ready"):
                return self._health(route)
            self._check(request, route)
            if route.operation in _POSTED:
                response = await self._post(request, route)
            else:
                response = self._get(route)
        except ServerError as error:
            response = _json({"error": str(error)}, error.status or 500)
            if error.status == 405:
                response.headers["Allow"] = "POST" if route.operation in _POSTED else "GET, HEAD"
            if not request.content.is_eof():  # The client may never send the rest of it.
                response.force_close()
        except Exception as error:
            _log.exception("%s failed", route.operation)
            response = _json({"error": f"the server met {error!r:.200}"}, 500)
        self._service.record("http", route.operation, route.model, response.status, began)
        return response

    def _check(self, request: web.BaseRequest, route: _Route) -> None:
        self._service.authorize(request.headers.get("Authorization"))
        # A web page can reach the loopback address through its visitor's browser.
        if "Origin" in request.headers and not self._service.token:
            raise ServerError(403, "a request from a web page needs a token; give the server one")
        if route.operation == "unknown":
            raise ServerError(404, f"there is no {request.raw_path!r:.80}; see GET /v2")
        methods = ("POST",) if route.operation in _POSTED else ("GET", "HEAD")
        if request.method not in methods:
            raise ServerError(405, f"{request.method} is not for this path; use {methods[0]}")
        if route.operation != "infer" and route.operation in _POSTED:
            self._service.require_writable()

    def _health(self, route: _Route) -> web.Response:
        if route.operation == "live":
            return _json({"live": True})
        if not route.model:
            ready = self._service.is_ready
            return _json({"live": True, "ready": ready}, 200 if ready else 503)
        try:
            self._service.describe_model(route.model, route.version)
        except ServerError as error:
            return _json({"name": route.model, "ready": False}, error.status or 500)
        return _json({"name": route.model, "ready": True})

    def _get(self, route: _Route) -> web.Response:
        service = self._service
        if route.operation == "metrics":
            text = generate_latest(service.metrics.registry)
            return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})
        if route.operation == "server":
            return _json(service.describe_server() | service.describe_tables())
        return _json(service.describe_model(route.model, route.version))

    async def _post(self, request: web.BaseRequest, route: _Route) -> web.StreamResponse:
        service, target, content = self._service, request.raw_path, request.content
        with service.admit() as ticket:
            if content.is_eof():
                ticket.take(len(body := content.read_nowait()))
            else:
                body = await self._arriving(request, ticket)
            if len(body) > self._limits.body_bytes:
                raise self._too_large()
            json_length = rest.json_length_in(request.headers.get(JSON_LENGTH), body)
            if shortcut := self._shortcuts.find(target, body, json_length):
                ticket.take((lookup := shortcut.lookup(body)).bytes)
                if version := await service.engine.submit(lookup):
                    reply, length = shortcut.render(lookup, version)
                else:
                    ticket.take(-lookup.bytes)
                    shortcut = None
                del lookup  # It shares its memory with the whole batch.
            if not shortcut:
                reply, length = await self._answer(target, route, body, json_length, ticket)
            headers = _JSON if length is None else {JSON_LENGTH: str(length)}
            # The ticket lasts until the system has the reply, so it covers a client that stalls.
            self._sending[request.protocol] = self._rounds
            try:
                return await listener.send(request, headers, reply)
            finally:
                del self._sending[request.protocol]

    async def _answer(
        self, target: str, route: _Route, body: bytes, json_length: int | None, ticket: Ticket
    ) -> rest.Body:
        service = self._service
        if route.operation == "save":
            if body.strip() not in (b"", b"{}"):
                raise bad("a save takes no arguments; send no body, and choose with --out")
            return rest.encode({"model_version": await service.save()}), None
        request = rest.parse(route.model, route.version, body, json_length, self._limits)
        if route.operation != "infer":
            return rest.render(request, await service.write(route.operation, request, ticket))
        version, lookup = await service.infer(request, ticket)
        self._shortcuts.learn(target, body, json_length, request, lookup)
        return rest.render(request, Reply(version, lookup.outputs()))

    def _cut_off_stalled(self) -> None:
        """One timer serves all replies, since one for each would cost more than its lookup."""
        self._rounds += 1
        for protocol, began in list(self._sending.items()):
            if self._rounds - began > _ROUNDS and protocol.transport is not None:
                protocol.transport.abort()
        asyncio.get_running_loop().call_later(self._limits.seconds / _ROUNDS, self._cut_off_stalled)

    def _too_large(self) -> ServerError:
        return ServerError(
            413,
            f"the body has more than {self._limits.body_bytes:,} bytes; split the request, or "
            "raise --max-body",
        )

    async def _arriving(self, request: web.BaseRequest, ticket: Ticket) -> bytes:
        """A body is counted as it comes, so a client that only promises bytes takes none."""
        pieces, size = [], 0
        if (request.content_length or 0) > self._limits.body_bytes:
            raise self._too_large()
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            async with asyncio.timeout(self._limits.seconds):
                while size <= self._limits.body_bytes and (
                    piece := await request.content.readany()
                ):
                    ticket.take(len(piece))
                    pieces.append(piece)
                    size += len(piece)
        except TimeoutError:
            raise ServerError(
                408, f"the body did not arrive within {self._limits.seconds:g} s; send all of it"
            ) from None
        except (ConnectionError, HttpProcessingError, web.RequestPayloadError) as error:
            raise bad(f"the body cannot be read ({error!r:.200}); send all of it") from None
        return b"".join(pieces)
