"""The gRPC services and their messages, as the files in proto/ declare them.

They are loaded from a descriptor set, which unlike generated code suits any protobuf runtime. After
a change to a .proto file, compile the set again in that folder. A test checks that they agree.

    python -m grpc_tools.protoc -I. -oservices.binpb health.proto inference.proto
"""

from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

DESCRIPTOR_SET = descriptor_pb2.FileDescriptorSet.FromString(
    resources.files("heterps.serving").joinpath("proto/services.binpb").read_bytes()
)

# The default pool would clash with tritonclient, which registers the same names there.
_POOL = descriptor_pool.DescriptorPool()
for _file in DESCRIPTOR_SET.file:
    _POOL.Add(_file)

INFERENCE = _POOL.FindServiceByName("inference.GRPCInferenceService")
HEALTH = _POOL.FindServiceByName("grpc.health.v1.Health")


def message_classes(method: Any) -> tuple[Any, Any]:
    """The classes of a method's request and of its response."""
    class_of = message_factory.GetMessageClass
    return class_of(method.input_type), class_of(method.output_type)
