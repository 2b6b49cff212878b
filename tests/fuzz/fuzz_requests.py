"""Request bodies, given to a writable server that runs in this process and listens on no port.

An input's first line is `grpc`, or a path and any Content-Encoding. For HTTP, its second line is
the JSON, and the rest is binary tensors. With an encoding, all that follows is the body as it is.
"""

import asyncio
import contextlib
import functools
import gzip
import json
import logging
import socket
import tempfile
import types
import zlib
from pathlib import Path
from urllib.parse import quote

import fuzzing
import grpc
import numpy as np
import torch
import uvloop
from aiohttp import web
from json_mutation import mutate_second_line

import heterps
from heterps import TableConfig, rules
from heterps.serving.encoding import as_array
from heterps.serving.encoding import binary as encoded
from heterps.serving.grpc_frontend import _CONTENTS, GrpcFrontend
from heterps.serving.http_frontend import HttpFrontend
from heterps.serving.messages import INFERENCE, message_classes
from heterps.serving.protocol import DTYPES, JSON_LENGTH
from heterps.serving.requests import Reply
from heterps.serving.service import Service
from heterps.serving.settings import Limits, Settings
from heterps.serving.tables import Tables
from heterps.table import snapshot

TABLES = [
    TableConfig("a", 2, pooling="mean", padding_key=5, dtype=torch.float16, max_rows=64),
    TableConfig("c", 1, rule=rules.Ctr(embedx_threshold=0), pooling="cvm", max_rows=64),
]
LIMITS = Limits(body_bytes=1000, keys=4, reply_bytes=300, seconds=5, search=4096)
ENCODINGS = {"gzip": functools.partial(gzip.compress, mtime=0), "deflate": zlib.compress}
WORDS = [
    *DTYPES,
    *("BF16", "KEYS", "LENGTHS", "WEIGHTS", "NUMKEYS", "GRADS", "SHOW", "CLICK", "VALUES"),
    *("FOUND", "OUTPUT0", "id", "data", "shape", "layout", "binary_data", "binary_data_size"),
    *("QUERIES", "K", "EXCLUDE", "EXCLUDE_LENGTHS", "SCORES", "COUNTS"),
]
INFER_REQUEST, INFER_RESPONSE = message_classes(INFERENCE.methods_by_name["ModelInfer"])
KEYS, ROWS = ("INT64", [1, -1, 2**53 + 1]), ("FP32", [[0.5, 1], [2, 3], [-4, 5]])
ONE_QUERY = {"QUERIES": ("FP32", [[1, -3e38]]), "K": ("INT64", [4])}
TWO_QUERIES = {"QUERIES": ("FP32", [[0, 0], [0.5, 2]]), "K": ("INT32", [2])}
REQUESTS = [
    ("a/infer", {"KEYS": KEYS}),
    ("a/infer", {"KEYS": ("UINT32", [[1], [5]]), "LENGTHS": ("INT32", [0, 2])}),
    ("c/infer", {"KEYS": KEYS, "LENGTHS": ("UINT64", [3]), "WEIGHTS": ("FP32", [1, 2, 3])}),
    ("all_tables/infer", {"KEYS": KEYS, "NUMKEYS": ("INT32", [[1, 2]])}),
    ("a.top_k/infer", ONE_QUERY),
    ("a.top_k/infer", TWO_QUERIES | {"EXCLUDE": ("UINT64", [[1, 5], [1, 2**64 - 1]])}),
    ("c.top_k/infer", TWO_QUERIES | {"EXCLUDE": KEYS, "EXCLUDE_LENGTHS": ("INT64", [0, 3])}),
    ("a/pull", {"KEYS": KEYS}),
    ("c/push", {"KEYS": KEYS, "GRADS": ROWS, "CLICK": ("FP32", [0, 1, 0])}),
    ("a/assign", {"KEYS": KEYS, "VALUES": ROWS}),
    ("c/erase", {"KEYS": ("INT64", [1])}),
    ("echo/infer", {"a": ("BYTES", [["a,", ""], ["[1]", "é"]]), "b": ("BOOL", [True, False])}),
    ("echo/infer", {"a": ("INT8", [-128]), "b": ("UINT16", [[], []]), "c": ("FP64", [1e300])}),
    ("echo/infer", {"a": ("FP16", [0.5, 65504]), "b": ("UINT8", [255]), "c": ("INT16", [-1])}),
]


