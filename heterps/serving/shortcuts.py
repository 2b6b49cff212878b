"""A client sends the same JSON with each batch of keys. It need be read and checked only once."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from heterps.serving import rest
from heterps.serving.requests import Lookup, Reply, Request

_MOST_KEPT, _MOST_JSON_BYTES = 4096, 1024


class Shortcut:
    """For the binary requests whose only input is one table's 64-bit keys."""

    def __init__(self, request: Request, lookup: Lookup, json_length: int) -> None:
        self._table, self._json_length = lookup.pieces[0][0], json_length
        self._form = lookup.catalog, lookup.version, lookup.shapes, lookup.bytes
        self._request = Request(request.model, "", "", {}, request.outputs, request.binary)
        self._version, self._head = "", b""

    def lookup(self, body: bytes) -> Lookup:
        keys = np.frombuffer(body, np.int64, -1, self._json_length)
        return Lookup([(self._table, keys)], *self._form)

    def render(self, lookup: Lookup, version: str) -> rest.Body:
        if version != self._version:
            body, length = rest.render(self._request, Reply(version, lookup.outputs()))
            self._version, self._head = version, body[:length]
        outputs: dict[str, Any] = {"VALUES": lookup.rows[0], "FOUND": lookup.found}
        return b"".join([self._head, *map(outputs.__getitem__, lookup.shapes)]), len(self._head)


class Shortcuts:
    def __init__(self) -> None:
        self._known: dict[Hashable, Shortcut] = {}

    def find(self, target: str, body: bytes, json_length: int | None) -> Shortcut | None:
        if json_length is None or json_length > _MOST_JSON_BYTES:
            return None
        return self._known.get((target, len(body), body[:json_length]))

    def learn(
        self, target: str, body: bytes, json_length: int | None, request: Request, lookup: Lookup
    ) -> None:
        """From a request that has been answered. One with an id would not come again."""
        if json_length is None or json_length > _MOST_JSON_BYTES or request.id:
            return
        keys = request.inputs["KEYS"]
        is_plain = len(request.inputs) == 1 and 0 < 8 * keys.size == len(body) - json_length
        if is_plain and all(request.outputs.get(name, request.binary) for name in lookup.shapes):
            if len(self._known) >= _MOST_KEPT:
                del self._known[next(iter(self._known))]
            self._known[target, len(body), body[:json_length]] = Shortcut(
                request, lookup, json_length
            )
