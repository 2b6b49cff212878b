"""A client's connections and retries, on urllib3."""

import json
import os
import random
import ssl
from collections.abc import Sequence
from typing import Any

import urllib3
from urllib3.exceptions import HTTPError, ProtocolError

from heterps.errors import RequestError, ServerError
from heterps.serving.protocol import JSON_LENGTH

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_MOST_IDLE = 256

_OUTCOME_UNKNOWN = (502, 504)
_TRANSIENT = (408, 503, *_OUTCOME_UNKNOWN)
_CALLERS_FAULT = (400, 404, 413)


class _Retry(urllib3.Retry):
    def get_backoff_time(self) -> float:
        """urllib3's own starts at zero, and draws from the generator that a script has seeded."""
        pause = min(_FIRST_PAUSE * 2 ** min(len(self.history) - 1, 16), _LONGEST_PAUSE)
        return pause * random.SystemRandom().uniform(0.5, 1)


def _tls_context(ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise ValueError(f"ca_file={ca_file!r} must hold a certificate in PEM ({error})") from None


class ConnectionPool:
    """Connections to one server, for any number of threads. It uses no proxy and no redirect."""

    def __init__(self, url: str, token: str | None, ca_file: str | os.PathLike[str] | None) -> None:
        url = url.strip()
        try:
            parts = urllib3.util.parse_url(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.host or parts.auth:
                raise ValueError
        except ValueError:
            raise ValueError(f"url={url!r} must be such as 'http://127.0.0.1:8000'") from None
        if ca_file is not None and parts.scheme != "https":
            raise ValueError(f"ca_file is for TLS, and url={url!r} has none; use https://")
        self._tls = {"ssl_context": _tls_context(ca_file)} if parts.scheme == "https" else {}
        self._url, self._full_url, self._prefix = url, parts.url, (parts.path or "").rstrip("/")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._open()

    def _open(self) -> None:
        self._pool = urllib3.connection_from_url(self._full_url, maxsize=_MOST_IDLE, **self._tls)
        self._process = os.getpid()

    def close(self) -> None:
        """Closes the idle connections. A later call opens another."""
        old = self._pool
        self._open()
        old.close()

    def exchange(
        self, path: str, parts: Sequence[Any] | None, expected: str, timeout: float, retries: int
    ) -> tuple[dict[str, Any], memoryview]:
        """Posts JSON and tensors, or with no `parts` gets. Returns the JSON, and what follows.

        A reply whose JSON lacks the `expected` member is from some other server.
        """
        response, retry = self._send(path, parts, timeout, retries)
        data, status = response.data, response.status
        try:
            end = int(response.headers.get(JSON_LENGTH, len(data)))
            fields = dict(json.loads(data[:end]))
        except (ValueError, TypeError):
            fields = {}
        if status == 200 and expected in fields:
            return fields, memoryview(data)[end:]
        foreign = f"{self._url} answered {status}, {data[:80]!r}; check the url"
        problem = str(fields.get("error", foreign))
        may_be_applied = status in _OUTCOME_UNKNOWN or any(
            attempt.error or attempt.status in _OUTCOME_UNKNOWN for attempt in retry.history
        )
        if parts is not None and status in _TRANSIENT and may_be_applied:
            raise ServerError(None, f"an attempt had no reply, and then: {problem}")
        raise (RequestError if status in _CALLERS_FAULT else ServerError)(status, problem)

    def _send(
        self, path: str, parts: Sequence[Any] | None, timeout: float, retries: int
    ) -> tuple[urllib3.BaseHTTPResponse, _Retry]:
        """Gives the last reply, and the record of the attempts before it."""
        if self._process != os.getpid():  # After a fork, the parent still uses those sockets.
            self._open()
        method, headers, body = "GET", dict(self._headers), None
        if parts is not None:
            method, headers[JSON_LENGTH], body = "POST", str(len(parts[0])), b"".join(parts)
        # Any method may be sent again, since the server knows a write by its writer and sequence.
        retry = _Retry(
            retries,
            allowed_methods=None,
            status_forcelist=_TRANSIENT,
            respect_retry_after_header=False,
        )
        # The server or a proxy may have dropped any kept connection. That is no failed attempt.
        kept = min(self._pool.num_connections, _MOST_IDLE)
        while True:  # Given `retry`, urlopen would recurse, and so fail after about 1,000 attempts.
            try:
                response = self._pool.urlopen(
                    method,
                    self._prefix + path,
                    body,
                    headers,
                    retries=False,
                    redirect=False,
                    timeout=timeout,
                    decode_content=False,
                )
                if not (retry.total and retry.is_retry(method, response.status)):
                    return response, retry
                retry = retry.increment(method, path, response)
            except HTTPError as error:
                if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in error.args):
                    remedy = "give its certificate as ca_file, and use a name that it was made for"
                    problem = f"{self._url} is not trusted ({error}); {remedy}"
                    raise ServerError(None, problem) from error
                if kept and isinstance(error, ProtocolError):
                    kept, retry = kept - 1, retry.new(total=int(retry.total or 0) + 1)
                    retry = retry.increment(method, path, error=error)
                    continue
                if not retry.total:
                    raise ServerError(
                        None,
                        f"{self._url} gave no reply to {path} in {retries + 1} attempts with "
                        f"timeout={timeout:g} ({error}); check that the server runs there",
                    ) from error
                retry = retry.increment(method, path, error=error)
            retry.sleep()
