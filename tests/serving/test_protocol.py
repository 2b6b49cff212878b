"""The real command, through clients that know nothing of heterps."""

import concurrent.futures
import json
import os
import shutil
import signal
import subprocess

import grpc
import numpy as np
import psutil
import pytest
import torch
import tritonclient.grpc
import tritonclient.http
from servers import AWKWARD, UNKNOWN, Server, Trained, assert_bits, tensor, version_of
from tritonclient.utils import InferenceServerException, np_to_triton_dtype
from typer.testing import CliRunner

import heterps
from heterps import TableConfig
from heterps.bench.serve import load
from heterps.cli import app

KEYS = np.array(AWKWARD + UNKNOWN + AWKWARD[:3])
NAMES = [config.name for config in Trained.TABLES]

needs_curl = pytest.mark.skipif(
    not (shutil.which("curl") or os.environ.get("HETERPS_TEST_ALL")), reason="needs curl"
)


class Triton:
    def __init__(self, server, form):
        self.api = tritonclient.grpc if form == "grpc" else tritonclient.http
        self.client = self.api.InferenceServerClient(
            server.grpc if form == "grpc" else server.url.removeprefix("http://")
        )
        self.form = {} if form == "grpc" else {"binary_data": form == "binary"}
        self.as_json = {"as_json": True} if form == "grpc" else {}

    def infer(self, model, inputs, outputs=(), **options):
        given = [
            self.api.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
            for name, array in inputs.items()
        ]
        for infer_input, data in zip(given, inputs.values(), strict=True):
            infer_input.set_data_from_numpy(data, **self.form)
        wanted = [self.api.InferRequestedOutput(name, **self.form) for name in outputs]
        return self.client.infer(model, given, outputs=wanted or None, **options)


@pytest.fixture(params=["binary", "json", "grpc"])
def triton(request, served):
    triton = Triton(served, request.param)
    yield triton
    triton.client.close()


@pytest.mark.parametrize("table", NAMES)
def test_tritonclient_gets_the_trained_rows_to_the_bit(trained, triton, table):
    state = trained.emb.state_dict()
    keys, vectors = (state[f"tables.{table}.{name}"] for name in ("keys", "vector"))
    assert keys.max() > 2**53
    for given in (keys.numpy(), keys.numpy().view(np.uint64)):
        reply = triton.infer(table, {"KEYS": given}, ["VALUES", "FOUND"])
        assert_bits(reply.as_numpy("VALUES"), vectors.float())
        assert reply.as_numpy("FOUND").all()


@pytest.mark.parametrize("shape", [(16,), (2, 8), (2, 2, 4), (0,), (3, 0)], ids=str)
def test_keys_may_have_any_shape_and_unknown_ones_read_as_zeros(trained, triton, shape):
    keys = KEYS[: np.prod(shape)].reshape(shape)
    for outputs in ([], ["FOUND", "VALUES"]) * 2:
        reply = triton.infer("user", {"KEYS": keys}, outputs)
        for name, expected in zip(("VALUES", "FOUND"), trained.find("user", keys), strict=True):
            assert_bits(reply.as_numpy(name).astype(expected.numpy().dtype), expected)


def test_one_key_needs_no_axis(trained, served):
    _, reply = served.ask("/v2/models/user/infer", {"inputs": [tensor("KEYS", [7], shape=[])]})
    assert [output["shape"] for output in reply["outputs"]] == [[8], []]
    assert_bits(served.client().find("user", 7)[0], trained.find("user", 7)[0])


