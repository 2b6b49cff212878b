"""The server's HTTP routes."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, cast

from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from heterps.errors import ServerError
from heterps.serving import listener, rest
from heterps.serving.description import configuration, metadata
from heterps.serving.protocol import JSON_LENGTH
from heterps.serving.requests import WRITES, bad
from heterps.serving.service import Reservation, Service

_log = logging.getLogger(__name__)

# A table's name may hold any character, and tritonclient does not escape a slash.
_MODEL = "{model:(?s:.+?)}{version:(?:/versions/[^/]+)?}"
# So a GET of `MODEL/infer` must be kept from matching as a GET of a model of that name.
_NO_OPERATION = "{lookahead:(?!.+/(?:" + "|".join(("infer", *WRITES)) + ")/?$)}"

_PROBES = ("live", "ready", "model_ready")
_MOST_RESOLVED = 1024
_TICKS_TO_STALL = 4
_JSON = {"Content-Type": "application/json"}
_HINTS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class _Route(NamedTuple):
    handler: Callable[..., Awaitable[web.StreamResponse]]
    """It takes the request and the next three fields."""
    operation: str
    model: str
    version: str
    no_match: web.HTTPException | None


def _json(fields: dict[str, Any], status: int = 200) -> web.Response:
    return web.Response(
        body=rest.encode(fields), status=status, headers=_JSON | _HINTS.get(status, {})
    )


def _no_route(request: web.BaseRequest, error: web.HTTPException) -> ServerError:
    if isinstance(error, web.HTTPMethodNotAllowed):
        allowed = min(error.allowed_methods)
        return ServerError(405, f"{request.method} is not for this path; use {allowed}")
    return ServerError(404, f"there is no {request.raw_path!r:.80}; see GET /v2")


class HttpFrontend:
    """It uses aiohttp's router with no `web.Application`, whose hooks would slow each lookup."""

    def __init__(self, service: Service) -> None:
        self._service, self._limits, self._ticks = service, service.limits, 0
        self._sending: dict[web.RequestHandler, int] = {}
        """The connections that have a reply under way, and the tick at which it began."""
        self._resolved: dict[tuple[str, str], _Route] = {}
        """The router's answers by method and path. To ask it each time slows a lookup by 7%."""
        self._router = router = web.UrlDispatcher()
        model, post, get = f"/v2/models/{_MODEL}", ["POST"], ["GET", "HEAD"]
        routes: list[tuple[str, list[str], str, Any]] = [
            *((name, post, f"{model}/{name}", self._post) for name in ("infer", *WRITES)),
            ("save", post, "/v2/save", self._post),
            ("live", ["*"], "/v2/health/live", self._live),  # Some load balancers send OPTIONS.
            ("ready", ["*"], "/v2/health/ready", self._ready),
            ("model_ready", ["*"], f"{model}/ready", self._model_ready),
            ("config", get, f"{model}/config", self._describe_model),
            ("model", get, f"/v2/models/{_NO_OPERATION}{_MODEL}", self._describe_model),
            ("server", get, "/v2", self._server_metadata),
            ("metrics", get, "/metrics", self._metrics),
        ]
        for name, methods, path, handler in routes:
            resource = router.add_resource(path + "{slash:/?}", name=name)
            for method in methods:
                resource.add_route(method, handler)
        self._cut_off_stalled()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """Routes a request. Unless it is a probe, this checks its token and counts it too."""
        began, service = time.perf_counter(), self._service
        route = self._resolved.get((request.method, request.raw_path))
        handler, operation, model, version, no_match = route or await self._resolve(request)
        try:
            if operation in _PROBES:
                return await handler(request, operation, model, version)
            if service.token:
                service.authorize(request.headers.get("Authorization"))
            elif "Origin" in request.headers:  # A page can reach loopback through its browser.
                raise ServerError(
                    403, "a request from a web page needs a token; give the server one"
                )
            if no_match is not None:
                raise _no_route(request, no_match)
            response = await handler(request, operation, model, version)
        except ServerError as error:
            response = _json({"error": str(error)}, error.status or 500)
            if error.status == 405 and no_match is not None:
                response.headers["Allow"] = no_match.headers["Allow"]
            if not request.content.is_eof():  # The client may never send the rest of it.
                response.force_close()
        except Exception as error:
            _log.exception("%s failed", operation)
            response = _json({"error": f"the server met {error!r:.200}"}, 500)
        service.record("http", operation, model, response.status, began)
        return response

    async def _resolve(self, request: web.BaseRequest) -> _Route:
        match = await self._router.resolve(cast(web.Request, request))
        name, version = match.route.name, match.get("version", "").removeprefix("/versions/")
        route = _Route(
            match.handler, name or "unknown", match.get("model", ""), version, match.http_exception
        )
        if len(self._resolved) >= _MOST_RESOLVED:
            self._resolved.clear()
        self._resolved[request.method, request.raw_path] = route
        return route

    async def _live(self, *_: object) -> web.Response:
        return _json({"live": True})

    async def _ready(self, *_: object) -> web.Response:
        ready = self._service.is_ready
        return _json({"live": True, "ready": ready}, 200 if ready else 503)

    async def _model_ready(
        self, _: web.BaseRequest, __: str, model: str, version: str
    ) -> web.Response:
        try:
            self._service.signature(model, version)
        except ServerError as error:
            return _json({"name": model, "ready": False}, error.status or 500)
        return _json({"name": model, "ready": True})

    async def _describe_model(
        self, _: web.BaseRequest, operation: str, model: str, version: str
    ) -> web.Response:
        form = configuration if operation == "config" else metadata
        return _json(form(model, *self._service.signature(model, version)))

    async def _server_metadata(self, *_: object) -> web.Response:
        return _json(self._service.describe_server() | self._service.describe_tables())

    async def _metrics(self, *_: object) -> web.Response:
        text = generate_latest(self._service.metrics.registry)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _post(
        self, request: web.BaseRequest, operation: str, model: str, version: str
    ) -> web.StreamResponse:
        """Answers a lookup, a write or a save."""
        service, content = self._service, request.content
        if operation != "infer":
            service.require_writable()
        with service.admit() as reservation:
            if content.is_eof():
                reservation.add_bytes(len(body := content.read_nowait()))
            else:
                body = await self._read_body(request, reservation)
            if len(body) > self._limits.body_bytes:
                raise self._too_large()
            length = rest.json_length_in(request.headers.get(JSON_LENGTH), body)
            if operation == "save":
                if body.strip() not in (b"", b"{}"):
                    raise bad("a save takes no arguments; send no body, and choose with --out")
                reply, length = rest.encode({"model_version": await service.save()}), None
            else:
                parsed = rest.parse(model, version, body, length, self._limits)
                reply, length = rest.render(
                    parsed,
                    await service.infer(parsed, reservation)
                    if operation == "infer"
                    else await service.write(operation, parsed, reservation),
                )
            headers = _JSON if length is None else {JSON_LENGTH: str(length)}
            # The reservation lasts until the system has the reply, even if the client stalls.
            self._sending[protocol := request.protocol] = self._ticks
            try:
                return await listener.send(request, headers, reply)
            finally:
                del self._sending[protocol]

    def _cut_off_stalled(self) -> None:
        """One timer serves all replies, since one for each would cost more than its lookup."""
        self._ticks += 1
        for protocol, began in list(self._sending.items()):
            if self._ticks - began > _TICKS_TO_STALL and protocol.transport is not None:
                protocol.transport.abort()
        asyncio.get_running_loop().call_later(
            self._limits.seconds / _TICKS_TO_STALL, self._cut_off_stalled
        )

    def _too_large(self) -> ServerError:
        return ServerError(
            413,
            f"the body has more than {self._limits.body_bytes:,} bytes; split the request, or "
            "raise --max-body",
        )

    async def _read_body(self, request: web.BaseRequest, reservation: Reservation) -> bytes:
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
                    reservation.add_bytes(len(piece))
                    pieces.append(piece)
                    size += len(piece)
        except TimeoutError:
            raise ServerError(
                408, f"the body did not arrive within {self._limits.seconds:g} s; send all of it"
            ) from None
        except (ConnectionError, HttpProcessingError, web.RequestPayloadError) as error:
            raise bad(f"the body cannot be read ({error!r:.200}); send all of it") from None
        return b"".join(pieces)
