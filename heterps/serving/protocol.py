"""The names that the server and the client share."""

import os
import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

TOKEN_VARIABLE = "HETERPS_TOKEN"

JSON_LENGTH = "Inference-Header-Content-Length"
"""The header that says where a body's JSON ends, and its binary tensors begin."""

TOP_K = ".top_k"
"""After a table's name, it names the model that searches that table."""

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "INT8": np.dtype("i1"),
    "UINT8": np.dtype("u1"),
    "INT16": np.dtype("<i2"),
    "UINT16": np.dtype("<u2"),
    "INT32": np.dtype("<i4"),
    "UINT32": np.dtype("<u4"),
    "INT64": np.dtype("<i8"),
    "UINT64": np.dtype("<u8"),
    "FP16": np.dtype("<f2"),
    "FP32": np.dtype("<f4"),
    "FP64": np.dtype("<f8"),
    "BYTES": np.dtype(object),  # Each element is `bytes`.
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}


class TensorSpec(NamedTuple):
    """An input or an output of a model."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    """With -1 for a size that varies."""
    optional: bool = False


def checked_token(where: str, token: str) -> str:
    """Without the line end that a file usually has. An error does not show it."""
    if not re.fullmatch(r"[!-~]+", token := token.strip()):
        raise ValueError(
            f"{where} must hold one token of printable ASCII with no spaces; "
            "make one with `openssl rand -hex 32`"
        )
    return token


def token_from_environment() -> str | None:
    token = os.environ.get(TOKEN_VARIABLE)
    return None if token is None else checked_token(f"${TOKEN_VARIABLE}", token)