@pytest.mark.parametrize("table", NAMES)
def test_bags_are_pooled_as_the_trained_module_pools_them(trained, triton, table):
    keys, lengths = np.append(KEYS, 5), np.array([[0, 2, 0], [1, 14, 0]], np.int32)
    for weights in ({}, {"WEIGHTS": np.linspace(-1, 1, 17, dtype=np.float32)}):
        inputs = {"KEYS": keys, "LENGTHS": lengths, **weights}
        reply = triton.infer(table, inputs, ["VALUES", "FOUND"])
        expected = trained.pool(
            table, *(torch.tensor(array).flatten() for array in inputs.values())
        )
        assert_bits(reply.as_numpy("VALUES"), expected.reshape(2, 3, -1))
        assert_bits(reply.as_numpy("FOUND"), trained.find(table, keys)[1])


def test_the_model_over_all_tables_has_hugectrs_signature(trained, triton):
    counts = np.array([[5, 4, 0, 7]], np.int32)
    reply = triton.infer("all_tables", {"KEYS": KEYS[None], "NUMKEYS": counts}, ["OUTPUT0"])
    pieces = np.split(KEYS, counts.cumsum()[:-1])
    rows = [
        trained.find(name, piece)[0].flatten() for name, piece in zip(NAMES, pieces, strict=True)
    ]
    assert_bits(reply.as_numpy("OUTPUT0"), torch.cat(rows))


def test_a_reply_names_its_request_and_its_version(trained, triton):
    version = version_of(trained.path)
    for asked in ("", version):
        reply = triton.infer(
            "user", {"KEYS": KEYS}, ["FOUND"], request_id="é1", model_version=asked
        )
        fields = reply.get_response(**triton.as_json)
        assert (fields["id"], fields["model_name"]) == ("é1", "user")
        assert (fields["model_version"], len(fields["outputs"])) == (version, 1)
    with pytest.raises(InferenceServerException, match=f"ask for {version}"):
        triton.infer("user", {"KEYS": KEYS}, model_version="1")
    with pytest.raises(InferenceServerException, match="no table 'nobody'"):
        triton.infer("nobody", {"KEYS": KEYS})


def test_health_and_metadata(trained, triton):
    client, version = triton.client, version_of(trained.path)
    assert client.is_server_live()
    assert client.is_server_ready()
    ready = [("user", ""), ("tag/€", version), ("all_tables", ""), ("nobody", ""), ("user", "1")]
    assert [client.is_model_ready(*asked) for asked in ready] == [True, True, True, False, False]
    about = client.get_server_metadata(**triton.as_json)
    assert (about["name"], about["version"]) == ("heterps", heterps.__version__)
    assert about["extensions"] == ["binary_tensor_data", "model_configuration"]

    def signature(model):
        about = client.get_model_metadata(model, **triton.as_json)
        assert (about["name"], about["versions"]) == (model, [version])
        tensors = about["inputs"] + about["outputs"]
        return {
            described["name"]: (described["datatype"], list(map(int, described["shape"])))
            for described in tensors
        }

    assert signature("item")["VALUES"] == ("FP32", [-1, 3])
    assert signature("all_tables") == {
        "KEYS": ("INT64", [1, -1]),
        "NUMKEYS": ("INT32", [1, 4]),
        "OUTPUT0": ("FP32", [-1]),
    }


def test_the_configuration_marks_optional_inputs(trained, triton):
    def tensors(model, version=""):
        config = triton.client.get_model_config(model, version, **triton.as_json)
        config = config.get("config", config)
        assert (config["name"], config.get("max_batch_size", 0)) == (model, 0)
        return [
            (each["name"], each["data_type"], *map(int, each["dims"]), each.get("optional", False))
            for each in config["input"] + config["output"]
        ]

    assert tensors("tag/€", version_of(trained.path)) == [
        ("KEYS", "TYPE_INT64", -1, False),
        ("LENGTHS", "TYPE_INT64", -1, True),
        ("WEIGHTS", "TYPE_FP32", -1, True),
        ("VALUES", "TYPE_FP32", -1, 5, False),
        ("FOUND", "TYPE_BOOL", -1, False),
    ]
    assert tensors("all_tables")[1] == ("NUMKEYS", "TYPE_INT32", 1, 4, False)
    with pytest.raises(InferenceServerException, match="no table 'nobody'"):
        tensors("nobody")
    with pytest.raises(InferenceServerException, match="not being served"):
        tensors("user", "1")


