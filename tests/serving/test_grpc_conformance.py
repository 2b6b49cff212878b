"""What the specifications of the protocol's gRPC form, and of gRPC's health check, ask for."""

import subprocess
import sys
import threading
from pathlib import Path

import grpc
import pytest
import tritonclient.grpc
from servers import PATIENCE, Server, Trained

from heterps.serving import messages

pytestmark = pytest.mark.xdist_group("grpc-conformance")

CHECK, SERVING = "/grpc.health.v1.Health/Check", b"\x08\x01"
THEIRS = tritonclient.grpc.service_pb2


@pytest.fixture(scope="module")
def channel(tmp_path_factory):
    model = Trained(tmp_path_factory.mktemp("conformance") / "model")
    with Server(model.path, "--grpc-port", 0) as server, grpc.insecure_channel(server.grpc) as link:
        yield link


def service(name):
    return b"\x0a" + bytes([len(name)]) + name.encode()


def status_of(call, message):
    with pytest.raises(grpc.RpcError) as caught:
        call(message)
    return caught.value.code()


def test_the_descriptor_set_is_compiled_from_the_proto_files(tmp_path):
    folder, compiled = Path(messages.__file__).with_name("proto"), tmp_path / "services.binpb"
    files = sorted(file.name for file in folder.glob("*.proto"))
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"-o{compiled}"]
    subprocess.run([*protoc, *files], cwd=folder, check=True)
    assert messages.DESCRIPTOR_SET.FromString(compiled.read_bytes()) == messages.DESCRIPTOR_SET


def test_our_messages_have_the_names_numbers_and_types_of_tritons():
    def compare(ours, theirs):
        assert ours.full_name == theirs.full_name
        for field in ours.fields:
            other = theirs.fields_by_name[field.name]
            assert (field.number, field.type) == (other.number, other.type)
            assert field.default_value == other.default_value  # A list if the field repeats.
            for value in field.enum_type.values if field.enum_type else ():
                assert value.number == other.enum_type.values_by_name[value.name].number
            if field.message_type:
                compare(field.message_type, other.message_type)

    their_methods = THEIRS.DESCRIPTOR.services_by_name[messages.INFERENCE.name].methods_by_name
    assert len(messages.INFERENCE.methods) == 7
    for method in messages.INFERENCE.methods:
        compare(method.input_type, their_methods[method.name].input_type)
        compare(method.output_type, their_methods[method.name].output_type)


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
    assert [call.result() for call in stalled] == [SERVING] * 4


def test_contents_beside_raw_contents_are_refused(channel):
    keys = {"name": "KEYS", "datatype": "INT64", "shape": [1], "contents": {"int64_contents": [7]}}
    both = THEIRS.ModelInferRequest(model_name="user", inputs=[keys], raw_input_contents=[bytes(8)])
    infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
    assert status_of(infer, both.SerializeToString()) == grpc.StatusCode.INVALID_ARGUMENT
