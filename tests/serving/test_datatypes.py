"""Every datatype in every form, and Client.predict's inputs, on a server that echoes them."""

import datetime
import json
import struct
import uuid

import grpc
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import tritonclient.grpc
from servers import Server, Trained, assert_bits, tensor
from test_protocol import Triton

import heterps
from heterps.nn.flatten import flatten_inputs
from heterps.serving import rest
from heterps.serving.decoding import MOST_TENSORS
from heterps.serving.grpc_frontend import _CONTENTS
from heterps.serving.protocol import DTYPES
from heterps.serving.requests import Reply
from heterps.serving.service import Service
from heterps.serving.settings import Limits
from heterps_trainers import key_of

pytestmark = pytest.mark.xdist_group("datatypes")

INFER = "/v2/models/echo/infer"
TEXTS = np.array([[b"", "é:,[".encode()], [b'\\"', b"[1, 2]"]], object)


def spelled(texts):
    """No output is BYTES, so text comes back as this."""
    return np.frombuffer(repr(texts.tolist()).encode(), np.uint8)


def echo(name):
    async def infer(self, request, reservation):
        if request.model != name:
            raise heterps.ServerError(404, "no such model")
        outputs = {
            name: spelled(array) if array.dtype == object else np.array(array, order="F")
            for name, array in request.inputs.items()
        }
        return Reply("1", outputs, {name: array.shape for name, array in outputs.items()})

    describe = Service.describe_tables
    Service.infer = infer
    Service.describe_tables = lambda self: describe(self) | {"predict_model": name}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return Trained(tmp_path_factory.mktemp("echo") / "model").path


@pytest.fixture(scope="module")
def server(path):
    with Server(path, "--grpc-port", 0, prepare=(echo, "echo")) as server:
        yield server


def extremes():
    arrays = {"BOOL": np.array([[True, False], [False, False]]), "BYTES": TEXTS}
    for datatype, dtype in DTYPES.items():
        if dtype.kind in "iuf":
            info = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
            arrays[datatype] = np.array([[info.min, info.max], [0, 3]], dtype)
    return arrays | {"scalar": np.array(0.1), "empty": np.zeros((2, 0), np.int8)}


def assert_echoed(outputs, inputs):
    assert list(outputs) == list(inputs)
    for name, array in inputs.items():
        assert_bits(outputs[name], spelled(array) if array.dtype == object else array)


@pytest.mark.parametrize("form", ["binary", "json", "grpc"])
def test_tritonclient_sends_and_receives_each_datatype(server, form):
    inputs, triton = extremes(), Triton(server, form)
    for _ in range(2):  # The server remembers a request's form, and its reply's.
        reply = triton.infer("echo", inputs, inputs)
        assert_echoed({name: reply.as_numpy(name) for name in inputs}, inputs)
        inputs["INT16"], inputs["BYTES"] = inputs["INT16"] // 2, TEXTS[::-1]
    triton.client.close()


def test_grpc_takes_typed_contents_of_each_datatype_within_its_range(server):
    def infer(**inputs):
        request = tritonclient.grpc.service_pb2.ModelInferRequest(model_name="echo")
        for name, array in inputs.items():
            contents = {_CONTENTS.get(name, "fp32_contents"): array.ravel().tolist()}
            request.inputs.add(name=name, datatype=name, shape=array.shape, contents=contents)
        reply = tritonclient.grpc.InferResult(stub.ModelInfer(request))
        return {name: reply.as_numpy(name) for name in inputs}

    inputs = {name: array for name, array in extremes().items() if name in _CONTENTS}
    assert DTYPES.keys() - inputs.keys() == {"FP16"}
    with grpc.insecure_channel(server.grpc) as channel:
        stub = tritonclient.grpc.service_pb2_grpc.GRPCInferenceServiceStub(channel)
        assert_echoed(infer(**inputs), inputs)
        with pytest.raises(grpc.RpcError, match="no INT8"):
            infer(INT8=np.array([128]))
        with pytest.raises(grpc.RpcError, match="send raw_input_contents"):
            infer(FP16=np.array([1.0]))