def test_grpc_takes_typed_contents_and_answers_kubernetes_probe(trained, served):
    messages = tritonclient.grpc.service_pb2
    with grpc.insecure_channel(served.grpc) as channel:
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"  # SERVING
        stub = tritonclient.grpc.service_pb2_grpc.GRPCInferenceServiceStub(channel)
        request = messages.ModelInferRequest(model_name="user")
        keys = request.inputs.add(name="KEYS", datatype="UINT64", shape=[len(KEYS)])
        keys.contents.uint64_contents.extend(KEYS.view(np.uint64).tolist())
        values = stub.ModelInfer(request).raw_output_contents[0]
    assert values == trained.find("user", KEYS)[0].numpy().tobytes()


def test_tritonclient_may_compress_its_requests(trained, served):
    for form, option in (
        ("binary", "request_compression_algorithm"),
        ("grpc", "compression_algorithm"),
    ):
        reply = Triton(served, form).infer("user", {"KEYS": KEYS}, **{option: "gzip"})
        assert_bits(reply.as_numpy("VALUES"), trained.find("user", KEYS)[0])


@needs_curl
def test_curl_gets_the_trained_rows_to_the_bit(trained, served):
    def curl(body, *options):
        line = ["curl", "-sS", "--fail", "--noproxy", "*", *options, "--data-binary", "@-"]
        url = f"{served.url}/v2/models/user/infer"
        done = subprocess.run([*line, url], input=body, capture_output=True, check=True)
        return json.loads(done.stdout)["outputs"][0]["data"]

    expected = trained.find("user", KEYS)[0].flatten()
    nested = json.dumps({"inputs": [tensor("KEYS", KEYS.reshape(2, 8).tolist())]}).encode()
    keys = {**tensor("KEYS", None, shape=[16]), "parameters": {"binary_data_size": 128}}
    text = json.dumps({"inputs": [keys]}).encode()
    for values in (
        curl(nested),
        curl(nested, "-H", "Expect: 100-continue", "--expect100-timeout", "300"),
        curl(nested, "-H", "Transfer-Encoding: chunked"),
        curl(text + KEYS.tobytes(), "-H", f"Inference-Header-Content-Length: {len(text)}"),
    ):
        assert_bits(np.array(values, np.float32), expected)


def test_requests_of_all_kinds_at_once_get_their_own_rows(trained, served):
    client, pool = served.client(), trained.KEYS.numpy()
    rows = {name: trained.find(name, pool)[0].numpy() for name in NAMES}

    def ask(seed):
        random = np.random.default_rng(seed)
        name, at = NAMES[seed % 4], random.integers(len(pool), size=random.choice([1, 9, 9000]))
        assert_bits(client.find(name, pool[at])[0], rows[name][at])
        assert_bits(client.find_all({"shop": pool[at], name: pool[at]})[name], rows[name][at])
        weights = np.full(len(at), 2.0) if seed % 3 else None
        pooled = client.pool("user", pool[at], np.ones_like(at), weights)
        assert_bits(pooled, rows["user"][at] * (2 if seed % 3 else 1))

    with concurrent.futures.ThreadPoolExecutor(16) as threads:
        list(threads.map(ask, range(100)))


def test_requests_that_come_together_are_one_lookup_and_one_alone_waits_for_none(tmp_path, device):
    comm = heterps.HeterComm([TableConfig(load.TABLE, 4)], device="cpu")
    rows = comm.pull_sparse(load.TABLE, torch.arange(40))
    heterps.save(tmp_path, comm)
    with Server(tmp_path, device=device) as server:
        links = [load.HttpConnection(server.port, 4) for _ in range(40)]
        for link in links:
            load.ask(link, np.array([-1]))
        assert server.metric("heterps_batches_total") == 40
        server.signal(signal.SIGSTOP)
        for key, link in enumerate(links):
            link.send(np.array([key]))
        server.signal(signal.SIGCONT)
        assert_bits(np.concatenate(list(map(load.wait_for_rows, links))), rows)
        assert server.metric("heterps_batches_total") <= 44
        assert server.metric("heterps_keys_total") == 80
        assert server.metric("heterps_missing_keys_total") == 40


