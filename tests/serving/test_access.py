"""Tokens, TLS, and what is refused at the start."""

import http.client
import json
import os
import shutil
import socket
import ssl
import subprocess

import numpy as np
import pytest
import tritonclient.grpc
from helpers import run_python
from servers import PATIENCE, Server, refusal_at_start, tensor
from tritonclient.utils import InferenceServerException
from typer.testing import CliRunner

import heterps
from heterps.cli import app
from heterps.serving.settings import Access, Settings

needs_openssl = pytest.mark.skipif(
    not (shutil.which("openssl") or os.environ.get("HETERPS_TEST_ALL")), reason="needs openssl"
)
BODY = {"inputs": [tensor("KEYS", [7])]}


def grpc_infer(client, **options):
    keys = tritonclient.grpc.InferInput("KEYS", [1], "INT64").set_data_from_numpy(np.array([7]))
    return client.infer("user", [keys], **options).as_numpy("FOUND").item()


def test_a_token_guards_everything_but_health(model, monkeypatch):
    with Server(model.path, "--writable", "--grpc-port", 0, HETERPS_TOKEN="s3cret") as server:
        for path in ("/v2/health/live", "/v2/health/ready", "/v2/models/user/ready"):
            assert server.ask(path)[0] == 200
        guarded = dict.fromkeys(["/v2", "/metrics", "/v2/models/user", "/nothing"])
        guarded |= {
            f"/v2/models/user/{operation}": BODY for operation in ("infer", "pull", "erase")
        }
        for path, body in (guarded | {"/v2/save": ""}).items():
            assert server.ask(path, body)[0] == 401
            for wrong in ("Bearer s3cre", "Bearer s3cret1", "Bearer ", "Basic s3cret", "Bearer é"):
                assert server.ask(path, body, Authorization=wrong)[0] == 401
            assert server.ask(path, body, Authorization="bearer s3cret")[0] in (200, 404)

        with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
            assert (client.is_server_live(), client.is_server_ready()) == (True, True)
            for call in (client.get_server_metadata, lambda: grpc_infer(client)):
                with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                    call()
            assert grpc_infer(client, headers={"authorization": "Bearer s3cret"}) is False

        with pytest.raises(heterps.ServerError, match="token is missing or wrong"):
            server.client().tables()
        monkeypatch.setenv("HETERPS_TOKEN", "s3cret")
        assert "user" in server.client().tables()
        assert "s3cre" not in server.log + repr(server.client())


def test_with_no_token_a_web_page_cannot_reach_the_server(model):
    with Server(model.path, "--writable") as server:
        assert server.ask("/v2/models/user/erase", BODY, Origin="http://example.test")[0] == 403
        assert server.client().find("user", [7])[1].item()


