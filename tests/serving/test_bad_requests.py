"""Empty, huge, truncated and abandoned requests, and the limits."""

import contextlib
import gzip
import json
import socket
import time
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import PATIENCE, Server, Trained, tensor, until

import heterps
from heterps.checkpoint.reader import open_checkpoint
from heterps.serving import rest
from heterps.serving.catalog import Catalog
from heterps.serving.requests import WRITES, check_lookup, check_write
from heterps.serving.settings import Limits

pytestmark = pytest.mark.xdist_group("bad-requests")

INFER, KEYS = "/v2/models/user/infer", tensor("KEYS", [1, 2, 3])
LIMITS = "--max-body 1MB --max-keys 100000 --max-reply 3MB --max-queue 8 --max-pending 10MB"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Trained(tmp_path_factory.mktemp("bad") / "model")


@pytest.fixture(scope="module")
def server(model):
    with Server(model.path, *LIMITS.split(), "--grpc-port", 0, "--timeout", 3) as server:
        yield server
        model.check(server.client())
        assert server.metric("heterps_pending_bytes") == 0


def binary(count, size=None, **fields):
    sizes = {"binary_data_size": 8 * count if size is None else size}
    keys = {"name": "KEYS", "shape": [count], "datatype": "INT64", "parameters": sizes}
    return json.dumps({"inputs": [keys], "parameters": {"binary_data_output": True}, **fields})


def head(length, json_length=0):
    lengths = f"Content-Length: {length}\r\nInference-Header-Content-Length: {json_length}"
    return f"POST {INFER} HTTP/1.1\r\nHost: x\r\n{lengths}\r\n\r\n".encode()


def whole(count):
    text = binary(count).encode()
    return head(len(text) + 8 * count, len(text)) + text + bytes(8 * count)


def connect(server):
    link = socket.socket()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    link.settimeout(PATIENCE)
    link.connect(("127.0.0.1", server.port))
    return link


def pending(server, count):
    until(lambda: server.metric("heterps_pending_requests") == count, f"{count} requests")


BAD_BODIES = {
    "is no inference request": [
        "",
        "{",
        "[]",
        "null",
        b"\xff",
        "{}",
        {"inputs": [{}]},
        "[" * 10**5,
    ],
    "'KEYS' is missing": [[]],
    "given twice": [[KEYS, KEYS]],
    "has no input 'KYES'": [[KEYS, tensor("KYES", [1])]],
    "is FP32; give it as INT64": [[tensor("KEYS", [1.0], "FP32")]],
    "is BYTES; give it as INT64": [[tensor("KEYS", ["a"], "BYTES")]],
    "is INT16; give it as INT64": [[tensor("KEYS", [1], "INT16")]],
    "has datatype 'BF16'": [[tensor("KEYS", [1], "BF16")]],
    "WEIGHTS holds nan": [[KEYS, tensor("LENGTHS", [3]), tensor("WEIGHTS", [1, None, 1], "FP32")]],
    "as whole numbers": [[tensor("KEYS", [key])] for key in (1.0, 1e18, "1", None, True)],
    "no INT64": [[tensor("KEYS", [2**63])], [tensor("KEYS", [10**30])]],
    "no UINT64": [[tensor("KEYS", [-1], "UINT64")]],
    "more data than its shape": [[tensor("KEYS", [1, 2], shape=[1])]],
    "has 2 numbers": [[tensor("KEYS", [1, 2], shape=[3])]],
    "not nested as": [[tensor("KEYS", [[1], [2, 3, 4]], shape=[2, 2])]],
    "has no data": [[tensor("KEYS", None, shape=[1])]],
    "has shape": [
        [tensor("KEYS", [], shape=shape)] for shape in ([-1], [1] * 9, [0, 2**30, 2**30])
    ],
    "must add up": [
        [KEYS, tensor("LENGTHS", lengths)] for lengths in ([2], [4, -1], [], [2**63 - 1] * 2 + [5])
    ],
    "give LENGTHS too": [[KEYS, tensor("WEIGHTS", [1, 1, 1], "FP32")]],
    "give [3]": [[KEYS, tensor("LENGTHS", [3]), tensor("WEIGHTS", [1], "FP32")]],
    "WEIGHTS holds inf": [[KEYS, tensor("LENGTHS", [3]), tensor("WEIGHTS", [1, 1e99, 1], "FP32")]],
    "has no output 'X'": [{"inputs": [KEYS], "outputs": [{"name": "X"}]}],
    "members": [
        {"inputs": [KEYS], "parameters": dict.fromkeys(map(str, range(count)), 1)}
        for count in (2000, 20_000)
    ],
}


