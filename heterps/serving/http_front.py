"""The server's HTTP routes."""

import asyncio
import contextlib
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
from heterps.serving import rest
from heterps.serving.protocol import JSON_LENGTH
from heterps.serving.requests import WRITES, bad
from heterps.serving.service import Service, Ticket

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
_JSON = {"Content-Type": "application/json"}
_HINTS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class _Route(NamedTuple):
    operation: str
    model: str = ""
    version: str = ""


@functools.lru_cache(maxsize=1024)
def _route(target: str) -> _Route:
    path = target.partition("?")[0].removesuffix("/")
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
            response = _json({"error": str(error)}, error.status)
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
            return _json({"name": route.model, "ready": False}, error.status)
        return _json({"name": route.model, "ready": True})

    def _get(self, route: _Route) -> web.Response:
        service = self._service
        if route.operation == "metrics":
            text = generate_latest(service.metrics.registry)
            return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})
        if route.operation == "server":
            return _json(service.describe_server() | service.describe_tables())
        return _json(service.describe_model(route.model, route.version))

    async def _post(self, request: web.BaseRequest, route: _Route) -> web.Response:
        service = self._service
        with service.admit() as ticket:
            body = await self._body(request, ticket)
            if route.operation == "save":
                if body.strip() not in (b"", b"{}"):
                    raise bad("a save takes no arguments; send no body, and choose with --out")
                return _json({"model_version": (await service.save()).version})
            asked = rest.parse(route.model, route.version, body, request.headers.get(JSON_LENGTH))
            if route.operation == "infer":
                reply = await service.infer(asked, ticket)
            else:
                reply = await service.write(route.operation, asked, ticket)
            body, length = rest.render(asked, reply)
            del reply  # It shares its memory with the whole batch.
            headers = _JSON if length is None else {JSON_LENGTH: str(length)}
            response = web.Response(body=body, headers=headers)
            await self._send(request, response)
            return response

    def _too_large(self) -> ServerError:
        return ServerError(
            413,
            f"the body has more than {self._limits.body_bytes:,} bytes; split the request, or "
            "raise --max-body",
        )

    async def _body(self, request: web.BaseRequest, ticket: Ticket) -> bytes:
        """Its memory is counted as it arrives, so a client that only promises bytes takes none."""
        content, pieces, size = request.content, [], 0
        try:
            if content.is_eof():
                pieces.append(content.read_nowait())
                ticket.take(size := len(pieces[0]))
            elif (request.content_length or 0) > self._limits.body_bytes:
                raise self._too_large()
            elif request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            if not content.at_eof():
                async with asyncio.timeout(self._limits.seconds):
                    while size <= self._limits.body_bytes and (piece := await content.readany()):
                        ticket.take(len(piece))
                        pieces.append(piece)
                        size += len(piece)
        except TimeoutError:
            raise ServerError(
                408, f"the body did not arrive within {self._limits.seconds:g} s; send all of it"
            ) from None
        except (ConnectionError, HttpProcessingError, web.RequestPayloadError) as error:
            raise bad(f"the body cannot be read ({error!r:.200}); send all of it") from None
        if size > self._limits.body_bytes:
            raise self._too_large()
        return b"".join(pieces)

    async def _send(self, request: web.BaseRequest, response: web.Response) -> None:
        """Returns once the system has the reply, so that the ticket covers a client that stalls."""
        if (transport := request.transport) is None:
            return
        cut_off = asyncio.get_running_loop().call_later(self._limits.seconds, transport.abort)
        try:
            with contextlib.suppress(ConnectionError):
                await response.prepare(request)
                await response.write_eof()
        finally:
            cut_off.cancel()
