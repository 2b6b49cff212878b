"""heterps.Client's arguments, timeouts and retries."""

import contextlib
import http.server
import os
import pickle
import random
import socket
import threading
import time

import numpy as np
import pytest
import torch
from servers import AWKWARD, Server, assert_bits

import heterps


def test_results_are_of_the_kind_that_the_keys_were(trained, served):
    client, keys = served.client(), torch.tensor(AWKWARD)
    trained.check(client)
    expected = trained.find("user", keys)[0]
    unsigned = [key % 2**64 for key in AWKWARD[:5]] + AWKWARD[5:]
    for given in (
        keys.to(trained.device),
        keys.view(torch.uint64),
        keys.numpy(),
        AWKWARD,
        unsigned,
    ):
        values, _ = client.find("user", given)
        assert isinstance(values, torch.Tensor if torch.is_tensor(given) else np.ndarray)
        assert values.device == getattr(given, "device", "cpu")
        assert_bits(values, expected)
        values += 1  # It is the caller's own.
    assert_bits(client.find("user", keys.view(2, 5).T)[0], expected.view(2, 5, 8).transpose(0, 1))
    assert_bits(client.find("user", np.array([-1, 7], ">i4"))[0], expected[[1, 8]])
    assert_bits(client.find("user", [[-1], [2**64 - 2]])[0], expected[1:3, None])
    assert client.find("user", [])[0].shape == (0, 8)
    assert client.find_all({}) == {}
    assert_bits(pickle.loads(pickle.dumps(client)).find("user", keys)[0], expected)
    with pytest.raises(ValueError, match="no table 'nobody'"):
        client.find_all({"nobody": [1]})


@pytest.mark.parametrize(
    ("call", "kind", "advice"),
    [
        (lambda: heterps.Client("ftp://x"), ValueError, "such as"),
        (lambda: heterps.Client("http://x:port"), ValueError, "such as"),
        (lambda: heterps.Client(8000), TypeError, "must be a string"),
        (lambda: heterps.Client("x", token="a\r\nb: c"), ValueError, "one token"),
        (lambda: heterps.Client("x", timeout=0), ValueError, "timeout"),
        (lambda: heterps.Client("x", retries=-1), ValueError, "retries"),
        (lambda: heterps.Client("x", ca_file="ca.pem"), ValueError, "use https"),
        (lambda: heterps.Client("x").find("t", [1.5]), TypeError, "pass int64"),
        (lambda: heterps.Client("x").find("t", torch.ones(1)), TypeError, "pass int64"),
        (lambda: heterps.Client("x").find("t", [2**64]), ValueError, "64 bits"),
        (lambda: heterps.Client("x").find(3, [1]), TypeError, "name of a table"),
        (lambda: heterps.Client("x").find_all([1]), TypeError, "mapping"),
        (lambda: heterps.Client("x").top_k(3, [[1]], 1), TypeError, "name of a table"),
        (lambda: heterps.Client("x").top_k("t", [[1]], 1.5), TypeError, "whole number"),
        (lambda: heterps.Client("x").top_k("t", [[1]], 1, exclude=(1,)), ValueError, "lengths"),
        (lambda: heterps.Client("x").top_k("t", [[1]], 1, exclude=[[0.5]]), TypeError, "int64"),
        (lambda: heterps.Client("x").push("t", [1], [["a"]]), TypeError, "pass numbers"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_sent(call, kind, advice, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", pytest.fail)
    with pytest.raises(kind, match=advice):
        call()


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr(time, "sleep", (slept := []).append)
    return slept


def test_a_silent_server_and_an_absent_one_end_in_an_error(pauses):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = heterps.Client(f"127.0.0.1:{silent.getsockname()[1]}", timeout=0.05, retries=2)
        with pytest.raises(heterps.ServerError, match=r"3 attempts.*timed out") as caught:
            client.find("t", [1])
        assert (caught.value.status, len(pauses)) == (None, 2)
        assert not client.ready()
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(heterps.ServerError, match="refused"):
            heterps.Client(f"127.0.0.1:{closed.getsockname()[1]}").tables()


@contextlib.contextmanager
def answering(status, **headers):
    """Some other HTTP server. Gives its URL, and the list of the paths that it is asked for."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(b'{"from": "a proxy"}')

    paths = []
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", paths
        finally:
            server.shutdown()


def test_a_kept_connection_that_is_dropped_as_it_is_used_costs_no_attempt(pauses):
    def answer_once_and_drop():
        for _ in range(3):
            with listener.accept()[0] as connection:
                connection.recv(2**16)
                connection.sendall(b'HTTP/1.1 200 OK\r\nContent-Length: 14\r\n\r\n{"ready":true}')
                connection.recv(2**16)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer_once_and_drop, daemon=True).start()
        with heterps.Client(f" http://127.0.0.1:{listener.getsockname()[1]}\n") as client:
            assert [client.ready() for _ in range(3)] == [True] * 3
    assert not pauses


@pytest.mark.parametrize(("status", "attempts"), [(503, 4), (502, 4), (500, 1), (404, 1), (200, 1)])
def test_only_what_may_pass_is_tried_again(pauses, status, attempts):
    with (
        answering(status) as (url, paths),
        pytest.raises(heterps.ServerError, match="check the url"),
    ):
        heterps.Client(f"{url}/in/", retries=3).tables()
    assert paths == ["/in/v2"] * attempts


def test_pauses_double_from_a_tenth_of_a_second_and_leave_the_seeded_generator_alone(pauses):
    state = random.getstate()
    with answering(503, Retry_After="60") as (url, _), pytest.raises(heterps.ServerError):
        heterps.Client(url, retries=8).tables()
    longest = [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5]
    assert all(most / 2 <= pause <= most for pause, most in zip(pauses, longest, strict=True))
    assert random.getstate() == state


def test_retries_may_outnumber_the_recursion_limit(pauses):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(heterps.ServerError, match="in 1501 attempts"):
            heterps.Client(f"127.0.0.1:{closed.getsockname()[1]}", retries=1500).tables()
    assert len(pauses) == 1500


def test_the_client_follows_no_redirect_and_uses_no_proxy(monkeypatch):
    with answering(200) as (other, strayed), answering(307, Location=other) as (url, paths):
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", other)
        with pytest.raises(heterps.ServerError, match="answered 307"):
            heterps.Client(url, token="s3cret").tables()
    assert (paths, strayed) == (["/v2"], [])


def test_a_forked_child_is_a_writer_of_its_own(model):
    with Server(model.path, "--writable") as server, server.client() as client:
        client.erase("user", [0])
        if not (child := os.fork()):
            try:
                client.erase("user", [-1])
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        client.erase("user", [-2])
        assert client.find("user", [0, -1, -2, -3])[1].tolist() == [False, False, False, True]