def test_metrics_count_requests_under_known_names_only(trained, served):
    def count(**labels):
        return served.metric("heterps_request_seconds_count", operation="infer", **labels)

    before = count(model="tag/€", status="200"), count(model="", status="404")
    served.client().find("tag/€", KEYS)
    served.ask("/v2/models/made%22up%0A/infer", {"inputs": []})
    assert count(model="tag/€", status="200") - before[0] == 1
    assert count(model="", status="404") - before[1] == 1
    assert "made" not in served.ask("/metrics")[1]
    assert served.metric("heterps_rows", table="user") == len(trained.KEYS)
    assert served.metric("heterps_served_info", version=version_of(trained.path)) == 1
    assert served.metric("heterps_ready") == 1


def test_the_server_listens_on_loopback_alone(served):
    links = psutil.Process(served.processes[0].pid).net_connections()
    addresses = {link.laddr.ip for link in links if link.status == psutil.CONN_LISTEN}
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}


def test_tiers_give_the_same_rows(trained, tmp_path):
    comm = heterps.HeterComm(Trained.TABLES, device="cpu")
    heterps.load(trained.path, comm)
    more = torch.arange(100_000) * 4 + 101
    rows = comm.pull_sparse("user", more)
    heterps.save(tmp_path / "large", comm)
    budgets = "--device-memory", "1MB", "--host-memory", "4MB", "--disk", tmp_path / "disk"
    with Server(tmp_path / "large", *budgets, device=trained.device) as server:
        assert sum(file.stat().st_size for file in (tmp_path / "disk").rglob("rows-*")) > 500_000
        trained.check(client := server.client())
        assert_bits(client.find("user", more)[0], rows)
        server.stop()


def test_a_tables_name_may_hold_any_character(tmp_path):
    names = ["a/infer", "a/versions/1", "{a}", "%2F", "a b?#", "a\nb", ".."]
    comm = heterps.HeterComm([TableConfig(name, 1) for name in names], device="cpu")
    for number, name in enumerate(names):
        comm.build_ps(name, torch.tensor([7]), torch.tensor([[float(number)]]))
    heterps.save(tmp_path, comm)
    with Server(tmp_path) as server:
        assert [server.client().find(name, 7)[0].item() for name in names] == list(range(7))
        assert server.ask("/v2/models/a%2finfer")[1]["name"] == "a/infer"


def test_requests_with_the_same_json_get_replies_to_their_own_data(trained, served):
    client, keys = served.client(), trained.KEYS[:4]
    for cut in (1, 3):  # The JSON is the same, and the length of OUTPUT0 is not.
        rows = client.find_all({"user": keys[:cut], "item": keys[cut:]})
        assert_bits(rows["item"], trained.find("item", keys[cut:])[0])
    client.pool("user", keys, [1, 3])
    with pytest.raises(heterps.RequestError, match="must add up"):
        client.pool("user", keys, [1, 4])


def test_an_imported_matrix_is_served(tmp_path):
    np.save(tmp_path / "words.npy", matrix := np.arange(12, dtype=np.float32).reshape(4, 3))
    line = [
        "import",
        str(tmp_path / "words.npy"),
        str(tmp_path / "model"),
        "--name",
        "words",
    ]
    assert CliRunner().invoke(app, line).exit_code == 0
    for options in ((), ("--writable",)):
        with Server(tmp_path / "model", *options) as server:
            assert_bits(server.client().find("words", [3, 0])[0], matrix[[3, 0]])