def test_null_is_a_missing_value_in_json_and_stands_for_what_is_not_finite(server):
    inputs = [tensor("x", [[None, 1e9, 2]], "FP16"), tensor("text", [[None], ["[1, 2]"]], "BYTES")]
    numbers, texts = server.ask(INFER, {"inputs": inputs})[1]["outputs"]
    assert (numbers["data"], bytes(texts["data"])) == ([None, None, 2], b"[[b''], [b'[1, 2]']]")


def parse(inputs, data=b"", **limits):
    text = json.dumps({"inputs": inputs}).encode()
    return rest.parse("m", "", text + data, len(text), Limits(**limits)).inputs


def parse_binary(datatype, count, data, **limits):
    sizes = {"parameters": {"binary_data_size": len(data)}}
    return parse([tensor("x", None, datatype, [count]) | sizes], data, **limits)["x"]


def test_counts_and_lengths_of_binary_text_must_agree_with_its_bytes():
    two = struct.pack("<I1sI", 1, b"a", 0)
    assert parse_binary("BYTES", 2, two).tolist() == [b"a", b""]
    for count, data in ((2**31 - 1, two), (1, two), (2, two[:-1]), (2, b"\xff" * 8), (0, two)):
        with pytest.raises(heterps.ServerError, match="after its length"):
            parse_binary("BYTES", count, data)
    with pytest.raises(heterps.ServerError, match="--max-keys"):
        parse_binary("BYTES", 4, bytes(16), keys=1)
    assert parse_binary("BOOL", 2, b"\0\2").tobytes() == b"\0\1"


def test_tensors_are_bounded_and_marks_within_text_count_for_nothing():
    inputs = [tensor(str(at), [at]) for at in range(MOST_TENSORS + 1)]
    assert len(parse(inputs[1:])) == MOST_TENSORS
    with pytest.raises(heterps.ServerError, match=f"<= {MOST_TENSORS}"):
        parse(inputs)
    cells = ["\\", '"' + ":,[" * 20_000]
    assert parse([tensor("x", cells, "BYTES")], keys=1)["x"][1] == cells[1].encode()
    with pytest.raises(heterps.ServerError, match="numbers and lists"):
        parse([tensor("x", cells * 2 + [""] * 20_000, "BYTES")], keys=1)


def texts(*cells):
    return np.array(cells, object)


BIG, NOON = 2**53 + 1, datetime.datetime(2024, 5, 6, 12)
WITH_BLANK = texts(b"%d" % BIG, b"")
SENT_AS = [
    ([[BIG], [-1]], np.array([[BIG], [-1]])),
    ([2**63, 1], np.array([2**63, 1], np.uint64)),
    ([2**63, -1], np.array([-(2**63), -1])),
    ([2**64], texts(b"%d" % 2**64)),
    ([BIG, None], WITH_BLANK),
    ([BIG, float("nan")], WITH_BLANK),
    (pa.chunked_array([[BIG], [None]], pa.int64()), WITH_BLANK),
    (pd.Series([BIG, None], dtype="Int64"), WITH_BLANK),
    (pd.Series([BIG, pd.NA], dtype=object), WITH_BLANK),
    (pd.Series([BIG, None], dtype="Int64").astype("category"), WITH_BLANK),
    (np.ma.array([BIG, 1], mask=[False, True]), WITH_BLANK),
    ([1, 0.1, None], np.array([1, 0.1, np.nan])),
    (pa.array([0.5, None], pa.float32()), np.array([0.5, np.nan], np.float32)),
    (pa.array([3], pa.uint8()), np.array([3], np.uint8)),
    (np.array([[1, 2], [3, 4]], ">i2").T, np.array([[1, 3], [2, 4]], np.int16)),
    ([True, False], np.array([True, False])),
    (7, np.array(7)),
    ([], np.zeros(0, np.int64)),
    ("é", np.array("é".encode(), object)),
    (["a", b"b\0", None, float("nan"), 3], texts(b"a", b"b\0", b"", b"", b"3")),
    (np.array(["a", "bc"]), texts(b"a", b"bc")),
    (pd.Series(["a", None]), texts(b"a", b"")),
    (pd.Series([[1, 2], [3, 4]]), np.array([[1, 2], [3, 4]])),
    (pa.array([[BIG, 2], [], None]), texts(b"['%d', '2']" % BIG, b"[]", b"")),
    ([["a b", "it's"], np.array([5])], texts(b"['a b', \"it's\"]", b"['5']")),
]


