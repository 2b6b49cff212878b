"""The server's gRPC methods."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from heterps.errors import ServerError
from heterps.serving.decoding import (
    MOST_AXES,
    MOST_TENSORS,
    from_binary,
    from_elements,
    given_twice,
    input_dtype,
    require_few_elements,
)
from heterps.serving.description import configuration, metadata
from heterps.serving.messages import HEALTH, INFERENCE, message_classes
from heterps.serving.protocol import DATATYPES, Array
from heterps.serving.requests import Reply, Request, bad, require_few
from heterps.serving.service import Service
from heterps.serving.settings import Access, Limits, Settings

_log = logging.getLogger(__name__)

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
    507: grpc.StatusCode.RESOURCE_EXHAUSTED,
}
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


@dataclass
class _Call:
    context: Any
    request_class: Any
    response_class: Any
    seconds: float
    reads: asyncio.Semaphore
    model: str = ""
    message_bytes: int = 0

    async def read(self) -> Any:
        try:
            async with asyncio.timeout(self.seconds), self.reads:
                data = await self.context.read()
            if data is grpc.aio.EOF:
                raise bad("the call has no message, or one over --max-body; send one that fits")
            self.message_bytes = len(data)
            return self.request_class.FromString(data)
        except TimeoutError:
            raise ServerError(408, f"no message came within {self.seconds:g} s; send it") from None
        except DecodeError as error:
            raise bad(f"the message cannot be read ({error}); use the protocol's") from None

    def write(self, **fields: Any) -> Awaitable[None]:
        """It has no deadline, since gRPC would keep the message anyway. Its connection has one."""
        message = self.response_class(**fields).SerializeToString()
        written: Awaitable[None] = self.context.write(message)
        return written


def _milliseconds(seconds: float) -> int:
    return min(round(1000 * seconds), 2**31 - 1)


def _request(message: Any, limits: Limits) -> Request:
    raw, tensors = message.raw_input_contents, message.inputs
    if max(len(tensors), len(message.outputs)) > MOST_TENSORS:
        raise bad(f"the request has more than {MOST_TENSORS:,} tensors; send only the model's")
    if raw and len(raw) != len(tensors):
        raise bad(f"there are {len(tensors)} inputs and {len(raw)} raw contents; give one each")
    inputs: dict[str, Array] = {}
    elements = 0
    for tensor, data in zip(tensors, raw or [None] * len(tensors), strict=True):
        name, datatype, shape = tensor.name, tensor.datatype, tensor.shape[: MOST_AXES + 1]
        dtype = input_dtype(name, datatype, shape, None if data is None else len(data))
        if name in inputs:
            raise given_twice(name)
        if data is None or datatype == "BYTES":
            require_few(name, count := math.prod(shape), limits)
            require_few_elements(elements := elements + count, limits)
        if data is not None:
            if tensor.HasField("contents") and tensor.contents.ListFields():
                raise bad("the request has both contents and raw contents; give one kind for all")
            inputs[name] = from_binary(name, dtype, shape, data, 0, len(data))
        elif datatype in _CONTENTS:
            contents = getattr(tensor.contents, _CONTENTS[datatype])
            inputs[name] = from_elements(name, datatype, shape, contents)
        else:
            raise bad(f"`contents` has no field for {datatype}; send raw_input_contents")
    outputs = {output.name: True for output in message.outputs}
    return Request(message.model_name, message.model_version, message.id, inputs, outputs)


class GrpcFrontend:
    """The methods take streams, which are the same on the wire as single messages. So the token
    and the queue are checked before a message is read, and a reply is counted until it has gone.
    """

    def __init__(self, service: Service) -> None:
        self._service = service
        methods = {
            "ServerLive": ("live", self._live),
            "ServerReady": ("ready", self._ready),
            "ModelReady": ("ready", self._model_ready),
            "ServerMetadata": ("server", self._server_metadata),
            "ModelMetadata": ("model", self._model_metadata),
            "ModelConfig": ("config", self._model_config),
            "ModelInfer": ("infer", self._infer),
            "Check": ("ready", self._check),
        }
        self.handlers = {
            declared.full_name: {
                method.name: self._handler(method, *methods[method.name])
                for method in declared.methods
            }
            for declared in (INFERENCE, HEALTH)
        }
        """By the service's full name, and then by the method's."""

    async def listen(self, settings: Settings, access: Access) -> tuple[Any, int]:
        """The server, and its port."""
        server = grpc.aio.server(
            handlers=[
                grpc.method_handlers_generic_handler(name, handlers)
                for name, handlers in self.handlers.items()
            ],
            options=[
                ("grpc.max_receive_message_length", min(settings.limits.body_bytes, 2**31 - 1)),
                ("grpc.so_reuseport", 0),  # Else a second server would share the port in silence.
                ("grpc.http2.bdp_probe", 0),  # It would let megabytes of each unread message in.
                # A call cannot be cut off, but its connection can. Clients reconnect unseen.
                ("grpc.max_connection_age_ms", _milliseconds(10 * settings.limits.seconds)),
                ("grpc.max_connection_age_grace_ms", _milliseconds(2 * settings.limits.seconds)),
            ],
        )
        at = access.at(settings.grpc_port or 0)
        try:
            if settings.tls_cert and settings.tls_key:
                pair = settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()
                port = server.add_secure_port(at, grpc.ssl_server_credentials([pair]))
            else:
                port = server.add_insecure_port(at)
        except RuntimeError:
            raise ValueError(f"gRPC cannot listen on {at}; give another --grpc-port") from None
        await server.start()
        return server, port

    def _handler(
        self, method: Any, operation: str, answer: Callable[[_Call], Awaitable[None]]
    ) -> Any:
        service, is_health = self._service, operation in ("live", "ready")
        # A message's size is not known until it has been read, so each counts as the largest.
        limits = service.limits
        most = limits.pending_bytes // limits.body_bytes if operation == "infer" else 2
        reads, classes = asyncio.Semaphore(max(most, 1)), message_classes(method)

        async def handle(_: object, context: Any) -> None:
            began, call = time.perf_counter(), _Call(context, *classes, limits.seconds, reads)
            status, message = 200, ""
            try:
                if not is_health:
                    service.authorize(dict(context.invocation_metadata()).get("authorization"))
                await answer(call)
            except ServerError as error:
                status, message = error.status or 500, str(error)
            except grpc.aio.BaseError:  # The client has gone.
                status = 408
            except Exception as error:
                _log.exception("%s failed", operation)
                status, message = 500, f"the server met {error!r:.200}"
            if not is_health:
                service.record("grpc", operation, call.model, status, began)
            if message:
                await context.abort(_CODES[status], message)

        return grpc.stream_stream_rpc_method_handler(handle)

    async def _live(self, call: _Call) -> None:
        await call.write(live=True)

    async def _ready(self, call: _Call) -> None:
        await call.write(ready=self._service.is_ready)

    async def _check(self, call: _Call) -> None:
        """A probe must not wait for callers that are slow to send, so then it goes unread."""
        name = "" if call.reads.locked() else (await call.read()).service
        if name and name not in self.handlers:
            raise ServerError(404, f"there is no service {name!r:.80}; name none, for readiness")
        await call.write(status="SERVING" if self._service.is_ready else "NOT_SERVING")

    async def _model_ready(self, call: _Call) -> None:
        asked, ready = await call.read(), True
        try:
            self._service.signature(asked.name, asked.version)
        except ServerError:
            ready = False
        await call.write(ready=ready)

    async def _server_metadata(self, call: _Call) -> None:
        await call.write(**self._service.describe_server())

    async def _describe(self, call: _Call, form: Callable[..., dict[str, Any]]) -> dict[str, Any]:
        asked = await call.read()
        call.model = asked.name
        return form(asked.name, *self._service.signature(asked.name, asked.version))

    async def _model_metadata(self, call: _Call) -> None:
        await call.write(**await self._describe(call, metadata))

    async def _model_config(self, call: _Call) -> None:
        await call.write(config=await self._describe(call, configuration))

    async def _infer(self, call: _Call) -> None:
        with self._service.admit() as reservation:
            message = await call.read()
            call.model, request = message.model_name, _request(message, self._service.limits)
            del message
            unpacked = sum(array.nbytes for array in request.inputs.values()) + len(request.id)
            reservation.add_bytes(max(unpacked, call.message_bytes))
            answered = asyncio.ensure_future(self._service.infer(request, reservation))
            try:
                await asyncio.wait([answered])
            except asyncio.CancelledError:
                # The reservation must last as long as the job is queued.
                await asyncio.gather(answered, return_exceptions=True)
                raise
            written = _respond(call, request, answered.result())
            del answered  # It shares its memory with the whole batch.
            await written


def _respond(call: _Call, request: Request, reply: Reply) -> Awaitable[None]:
    version, outputs = reply.version, reply.outputs
    return call.write(
        model_name=request.model,
        model_version=version,
        id=request.id,
        outputs=[
            {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
            for name, array in outputs.items()
        ],
        raw_output_contents=[array.tobytes() for array in outputs.values()],
    )