@pytest.mark.parametrize("advice", BAD_BODIES)
def test_a_bad_request_gets_a_clear_error(server, advice):
    for body in BAD_BODIES[advice]:
        status, reply = server.ask(INFER, {"inputs": body} if isinstance(body, list) else body)
        assert (status, advice in reply["error"]) == (400, True), reply


def test_numkeys_must_fit_the_tables_and_the_keys(server):
    for counts, advice in (([[3]], "give [1, 4]"), ([[1, 1, 0, 0]], "must add up")):
        body = {"inputs": [KEYS, tensor("NUMKEYS", counts, "INT32")]}
        status, reply = server.ask("/v2/models/all_tables/infer", body)
        assert (status, advice in reply["error"]) == (400, True)


def test_binary_tensors_must_be_whole_even_after_a_good_request_like_them(server):
    text = binary(3).encode()

    def ask(body, length=len(text)):  # noqa: B008
        return server.ask(INFER, body, Inference_Header_Content_Length=length)

    assert ask(text + bytes(24))[0] == 200
    assert "has 16 bytes" in ask(text + bytes(16))[1]["error"]
    assert "binary_data_size" in ask(text + bytes(32))[1]["error"]
    for length in ("", "-1", "x", "²", 10**6, "9" * 5000):
        assert "length of its JSON" in ask(text + bytes(24), length)[1]["error"]
    assert "Inference-Header-Content-Length" in server.ask(INFER, text + bytes(24))[1]["error"]


def test_paths_and_methods(server):
    assert server.ask(f"{server.url}/v2/health/live?x=1")[0] == 200
    assert server.ask("/v2/")[0] == server.ask("/v2/health/ready", method="OPTIONS")[0] == 200
    assert server.ask("/v2/models/../../etc/passwd")[0] == 404
    assert server.ask("/v2/repository/models/user/load", "{}")[0] == 404
    assert [server.ask(INFER)[0], server.ask("/v2/models/user", "{}")[0]] == [405, 405]
    for path in ("/v2/save", *(f"/v2/models/user/{operation}" for operation in WRITES)):
        status, reply = server.ask(path, {"inputs": [KEYS]})
        assert (status, "--writable" in reply["error"]) == (403, True)
    with connect(server) as link:
        link.sendall(b"\x16\x03\x01 not HTTP\r\n\r\n")
        assert b" 400 " in link.recv(100)


def test_each_limit_names_its_option(server):
    def error(body, **headers):
        status, reply = server.ask(INFER, body, **headers)
        assert status == 413
        return reply["error"]

    with pytest.raises(heterps.RequestError, match="--max-keys"):
        server.client().find("item", np.arange(100_001))
    with pytest.raises(heterps.RequestError, match="--max-reply"):
        server.client().find("user", np.arange(100_000))
    with pytest.raises(heterps.RequestError, match="--max-reply"):
        server.client().pool("user", np.arange(100_000), [100_000])
    with pytest.raises(heterps.RequestError, match="--max-body"):
        server.client().find("user", np.arange(10**6))
    assert "binary outputs" in error({"inputs": [tensor("KEYS", [1] * 20_000)]})
    assert "numbers and lists" in error(b"[" + b"[]," * 160_000)
    assert "--max-body" in error(iter([bytes(10**5)] * 11))
    assert "--max-body" in error(gzip.compress(bytes(10**8), 1), Content_Encoding="gzip")
    assert server.ask(INFER, b"not gzip", Content_Encoding="gzip")[0] == 400