def test_the_client_sends_each_value_exactly(server):
    given, expected = ({str(at): pair[side] for at, pair in enumerate(SENT_AS)} for side in (0, 1))
    assert_echoed((client := server.client()).predict(given), expected)
    assert client.version == "1"
    columns = {"a": np.array([BIG]), "b": np.array([0.5])}
    for table in (pd.DataFrame(columns), pa.table(columns)):
        assert_echoed(client.predict(table), columns)
    outputs = client.predict({"a": [1], "b": torch.ones(1, dtype=torch.bfloat16).requires_grad_()})
    assert [output.dtype for output in outputs.values()] == [torch.int64, torch.float32]


def test_times_and_uuids_are_sent_as_text_that_has_their_key(server):
    noons = [NOON], pd.Series([NOON]), pa.array([NOON]), np.array([NOON], "M8[m]")
    name = uuid.UUID(int=7)
    for column, key in (*((noon, key_of(str(NOON))) for noon in noons), ([name], key_of(name))):
        echoed = server.client().predict({"x": column})["x"].tobytes().decode()
        assert key_of(echoed.split("'")[1]) == key
    for missing in ([pd.NaT], pd.Series([pd.NaT])):
        assert_echoed(server.client().predict({"x": missing}), {"x": texts(b"")})


@pytest.mark.parametrize(
    ("inputs", "advice"),
    [
        ([1], "pass a mapping"),
        ({"x": np.ones(1, complex)}, "pass numbers or text"),
        ({"x": [[[1], [2, 3]], []]}, "a flat list"),
        ({"x": [["'\""], []]}, "key_of"),
        ({"a.b": 1, "a": {"b": 2}}, "two inputs have the name"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "one name"),
    ],
)
def test_what_the_client_cannot_send_is_refused_with_the_remedy(server, inputs, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        server.client().predict(inputs)


def test_the_client_finds_the_scoring_model_again_after_a_restart(path):
    with Server(path) as server:
        client, port = server.client(), server.port
        with pytest.raises(heterps.RequestError, match="example="):
            client.predict({"x": 1})
    for name in ("first", "second"):
        with Server(path, "--port", port, prepare=(echo, name)):
            assert client.predict({"x": 1}) == {"x": 1}


def test_nested_inputs_get_dotted_names():
    keys, lengths = torch.tensor([7, 8, 9]), torch.tensor([1, 0, 0, 2])
    features = heterps.SparseBatch(["user", "tags"], keys, lengths, keys / 2)
    batch = {"history": [keys, None, lengths], "ids": [1, 2]}
    leaves = flatten_inputs({"batch": batch, "none": None, "features": features})
    assert {name: np.asarray(leaf).tolist() for name, leaf in leaves.items()} == {
        "batch.history.0": [7, 8, 9],
        "batch.history.2": [1, 0, 0, 2],
        "batch.ids": [1, 2],
        **{"features.user.0": [7], "features.user.1": [1, 0], "features.user.2": [3.5]},
        **{"features.tags.0": [8, 9], "features.tags.1": [0, 2], "features.tags.2": [4, 4.5]},
    }
    with pytest.raises(ValueError, match="must add up"):
        flatten_inputs({"features": heterps.SparseBatch(["user"], keys, lengths[:1])})
