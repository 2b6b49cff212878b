"""heterps.Client. It needs none of the server's libraries."""

import contextlib
import json
import os
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar
from urllib.parse import quote

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from heterps.errors import RequestError, ServerError
from heterps.nn.flatten import flatten_inputs
from heterps.serving.connection_pool import ConnectionPool
from heterps.serving.encoding import as_array, binary, columns_of, low_bits
from heterps.serving.protocol import (
    DATATYPES,
    DTYPES,
    TOP_K,
    Array,
    checked_token,
    token_from_environment,
)
from heterps.table.checks import real_number, whole_number

Given = Tensor | ArrayLike
_Result = TypeVar("_Result")

_MOST_SECONDS = 10**8


def _array(name: str, value: Given, kinds: str, advice: str) -> Array:
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    array = np.asarray(value)
    if array.dtype.kind not in kinds and array.size:
        raise TypeError(f"{name} has dtype {array.dtype}; pass {advice}")
    return array


def _integers(name: str, value: Given) -> Array:
    """As int64, by their bits."""
    if isinstance(value, list | tuple | int):
        items = np.array(value, object)
        if all(type(item) is int or isinstance(item, np.integer) for item in items.flat):
            if any(not -(2**63) <= item < 2**64 for item in items.flat):
                raise ValueError(f"{name} holds a number of more than 64 bits; hash it first")
            value = low_bits(items.flat).reshape(items.shape)
    return np.asarray(_array(name, value, "iu", "int64, uint64 or int32"), np.int64, order="C")


def _floats(name: str, value: Given) -> Array:
    return np.asarray(_array(name, value, "fiub", "numbers"), np.float32, order="C")


def _table_name(table: object) -> str:
    if not isinstance(table, str) or not table:
        raise TypeError(f"table={table!r} must be the name of a table")
    return table


def _like(given: object, array: Array) -> Any:
    return torch.from_numpy(array).to(given.device) if isinstance(given, Tensor) else array


def _widths(about: dict[str, Any]) -> dict[str, int]:
    return {table["name"]: table["dim"] for table in about["tables"]}


class _Writers:
    """The names that writes go by. The server remembers only the last write of each name.

    So a name is lent to one call at a time, and all the retries of that call have one sequence.
    """

    def __init__(self) -> None:
        self._idle: dict[int, list[tuple[str, int]]] = {}
        """Names and their last sequences, by process: a forked child must not use its parent's."""

    @contextlib.contextmanager
    def next_write(self) -> Iterator[dict[str, object]]:
        """Gives the parameters of one write."""
        idle = self._idle.setdefault(os.getpid(), [])
        try:
            writer, last = idle.pop()
        except IndexError:
            writer, last = secrets.token_hex(16), 0
        try:
            yield {"writer": writer, "sequence": last + 1}
        finally:
            idle.append((writer, last + 1))