def test_a_huge_body_is_refused_before_it_is_sent(server):
    with connect(server) as link:
        link.sendall(head(10**12))
        assert b" 413 " in link.recv(100)


def test_stalled_requests_fill_the_queue_and_then_time_out(server):
    with contextlib.ExitStack() as stack:
        links = [stack.enter_context(connect(server)) for _ in range(8)]
        for link in links:
            link.sendall(whole(10)[:-1])
        pending(server, 8)
        status, reply = server.ask(INFER, {"inputs": [KEYS]})
        assert (status, "--max-queue" in reply["error"]) == (503, True)
        assert server.ask("/v2/health/ready")[0] == 200
        assert all(b" 408 " in link.recv(100) for link in links)
    pending(server, 0)


def test_clients_that_take_no_reply_reach_the_limit_of_memory_and_are_cut_off(server):
    with contextlib.ExitStack() as stack:
        for count in range(1, 3):
            link = stack.enter_context(connect(server))
            link.settimeout(0.2)
            with contextlib.suppress(TimeoutError):  # Once the system's own buffers are full.
                link.sendall(whole(90_000) * 4)
            pending(server, count)
        with pytest.raises(heterps.ServerError, match="--max-pending") as caught:
            server.client().find("user", np.arange(90_000))
        assert caught.value.status == 503
        pending(server, 0)


def test_truncated_and_abandoned_requests_leave_nothing_behind(server):
    process, request = psutil.Process(server.processes[0].pid), whole(20_000)

    def abandon(rounds):
        for at in range(rounds):
            with connect(server) as link:
                link.sendall(request[: (None, 20, -1, -100_000)[at % 4]])
            if at % 8 == 0:
                pending(server, 0)
        pending(server, 0)
        return process.memory_info().rss

    files, before = process.num_fds(), abandon(40)
    assert abandon(400) - before < 20e6  # The requests and replies come to over 100 MB.
    until(lambda: process.num_fds() <= files)


def test_grpc_refuses_by_status(server):
    messages, codes = tritonclient.grpc.service_pb2, grpc.StatusCode

    def request(model="user", count=3, raw=None):
        keys = {"name": "KEYS", "datatype": "INT64", "shape": [count]}
        contents = [bytes(8 * count)] if raw is None else raw
        message = messages.ModelInferRequest(
            model_name=model, inputs=[keys], raw_input_contents=contents
        )
        return message.SerializeToString()

    with grpc.insecure_channel(server.grpc) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        for data, code in (
            (b"\xff\xff", codes.INVALID_ARGUMENT),
            (b"", codes.NOT_FOUND),
            (request("nobody"), codes.NOT_FOUND),
            (request(raw=[b"short"]), codes.INVALID_ARGUMENT),
            (request(raw=[bytes(24)] * 2), codes.INVALID_ARGUMENT),
            (request(raw=[]), codes.INVALID_ARGUMENT),
            (request(count=100_001), codes.RESOURCE_EXHAUSTED),
            (request(count=10**6), codes.RESOURCE_EXHAUSTED),
        ):
            with pytest.raises(grpc.RpcError) as caught:
                infer(data)
            assert caught.value.code() == code
        for at in range(100):
            call = infer.future(request(count=20_000))
            time.sleep(at % 4 / 1000)
            call.cancel()
        pending(server, 0)
        assert infer(request())


