"""What the specifications of the protocol's gRPC form, and of gRPC's health check, ask for."""

import threading

import grpc
import pytest
import tritonclient.grpc
from servers import PATIENCE, Server, Trained

from heterps.serving.messages import MESSAGES

pytestmark = pytest.mark.xdist_group("grpc-conformance")

CHECK, SERVING = "/grpc.health.v1.Health/Check", b"\x08\x01"
THEIRS = tritonclient.grpc.service_pb2


@pytest.fixture(scope="module")
def channel(tmp_path_factory):
    model = Trained(tmp_path_factory.mktemp("conformance") / "model")
    with Server(model.path, "--grpc-port", 0) as server, grpc.insecure_channel(server.grpc) as its:
        yield its


def service(name):
    return b"\x0a" + bytes([len(name)]) + name.encode()


def status_of(call, message):
    with pytest.raises(grpc.RpcError) as caught:
        call(message)
    return caught.value.code()


def test_our_messages_have_the_numbers_and_types_of_tritons():
    def compare(ours, theirs):
        for field in ours.fields:
            other = theirs.fields_by_number[field.number]
            assert (field.type, field.default_value) == (other.type, other.default_value)
            if field.message_type:
                compare(field.message_type, other.message_type)

    for ours, *theirs in (
        ("Flag", "ServerLiveResponse", "ServerReadyResponse", "ModelReadyResponse"),
        ("ModelName", "ModelReadyRequest", "ModelMetadataRequest"),
        ("ServerMetadata", "ServerMetadataResponse"),
        ("ModelMetadata", "ModelMetadataResponse"),
        ("InferRequest", "ModelInferRequest"),
        ("InferResponse", "ModelInferResponse"),
    ):
        for name in theirs:
            compare(MESSAGES[ours].DESCRIPTOR, getattr(THEIRS, name).DESCRIPTOR)


def test_the_health_check_knows_only_the_services_that_there_are(channel):
    check = channel.unary_unary(CHECK)
    assert check(service("inference.GRPCInferenceService")) == check(b"") == SERVING
    assert status_of(check, service("liveness")) == grpc.StatusCode.NOT_FOUND


def test_a_probe_does_not_wait_for_callers_that_send_nothing(channel):
    done = threading.Event()

    def silence():
        done.wait(PATIENCE)
        yield b""

    stalled = [channel.stream_unary(CHECK).future(silence()) for _ in range(4)]
    try:
        assert [channel.unary_unary(CHECK)(b"", timeout=20) for _ in range(3)] == [SERVING] * 3
    finally:
        done.set()
    assert [its.result() for its in stalled] == [SERVING] * 4


def test_contents_beside_raw_contents_are_refused(channel):
    keys = {"name": "KEYS", "datatype": "INT64", "shape": [1], "contents": {"int64_contents": [7]}}
    both = THEIRS.ModelInferRequest(model_name="user", inputs=[keys], raw_input_contents=[bytes(8)])
    infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    assert status_of(infer, both.SerializeToString()) == grpc.StatusCode.INVALID_ARGUMENT