def certificate(folder):
    cert, key = folder / "cert.pem", folder / "key.pem"
    making = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    line = [*making.split(), "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run(line, check=True, capture_output=True)
    return cert, key


@needs_openssl
def test_tls_and_a_token_from_a_file(model, tmp_path):
    (cert, key), token = certificate(tmp_path), tmp_path / "token"
    token.write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    options = "--tls-cert", cert, "--tls-key", key, "--token-file", token, "--grpc-port", 0
    with Server(model.path, *options) as server:
        model.check(client := server.client(token="s3cret", ca_file=cert))
        assert client.find("user", np.arange(10**5))[1].sum() == 2
        with pytest.raises(heterps.ServerError, match="is not trusted"):
            server.client(token="s3cret", retries=100).tables()
        for wrong in (token, tmp_path / "none"):
            with pytest.raises(ValueError, match=f"ca_file=.*{wrong.name}.* in PEM"):
                server.client(ca_file=wrong)
        assert not heterps.Client(server.url.replace("https", "http")).ready()
        secure = {"ssl": True, "root_certificates": cert}
        with tritonclient.grpc.InferenceServerClient(server.grpc, **secure) as client:
            assert grpc_infer(client, headers={"authorization": "Bearer s3cret"})


@needs_openssl
def test_with_tls_a_reply_is_counted_and_waited_for_until_it_is_taken(model, tmp_path):
    (cert, key), count = certificate(tmp_path), 10**6
    keys = {"name": "KEYS", "shape": [count], "datatype": "INT64"}
    inputs = [keys | {"parameters": {"binary_data_size": 8 * count}}]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    options = "--tls-cert", cert, "--tls-key", key, "--max-pending", "50MB", "--timeout", PATIENCE
    with Server(model.path, *options) as server:
        tls = ssl.create_default_context(cafile=cert)
        link = http.client.HTTPSConnection("127.0.0.1", server.port, context=tls)
        headers = {"Inference-Header-Content-Length": len(text)}
        link.request("POST", "/v2/models/user/infer", text + bytes(8 * count), headers)
        with link.getresponse() as unread:
            with pytest.raises(heterps.ServerError, match="--max-pending"):
                server.client(ca_file=cert).find("user", np.arange(count // 2))
            server.signal()
            server.wait_for("stopping")
            assert len(unread.read()) > 33 * count
        link.close()
        assert server.ended() == [0]


def test_writing_on_another_address_needs_a_token(tmp_path, monkeypatch):
    monkeypatch.delenv("HETERPS_TOKEN", raising=False)

    def access(host, writable=True):
        return Access.of(Settings([tmp_path], host=host, writable=writable))

    for host in ("0.0.0.0", "::", "0", "192.0.2.1"):
        with pytest.raises(ValueError, match=r"set \$HETERPS_TOKEN"):
            access(host)
    assert access("localhost").at(1) == "127.0.0.1:1"
    assert access("::1").at(1) == "[::1]:1"
    assert access("0.0.0.0", writable=False).token is None
    for token in ("", " ", "two words"):
        monkeypatch.setenv("HETERPS_TOKEN", token)
        with pytest.raises(ValueError, match="must hold one token"):
            access("0.0.0.0")
    monkeypatch.setenv("HETERPS_TOKEN", "s3cret")
    assert access("0.0.0.0").token == "s3cret"


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--writable --watch .", "run two servers"),
        ("--out x", "--writable"),
        ("--save-seconds 1", "--writable"),
        ("delta --writable", "give --out"),
        ("--tls-key x", "both --tls-cert"),
        ("--max-body 0", "above 0"),
        ("--max-reply lots", "not a size"),
    ],
)
def test_options_that_cannot_work_are_refused(options, advice):
    with pytest.raises(ValueError, match=advice):
        CliRunner().invoke(app, ["serve", "model", *options.split()], catch_exceptions=False)


def test_what_cannot_be_served_is_refused_at_the_start(model, tmp_path):
    assert "--token-file" in refusal_at_start(model.path, "--writable", "--host", "0.0.0.0")
    assert "there is no checkpoint" in refusal_at_start(tmp_path / "none")
    assert "--watch" in refusal_at_start(model.path, "--watch", tmp_path / "none")
    assert "--all-tables-model" in refusal_at_start(model.path, "--all-tables-model", "user")
    assert "in PEM" in refusal_at_start(model.path, "--tls-cert", __file__, "--tls-key", __file__)
    assert "no room" in refusal_at_start(model.path, "--device-memory", "10KB")
    heterps.save_delta(tmp_path / "delta", model.emb)
    assert "is a delta" in refusal_at_start(tmp_path / "delta")
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        for option in ("--port", "--grpc-port"):
            assert f"another {option}" in refusal_at_start(
                model.path, option, taken.getsockname()[1]
            )


def test_the_client_needs_none_of_the_servers_libraries():
    code = "import heterps.cli; heterps.Client('localhost'); print(*sys.modules)"
    assert not {"aiohttp", "grpc", "msgspec", "prometheus_client", "uvloop"} & set(
        run_python(code).split()
    )