def forms(path, given):
    """The request as each kind of client would send it."""
    arrays = [as_array(path, np.array(data, DTYPES[datatype])) for datatype, data in given.values()]
    heads = [
        {"name": name, "datatype": given[name][0], "shape": array.shape}
        for name, array in zip(given, arrays, strict=True)
    ]

    def inputs(more):
        return [head | more(head, array) for head, array in zip(heads, arrays, strict=True)]

    model, operation = path.split("/")
    plain = {"id": "7", "inputs": inputs(lambda head, _: {"data": given[head["name"]][1]})}
    binary = {
        "inputs": inputs(
            lambda _, array: {"parameters": {"binary_data_size": encoded(array).nbytes}}
        ),
        "parameters": {"binary_data_output": True, "writer": path, "sequence": 1},
    }
    if model in ("a", "c") and operation in ("infer", "pull"):
        binary["outputs"] = [{"name": "VALUES", "parameters": {"binary_data": True}}]
    raw = [bytes(encoded(array)) for array in arrays]
    yield f"{path}\n{json.dumps(plain)}".encode()
    yield f"{path}\n{json.dumps(binary)}\n".encode() + b"".join(raw)
    if operation == "infer":
        message = functools.partial(INFER_REQUEST, model_name=model, id="7")
        yield b"grpc\n" + message(inputs=heads, raw_input_contents=raw).SerializeToString()
        if all(head["datatype"] in _CONTENTS for head in heads):
            typed = inputs(
                lambda head, array: {
                    "contents": {_CONTENTS[head["datatype"]]: array.ravel().tolist()}
                }
            )
            yield b"grpc\n" + message(inputs=typed).SerializeToString()
    if list(given) == ["KEYS"] and model == "a":
        for name, compress in ENCODINGS.items():
            yield f"{path} {name}\n".encode() + compress(json.dumps(plain).encode())


SEEDS = [form for request in REQUESTS for form in forms(*request)]
mutate = functools.partial(mutate_second_line, words=WORDS)


def check_best(outputs, request):
    """Real rows come first, in order, once each, and none that a padded EXCLUDE has."""
    excluded = request.inputs.get("EXCLUDE", np.empty(0))
    is_padded = excluded.ndim == 2 and "EXCLUDE_LENGTHS" not in request.inputs
    for at, (scores, keys, count) in enumerate(zip(*outputs.values(), strict=True)):
        assert np.isfinite(scores[:count]).all()
        assert (scores[count:] == -np.inf).all()
        assert (scores[1:] <= scores[:-1]).all()
        assert len(set(keys[:count])) == count
        assert not (is_padded and set(keys[:count]) & set(excluded[at].astype(np.int64)))


class Echoing(Service):
    """Its model `echo` takes any datatype, and returns its inputs; of text, the lengths."""

    async def infer(self, request, reservation):
        if request.model != "echo":
            reply = await super().infer(request, reservation)
            if list(reply.outputs) == ["SCORES", "KEYS", "COUNTS"]:
                check_best(reply.outputs, request)
            return reply
        lengths = np.vectorize(bytes.__len__, [np.int64])
        outputs = {
            name: lengths(array) if array.dtype == object else array
            for name, array in request.inputs.items()
        }
        return Reply("1", outputs, {name: array.shape for name, array in outputs.items()})


