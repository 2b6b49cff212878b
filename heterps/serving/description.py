"""A model's metadata, and its configuration as Triton's clients read it."""

from collections.abc import Sequence
from typing import Any

from heterps.serving.protocol import TensorSpec

_PLATFORM = "heterps"


def metadata(
    name: str, version: str, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> dict[str, Any]:
    """It has no way to say that an input is optional."""

    def described(spec: TensorSpec) -> dict[str, Any]:
        return {"name": spec.name, "datatype": spec.datatype, "shape": spec.shape}

    return {
        "name": name,
        "versions": [version],
        "platform": _PLATFORM,
        "inputs": list(map(described, inputs)),
        "outputs": list(map(described, outputs)),
    }


def configuration(
    name: str, version: str, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> dict[str, Any]:
    """A `max_batch_size` of 0 says that `dims` are whole shapes, with no axis left unsaid.

    Triton's configuration has no place for `version`.
    """

    def described(spec: TensorSpec) -> dict[str, Any]:
        datatype = "STRING" if spec.datatype == "BYTES" else spec.datatype
        return {"name": spec.name, "data_type": f"TYPE_{datatype}", "dims": spec.shape}

    return {
        "name": name,
        "platform": _PLATFORM,
        "backend": _PLATFORM,
        "max_batch_size": 0,
        "input": [described(spec) | {"optional": spec.optional} for spec in inputs],
        "output": list(map(described, outputs)),
    }
