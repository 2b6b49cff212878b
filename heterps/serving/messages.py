"""The protobuf messages of the protocol's gRPC form, and of gRPC's own health check.

They are built here and not generated, so they suit any protobuf runtime. They have a pool of their
own, since tritonclient registers the same names. Fields that the server does not use are left out.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# A field is its number, its type and its name. [] marks one that repeats.
_FIELDS = {
    "Flag": "1 bool value",
    "ModelName": "1 string name, 2 string version",
    "ServerMetadata": "1 string name, 2 string version, 3 string[] extensions",
    "TensorMetadata": "1 string name, 2 string datatype, 3 int64[] shape",
    "ModelMetadata": "1 string name, 2 string[] versions, 3 string platform, "
    "4 TensorMetadata[] inputs, 5 TensorMetadata[] outputs",
    "Contents": "1 bool[] BOOL, 2 int32[] INT32, 3 int64[] INT64, 4 uint32[] UINT32, "
    "5 uint64[] UINT64, 6 float[] FP32",
    "Tensor": "1 string name, 2 string datatype, 3 int64[] shape, 5 Contents contents",
    "OutputName": "1 string name",
    "InferRequest": "1 string model_name, 2 string model_version, 3 string id, 5 Tensor[] inputs, "
    "6 OutputName[] outputs, 7 bytes[] raw_input_contents",
    "InferResponse": "1 string model_name, 2 string model_version, 3 string id, "
    "5 Tensor[] outputs, 6 bytes[] raw_output_contents",
    "ServiceName": "1 string name",
    "Health": "1 int32 status",
}


def _build() -> dict[str, Any]:
    field_kind = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="heterps.proto", syntax="proto3")
    for message, fields in _FIELDS.items():
        described = file.message_type.add(name=message)
        for number, kind, name in map(str.split, fields.split(",")):
            label = field_kind.LABEL_REPEATED if "[]" in kind else field_kind.LABEL_OPTIONAL
            field = described.field.add(name=name, number=int(number), label=label)
            if (kind := kind.removesuffix("[]")) in _FIELDS:
                field.type, field.type_name = field_kind.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field_kind, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _FIELDS
    }


MESSAGES = _build()