class Client:
    """A client of `heterps serve`. Threads may share one, and it may be forked or pickled.

    Keys are integers of any shape. Results are tensors on the keys' device if those are a tensor,
    and else NumPy arrays. `token` is by default $HETERPS_TOKEN, and `ca_file` has the certificates
    to trust in place of the system's.

    A call is tried again up to `retries` times, if the server is unreachable, busy, or silent for
    `timeout` seconds. A write is applied once, however often it is sent.
    """

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        timeout: float = 30.0,
        retries: int = 6,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(url, str):
            raise TypeError(f"url={url!r} must be a string, such as 'http://127.0.0.1:8000'")
        if not isinstance(token, str | None):
            raise TypeError(f"token is a {type(token).__name__}; pass a string")
        self._url, self._ca_file = url, ca_file
        self._token = token_from_environment() if token is None else checked_token("token", token)
        self._timeout = real_number("timeout", timeout, 0.001, _MOST_SECONDS)
        self._retries = whole_number("retries", retries, 0)
        self._about: dict[str, Any] | None = None
        self._connect()

    def _connect(self) -> None:
        self._pool = ConnectionPool(self._url, self._token, self._ca_file)
        self._local, self._writers = threading.local(), _Writers()

    @property
    def version(self) -> str | None:
        """The version that this thread's last reply came from."""
        return getattr(self._local, "version", None)

    def _get(self, path: str, expected: str, retries: int) -> dict[str, Any]:
        return self._pool.exchange(path, None, expected, self._timeout, retries)[0]

    def _post(
        self,
        model: str,
        operation: str,
        inputs: Mapping[str, Array],
        *wanted: str,
        **parameters: object,
    ) -> list[Array]:
        """Returns the outputs that are wanted."""
        model = _table_name(model)
        # A call with outputs is a lookup or a pull, which may safely be done twice.
        with contextlib.nullcontext(parameters) if wanted else self._writers.next_write() as sent:
            return list(self._exchange(model, operation, inputs, wanted, sent).values())

    def _exchange(
        self,
        model: str,
        operation: str,
        inputs: Mapping[str, Array],
        wanted: Sequence[str],
        parameters: dict[str, object],
    ) -> dict[str, Array]:
        tensors = list(map(binary, inputs.values()))
        described = [
            {
                "name": name,
                "shape": array.shape,
                "datatype": DATATYPES[array.dtype],
                "parameters": {"binary_data_size": tensor.nbytes},
            }
            for (name, array), tensor in zip(inputs.items(), tensors, strict=True)
        ]
        fields = {"inputs": described, "outputs": [{"name": name} for name in wanted]}
        text = json.dumps(fields | {"parameters": parameters | {"binary_data_output": True}})
        path = f"/v2/models/{quote(model, safe='')}/{operation}"
        reply, data = self._pool.exchange(
            path, [text.encode(), *tensors], "model_version", self._timeout, self._retries
        )
        self._local.version, outputs = reply["model_version"], {}
        for output in reply["outputs"]:
            array = np.ndarray(output["shape"], DTYPES[output["datatype"]], data)
            outputs[output["name"]], data = array.copy(), data[array.nbytes :]
        return outputs

    # Reading.

    def ready(self) -> bool:
        """Whether the server takes requests now. It asks once."""
        try:
            return self._get("/v2/health/ready", "ready", retries=0)["ready"] is True
        except ServerError:
            return False

    def tables(self) -> dict[str, int]:
        """Each table's name, and the length of its vectors."""
        return _widths(self._describe())

    def _describe(self) -> dict[str, Any]:
        about = self._get("/v2", "tables", self._retries)
        if not about["tables"]:  # It is loading, and answers this with 503 until it is done.
            self._get(
                f"/v2/models/{quote(about['all_tables_model'], safe='')}", "name", self._retries
            )
            about = self._get("/v2", "tables", self._retries)
        self._about = about
        return about

    def _with_description(self, call: Callable[[dict[str, Any]], _Result]) -> _Result:
        """The last description is tried first. After a restart or a reload, it may be wrong."""
        if (about := self._about) is not None:
            try:
                return call(about)
            except (ValueError, ServerError) as error:
                if isinstance(error, ServerError) and error.status not in (400, 404, 409):
                    raise
        return call(self._describe())

    def predict(self, inputs: Any) -> dict[str, Any]:
        """Scores with the served model. An input of one row is repeated against the others.

        Args:
            inputs: A mapping from the names of `forward`'s arguments, nested as they are, or from a
                log's columns; or a DataFrame or an Arrow table. A value is a tensor, an array, a
                column, a list or a scalar. In a log's column, None and NaN are missing values.

        Returns:
            The outputs by name, such as `probability` `[rows]` for a model of `heterps train`. If
            any input is a tensor, they are tensors on the first one's device, and else arrays.

        Example:
            >>> client.predict({"user": ["u7"], "item": [11, 13, 40]})["probability"]
        """
        leaves = flatten_inputs(columns_of(inputs))
        arrays = {name: as_array(name, leaf) for name, leaf in leaves.items()}

        def score(about: dict[str, Any]) -> dict[str, Array]:
            if (model := about.get("predict_model")) is None:
                raise RequestError(
                    404,
                    f"{self._url} serves rows and scores nothing; serve a checkpoint of "
                    "`heterps train` or one saved with example=, or else see the server's log",
                )
            return self._exchange(model, "infer", arrays, (), {})

        first = next((leaf for leaf in leaves.values() if isinstance(leaf, Tensor)), None)
        return {name: _like(first, array) for name, array in self._with_description(score).items()}

    def find(self, table: str, keys: Given) -> tuple[Any, Any]:
        """The keys' vectors, and whether each has a row. It creates none.

        A key with no row reads that of the table's `unknown_key`, or else zeros.
        """
        inputs = {"KEYS": _integers("keys", keys)}
        values, found = self._post(table, "infer", inputs, "VALUES", "FOUND")
        return _like(keys, values), _like(keys, found)

    def pool(self, table: str, keys: Given, lengths: Given, weights: Given | None = None) -> Any:
        """A vector for each bag, as the table's module gives it in eval()."""
        inputs = {"KEYS": _integers("keys", keys), "LENGTHS": _integers("lengths", lengths)}
        inputs |= {} if weights is None else {"WEIGHTS": _floats("weights", weights)}
        return _like(keys, *self._post(table, "infer", inputs, "VALUES"))

    def find_all(self, keys: Mapping[str, Given]) -> dict[str, Any]:
        """The vectors of several tables' keys, all from one version."""
        if not isinstance(keys, Mapping):
            raise TypeError(f"keys is a {type(keys).__name__}; pass a mapping from tables to keys")
        given = {
            name: _integers(f"keys[{name!r}]", table_keys) for name, table_keys in keys.items()
        }
        return self._with_description(lambda about: self._find_all(about, keys, given))

    def _find_all(
        self, about: dict[str, Any], keys: Mapping[str, Given], given: dict[str, Array]
    ) -> dict[str, Any]:
        widths, found = _widths(about), {}
        if unknown := [name for name in given if name not in widths]:
            raise ValueError(f"there is no table {unknown[0]!r}; use any of {list(widths)}")
        ordered = [given.get(name, np.empty(0, np.int64)).ravel() for name in widths]
        counts = np.array([list(map(len, ordered))], np.int32)
        inputs = {"KEYS": np.concatenate(ordered)[None], "NUMKEYS": counts}
        model, layout = about["all_tables_model"], about["layout"]
        (flat,) = self._post(model, "infer", inputs, "OUTPUT0", layout=layout)
        for (name, width), table_keys in zip(widths.items(), ordered, strict=True):
            found[name], flat = np.split(flat, [len(table_keys) * width])
        return {
            name: _like(keys[name], found[name].reshape(*table_keys.shape, widths[name]))
            for name, table_keys in given.items()
        }

    def top_k(
        self,
        table: str,
        queries: Given,
        k: int,
        *,
        exclude: Given | tuple[Given, Given] | None = None,
    ) -> tuple[Any, Any]:
        """Each query's best rows by inner product, as `HeterComm.top_k` gives them.

        Args:
            table: The table's name.
            queries: Finite floats `[n, dim]`.
            k: How many rows each query gets.
            exclude: Keys that a query must not get: `[n, length]`, padded with any key that has no
                row, or a tuple of flat keys and their `[n]` lengths.

        Returns:
            float32 scores and int64 keys, each `[n, k]`, best first and all from one version. Ties
            go to the lower key. Where fewer than k rows remain, the rest has the score -inf, and
            the table's `padding_key` or else -1. They are tensors on the queries' device if those
            are a tensor, and else arrays.

        Example:
            >>> scores, items = client.top_k("item", users, 10, exclude=(seen, seen_lengths))
        """
        inputs = {"QUERIES": _floats("queries", queries)}
        inputs["K"] = np.array([whole_number("k", k, 0, 2**63 - 1)], np.int64)
        if isinstance(exclude, tuple):
            if len(exclude) != 2:
                raise ValueError(f"exclude is a tuple of {len(exclude)}; pass (keys, lengths)")
            inputs["EXCLUDE"] = _integers("exclude's keys", exclude[0])
            inputs["EXCLUDE_LENGTHS"] = _integers("exclude's lengths", exclude[1])
        elif exclude is not None:
            inputs["EXCLUDE"] = _integers("exclude", exclude)
        scores, keys = self._post(_table_name(table) + TOP_K, "infer", inputs, "SCORES", "KEYS")
        return _like(queries, scores), _like(queries, keys)

    # Writing, which needs --writable.

    def pull(self, table: str, keys: Given) -> Any:
        """The keys' vectors. Keys with no row get one, unless they must be admitted first."""
        return _like(keys, *self._post(table, "pull", {"KEYS": _integers("keys", keys)}, "VALUES"))

    def push(
        self,
        table: str,
        keys: Given,
        grads: Given,
        *,
        show: Given | None = None,
        click: Given | None = None,
    ) -> None:
        """One step: an update of each distinct key, from the sum of its gradients.

        `show` and `click` are for rules.Ctr, and have a number for each key.
        """
        inputs = {"KEYS": _integers("keys", keys), "GRADS": _floats("grads", grads)}
        for name, counts in (("show", show), ("click", click)):
            inputs |= {} if counts is None else {name.upper(): _floats(name, counts)}
        self._post(table, "push", inputs)

    def assign(self, table: str, keys: Given, values: Given) -> None:
        """Sets the keys' vectors, and starts their rule state afresh. A key's last value counts."""
        inputs = {"KEYS": _integers("keys", keys), "VALUES": _floats("values", values)}
        self._post(table, "assign", inputs)

    def erase(self, table: str, keys: Given) -> None:
        """Removes the keys' rows. Keys with no row are passed over."""
        self._post(table, "erase", {"KEYS": _integers("keys", keys)})

    def save(self, timeout: float = 3600.0) -> str:
        """Has the server save where it was told to at its start. Returns the saved version."""
        timeout = real_number("timeout", timeout, 0.001, _MOST_SECONDS)
        reply, _ = self._pool.exchange("/v2/save", [b""], "model_version", timeout, self._retries)
        self._local.version = version = str(reply["model_version"])
        return version

    def close(self) -> None:
        """Closes the idle connections. A later call opens another."""
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        own = "_pool", "_local", "_writers"
        return {name: value for name, value in vars(self).items() if name not in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._connect()

    def __repr__(self) -> str:
        return f"Client({self._url!r})"