def test_a_grpc_client_that_takes_no_reply_is_counted_until_it_is_cut_off(model):
    keys = {"name": "KEYS", "datatype": "INT64", "shape": [10**6]}
    request = tritonclient.grpc.service_pb2.ModelInferRequest(
        model_name="user", inputs=[keys], raw_input_contents=[bytes(8 * 10**6)]
    )
    server = Server(model.path, "--grpc-port", 0, "--timeout", 1, "--max-pending", "50MB")
    options = [("grpc.http2.bdp_probe", 0), ("grpc.max_receive_message_length", -1)]
    with server, grpc.insecure_channel(server.grpc, options) as channel:
        infer = channel.unary_stream("/inference.GRPCInferenceService/ModelInfer")
        unread = infer(request.SerializeToString())
        until(lambda: server.metric("heterps_batches_total"))
        time.sleep(1.5)
        with pytest.raises(grpc.RpcError, match="--max-pending"):
            next(infer(request.SerializeToString()))
        pending(server, 0)
        with pytest.raises(grpc.RpcError):
            next(unread)
        assert next(infer(request.SerializeToString()))


def hold_the_load(gate):
    from heterps.checkpoint.table_loader import TableLoader

    check = TableLoader.check
    TableLoader.check = lambda *given: (until(Path(gate).exists), check(*given))


def test_during_the_load_the_server_is_live_and_not_ready(model, tmp_path):
    with Server(model.path, prepare=(hold_the_load, tmp_path / "gate"), wait=False) as server:
        paths = "/v2/health/live", "/v2/health/ready", "/v2/models/user/ready", "/v2/models/user"
        assert [server.ask(path)[0] for path in paths] == [200, 503, 503, 503]
        assert server.ask(INFER, {"inputs": [KEYS]})[0] == 503
        assert not server.client().ready()
        (tmp_path / "gate").touch()
        assert server.client(retries=20).tables() == {"user": 8, "item": 3, "shop": 8, "tag/€": 5}


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_during_the_load_ends_it(model, tmp_path, ranks):
    start = {"prepare": (hold_the_load, tmp_path / "gate"), "ranks": ranks, "wait": False}
    with Server(model.path, **start) as server:
        server.wait_for("Listening")
        server.signal(rank=ranks - 1)
        server.wait_for("stopping")
        (tmp_path / "gate").touch()
        assert server.ended() == [0] * ranks
        assert "Serving" not in server.log


NUMBERS = st.sampled_from([0, 1, 2, 3, 8, -1, 2**31, 2**63, 2**64, 0.5, 1e300])
ANY = st.recursive(
    NUMBERS | st.none() | st.text(max_size=2), lambda inner: st.lists(inner, max_size=3)
)
TENSORS = st.fixed_dictionaries(
    {
        "name": st.sampled_from(
            ["KEYS", "KEYS", "LENGTHS", "WEIGHTS", "NUMKEYS", "GRADS", "CLICK"]
        ),
        "datatype": st.sampled_from(["INT64", "UINT64", "INT32", "FP32", "BOOL"]),
        "shape": st.lists(st.integers(0, 3), max_size=3) | ANY,
    },
    optional={"data": ANY, "parameters": st.fixed_dictionaries({"binary_data_size": NUMBERS})},
)


def test_any_body_is_taken_or_refused_with_advice(model):
    with open_checkpoint(model.path) as checkpoint:
        catalog = Catalog(checkpoint, "all", writable=True)

    @settings(max_examples=400, derandomize=True, deadline=None, database=None)
    @given(st.lists(TENSORS, max_size=3), st.sampled_from([0, 8, 24]), st.data())
    def check(inputs, tail, data):
        text = json.dumps({"inputs": inputs}).encode()
        model, operation = (
            data.draw(st.sampled_from(choices)) for choices in (["all", "tag/€"], ["", *WRITES])
        )
        try:
            request = rest.parse(model, "", text + bytes(tail), len(text), Limits())
            if operation:
                check_write(operation, request, catalog, Limits())
            else:
                check_lookup(request, catalog, Limits())
        except heterps.ServerError as error:
            status, message = error.args
        else:
            return
        assert (status in (400, 404, 413), "; " in message or "must" in message) == (True, True)

    check()