class Target:
    """Works in a folder of its own. `outcomes` are the statuses that it has seen."""

    def __init__(self, folder):
        comm = heterps.HeterComm(TABLES, device="cpu")
        for config in TABLES:
            comm.build_ps(config.name, torch.tensor(KEYS[1]), torch.tensor(ROWS[1]))
        heterps.save(folder, comm)
        self._settings = Settings([Path(folder)], writable=True, limits=LIMITS)
        self._loop, self._stack, self.outcomes = (
            uvloop.new_event_loop(),
            contextlib.ExitStack(),
            set(),
        )
        self._loop.run_until_complete(self._start())

    async def _start(self):
        job = self._stack.enter_context(heterps.Communicator(device="cpu", rings=0))
        self._tables = Tables(self._settings, job)
        self._service = service = Echoing(self._settings, None, self._tables)
        self._stack.callback(service.scheduler.close)
        service.manager.load()
        silent = logging.Logger("aiohttp", logging.CRITICAL)
        self._server = web.Server(HttpFrontend(service).handle, access_log=None, logger=silent)
        self._infer = (
            GrpcFrontend(service).handlers[INFERENCE.full_name]["ModelInfer"].stream_stream
        )
        self._before = self._state()

    def close(self):
        self._stack.close()
        self._loop.run_until_complete(self._server.shutdown(1))
        self._loop.close()

    def _state(self):
        with self._tables.ranks.lock:
            shards = self._tables._comm._engine.shards.values()
            taken = snapshot.take(list(shards))
            rows = [(table["keys"], table["vector"]) for table in taken]
        assert all(values.isfinite().all() for _, values in rows)
        return self._tables.version, [tensor.tolist() for pair in rows for tensor in pair]

    def check(self, data):
        first, _, body = data.partition(b"\n")
        call = self._grpc(body) if first == b"grpc" else self._http(first, body)
        status = self._loop.run_until_complete(call)
        self.outcomes.add(status)
        if self._tables.version != self._before[0]:
            assert status == 200
            assert not first.partition(b" ")[0].endswith(b"infer")
            self._before = self._state()
        elif status != 200 and not first.endswith((b"infer", b"grpc")):
            assert self._state() == self._before
        assert (self._service.pending, self._service.pending_bytes) == (0, 0)

    async def _exchange(self, request, late):
        ours, theirs = socket.socketpair()
        with ours:
            ours.sendall(request[: len(request) - late])
            ours.setblocking(False)
            await self._loop.connect_accepted_socket(self._server, theirs)
            for _ in range(3 * late):
                await asyncio.sleep(0)
            with contextlib.suppress(ConnectionError):
                ours.sendall(request[len(request) - late :])
            reply = b""
            with contextlib.suppress(ConnectionResetError):
                while piece := await self._loop.sock_recv(ours, 2**16):
                    reply += piece
        return reply

    async def _http(self, first, body):
        path, _, encoding = first.partition(b" ")
        head = f"POST /v2/models/{quote(path[:99])} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n"
        text, is_binary, tensors = body.partition(b"\n")
        if (encoding := encoding.decode("latin-1")) in ENCODINGS:
            head += f"Content-Encoding: {encoding}\r\n"
        elif is_binary:
            head, body = f"{head}{JSON_LENGTH}: {len(text)}\r\n", text + tensors
        # The last bytes may come once the server is waiting for them. But then aiohttp does not
        # tell it of a deflate stream that is cut short, which gets 408 only after the deadline.
        late = len(body) % 3 * (encoding != "deflate")
        reply = await self._exchange(
            f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body, late
        )
        head, _, body = reply.partition(b"\r\n\r\n")
        status = int(head.split()[1])
        assert status in (200, 400, 404, 405, 409, 413), reply
        if (status, encoding in ENCODINGS, b"text/plain" in head) == (400, True, True):
            return status  # aiohttp has refused it.
        fields, end = json.JSONDecoder().raw_decode(body.decode("latin-1"))
        if status != 200:
            assert fields.get("error") or fields["ready"] is False
        for output in fields.get("outputs", ()):
            count, dtype = int(np.prod(output["shape"])), DTYPES[output["datatype"]]
            assert "parameters" in output or len(output["data"]) == count
            end += count * dtype.itemsize * ("parameters" in output)
        assert end == len(body)
        return status

    async def _grpc(self, message):
        sent = []

        async def read():
            return message

        async def send(*given):
            sent.append(given)

        calls = {"read": read, "write": send, "abort": send, "invocation_metadata": tuple}
        await self._infer(None, types.SimpleNamespace(**calls))
        ((first, *problem),) = sent
        if problem:
            assert first.name in ("INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED"), problem
            return first
        reply = INFER_RESPONSE.FromString(first)
        for output, data in zip(reply.outputs, reply.raw_output_contents, strict=True):
            assert len(data) == np.prod(output.shape) * DTYPES[output.datatype].itemsize
        return grpc.StatusCode.OK


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        fuzzing.fuzz(Target(folder).check, SEEDS, mutate)
